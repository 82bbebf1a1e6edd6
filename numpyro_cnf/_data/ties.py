"""Repeated rows, rounded values and piles, which a flexible density would turn into spikes."""

from typing import NamedTuple

import numpy as np

# A column is on a grid if this share of the gaps between its values are one step long.
_ON_GRID = 0.3
# An isolated repeated value, such as an exact zero, is spread over this share of the scale.
_ATOM_WIDTH = 0.1
# With more significant digits than this, float32 could not show that a column was rounded.
_MAX_DIGITS, _FLOAT32_ERROR = 6, 2e-7
# The values in a decade that must need every significant digit, for that decade to count.
_MIN_DECADE_LEVELS = 4


class Ties(NamedTuple):
    """What the repeated values of each column stand for."""

    widths: np.ndarray
    """For each entry, the width of its interval: 0 if it is exact."""
    piles: np.ndarray
    """Whether values pile up at each column's least (row 0) and greatest (row 1) value."""


def find_ties(values: np.ndarray, distinct_rows: int) -> Ties:
    """The ties of a table that has `distinct_rows` different rows."""
    columns = [_column_ties(column, distinct_rows) for column in values.T]
    return Ties(*(np.stack(parts, 1) for parts in zip(*columns, strict=True)))


def _column_ties(column: np.ndarray, distinct_rows: int) -> tuple[np.ndarray, np.ndarray]:
    levels, level, counts = np.unique(column, return_inverse=True, return_counts=True)
    if len(levels) == len(column) or len(levels) < 2:
        return np.zeros_like(column), np.zeros(2, bool)
    gaps, support = np.diff(levels), np.minimum(counts[:-1], counts[1:])
    step = np.quantile(gaps, 0.5, weights=support, method="inverted_cdf")
    needed = _ON_GRID + 0.69 / len(gaps)  # One gap always matches the step.
    on_grid = np.average(np.abs(gaps / step - 1) < 0.02, weights=support) >= needed
    rounded = on_grid or len(levels) < distinct_rows / 2
    neighbours = np.maximum(np.r_[0, counts[:-1]], np.r_[counts[1:], 0])
    atoms = (counts > 0.02 * len(column)) & (counts > 10 * neighbours)
    # An end is a pile if it repeats far more than values do by chance, as in a blocked sampler.
    ends = counts[[0, -1]]
    chance = (len(column) - ends) / (len(levels) - 1) - 1
    piles = ends > 4 + 10 * chance
    if rounded:  # Or if, on a grid, the counts do not fall towards it.
        piles |= (ends > neighbours[[0, -1]] + 4 * np.sqrt(ends)) | (ends > 0.2 * len(column))
    else:
        atoms[[0, -1]] |= piles
    others = column[~atoms[level]] if np.sum(~atoms) > 1 else levels
    spread = np.subtract(*np.quantile(others, [0.84, 0.16])) / 2 or np.ptp(levels) / 4
    steps = _find_significant_steps(levels)
    widths = np.maximum(step * rounded if steps is None else steps, _ATOM_WIDTH * spread * atoms)
    return widths[level], piles


def _find_significant_steps(levels: np.ndarray) -> np.ndarray | None:
    """Return the rounding step at each sorted level, if it grows with the level's magnitude.

    That is so for numbers that were printed with a fixed count of significant digits.
    """
    is_nonzero = levels != 0
    magnitudes = np.abs(levels[is_nonzero])
    exponents = np.floor(np.log10(magnitudes * (1 + _FLOAT32_ERROR)))

    def is_multiple(digit_count: int) -> np.ndarray:
        multiples = magnitudes / 10.0 ** (exponents + 1 - digit_count)
        return np.abs(multiples - multiples.round()) < _FLOAT32_ERROR * multiples

    digit_count = next((n for n in range(1, _MAX_DIGITS + 1) if is_multiple(n).all()), None)
    if digit_count is None:
        return None
    # With a fixed count of decimals, only the highest decade would need all the digits.
    counts = np.unique(exponents[~is_multiple(digit_count - 1)], return_counts=True)[1]
    if np.sum(counts >= _MIN_DECADE_LEVELS) < 2:
        return None
    steps = np.zeros_like(levels)
    steps[is_nonzero] = 10.0 ** (exponents + 1 - digit_count)
    return np.maximum(steps, np.diff(levels).min())


def row_groups(values: np.ndarray) -> np.ndarray:
    """For each row, the index of the first row that equals it."""
    rows = np.ascontiguousarray(values + 0.0)  # Adding zero turns -0.0 into 0.0.
    keys = rows.view(np.dtype((np.void, rows.strides[0])))[:, 0]
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    return first[group]


def repeat_by_chance(values: np.ndarray, widths: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Whether each row's values are so coarse that independent rows would often equal it."""
    coarse = np.asarray((widths > 0).all(1))
    if not coarse.any():
        return coarse
    expected = np.full(len(values), float(len(values)))
    for column in values.T:
        _, level, counts = np.unique(column, return_inverse=True, return_counts=True)
        expected *= counts[level] / len(values)
    # One unbroken run of a row is a chain that stuck, unless sorting put the copies together.
    runs = np.bincount(group[np.r_[True, np.diff(group) != 0]], minlength=len(values))
    steps = np.diff(values, axis=0)
    is_sorted = ((steps >= 0).all(0) | (steps <= 0).all(0)).any()
    return coarse & (expected > 0.1) & ((runs[group] > 1) | is_sorted)
