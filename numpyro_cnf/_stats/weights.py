"""Weighted rows as arrays."""

import numpy as np
from scipy.special import log_expit, logsumexp


def kish_size(weights: np.ndarray) -> float:
    """The number of equal weights that would give a mean the same variance (Kish 1965)."""
    return float(weights.sum() ** 2 / np.sum(weights**2))


def resample(rng: np.random.Generator, weights: np.ndarray, size: int) -> np.ndarray:
    """`size` sorted indices, in proportion to `weights`, by systematic resampling."""
    cumulative = np.cumsum(weights)
    marks = (np.arange(size) + rng.random()) * (cumulative[-1] / size)
    return np.minimum(np.searchsorted(cumulative, marks, "right"), len(weights) - 1)


def choose(
    rng: np.random.Generator,
    x: np.ndarray,
    weights: np.ndarray,
    count: int,
    *,
    shuffle: bool = True,
) -> np.ndarray:
    """`count` rows in proportion to `weights`, in random order, with as few repeats as can be.

    Without `shuffle`, the repeats of a row are neighbors.
    """
    order = rng.permutation(len(x))
    index = resample(rng, weights[order].astype(float), count)
    return x[order[rng.permutation(index) if shuffle else index]]


def elbo_and_gap(log_weights: np.ndarray) -> tuple[float, float]:
    """The ELBO of importance weights, and its distance below their estimate of the log evidence.

    `-inf` marks a draw that the model rules out. The ELBO is that of the draws that remain.
    """
    valid = log_weights[np.isfinite(log_weights)]
    if len(valid) < 2:
        return -np.inf, np.inf
    gap = logsumexp(valid - valid.mean()) - np.log(len(valid))
    return float(valid.mean() + np.log(len(valid) / len(log_weights))), max(float(gap), 0.0)


def bridge(from_proposal: np.ndarray, from_target: np.ndarray) -> tuple[float, float]:
    """The log evidence from log weights at draws of both sides, and how far the two overlap.

    This is the optimal bridge of Meng and Wong (1996). Unlike importance sampling, it has a
    finite variance however light the proposal's tails are.
    """
    odds = np.log(len(from_target) / len(from_proposal))
    estimate = np.median(from_target[np.isfinite(from_target)])
    for _ in range(30):
        forward = logsumexp(log_expit(from_proposal - estimate + odds))
        backward = logsumexp(log_expit(estimate - odds - from_target))
        estimate += forward - backward
        if abs(forward - backward) < 1e-6:
            break
    return float(estimate), float(np.exp(backward) / len(from_target))


def shift_of_quantiles(x: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """The largest Kolmogorov-Smirnov distance, over columns, between two weightings of rows."""
    return float(np.abs((first - second)[np.argsort(x, 0)].cumsum(0)).max())
