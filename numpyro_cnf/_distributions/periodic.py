"""The constraint of an angle, and the two ways onto it."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

from numpyro_cnf._distributions.base import VectorTransform, namespace

# Narrow enough to keep samplers off the centre of the plane, where an angle has no gradient.
# Saved posteriors depend on it.
_LOG_RADIUS_SCALE = 0.25


class Periodic(constraints.Constraint):
    """An interval whose ends are the same point."""

    def __init__(self, lower_bound: Any, upper_bound: Any):
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    @property
    def period(self) -> Any:
        return self.upper_bound - self.lower_bound

    def wrap(self, x: Any) -> Any:
        """The same angle, between the bounds."""
        xp = namespace(x, self.lower_bound)
        wrapped = x - self.period * xp.floor((x - self.lower_bound) / self.period)
        # Rounding can leave it just outside. `clip` would halve the gradient on a bound.
        wrapped = xp.where(wrapped < self.lower_bound, self.lower_bound, wrapped)
        return xp.where(wrapped > self.upper_bound, self.upper_bound, wrapped)

    def __call__(self, x: Any) -> Any:
        return (x >= self.lower_bound) & (x <= self.upper_bound)

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.broadcast_to(self.lower_bound + self.period / 2, jnp.shape(prototype))

    def tree_flatten(self) -> tuple:
        return (self.lower_bound, self.upper_bound), (("lower_bound", "upper_bound"), {})

    def __repr__(self) -> str:
        return f"periodic({self.lower_bound}, {self.upper_bound})"


def periodic(low: Any, high: Any) -> constraints.Constraint:
    """The constraint of an angle, a phase or a time of day, for `fit(support=...)`.

    `low` and `high` are the same point, so the learned density is smooth across them.
    `fit` reads NumPyro's `constraints.circular` as `periodic(-pi, pi)`.

    Examples:
        >>> hours = {"hour": np.random.default_rng(0).normal(23.0, 2.0, 500) % 24}
        >>> support = {"hour": cnf.periodic(0, 24)}
        >>> prior = cnf.fit(jax.random.key(0), hours, support=support, num_steps=1).distribution
        >>> bool(abs(prior.log_prob({"hour": 0.001}) - prior.log_prob({"hour": 23.999})) < 0.01)
        True
    """
    ends = np.asarray(low, float), np.asarray(high, float)
    if not np.all(np.isfinite(ends[1] - ends[0]) & (ends[0] < ends[1])):
        raise ValueError(
            f"`periodic` needs finite ends with `low` under `high`, but got {low} and {high}. "
            "For degrees, write `periodic(0, 360)`."
        )
    return Periodic(*ends)


def centred(x: Any, period: Any = 2 * math.pi) -> Any:
    """The same angle, within half a period of zero."""
    return x - period * namespace(x, period).round(x / period)


def angle_in_plane(x: Array, y: Array) -> tuple[Array, Array]:
    """The angle of `(x, y)` about `(-1, 0)`, and the term that stands for a log-determinant.

    No smooth bijection takes a line to a circle, so a sampler moves in a plane. The term is
    the log density of a log-normal radius with the Jacobian of polar coordinates. It
    integrates to 1, so the angle keeps its distribution and a model keeps its evidence.
    """
    log_radius = 0.5 * jnp.log((x + 1) ** 2 + y**2)
    log_normaliser = math.log(_LOG_RADIUS_SCALE * math.sqrt(2 * math.pi))
    term = -0.5 * (log_radius / _LOG_RADIUS_SCALE) ** 2 - log_normaliser - 2 * log_radius
    return jnp.arctan2(y, x + 1), term


class Wrap(VectorTransform):
    """From radians to an angle's own units and range, entry by entry."""

    domain = constraints.real
    data_fields = ("codomain",)

    def __init__(self, codomain: Periodic):
        self.codomain = codomain

    @property
    def _radian(self) -> Any:
        return self.codomain.period / (2 * math.pi)

    def __call__(self, x: Any) -> Array:
        return self.codomain.wrap(x * self._radian)

    def _inverse(self, y: Any) -> Array:
        return y / self._radian

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.broadcast_to(jnp.log(self._radian), jnp.shape(y))


class _FromPlane(Wrap):
    """What samplers and guides use: a last axis of two entries for each angle."""

    domain = constraints.real_vector

    def __call__(self, x: Any) -> Array:
        return super().__call__(angle_in_plane(x[..., 0], x[..., 1])[0])

    def _inverse(self, y: Any) -> Array:
        radians = super()._inverse(y)
        return jnp.stack([jnp.cos(radians) - 1, jnp.sin(radians)], -1)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return super().log_abs_det_jacobian(x, y) + angle_in_plane(x[..., 0], x[..., 1])[1]

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[:-1]

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape, 2)


@biject_to.register(Periodic)
def _biject_to_periodic(constraint: Periodic) -> Transform:
    return _FromPlane(constraint)
