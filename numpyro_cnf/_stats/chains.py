"""How rows depend on their neighbours: interleaved walkers, and autocorrelation times.

Everything works on ranks, so heavy tails and monotone changes of units do not matter.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Series = Float[np.ndarray, "rows columns"]


@dataclasses.dataclass(frozen=True)
class _Settings:
    columns: int = 16
    """The most columns to follow, which bounds the cost of a wide table."""
    significance: float = 4.0
    """Standard errors by which a correlation must stand out, since many are looked at."""
    sorted_share: float = 0.9
    """A column that moves one way this often was sorted: a chain goes up as often as down."""
    long_range: float = 1 / 32
    """A correlation that spans this share of the rows may come from how they were arranged."""
    plateau: float = 1.15
    """The growth of the mean step when the lag doubles. It is 1.41 for a walk, 1 for noise."""


_SETTINGS = _Settings()


class Dependence(NamedTuple):
    """How far rows in order depend on each other, in the slowest columns."""

    time: float
    """The integrated autocorrelation time: the rows that are worth one independent row."""
    reach: int
    """The lag from which rows count as independent."""


def count_walkers(values: Series) -> int:
    """The number of chains whose rows take turns, as an ensemble sampler writes them."""
    ranks = _ranks(values[:, :: -(-values.shape[1] // _SETTINGS.columns)])
    if not ranks.size or len(ranks) < 8:
        return 1
    correlation = _autocorrelation(ranks).mean(1)[: len(ranks) // 2 + 1]
    lag = 1 + int(correlation[1:].argmax())
    before = max(correlation[1], correlation[lag - 1], 0)
    return lag if correlation[lag] - before > _SETTINGS.significance / len(ranks) ** 0.5 else 1


def dependence(values: Series) -> Dependence:
    """The dependence of rows that are in the order of their chains.

    A table that is sorted, or stacked from a few groups, has correlated neighbours too, but
    its rows are independent. It shows as steps that do not grow with the lag.
    """
    if values.shape[1] > _SETTINGS.columns:
        roughness = np.abs(np.diff(values, axis=0)).mean(0) / (values.std(0) + 1e-300)
        values = values[:, np.argsort(roughness)[: _SETTINGS.columns]]
    ranks = _ranks(values)
    # An antithetic sampler can hide its dependence in the distance from the centre.
    return max(_slowest(ranks), _slowest(_ranks(np.abs(ranks))))


def error_of_mean(values: np.ndarray, weights: np.ndarray, *, dependent: bool) -> float:
    """The standard error of the weighted mean of one value per row."""
    terms = weights / weights.sum() * (values - weights @ values / weights.sum())
    time = max(_time(_autocorrelation(terms[:, None])[:, 0]), 1) if dependent else 1.0
    # Subtracting the mean hides a share of the variance, which matters in a short series.
    return float(np.sqrt(time * np.sum(terms**2) / max(1 - 3 * time / len(terms), 0.25)))


def _ranks(values: Series) -> Series:
    """Centred ranks of the columns that are neither constant nor sorted."""
    steps = np.diff(values, axis=0)
    ups, downs = (steps > 0).sum(0), (steps < 0).sum(0)
    kept = values[:, np.maximum(ups, downs) < _SETTINGS.sorted_share * (ups + downs)]
    ranks = np.empty(kept.shape)
    for i, column in enumerate(kept.T):
        _, level, counts = np.unique(column, return_inverse=True, return_counts=True)
        ranks[:, i] = (np.cumsum(counts) - counts / 2)[level] - len(column) / 2
    return ranks


def _autocorrelation(values: Series) -> Series:
    size = 2 ** (2 * len(values) - 1).bit_length()
    power = np.abs(np.fft.rfft(values - values.mean(0), size, axis=0)) ** 2
    covariance = np.fft.irfft(power, size, axis=0)[: len(values)]
    return covariance / np.maximum(covariance[0], 1e-300)


def _time(correlation: np.ndarray) -> float:
    """Geyer's (1992) initial monotone sequence estimate of the autocorrelation time."""
    pairs = correlation[: len(correlation) // 2 * 2].reshape(-1, 2).sum(1)
    return float(2 * np.minimum.accumulate(pairs).clip(0).sum() - 1)


def _slowest(ranks: Series) -> Dependence:
    rows, correlations = len(ranks), []
    for column in ranks.T:
        correlation = _autocorrelation(column[:, None])[:, 0]
        if correlation[1] > 0 and _time(correlation) > _SETTINGS.long_range * rows * correlation[1]:
            correlation = _local(column, correlation)
        if correlation[1] > _SETTINGS.significance / rows**0.5:
            correlations.append(correlation)
    if not correlations:
        return Dependence(1.0, 0)
    # The largest of many noisy estimates is too large, so those within its noise are pooled.
    times = np.array([_time(correlation) for correlation in correlations])
    noise = min(3 * np.sqrt(8 * times.max() / rows), np.log(4))
    pooled = np.mean(np.array(correlations)[times >= times.max() * np.exp(-noise)], 0)
    return Dependence(max(_time(pooled), 1.0), int(np.argmax(pooled < 0.1 * pooled[1])))


def _local(column: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """The correlation about a local mean, at the first lag where steps stop growing."""
    lag, step = 1, np.abs(np.diff(column)).mean()
    while 4 * lag < len(column):
        longer = np.abs(column[2 * lag :] - column[: -2 * lag]).mean()
        if longer < _SETTINGS.plateau * step:
            level = correlation[2 * lag if lag > 1 else 1]
            inside = np.arange(len(column)) < 2 * lag
            return np.where(inside, (correlation - level) / (1 - level), 0)
        lag, step = 2 * lag, longer
    return correlation
