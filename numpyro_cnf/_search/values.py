"""What the search uses in place of gradients, for a model that has only values."""

import numpy as np

from numpyro_cnf._model.target import Rows, Values
from numpyro_cnf._search.ascent import Evaluate

MOST_COORDINATES = 50
"""A Gaussian's fit needs more values in each step than its covariance has entries."""
# In deviations of the best mode. Rounding spoils a shorter step, and curvature a longer one.
_STEP = 0.01


def pairs_for_quadratic(dim: int) -> int:
    """Enough antithetic pairs for `quadratic`."""
    return 4 + 3 * dim * (dim + 1) // 4


def quadratic(noise: Rows, values: Values) -> tuple[np.ndarray, np.ndarray]:
    """The slope and the negative curvature of the quadratic that is closest to finite `values`."""
    dim, valid = noise.shape[1], np.isfinite(values)
    curvature, upper = np.zeros((dim, dim)), np.triu_indices(dim)
    if not valid.any():
        return np.zeros(dim), curvature
    z, values = noise[valid], values[valid]
    features = np.c_[np.ones(len(z)), z, z[:, upper[0]] * z[:, upper[1]]]
    coefficients = np.linalg.lstsq(features, values - values.max())[0]
    curvature[upper] = -coefficients[1 + dim :]
    return coefficients[1 : 1 + dim], curvature + curvature.T


def differenced(evaluate: Evaluate) -> Evaluate:
    """`evaluate` with forward differences as its gradients. Its coordinates have unit scale."""

    def both(z: Rows) -> tuple[Values, Rows]:
        dim = z.shape[1]
        step = _STEP * np.maximum(1, np.linalg.norm(z, axis=1, keepdims=True) / 100)
        stencil = z[:, None] + step[:, None] * np.eye(1 + dim, dim, -1)
        values = evaluate(stencil.reshape(-1, dim))[0].reshape(len(z), -1)
        slopes = (values[:, 1:] - values[:, :1]) / step
        return values[:, 0], np.where(np.isfinite(slopes), slopes, 0)

    return both
