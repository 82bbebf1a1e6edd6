"""Fit a flow's log density, and its gradient, to known ones. Priors and posteriors share this.

The loss of a point is `sqrt(1 + error**2)`, for its value and again for its gradient. The second
term needs a second derivative, along each point's own error alone. A difference gives that, so one
first derivative is compiled and run three times: at the points, and to either side.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from numpyro_cnf._ode.steps import UnevenSteps

# Each update moves the steps' edges by up to this share of a step. Solver error is then noise in
# the loss, which training lowers and cannot exploit.
_JITTER = 0.3
_SCORE_WEIGHT = 3.0
# The half-width of a difference, in units of the local scale that a point's gradient suggests.
_HALF_WIDTH = 0.1


class Pulls(NamedTuple):
    """Where to evaluate the flow to either side, and the loss's derivative in the results."""

    offset: Array
    value: Array
    slope: Array
    reported: Array

    @classmethod
    def of(
        cls, weights: Array, value: Array, score: Array, known: Array, reported: Array
    ) -> "Pulls":
        """From the loss's derivative in each value, and the gradients. `known` may hold NaN."""
        # In a funnel's neck the gradients are long, and would drown those of the other points.
        scale = jnp.sqrt(1 + jnp.mean(known**2, 1, keepdims=True))
        miss = (score - known) / scale
        usable = jnp.isfinite(miss).all(1, keepdims=True)
        miss, scale = jnp.where(usable, miss, 0), jnp.where(usable, scale, 1)
        length = jnp.linalg.norm(miss, axis=1)
        offset = _HALF_WIDTH * miss / (scale * (length[:, None] + 1e-9))
        slope = _SCORE_WEIGHT * weights * robust_slope(length) / (2 * _HALF_WIDTH)
        return cls(offset, weights * value / 2, slope, reported)


def robust_slope(error: Array) -> Array:
    """The derivative of the loss of one error."""
    return error / jnp.sqrt(1 + error**2)


def jittered(uniform: Array) -> UnevenSteps:
    """One step more than there are `uniform` numbers, which move the steps' edges."""
    count = len(uniform) + 1
    inner = (jnp.arange(1, count) + _JITTER * (2 * uniform - 1)) / count
    return UnevenSteps(jnp.concatenate([jnp.zeros(1), inner, jnp.ones(1)]))


def regress(
    log_q: Callable[[Any, Array], Array],
    params: Any,
    pulls_of: Callable[[Array, Array], Pulls],
    points: Array,
) -> tuple[Array, Array]:
    """A stand-in with the loss's gradient in `params`, and what is reported.

    Args:
        log_q: From the weights and an offset of each of the `points`, to the flow's log densities.
        pulls_of: From those and their gradients, with no offset.
    """
    fixed, zeros = jax.lax.stop_gradient(params), jnp.zeros_like(points[:, 0])

    def one_pass(pulls: Pulls, side: Array) -> tuple[Pulls, Any]:
        values, pullback = jax.vjp(log_q, fixed, side * pulls.offset)
        gradient, score = pullback(pulls.value + side * pulls.slope)
        new = pulls_of(values, score)
        return jax.tree.map(lambda a, b: jnp.where(side == 0, a, b), new, pulls), gradient

    first = Pulls(jnp.zeros_like(points), zeros + 1, zeros, jnp.zeros(()))
    pulls, gradients = jax.lax.scan(one_pass, first, jnp.array([0.0, 1.0, -1.0]))
    return optax.tree.vdot(params, jax.tree.map(lambda g: g[1] + g[2], gradients)), pulls.reported
