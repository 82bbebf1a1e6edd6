"""Choose the rows to learn from, put them in the order of their chains, and merge repeats."""

import math
from typing import Any, NamedTuple

import numpy as np

from numpyro_cnf._data import ties
from numpyro_cnf._data.table import Table
from numpyro_cnf._stats import chains
from numpyro_cnf._stats.weights import kish_size, resample

# More rows than this teach the default networks nothing new, so a random subset is used.
MAX_ROWS = 500_000
_MAX_CELLS = 2**26
# The first rows of a table, in which to look for walkers.
_WALKER_ROWS = 2**16
# Up to this many cells, rows may be padded fourfold. Beyond, by at most a quarter.
_SPARE_CELLS, _LEAST_LENGTH = 2**20, 4096


class Rows(NamedTuple):
    """Weighted rows, in float64."""

    values: np.ndarray
    condition: np.ndarray | None
    weights: np.ndarray
    overlap: float = 0.0
    """What dependence adds to the variance of a mean, as a share of one row's variance."""
    source: Any = None
    """The position of each row in the user's table."""

    @property
    def effective_size(self) -> float:
        """The number of independent, equally weighted rows that hold as much information."""
        return 1 / (1 / kish_size(self.weights) + self.overlap)

    def take(self, index: np.ndarray | slice, weights: np.ndarray | None = None) -> "Rows":
        """The chosen rows, with their own weights or with new ones."""
        condition = None if self.condition is None else self.condition[index]
        weights = self.weights[index] if weights is None else weights
        source = None if self.source is None else self.source[index]
        return Rows(self.values[index], condition, weights, self.overlap, source)

    @property
    def num_real(self) -> int:
        """The number of rows before any padding."""
        return int(np.count_nonzero(self.weights))

    def padded(self, length: int) -> "Rows":
        """These rows, followed by repeats of no weight."""
        count = len(self.weights)
        return self.take(np.arange(length) % count, np.pad(self.weights, (0, length - count)))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """The weighted mean of one value or vector per row."""
        return self.weights @ values / self.weights.sum()

    def deviation(self, values: np.ndarray) -> np.ndarray:
        """The weighted standard deviation of each column of `values`, or 1 if it is constant."""
        deviation = np.sqrt(self.mean((values - self.mean(values)) ** 2))
        return np.where(np.ptp(values, axis=0) > 0, deviation, 1.0)

    def covariance(self, values: np.ndarray) -> np.ndarray:
        """The weighted covariance of the columns of `values`."""
        return np.atleast_2d(np.cov(values, rowvar=False, aweights=self.weights))

    def slopes(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """The slopes of the weighted linear regression of `outputs` on `inputs`."""
        root = np.sqrt(self.weights)[:, None]
        return np.linalg.lstsq(root * (inputs - self.mean(inputs)), root * outputs, rcond=1e-4)[0]

    def error_of_mean(self, values: np.ndarray) -> float:
        """The standard error of `mean(values)`, for one value per row."""
        real = slice(self.num_real)
        return chains.error_of_mean(values[real], self.weights[real], dependent=self.overlap > 0)

    def thinned(self, rng: np.random.Generator, size: int) -> "Rows":
        """At most `size` rows that stand for these, in the same order."""
        if len(self.weights) <= size:
            return self
        index, counts = np.unique(resample(rng, self.weights, size), return_counts=True)
        return self.take(index, counts.astype(float))


def round_length(rows: int, cells_per_row: int) -> int:
    """A length to pad to. Code is compiled for each, and a process can hold only so much code."""
    coarse = max(4 ** math.ceil(math.log(rows, 4)), _LEAST_LENGTH)
    if coarse * cells_per_row <= _SPARE_CELLS:
        return coarse
    step = 2 ** max(rows.bit_length() - 3, 0)
    return -(-rows // step) * step


def gather(
    rng: np.random.Generator, table: Table, condition: Table | None, weights: np.ndarray | None
) -> tuple[Rows, np.ndarray]:
    """The rows that matter, one chain after another, and the chain of each.

    That is all the rows, less negligible weights, up to a cap.
    """
    if condition is not None and len(condition) != len(table):
        raise ValueError(
            f"`condition` has {len(condition):,} rows, but `data` has {len(table):,}. "
            "Pass one condition for each row."
        )
    weights = np.broadcast_to(1.0, len(table)) if weights is None else weights
    cap = min(MAX_ROWS, _MAX_CELLS // table.layout.size)
    if len(table) <= cap:
        index = np.flatnonzero(weights > 1e-6 * weights.mean())
        weights = weights[index]
    elif weights.min() == weights.max():
        index, weights = np.sort(rng.choice(len(table), cap, replace=False)), np.ones(cap)
    else:
        drawn = rng.choice(len(table), cap, p=weights / weights.sum())
        index, weights = np.unique(drawn, return_counts=True)
    chain = _chains_of(table, index)
    order = np.argsort(chain, kind="stable")
    index, weights = index[order], weights[order].astype(float)
    given = None if condition is None else condition.take(index)
    return Rows(table.take(index), given, weights, source=index), chain[order]


def _chains_of(table: Table, index: np.ndarray) -> np.ndarray:
    if table.chains > 1:
        return index // (len(table) // table.chains)
    head = slice(min(_WALKER_ROWS, _MAX_CELLS // 4 // table.layout.size))
    return index % chains.count_walkers(table.take(head))


def merge_repeats(rows: Rows, chain: np.ndarray) -> tuple[Rows, np.ndarray, ties.Ties]:
    """Turn repeated rows into weights, so that none is in both training and validation.

    Also return the chain of each row that is left, and the ties among their values.
    """
    joint = rows.values if rows.condition is None else np.hstack([rows.values, rows.condition])
    group, index = ties.row_groups(joint), np.arange(len(joint))
    distinct = int(np.sum(group == index))
    found = ties.find_ties(rows.values, distinct)
    if distinct == len(joint):
        return rows, chain, found
    group = np.where(ties.repeat_by_chance(rows.values, found.widths, group), index, group)
    kept = np.flatnonzero(group == index)
    merged = rows.take(kept, np.bincount(group, rows.weights)[kept])
    # A value that repeats only because its row does is not a rounded value.
    return merged, chain[kept], ties.find_ties(merged.values, distinct)
