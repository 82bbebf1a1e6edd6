"""Pareto smoothing of importance weights."""

import numpy as np
from scipy.special import boxcox1p, softmax


def smooth(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Normalised, Pareto-smoothed weights, and the shape k of their tail (Vehtari et al. 2024).

    ArviZ has this too, but it takes seconds to import and is often missing on GPU images.
    """
    weights = np.exp(log_weights - log_weights.max())
    size = int(np.ceil(min(len(weights) / 5, 3 * np.sqrt(len(weights)))))
    order = np.argsort(weights)
    cutoff = weights[order[-size - 1]]
    tail = order[-size:][weights[order[-size:]] > cutoff]
    # The shape ignores scale, so it would magnify the last errors of a nearly exact proposal.
    if cutoff > 0.5:  # Weights within a factor of two are no tail.
        return weights / weights.sum(), 0.0
    if len(tail) < 5 or cutoff < 1e-300:
        return weights / weights.sum(), np.inf
    k, scale = _fit_pareto(weights[tail] - cutoff)
    levels = (np.arange(len(tail)) + 0.5) / len(tail)
    # These are the Pareto quantiles, without the slow import of `scipy.stats`.
    weights[tail] = np.minimum(cutoff - scale * boxcox1p(-levels, -k), 1)
    return weights / weights.sum(), k


def _fit_pareto(excess: np.ndarray) -> tuple[float, float]:
    """The estimate of Zhang and Stephens (2009) from sorted values, with k pulled towards 0.5."""
    n = len(excess)
    points = 30 + int(np.sqrt(n))
    quartile = excess[int(n / 4 + 0.5) - 1]
    thetas = 1 / excess[-1] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-np.outer(thetas, excess)).mean(1)
    theta = softmax(n * (np.log(-thetas / shapes) - shapes - 1)) @ thetas
    k = np.log1p(-theta * excess).mean()
    return float((n * k + 5) / (n + 10)), float(-k / theta)
