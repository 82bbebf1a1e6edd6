"""Supports that NumPyro lacks or resolves poorly: open boxes, spheres, simplexes, zero sums."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, ZeroSumTransform, biject_to

from numpyro_cnf._distributions.base import VectorTransform


class Box(constraints.Constraint):
    """Bounds for each entry, any of which may be infinite.

    Its bijection is the identity, except within a few times `softness` of a bound.
    """

    def __init__(self, lower_bound: Any, upper_bound: Any, softness: Any):
        self.lower_bound, self.upper_bound, self.softness = lower_bound, upper_bound, softness

    def __call__(self, x: Any) -> Any:
        return (x >= self.lower_bound) & (x <= self.upper_bound)

    def feasible_like(self, prototype: Any) -> Array:
        nearest = jnp.clip(jnp.zeros(jnp.shape(prototype)), self.lower_bound, self.upper_bound)
        return _OntoBox(self)(nearest)

    def tree_flatten(self) -> tuple:
        names = "lower_bound", "upper_bound", "softness"
        return tuple(getattr(self, name) for name in names), (names, {})

    def __repr__(self) -> str:
        return f"Box({self.lower_bound}, {self.upper_bound})"


class _OntoBox(VectorTransform):
    """`x + s * softplus((low - x) / s) - s * softplus((x - high) / s)`, for the softness `s`."""

    domain = constraints.real
    data_fields = ("codomain",)

    def __init__(self, codomain: Box):
        self.codomain = codomain

    def _depths(self, x: Any) -> tuple[Array, Array]:
        """How far `x` is inside each bound, in units of the softness."""
        box = jax.lax.stop_gradient(self.codomain)
        return (x - box.lower_bound) / box.softness, (box.upper_bound - x) / box.softness

    def __call__(self, x: Any) -> Array:
        box, (low, high) = self.codomain, self._depths(x)
        # Starting from the nearest point of the box keeps the precision next to a bound.
        nearest = jnp.where(low < 0, box.lower_bound, jnp.where(high < 0, box.upper_bound, x))
        up, down = (jax.nn.softplus(jnp.where(d < 0, d, -d)) for d in (low, high))
        return nearest + box.softness * (up - down)

    def _inverse(self, y: Any) -> Array:
        low, high = (jnp.log(-jnp.expm1(-depth)) for depth in self._depths(y))
        return y + self.codomain.softness * (low - high)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        box, (low, high) = self.codomain, self._depths(x)
        width = jax.lax.stop_gradient((box.upper_bound - box.lower_bound) / box.softness)
        return jax.nn.log_sigmoid(low) + jax.nn.log_sigmoid(high) + jnp.log(-jnp.expm1(-width))


class Sphere(constraints.Constraint):
    """Unit vectors, with the direction `centre` about which to flatten them."""

    event_dim = 1

    def __init__(self, centre: Any):
        self.centre = centre

    def __call__(self, x: Any) -> Any:
        return constraints.sphere(x)

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.broadcast_to(self.centre, jnp.shape(prototype))

    def tree_flatten(self) -> tuple:
        return (self.centre,), (("centre",), {})

    def __repr__(self) -> str:
        return "Sphere()"


class _OntoSphere(VectorTransform):
    """Takes the radius `r` to the angle `pi * tanh(r)` from the centre, and keeps the direction.

    It reaches all but the point opposite the centre. Densities are per unit of surface.
    """

    data_fields = ("codomain",)

    def __init__(self, codomain: Sphere):
        self.codomain = codomain

    def _mirrored(self, y: Array) -> Array:
        """Swap the centre with the last axis, by the better conditioned of two reflections."""
        centre = jnp.asarray(self.codomain.centre)
        sign = jnp.where(centre[..., -1:] < 0, -1, 1)
        normal = centre + sign * jnp.eye(centre.shape[-1])[-1]
        along = (y * normal).sum(-1, keepdims=True) / (normal**2).sum(-1, keepdims=True)
        return sign * (2 * along * normal - y)

    def __call__(self, x: Any) -> Array:
        radius = _length(x)
        angle = math.pi * jnp.tanh(radius)
        return self._mirrored(jnp.concatenate([x * jnp.sin(angle) / radius, jnp.cos(angle)], -1))

    def _inverse(self, y: Any) -> Array:
        across, height = jnp.split(self._mirrored(y), [y.shape[-1] - 1], -1)
        sine = _length(across)
        return across / sine * jnp.arctanh(jnp.arctan2(sine, height) / math.pi)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        radius = _length(x)[..., 0]
        outward = math.log(4 * math.pi) - 2 * jnp.logaddexp(radius, -radius)
        # The sine is taken from the nearer pole, where the angle is known precisely.
        share = jnp.minimum(jnp.tanh(radius), 2 * jax.nn.sigmoid(-2 * radius))
        return outward + (x.shape[-1] - 1) * jnp.log(jnp.sin(math.pi * share) / radius)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] - 1)


class StickBreaking(VectorTransform):
    """Stick breaking in logarithms. NumPyro's own loses any share under the rounding of 1."""

    codomain = constraints.simplex

    def __call__(self, x: Any) -> Array:
        zero = jnp.zeros_like(x, shape=(*x.shape[:-1], 1))
        left = jnp.concatenate([zero, jnp.cumsum(jax.nn.log_sigmoid(-x), -1)], -1)
        shares = jax.nn.softmax(left + jnp.concatenate([jax.nn.log_sigmoid(x), zero], -1))
        return jnp.maximum(shares, jnp.finfo(shares.dtype).tiny)

    def _inverse(self, y: Any) -> Array:
        rest = jnp.cumsum(y[..., :0:-1], -1)[..., ::-1]
        return jnp.log(y[..., :-1]) - jnp.log(rest)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.log(y).sum(-1)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] - 1)


class ZeroSum(constraints.zero_sum):
    """Sums of zero up to rounding. NumPyro 0.21's own check ignores the size of the entries."""

    def __call__(self, x: Any) -> Array:
        axes = tuple(range(-self.event_dim, 0))
        slack = 10 * jnp.finfo(jnp.result_type(x, float)).eps * jnp.abs(x).max(axes, keepdims=True)
        checks = [jnp.abs(x.mean(axis, keepdims=True)) <= slack for axis in axes]
        return jnp.stack([check.all(axes) for check in checks]).all(0)

    def __repr__(self) -> str:
        return "ZeroSum()"


def _length(x: Array) -> Array:
    return jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-24)


@biject_to.register(Box)
def _biject_to_box(box: Box) -> Transform:
    return _OntoBox(box)


@biject_to.register(Sphere)
def _biject_to_sphere(sphere: Sphere) -> Transform:
    return _OntoSphere(sphere)


@biject_to.register(ZeroSum)
def _biject_to_zero_sum(constraint: ZeroSum) -> Transform:
    return ZeroSumTransform(constraint.event_dim)
