"""Set aside validation rows that are independent of the training rows."""

from typing import NamedTuple

import numpy as np

from numpyro_cnf._data.checks import rows_needed
from numpyro_cnf._data.rows import Rows
from numpyro_cnf._stats.chains import Dependence

# A held-out stretch is this many times as long as the gap on each side, so gaps cost few rows.
_STRETCH = 10
_FEWEST_CHAINS = 4


class Split(NamedTuple):
    """The rows in their parts."""

    train: Rows
    validation: Rows
    everything: Rows


def split(
    rng: np.random.Generator, rows: Rows, chain: np.ndarray, dependence: Dependence, most: int
) -> Split:
    """Hold out 10% to 20% of `rows`, and keep at most `most` of those."""
    count = len(rows.weights)
    rows = rows._replace(overlap=(dependence.time - 1) / count)
    size = rows.effective_size
    share = min(0.2 if size < 2000 else 0.1, most / size)
    parts = _by_stretch(rng, chain, share, dependence.reach) if rows.overlap else None
    # Gaps must leave rows enough for a covariance matrix.
    if parts is None or len(parts[0]) < (1 - share) * rows_needed(rows):
        parts = _by_weight(rng, rows.weights, share)
    train, validation = (
        rows.take(index)._replace(overlap=rows.overlap * count / len(index)) for index in parts
    )
    return Split(train, validation.thinned(rng, most), rows)


def _by_weight(
    rng: np.random.Generator, weights: np.ndarray, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """Single rows, so that both parts have a like range of weights."""
    order = rng.permutation(len(weights))
    order = order[np.argsort(-weights[order], kind="stable")]
    held = np.diff(np.floor(np.arange(len(order) + 1) * share + 1e-9)) > 0
    return order[~held], order[held]


def _by_stretch(
    rng: np.random.Generator, chain: np.ndarray, share: float, reach: int
) -> tuple[np.ndarray, np.ndarray]:
    """Whole chains if they are short, and else evenly spread stretches with gaps around them."""
    count, names = len(chain), np.unique(chain)
    if len(names) >= _FEWEST_CHAINS and count / len(names) < 2 * _STRETCH * reach:
        held = np.isin(chain, rng.choice(names, max(1, round(share * len(names))), replace=False))
        return np.flatnonzero(~held), np.flatnonzero(held)
    stretches = max(2, int(share * count / (_STRETCH * reach)))
    length = max(1, int(share * count / stretches))
    gap, spacing = min(reach, length), count / stretches
    starts = (np.arange(stretches) * spacing + rng.random(stretches) * (spacing - length)).astype(
        int
    )
    held, near = np.zeros((2, count), bool)
    for start in starts:
        held[start : start + length] = True
        around = slice(max(start - gap, 0), start + length + gap)
        near[around] |= np.isin(chain[around], chain[start : start + length])
    return np.flatnonzero(~near), np.flatnonzero(held)
