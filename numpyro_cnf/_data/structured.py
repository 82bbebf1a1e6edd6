"""Put rounded values back on a support that ties entries together, such as a simplex."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from numpyro_cnf._distributions.bounds import data_bijection
from numpyro_cnf._distributions.domains import Sphere
from numpyro_cnf._x64 import set_x64

# How far from its support a value that was rounded for a file may be, as a share of its size.
_SLACK = 0.02
# How far to pull a value on the boundary towards the middle: the least of these that works.
_PULLS = (0, 1e-6, 1e-4, 1e-3, _SLACK / 2)


def direction(vectors: np.ndarray) -> np.ndarray:
    """Unit vectors along the last axis. A zero vector becomes the diagonal."""
    vectors = np.where(vectors.any(-1, keepdims=True), vectors, 1.0)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def settle(
    part: constraints.Constraint, values: np.ndarray, middle: np.ndarray, size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A point strictly inside `part` for each row of `values`, and whether it is near the row."""
    axes = tuple(range(1, values.ndim))
    if isinstance(part, Sphere):
        near = np.abs(np.linalg.norm(values, axis=-1, keepdims=True) - 1) < _SLACK
        return direction(values), near.all(axes)
    if part is constraints.simplex:
        total = values.sum(-1, keepdims=True)
        near = np.abs(total - 1) < _SLACK * max(1, values.shape[-1] / 4)
        values = values / np.where(near, total, 1)
    if part is constraints.corr_cholesky:
        length = np.linalg.norm(values, axis=-1, keepdims=True)
        values = values / np.where(np.abs(length - 1) < _SLACK, length, 1)
    settled, pending = values.copy(), np.ones(len(values), bool)
    for pull in _PULLS:
        with set_x64():
            image = np.asarray(_round_trip(part, values + pull * (middle - values)))
        allowed = _SLACK * np.maximum(np.abs(values).max(axes, keepdims=True), size.max())
        accepted = pending & (np.abs(image - values) <= allowed).all(axes)
        settled[accepted], pending = image[accepted], pending & ~accepted
        if not pending.any():
            break
    return settled, ~pending


@jax.jit
def _round_trip(part: constraints.Constraint, values: jax.Array) -> jax.Array:
    """The image of each row's preimage, or NaN for a row that has none."""
    bijection = data_bijection(part)
    free = bijection.inv(values)
    image = bijection(free)
    checks = [free, bijection.inv(image), bijection.log_abs_det_jacobian(free, image)]
    finite = jnp.stack([jnp.isfinite(c).reshape(len(values), -1).all(1) for c in checks]).all(0)
    return jnp.where(finite.reshape(-1, *[1] * (values.ndim - 1)), image, jnp.nan)
