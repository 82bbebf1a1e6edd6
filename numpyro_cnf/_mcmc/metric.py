"""The scales that Hamiltonian moves take in each mode."""

import jax
import numpy as np

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._model.target import Rows, Target, on_device
from numpyro_cnf._search.mixture import Mixture

# The distinct draws per coordinate that give a covariance, and those in all that give scales.
_DENSE, _DIAGONAL = 5, 20
# Larger gradients are shortened to this quantile, or one draw in a neck would set the scales.
_STEEPEST = 0.99


def estimate_metric(mixture: Mixture, x: Rows, target: Target | None = None) -> Whitening:
    """A map from unit scale to that of the draws in each mode, stacked on a first axis.

    A mode with too few draws keeps the shape, or all, of its Gaussian in `mixture`. With a
    `target`, one with enough draws is also narrowed to suit the gradients there.
    """
    x = np.unique(x, axis=0).astype(float)
    labels = mixture.log_parts(mixture.whitening.inv(x)).argmax(1)
    maps = [_fitted(mixture.component(k), x[labels == k], target) for k in range(len(mixture))]
    return on_device(jax.tree.map(lambda *arrays: np.stack(arrays), *maps))


def _fitted(gaussian: Whitening, x: Rows, target: Target | None) -> Whitening:
    count, dim = x.shape
    if count < _DIAGONAL or not np.ptp(x, axis=0).all():
        return gaussian
    if count >= _DENSE * dim and gaussian.axes.shape == (dim, dim):
        metric = Whitening.from_moments(x.mean(0), np.atleast_2d(np.cov(x, rowvar=False)))
        return metric if target is None else _narrowed(metric, target.evaluate(x)[1])
    # Rescaling the coordinates one by one would turn the stiff directions.
    return gaussian.with_fields(scale=gaussian.scale * np.median(gaussian.inv(x).std(0)))


def _narrowed(metric: Whitening, gradients: Rows) -> Whitening:
    """The geometric mean of the draws' covariance and the inverse of their gradients'.

    In its units the two are equal, as they are in a unit Gaussian. The stiffest direction sets the
    step size, so this lengthens the steps where a posterior is far from Gaussian.
    """
    root = metric.scale * metric.spread(np.eye(len(metric.scale)))
    slopes = (gradients - np.median(gradients, 0)) @ root.T
    lengths = np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-30
    slopes *= np.minimum(1, np.quantile(lengths, _STEEPEST) / lengths)
    stiffness, axes = np.linalg.eigh(np.atleast_2d(np.cov(slopes, rowvar=False)))
    # No smooth density is less stiff than its Gaussian. Gradients cannot see a hard edge.
    root = np.maximum(stiffness, 1)[:, None] ** -0.25 * (axes.T @ root)
    return Whitening.from_moments(metric.loc, root.T @ root)
