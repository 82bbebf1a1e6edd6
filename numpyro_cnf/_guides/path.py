"""Draws from a flow that carry its path gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from numpyro_cnf._guides.flow import Flow, LogDensities
from numpyro_cnf._search.mixture import Points

# A solve is unresolved if the way back misses the start by this many of its mode's deviations.
_ROUND_TRIP = 0.3
_SHRINKAGE = 30.0


def path_draw(
    flow: Flow, z: Points, limit: float | None, possible: Callable | None = None
) -> tuple[Points, LogDensities]:
    """Push `z` through `flow`, and score the result with the weights held constant.

    This is the path gradient (Roeder et al. 2017). It vanishes at the optimum, and gives an
    optimiser no reward for solver error. A draw that the solver cannot carry there and back
    pulls the network towards a smoother one.

    Args:
        flow: A flow with weights.
        z: Draws from its mixture.
        limit: The longest gradient of one draw, per coordinate and in its mode's units. One that
            is not finite is dropped. `None` does neither, and so allows forward mode.
        possible: Whether the model has a density at each point. Where it has none, the flow
            follows its Gaussians: with nothing to follow, most of its mass could leave.
    """
    assert flow.weights is not None
    fixed, mixture = jax.lax.stop_gradient(flow), flow.mixture
    live = flow
    if limit is not None:
        weights, condition = jax.tree.map(_finite_gradient, (flow.weights, flow.condition))
        live = flow.replace(weights=weights, condition=condition)
    shift, scale = live.affine()
    u = shift + scale * live.carry(z, 0, with_log_det=False)[0]
    point, labels = jax.lax.stop_gradient(u), mixture.log_parts(z).argmax(-1)
    # This offset is zero. Gradients pass through it, in the units of each draw's mode.
    offset = mixture.stretch(labels, u - point, -1)

    def density(offset: Points) -> tuple[LogDensities, Points]:
        shift, scale = fixed.affine()
        back, log_det = fixed.carry((point + mixture.stretch(labels, offset) - shift) / scale, 1)
        return mixture.log_density(back) + log_det - fixed.log_volume(), back

    log_q, pullback, back = jax.vjp(density, jnp.zeros_like(z), has_aux=True)
    (score,) = pullback(jnp.ones_like(log_q))
    resolved = jnp.abs(mixture.stretch(labels, back - z, -1)).max(-1) < _ROUND_TRIP
    inside = jnp.ones_like(resolved)
    if possible is not None:
        inside = possible(mixture.whitening(point))
        towards_mode = mixture.stretch(labels, jnp.asarray(mixture.locs)[labels] - point, -1)
        score = score - jnp.where(inside[..., None], 0, towards_mode)
    if limit is None:
        log_q += jnp.sum(score * offset, -1)
    else:
        limits = jnp.where(resolved, limit * z.shape[-1] ** 0.5, 0.0)
        offset, log_q = _clip_gradient(offset, log_q, score, limits, inside)
    # This term is zero too, and its gradient shrinks the network.
    size = optax.tree.norm(flow.weights.field)
    shrinkage = jnp.where(resolved, 0, _SHRINKAGE) * (size - jax.lax.stop_gradient(size))
    return mixture.whitening(point + mixture.stretch(labels, offset)), log_q + shrinkage


@jax.custom_vjp
def _finite_gradient(array: Array) -> Array:
    return array


_finite_gradient.defvjp(lambda a: (a, None), lambda _, g: (jnp.where(jnp.isfinite(g), g, 0),))


@jax.custom_vjp
def _clip_gradient(
    offset: Array, log_q: Array, score: Array, limits: Array, inside: Array
) -> tuple[Array, Array]:
    return offset, log_q


def _clip_backward(residuals: tuple, cotangents: tuple) -> tuple:
    (score, limits, inside), (pull, weight) = residuals, cotangents
    total = jnp.where(inside[..., None], pull, 0) + weight[..., None] * score
    length = jnp.linalg.norm(total, axis=-1)
    # The cotangent of `log_q` is the draw's weight in the loss, so it sets the scale.
    allowed = limits * jnp.where(weight == 0, 1, jnp.abs(weight))
    factor = jnp.where(length > allowed, allowed / length, 1)
    clipped = jnp.where(jnp.isfinite(length)[..., None], total * factor[..., None], 0)
    return clipped, None, None, None, None


_clip_gradient.defvjp(lambda offset, log_q, *rest: ((offset, log_q), rest), _clip_backward)
