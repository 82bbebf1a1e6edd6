"""Fit every group's Gaussians at one value of the globals, by damped natural-gradient steps.

One evaluation of the model serves all the groups, and each accepts or refuses its own step. The
ELBO that results is a function of the globals alone, and it has no funnel. At the optimum its
gradient is the mean of the model's own, by the envelope theorem.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from numpyro_cnf._model.groups import Groups
from numpyro_cnf._model.split import Globals
from numpyro_cnf._structure.mixtures import (
    LEAST_LOGIT,
    Mixtures,
    Table,
    cholesky,
    resolution,
    substitute,
    times,
    transposed,
)

_MOST_STEPS = 60
# However loose the tolerance for all the groups, no one of them may have this many nats to gain.
_MOST_GAIN = 0.02
# The nats that one component may lose in a step. A light one could else leave its mode unnoticed.
_MOST_LOSS = 1.0
# One step may widen a Gaussian by the root of the inverse of this.
_LEAST_PRECISION = 1 / 16


class Settled(NamedTuple):
    """The fitted parameters, whose last row and `rest` add up to the ELBO."""

    table: Table
    rest: Float[Any, ""]
    gradient: Globals
    evaluations: Int[Any, ""]


class _Fit(NamedTuple):
    """Each array has the groups on its last axis. Derivatives are in each Gaussian's units."""

    mixtures: Mixtures
    elbos: Array
    """Each component's ELBO for its share of the density."""
    slopes: Array
    curvatures: Array


@functools.cache
def sigma_points(width: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights with a standard normal's first three moments and its radius's fourth."""
    if width == 1:  # More points cost little here, and see more of a skewed or flat-topped shape.
        nodes, weights = np.polynomial.hermite_e.hermegauss(5)
        return nodes[:, None], weights / weights.sum()
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((width, width)))[0]
    points = np.sqrt(width + 2) * np.r_[np.zeros((1, width)), axes, -axes]
    return points, np.r_[2, np.full(2 * width, 0.5)] / (width + 2)


def settle(groups: Groups, theta: Globals, table: Table, tolerance: Array) -> Settled:
    """Climb from `table` until all the groups together can gain less than `tolerance` nats."""
    start = Mixtures.from_table(table)

    def advance(state: tuple) -> tuple:
        best, rates, steps, _, is_close, *_ = state
        # The gradient in the globals needs every group at its best fit in the same evaluation.
        proposed = _stepped(best, jnp.where(is_close, 0, rates), steps > 0)
        trial, own, rest, gradient = _measured(groups, theta, proposed, best.mixtures)
        before, held = _levels(best), _levels(trial._replace(elbos=own))
        accepted = held >= before - 1e-6 * (1 + jnp.abs(before))
        is_idle = best.mixtures.logits <= LEAST_LOGIT
        accepted &= (is_idle | (own >= best.elbos - _MOST_LOSS)).all(0)
        accepted |= is_close | ~jnp.isfinite(before)
        best = jax.tree.map(lambda new, old: jnp.where(accepted, new, old), trial, best)
        improved = accepted & jnp.isfinite(held)
        rates = jnp.where(improved, jnp.minimum(2 * rates, 1), rates / 4)
        gains = rates * jnp.nan_to_num(_decrements(best), nan=1, posinf=1)
        is_close |= (gains.sum() < tolerance) & (gains.max() < _MOST_GAIN)
        is_close |= (steps >= _MOST_STEPS) | ~jnp.isfinite(rest)
        return best, rates, steps + 1, is_close & accepted.all(), is_close, rest, gradient

    blank = _Fit(start, jnp.full_like(start.logits, -jnp.inf), 0 * start.locs, 0 * start.roots)
    first = blank, jnp.ones(table.shape[-1]), 0, False, False, jnp.zeros(()), jnp.zeros_like(theta)
    best, _, steps, *_, rest, gradient = jax.lax.while_loop(lambda s: ~s[3], advance, first)
    is_resolved = resolution(best.mixtures.locs, best.mixtures.scales).min() > 1
    rest = jnp.where(is_resolved, rest, -jnp.inf)
    points = len(sigma_points(groups.split.width)[0]) * len(table)
    return Settled(best.mixtures.table(_levels(best)), rest, gradient, steps * points)


def _added(rows: Iterable[Array]) -> Array:
    """A sum that unrolls, which XLA runs faster than a reduction over a short first axis."""
    return functools.reduce(jnp.add, rows)


def _levels(fit: _Fit) -> Array:
    logits = fit.mixtures.logits
    levels = jnp.sum(jnp.exp(logits) * (fit.elbos - logits), 0)
    return jnp.where(jnp.isfinite(levels), levels, -jnp.inf)


def _identity(fit: _Fit) -> Array:
    return jnp.eye(fit.slopes.shape[1])[..., None]


def _decrements(fit: _Fit) -> Array:
    """What a full step would gain in each group, if the density were Gaussian."""
    lower = np.tri(fit.slopes.shape[1], dtype=bool)[..., None]
    misfits = jnp.where(lower, fit.curvatures - _identity(fit), 0)
    logits = fit.mixtures.logits
    squares = jnp.sum(fit.slopes**2, 1) + jnp.sum(misfits**2, (1, 2))
    squares += jnp.where(logits < -9, 0, fit.elbos - logits - _levels(fit)) ** 2
    return jnp.sum(jnp.exp(logits) * squares, 0) / 2


def _stepped(fit: _Fit, rates: Array, has_started: Array) -> Mixtures:
    locs, roots, logits = fit.mixtures
    order = range(locs.shape[1])
    factors = cholesky((1 - rates) * _identity(fit) + rates * fit.curvatures, _LEAST_PRECISION)
    narrowed = substitute(factors[:, None], roots, order)
    # A component in use stays so, however light, or its logit could not be regressed.
    weighed = logits + rates * (fit.elbos - logits - _levels(fit))
    moved = Mixtures(
        locs + times(narrowed, substitute(factors, rates * fit.slopes, order)),
        narrowed,
        jnp.where(logits < -100, logits, jnp.maximum(weighed, 2 * LEAST_LOGIT)),
    )
    # A Gaussian that reaches where the model fails draws in.
    smaller = Mixtures(locs, roots * jnp.where(has_started, 0.2, 1), logits)
    usable = jnp.isfinite(moved.locs).all((0, 1)) & jnp.isfinite(_levels(fit))
    return jax.tree.map(lambda a, b: jnp.where(usable, a, b), moved, smaller).tidied()


def _measured(
    groups: Groups, theta: Globals, mixtures: Mixtures, previous: Mixtures
) -> tuple[_Fit, Array, Array, Globals]:
    """The fit, its ELBOs under the `previous` shares, the rest, and the gradient in `theta`.

    Each component is fitted to its share of the density, as in the EM algorithm. A step is sure
    to gain only while those shares are held.
    """
    points, masses = (jnp.asarray(a, float) for a in sigma_points(groups.split.width))
    noise = points[:, None, :, None]
    u = mixtures.place(noise)
    weights = jnp.maximum(jnp.exp(mixtures.logits), 1e-15)

    def mean(array: Array) -> Array:
        return _added(mass * row for mass, row in zip(masses, array, strict=True))

    def own_shares(u: Array, mixtures: Mixtures) -> Array:
        return jnp.stack([mixtures.log_shares(u[:, c])[:, c] for c in range(u.shape[1])], 1)

    def total(theta: Globals, u: Array) -> tuple[Array, tuple[Array, Array]]:
        each, rest = jax.vmap(groups, (None, 0))(theta, u.reshape(-1, *u.shape[2:]))
        each = mean(each.reshape(len(u), *weights.shape))
        return jnp.sum(weights * each) + rest[0], (each, rest[0])

    (gradient, pulls), (means, rest) = jax.grad(total, (0, 1), has_aux=True)(theta, u)
    pulls /= weights[:, None]
    shares, pullback = jax.vjp(lambda u: mean(own_shares(u, mixtures)), u)
    pulls = times(transposed(mixtures.roots), pulls + pullback(jnp.ones_like(shares))[0])
    # The Gaussians are read at the rounded points, as the model is, so the two errors cancel.
    # They would be alike in every group, and add up to false modes in a funnel's neck.
    rounded = mixtures.standardise(u)
    pulls += masses[:, None, None, None] * (rounded - noise)
    curvatures = -_added(noise[..., None, :] * pulls[:, :, None])
    elbos = means + mixtures.log_dets + mean(jnp.sum(rounded**2 + math.log(2 * math.pi), 2)) / 2
    fit = _Fit(mixtures, elbos + shares, _added(pulls), curvatures)
    return fit, elbos + mean(own_shares(u, previous)), rest, gradient
