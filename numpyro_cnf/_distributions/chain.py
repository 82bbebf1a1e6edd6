"""Carry values and log-determinants through a list of transforms, one solve per block."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import AffineTransform, Transform

from numpyro_cnf._distributions.bounds import DataBounds
from numpyro_cnf._distributions.support import flatten, is_real
from numpyro_cnf._distributions.transform import CNFTransform, Probes


def push(
    transforms: Iterable[Transform], x: Array, event_dim: int, probes: Probes | None = None
) -> tuple[Array, Any]:
    """The image of `x`, which has `event_dim` event axes, and the log-determinant there."""
    total: Any = 0.0
    for index, part in enumerate(flatten(transforms)):
        if isinstance(part, CNFTransform):
            y, log_det = part.solve(x, probes and probes.fold_in(index))
        else:
            y, intermediates = part.call_with_intermediates(x)
            log_det = _log_det(part, x, y, intermediates)
        total = total + _sum_last(log_det, event_dim - part.domain.event_dim)
        event_dim += part.codomain.event_dim - part.domain.event_dim
        x = y
    return x, total


def pull(
    base: Distribution,
    transforms: Iterable[Transform],
    y: Array,
    event_dim: int,
    probes: Probes | None = None,
) -> tuple[Array, Array]:
    """The log density at `y`, and whether `y` lies in the support.

    A point outside is swapped for one inside at each stage, so that its `-inf` puts no NaN
    into the gradients of other points.
    """
    event_axes = tuple(range(-event_dim, 0))
    missing, inside = jnp.isnan(y).any(event_axes), ~jnp.isinf(y).any(event_axes)
    y = jnp.where(jnp.isfinite(y), y, 0)
    total: Any = 0.0
    failed = missing

    def restrict(value: Array, valid: Array, fallback: Any) -> Array:
        nonlocal inside
        valid = valid.all(tuple(range(-(valid.ndim - value.ndim + event_dim), 0)))
        inside = inside & valid
        return jnp.where(jnp.expand_dims(valid, tuple(range(-event_dim, 0))), value, fallback)

    def within(value: Array, support: constraints.Constraint) -> Array:
        if is_real(support):
            return value
        return restrict(value, jnp.asarray(support(value)), support.feasible_like(value))

    for index, part in reversed(list(enumerate(flatten(transforms)))):
        extra_dims = event_dim - part.codomain.event_dim
        if isinstance(part, CNFTransform):
            x, inverse_log_det = part.inv.solve(y, probes and probes.fold_in(index))
            log_det = -inverse_log_det
            failed = failed | jnp.isnan(_sum_last(log_det, extra_dims))
            x = jnp.where(jnp.isnan(x), 0, x)
        else:
            y = part.scored_at(y) if isinstance(part, DataBounds) else y
            # An affine map's codomain is a guess when its sign is traced; the stage before
            # it makes the same check.
            if not isinstance(part, AffineTransform) and not is_real(part.codomain):
                y = within(y, part.codomain)
                # A closed bound is the image of infinity.
                x = part.inv(y)
                finite = ~jnp.isinf(x).any(tuple(range(-part.domain.event_dim, 0)))
                finite = jnp.expand_dims(finite, tuple(range(-part.codomain.event_dim, 0)))
                y = restrict(y, finite, part.codomain.feasible_like(y))
            x = part.inv(y)
            log_det = _log_det(part, x, y, None)
        total = total - _sum_last(log_det, extra_dims)
        event_dim, y = part.domain.event_dim + extra_dims, x
    log_prob = total + base.log_prob(within(y, base.support))
    log_prob = jnp.where(inside, jnp.where(failed, jnp.nan, log_prob), -jnp.inf)
    return jnp.where(missing, jnp.nan, log_prob), inside | missing


def _log_det(part: Transform, x: Array, y: Array, intermediates: Any) -> Array:
    # Some stock transforms shape their log-determinant after `x` alone.
    batch = y.shape[: y.ndim - part.codomain.event_dim]
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, batch + (1,) * part.domain.event_dim))
    return part.log_abs_det_jacobian(x, y, intermediates)


def _sum_last(value: Any, count: int) -> Array:
    return jnp.sum(value, tuple(range(-count, 0)))
