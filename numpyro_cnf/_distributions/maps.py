"""The fixed maps around a fitted flow, which let its network work at unit scale."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions.transforms import Transform

from numpyro_cnf import _checks
from numpyro_cnf._distributions import stack
from numpyro_cnf._distributions.base import (
    ConditionedTransform,
    VectorTransform,
    as_float,
    matmul,
    namespace,
    split_at,
)


class Whitening(VectorTransform):
    """`loc + scale * z`, after `z` is stretched by `stretch` along the orthonormal `axes`.

    With as many axes as dimensions this reaches any covariance, and with few its memory is
    linear in the dimension. The stretch is symmetric, so coordinates keep their meaning.
    """

    data_fields = ("loc", "scale", "axes", "stretch")

    def __init__(self, loc: Any, scale: Any, axes: Any, stretch: Any):
        self.loc, self.scale, self.axes, self.stretch = loc, scale, axes, stretch

    @classmethod
    def from_moments(cls, mean: np.ndarray, covariance: np.ndarray) -> "Whitening":
        """The map from a standard normal to the normal with these moments."""
        scale = np.sqrt(np.diag(covariance))
        variances, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
        return cls(mean, scale, axes, np.sqrt(np.maximum(variances, 1e-14)))

    def spread(self, z: Any, power: int = 1) -> Any:
        """Apply the stretch alone, or undo it. NumPy arrays stay on the host, in float64."""
        along = matmul(z, self.axes) * (self.stretch**power - 1)
        return z + matmul(along, self.axes.T)

    def __call__(self, x: Any) -> Any:
        return self.loc + self.scale * self.spread(x)

    def _inverse(self, y: Any) -> Any:
        return self.spread((y - self.loc) / self.scale, -1)

    def log_det(self) -> Any:
        """The log-determinant, which is the same everywhere."""
        xp = namespace(self.scale)
        return xp.log(self.scale).sum() + xp.log(self.stretch).sum()

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return namespace(x, self.scale).broadcast_to(self.log_det(), x.shape[:-1])


class Marginals(VectorTransform):
    """A monotone map of each column, which gives it heavy or skewed tails.

    Its inverse takes `u = (y - loc) / scale`, keeps it up to `knee` and continues as `asinh`
    beyond, then standardises the result with `centre` and `spread`.
    """

    data_fields = ("loc", "scale", "knee", "centre", "spread")

    def __init__(self, loc: Any, scale: Any, knee: Any, centre: Any, spread: Any):
        self.loc, self.scale, self.knee = loc, scale, knee
        self.centre, self.spread = centre, spread

    def __call__(self, x: Any) -> Any:
        xp = namespace(x, self.loc)
        core, excess = split_at(self.centre + self.spread * x, -self.knee, self.knee)
        return self.loc + self.scale * (core + xp.sinh(excess))

    def _inverse(self, y: Any) -> Any:
        xp = namespace(y, self.loc)
        core, excess = split_at((y - self.loc) / self.scale, -self.knee, self.knee)
        return (core + xp.arcsinh(excess) - self.centre) / self.spread

    def log_slopes(self, y: Any) -> Any:
        """The log of each column's derivative, at the point whose image is `y`."""
        xp = namespace(y, self.loc)
        _, excess = split_at((y - self.loc) / self.scale, -self.knee, self.knee)
        return xp.log(xp.hypot(1.0, excess)) + xp.log(self.scale * self.spread)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return self.log_slopes(y).sum(-1)


class Radial(VectorTransform):
    """Takes the radius `r` to `scale * sinh(r / gain)`, and keeps the direction.

    It gives all columns one random scale, which no map of single columns can do.
    """

    data_fields = ("scale", "gain")

    def __init__(self, scale: Any, gain: Any):
        self.scale, self.gain = scale, gain

    def __call__(self, x: Any) -> Any:
        u = _radius(x / self.gain)
        return x * (self.scale / self.gain * namespace(u).sinh(u) / u)

    def _inverse(self, y: Any) -> Any:
        v = _radius(y / self.scale)
        return y * (self.gain / self.scale * namespace(v).arcsinh(v) / v)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        v, dim = _radius(y / self.scale)[..., 0], y.shape[-1]
        xp = namespace(v)
        across = (dim - 1) * xp.log(v / xp.arcsinh(v))
        return dim * xp.log(self.scale / self.gain) + across + xp.log(xp.hypot(1.0, v))


class ConditionalShift(ConditionedTransform):
    """Adds the linear regression of the value on the standardised condition."""

    data_fields = ("slopes", "encoder", "condition")

    def __init__(self, slopes: Any, encoder: Transform | None, condition: Array | None = None):
        self.slopes, self.encoder, self.condition = slopes, encoder, condition

    @property
    def condition_dim(self) -> int:
        return self.slopes.shape[-2]

    def _shift(self) -> Array:
        if self.condition is None:
            raise _checks.missing_condition(self.condition_dim)
        return matmul(self.encoded_condition(), self.slopes)

    def __call__(self, x: Any) -> Array:
        return x + self._shift()

    def _inverse(self, y: Any) -> Array:
        return y - self._shift()

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.zeros(jnp.shape(x)[:-1])


class Each(VectorTransform):
    """A fixed map with a leading axis on every array, which faces the last batch axis."""

    data_fields = ("maps",)

    def __init__(self, maps: Transform):
        self.maps = maps

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The number of maps."""
        return jax.tree.leaves(self.maps)[0].shape[:1]

    def _mapped(self, function: Callable, value: Any) -> Array:
        maps = jax.tree.map(jnp.asarray, self.maps)
        return stack.map_values(function, maps, self.batch_shape, as_float(value), 1)

    def __call__(self, x: Any) -> Array:
        return self._mapped(lambda one, x: one(x), x)

    def _inverse(self, y: Any) -> Array:
        return self._mapped(lambda one, y: one.inv(y), y)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        both = jnp.concatenate(jnp.broadcast_arrays(x, y), -1)
        return self._mapped(lambda one, v: one.log_abs_det_jacobian(*jnp.split(v, 2, -1)), both)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*jnp.broadcast_shapes(tuple(shape[:-1]), self.batch_shape), shape[-1])

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.forward_shape(shape)


def _radius(x: Any) -> Any:
    # The floor keeps the origin and its derivatives finite, and is lost to rounding elsewhere.
    return ((x * x).sum(-1, keepdims=True) + 1e-8) ** 0.5
