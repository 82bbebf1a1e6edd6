"""One continuous flow as a NumPyro transform."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_cnf import _checks
from numpyro_cnf._distributions import stack
from numpyro_cnf._distributions.base import ConditionedTransform, as_float
from numpyro_cnf._distributions.coverage import Coverage, noted
from numpyro_cnf._distributions.split import SplitField
from numpyro_cnf._ode.cells import Cells
from numpyro_cnf._ode.network import NetworkField
from numpyro_cnf._ode.region import Region
from numpyro_cnf._ode.solve import solve
from numpyro_cnf._ode.steps import AdaptiveSteps, FixedSteps, Steps

NOISES = ("rademacher", "gaussian")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Probes:
    """A recipe for the probes of Hutchinson's estimator: `count` fresh ones for each point."""

    key: Array
    count: int = dataclasses.field(metadata={"static": True})
    noise: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def checked(cls, key: Array, count: int, noise: str) -> "Probes":
        """Build the recipe from a user's arguments."""
        _checks.choice("noise", noise, NOISES)
        return cls(_checks.random_key(key), _checks.count("probes", count), noise)

    def fold_in(self, index: Any) -> "Probes":
        """An independent recipe."""
        return dataclasses.replace(self, key=jax.random.fold_in(self.key, index))

    def draw(self, x: Array) -> Array:
        """Probes of shape `(rows, count, dim)` for `x` of shape `(rows, dim)`."""
        sampler = jax.random.rademacher if self.noise == "rademacher" else jax.random.normal
        return sampler(self.key, (len(x), self.count, x.shape[1]), x.dtype)


class CNFTransform(ConditionedTransform):
    """The map from `x(t0)` to `x(t1)` along `dx/dt = field(t, x, condition)`.

    It acts on the last axis of its input. A point whose solve fails becomes NaN.

    Args:
        field: Any callable or Equinox module that gives the velocity of one point.
        steps: `AdaptiveSteps` or `FixedSteps`.
        t0: The time at the base.
        t1: The time at the output. It may be less than `t0`.
        condition: An array of shape `(..., length)`, whose leading axes are batch axes.

    Examples:
        >>> double = cnf.CNFTransform(lambda t, x, condition: jnp.log(2.0) * x)
        >>> [round(v, 3) for v in double(jnp.array([1.0, 2.0])).tolist()]
        [2.0, 4.0]
    """

    data_fields = ("split", "steps", "condition", "encoder", "region", "coverage", "_marker")
    static_fields = ("t0", "t1", "calibrated")

    region: Region | Cells | None = None
    """Where `field` acts, for a fitted block. Elsewhere the block is the identity."""
    coverage: Coverage | None = None
    """What `fit` recorded of the rows that these weights were learned from."""
    calibrated: bool = False
    """Whether `fit` chose `steps` for these very weights, which must then not be trained."""

    def __init__(
        self,
        field: Callable,
        *,
        steps: Steps = AdaptiveSteps(),
        t0: float = 0.0,
        t1: float = 1.0,
        condition: Any = None,
    ):
        if not callable(field):
            raise TypeError(f"`field` must be a callable `field(t, x, condition)`, got {field!r}.")
        self.t0, self.t1 = float(t0), float(t1)
        if not math.isfinite(self.t1 - self.t0):
            raise ValueError(f"`t0` and `t1` must be finite, but got {t0} and {t1}.")
        self.split, self.steps = SplitField(field), _checked_steps(steps)
        self.encoder, self._marker = None, stack.marker()
        self.condition = self.given(condition).condition

    @property
    def field(self) -> Callable:
        """The field, with its current weights."""
        return self.split.join()

    @property
    def condition_dim(self) -> int | None:
        field = self.field
        return field.condition_dim if isinstance(field, NetworkField) else None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The axes of a stack of transforms, followed by the condition's."""
        return super().batch_shape or self.stack_shape

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The axes that `vmap` or `scan` added to every array."""
        return jnp.shape(self._marker)

    @property
    def inv(self) -> Self:
        """The same flow, run from `t1` to `t0`."""
        return self.with_fields(t0=self.t1, t1=self.t0)

    def with_steps(self, steps: Steps) -> Self:
        """The same transform under another step policy."""
        steps, shape = _checked_steps(steps), self.stack_shape
        if shape:
            steps = jax.tree.map(lambda a: jnp.broadcast_to(a, shape + a.shape), steps)
        return self.with_fields(steps=steps, calibrated=False)

    def with_stack_marker(self, marker: Any) -> Self:
        """Return a copy whose arrays are read as a stack with the shape of `marker`."""
        return self.with_fields(_marker=marker)

    def given(self, condition: Any) -> Self:
        given = functools.partial(ConditionedTransform.given, condition=condition)
        return stack.map_members(given, self, self.stack_shape)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        field = self.field
        if isinstance(field, NetworkField) and tuple(shape[-1:]) != (field.dim,):
            raise ValueError(
                f"{field!r} moves values of shape (..., {field.dim}), but got {tuple(shape)}."
            )
        return super().forward_shape(shape)

    def __call__(self, x: Any) -> Array:
        y = self.solve(x, with_log_det=False)[0]
        noted(self, y)
        return y

    def _inverse(self, y: Any) -> Array:
        return self.inv(y)

    def call_with_intermediates(self, x: Any) -> tuple[Array, Array]:
        """The image of `x` and the log-determinant there, from one solve."""
        return self.solve(x)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        """The log-determinant of the map's Jacobian at `x`."""
        return self.solve(x)[1] if intermediates is None else intermediates

    def trajectory(self, x: Any, ts: Any) -> Array:
        """The states at the times `ts` of points that are at `x` at time `t0`.

        The result has shape `(len(ts), *x.shape)`. Each time gets a solve of its own.
        """
        ts, x = as_float(ts), as_float(x)
        if ts.ndim != 1:
            raise ValueError(f"`ts` must be a vector of times, but has shape {ts.shape}.")
        self.forward_shape(x.shape)
        return _trajectory(self, x, ts)

    def solve(
        self, x: Any, probes: Probes | None = None, *, with_log_det: bool = True
    ) -> tuple[Array, Array]:
        """The image of `x`, and the log-determinant: exact, or estimated from `probes`."""
        x = as_float(x)
        self.forward_shape(x.shape)
        return _solve(self, x, None, probes, with_log_det)

    def __repr__(self) -> str:
        field = self.field
        name = getattr(field, "__name__", type(field).__name__)
        shown = repr(field) if isinstance(field, NetworkField) else name
        return f"CNFTransform({shown}, steps={self.steps!r}, t0={self.t0:g}, t1={self.t1:g})"


def _checked_steps(steps: Any) -> Steps:
    if not isinstance(steps, Steps):
        raise TypeError(f"`steps` must be `FixedSteps(n)` or `AdaptiveSteps()`, got {steps!r}.")
    return steps


@functools.partial(jax.jit, static_argnums=4)
def _solve(
    transform: CNFTransform, x: Array, end: Array | None, probes: Probes | None, with_log_det: bool
) -> tuple[Array, Array]:
    def one(member: CNFTransform, x: Array) -> tuple[Array, Array]:
        shape = member.forward_shape(x.shape)

        def rows(a: Array) -> Array:
            spread = jnp.broadcast_to(a, (*shape[:-1], a.shape[-1]))
            return spread.reshape(math.prod(shape[:-1]), a.shape[-1])

        x, condition = jax.tree.map(rows, (x, member.encoded_condition()))
        y, log_det = solve(
            (member.split.frozen() if member.calibrated else member.split).join(),
            member.region,
            member.steps,
            member.t0,
            member.t1 if end is None else end,
            x,
            condition,
            None if probes is None else probes.draw(x),
            with_log_det=with_log_det,
        )
        return y.reshape(shape), log_det.reshape(shape[:-1])

    members = transform.stack_shape
    own_ndim = len(transform.batch_shape) - len(members) + 1
    return stack.map_values(one, transform, members, x, own_ndim)


@jax.jit
def _trajectory(transform: CNFTransform, x: Array, ts: Array) -> Array:
    return jax.lax.map(lambda t: _solve(transform, x, t, None, False)[0], ts)


def is_block(node: Any) -> bool:
    """Whether a pytree node is a `CNFTransform`."""
    return isinstance(node, CNFTransform)


def blocks_of(tree: Any) -> list[CNFTransform]:
    """Every `CNFTransform` in a pytree, in order."""
    return list(filter(is_block, jax.tree.leaves(tree, is_leaf=is_block)))


def map_blocks(function: Callable[[CNFTransform], CNFTransform], tree: Any) -> Any:
    """Replace every `CNFTransform` in a pytree."""
    return jax.tree.map(lambda n: function(n) if is_block(n) else n, tree, is_leaf=is_block)


def double_steps(tree: Any, extra: int = 0) -> Any:
    """Give each block with fixed steps twice as many, and `extra` more."""

    def double(block: CNFTransform) -> CNFTransform:
        if not isinstance(block.steps, FixedSteps):
            return block
        return block.with_fields(
            steps=dataclasses.replace(block.steps, n=2 * block.steps.n + extra)
        )

    return map_blocks(double, tree)
