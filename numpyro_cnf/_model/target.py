"""A posterior as a log density on one unconstrained vector, with no NumPyro left in it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from numpyro_cnf._device import cells, power_of_two, widening
from numpyro_cnf._model.program import Program
from numpyro_cnf._model.rounding import RUNS, rounding_error

Rows = Float[np.ndarray, "rows dim"]
Values = Float[np.ndarray, " rows"]

# Numbers in a model's largest array, over the points that a CPU evaluates together.
_CELLS = 2**18
# The nanoseconds that one call from the host should last, to repay its overhead.
_CALL = 200_000
# Under this many nanoseconds, unwanted gradients cost less than compiling the values alone.
_SPARE_WORK = 3e8
# Under a cap, a block holds at most this share of it, since the rows that fill a block count too.
_BLOCK_SHARE = 1 / 2500
# The rounding steps by which two evaluations at the same point may differ.
_REPEATABILITY = 256
NO_GRADIENT = (
    "The model has no gradient, since it calls out of JAX. `fit_posterior` and `resample` need "
    "none. For anything else, give the callback a derivative with `jax.custom_vjp`."
)
GIVE_NAN = (
    "Make it give NaN there, which counts as zero density: for a diffrax solve, pass "
    "`throw=False`. Or narrow the prior to where the model works."
)


class Exhausted(Exception):
    """The evaluations that were asked for would pass the cap. None of them was made."""


@dataclasses.dataclass(eq=False)
class Tally:
    """The evaluations spent so far. It stays on the host, and compiled code never sees it."""

    count: int = 0
    limit: float = math.inf
    failures: list[str] | None = None
    """If there is a list, an error of the model goes into it, and ends the work as Ctrl-C does."""

    @property
    def left(self) -> float:
        """What may still be spent."""
        return self.limit - self.count

    def spend(self, count: int) -> None:
        """Count evaluations that are about to be made."""
        if count > self.left:
            raise Exhausted
        self.count += count


jax.tree_util.register_pytree_node(Tally, lambda _: ((), None), lambda *_: Tally())


class Target(eqx.Module):
    """The log joint density of a model, with the Jacobian of its constraints.

    The model's data are leaves. Where the model fails, the density is `-inf`. Methods on the
    host add to `tally`; code that calls `log_density` under `jit` adds its own count.
    """

    value: Program
    value_and_gradient: Program | None
    """`None` for a model whose callback has no derivative."""
    params: dict[str, Any]
    """The constrained values of the model's `numpyro.param` sites."""
    floor: Any
    """A log density up to this counts as `-inf`. See `find_density_floor`."""
    tally: Tally
    dim: int = eqx.field(static=True)
    cost: float = eqx.field(static=True)
    """The rough nanoseconds of one gradient, counted from its operations."""
    batch: int = eqx.field(static=True)
    """The most points to evaluate together."""
    block: int = eqx.field(static=True)
    """The points in one call from the host."""

    @classmethod
    def of(
        cls,
        log_density: Callable[[Array, dict], Array],
        dim: int,
        params: dict[str, Any],
        *,
        forward_mode: bool = False,
    ) -> "Target":
        """Trace `log_density(x, params)` and its gradient in `x`."""
        examples = jax.ShapeDtypeStruct((dim,), jnp.result_type(float)), params
        value = Program.trace(log_density, *examples)

        def forward(x: Array, params: dict) -> tuple[Array, Array]:
            return jax.jacfwd(lambda x: (log_density(x, params),) * 2, has_aux=True)(x)[::-1]

        try:
            gradient = forward if forward_mode else jax.value_and_grad(log_density)
            both = Program.trace(gradient, *examples)
        except ValueError as error:
            if "Reverse-mode" in str(error):
                error.add_note("To fit this model, pass `forward_mode_differentiation=True`.")
            if "callbacks do not support" not in str(error):
                raise
            both = None
        cost, largest = (both or value).cost()
        cost, most = max(cost, 1.0), 4096 * widening(4096 * largest, 16)
        batch = power_of_two(cells(_CELLS) / largest, 16 if largest < 2**20 else 1, most)
        block = power_of_two(_CALL / cost, min(64, batch), 256)
        # The rows that only fill a block cost a callback as much as any.
        block *= 1 if value.calls_back else widening(block * largest, 8)
        if not value.has_batches:
            batch = block = 1
        floor = np.asarray(-np.inf, examples[0].dtype)
        return cls(value, both, params, floor, Tally(), dim, cost, batch, block)

    def within(self, cap: int) -> "Target":
        """The same density, in blocks that waste little of a cap on its evaluations."""
        return dataclasses.replace(self, block=power_of_two(_BLOCK_SHARE * cap, 1, self.block))

    @property
    def has_gradient(self) -> bool:
        """Whether `evaluate` gives gradients."""
        return self.value_and_gradient is not None

    def with_params(self, params: dict[str, Any]) -> "Target":
        """The same model and tally, under other values of its parameters."""
        return dataclasses.replace(self, params=params)

    def with_floor(self, floor: float) -> "Target":
        """Return the same model and tally, with another `floor`."""
        return dataclasses.replace(self, floor=np.asarray(floor, self.floor.dtype))

    def through(self, locate: Callable[[Array], tuple[Array, Array]]) -> "Target":
        """The density in other coordinates. `locate` gives the vector and the log-determinant."""

        def log_density(y: Array, params: dict) -> Array:
            x, log_det = locate(y)
            return self.with_params(params).log_density(x) + log_det

        new = Target.of(log_density, self.dim, self.params)
        # A recursion or a large product in the map serves a whole batch at once.
        batch, block = max(new.batch, 64), max(new.block, 64)
        return dataclasses.replace(new, tally=self.tally, batch=batch, block=block)

    def log_density(self, x: Float[Array, " dim"]) -> Float[Array, ""]:
        """The log density at one point, for compiled code. Its gradient is never NaN."""
        return _log_density(self, x)

    def over_rows(self, function: Callable, rows: Any) -> Any:
        """Map `function` over the first axis of `rows`, `batch` at a time."""
        if self.batch == 1:  # A callback may refuse `vmap`.
            return jax.lax.map(function, rows)
        if len(jax.tree.leaves(rows)[0]) <= self.batch:
            return jax.vmap(function)(rows)
        return jax.lax.map(function, rows, batch_size=self.batch)

    def evaluate(self, x: Rows) -> tuple[Values, Rows]:
        """The log density and its gradient at each row.

        A gradient that failed is zero, and that of a model without gradients is NaN.
        """
        if not self.has_gradient:
            return self.log_densities(x), np.full(np.shape(x), np.nan)
        value, gradient, _ = self._in_blocks(_gradients, x)
        return value, gradient

    def lacks_gradient(self, x: Rows) -> np.ndarray:
        """Whether each row has a density but, in each coordinate, no finite gradient."""
        return self._in_blocks(_gradients, x)[2] > 0

    def log_densities(self, x: Rows) -> Values:
        """The log density at each row."""
        is_little = self.has_gradient and len(x) * self.cost < _SPARE_WORK
        return self._in_blocks(
            _gradients if is_little and not self.value.calls_back else _values, x
        )[0]

    def rounding(self, x: Rows) -> Values:
        """A generous estimate of the log density's rounding error at each row, in nats."""
        self.tally.spend(RUNS * len(x))
        return rounding_error(self.value, x, self.params)

    def _in_blocks(self, function: Callable, x: Rows) -> list[np.ndarray]:
        size = self.block
        self.tally.spend(len(x) + -len(x) % size)
        try:
            with np.errstate(over="ignore"):
                parts = in_blocks(lambda block: function(self, block), [np.asarray(x, float)], size)
            return [part.astype(float) for part in parts]
        except (RuntimeError, ValueError) as error:
            if "KeyboardInterrupt" in str(error):  # It came inside a callback.
                raise KeyboardInterrupt from None
            if "callback" not in str(error).lower() and "Equinox" not in type(error).__name__:
                raise
            if self.tally.failures is not None:
                self.tally.failures.append(str(error).strip().splitlines()[-1])
                raise KeyboardInterrupt from error
            raise ValueError(
                f"The model raised an error at a point that its prior allows. {GIVE_NAN}"
            ) from error


def measure_change(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return how far each value moved, in units of what two equal evaluations may differ by.

    They need not be bitwise equal: a GPU's scatter-add sums in an arbitrary order.
    """
    noise = _REPEATABILITY * jnp.finfo(jnp.result_type(float)).eps
    before, after = np.asarray(before, float) / 2, np.asarray(after, float) / 2
    return np.abs(after - before) / (noise * (1 + np.minimum(np.abs(before), np.abs(after))))


def on_device(tree: Any) -> Any:
    """The floating-point arrays of `tree` as JAX's, in its default precision."""

    def place(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.floating) and leaf.dtype.kind == "f":
            return jax.device_put(np.asarray(leaf, jnp.result_type(float)))
        return leaf

    return jax.tree.map(place, tree)


def in_blocks(function: Callable, arrays: Sequence[Any], size: int) -> Any:
    """Apply `function` to blocks of `size` rows of the arrays, so that it compiles once."""
    count, precision = len(arrays[0]), jnp.result_type(float)
    arrays = [np.asarray(a, precision if a.dtype.kind == "f" else None) for a in arrays]
    index = np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)
    try:
        parts = [function(*(a[block] for a in arrays)) for block in index]
    except ValueError as error:  # JAX wraps a Ctrl-C that comes as it compares static fields.
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None
        raise
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[:count], *parts)


def _finite(target: Target, value: Array) -> Array:
    return jnp.where(jnp.isfinite(value) & (value > target.floor), value, -jnp.inf)


def _with_gradient(target: Target, x: Array) -> tuple[Array, Array, Array]:
    if target.value_and_gradient is None:
        raise ValueError(NO_GRADIENT)
    value, gradient = target.value_and_gradient(x, target.params)
    value = _finite(target, value)
    inside, defined = jnp.isfinite(value), jnp.isfinite(gradient)
    return value, jnp.where(inside & defined, gradient, 0), inside & ~defined


@jax.custom_vjp
def _log_density(target: Target, x: Array) -> Array:
    return _finite(target, target.value(x, target.params))


_log_density.defvjp(
    lambda target, x: _with_gradient(target, x)[:2], lambda gradient, g: (None, g * gradient)
)


@jax.jit
def _values(target: Target, x: Array) -> tuple[Array]:
    return (target.over_rows(target.log_density, x),)


@jax.jit
def _gradients(target: Target, x: Array) -> tuple[Array, Array, Array]:
    return target.over_rows(lambda x: _with_gradient(target, x), x)
