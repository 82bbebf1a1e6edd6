"""The two Metropolis moves that `FlowHMC` and tempering share, on a batch of particles.

Both leave `q(x)**(1 - beta) * p(x)**beta` invariant, where `q` is a flow and `p` the posterior.
For `FlowHMC`, `beta` is 1.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._mcmc.proposal import propose, score
from numpyro_cnf._model.target import Target
from numpyro_cnf._search.mixture import Mixture


def blackjax() -> Any:
    """The library, on first use: importing it starts JAX's backend, which users may yet set up."""
    with jax.core.eval_context():
        importlib.import_module("blackjax.adaptation.step_size")
        importlib.import_module("blackjax.smc.resampling")
        return importlib.import_module("blackjax")


class Particles(NamedTuple):
    """Points, with what the moves know about each."""

    x: Float[Any, "particles dim"]
    log_p: Float[Any, " particles"]
    log_q: Float[Any, " particles"]
    trusted: Bool[Any, " particles"]
    """Whether the solve behind `log_q` was accurate."""


class LocalMove(NamedTuple):
    """The tuning of `hmc_step`."""

    metric: Whitening
    """One map for each of the flow's modes, from `estimate_metric`."""
    step_size: Any
    num_leapfrog: Any


def jump(
    keys: Array, particles: Particles, target: Target, flow: Flow, beta: Any = 1.0
) -> tuple[Particles, Array]:
    """An independence move to a draw from the flow, and its acceptance probability."""
    draw_keys, accept_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
    x, log_q, trusted = propose(flow, draw_keys)
    new = Particles(x, target.over_rows(target.log_density, x), log_q, trusted)
    log_ratio = beta * ((new.log_p - particles.log_p) - (new.log_q - particles.log_q))
    log_ratio = jnp.where(trusted & particles.trusted, log_ratio, -jnp.inf)
    return metropolis(accept_keys, particles, new, log_ratio)


def hmc_step(
    keys: Array, particles: Particles, target: Target, flow: Flow, tuning: LocalMove
) -> tuple[Particles, Array, Array]:
    """A Hamiltonian move on `p`, its acceptance probability, and whether it diverged.

    It needs no solve, and leaves the flow's density unknown.
    """
    move_keys, accept_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
    x, log_p, log_ratio, accepted, diverged = target.over_rows(
        lambda row: _in_a_mode(row[0], row[1], target.log_density, flow.mixture, tuning),
        (move_keys, particles.x),
    )
    new = particles._replace(x=x, log_p=log_p)
    return unscored(metropolis(accept_keys, particles, new, log_ratio)[0]), accepted, diverged


def unscored(particles: Particles) -> Particles:
    """The particles without the flow's density. No jump can start from them."""
    return particles._replace(
        log_q=jnp.full_like(particles.log_p, jnp.nan), trusted=jnp.zeros_like(particles.log_p, bool)
    )


def tempered_hmc_step(
    keys: Array, particles: Particles, target: Target, flow: Flow, tuning: LocalMove, beta: Any
) -> tuple[Particles, Array, Array]:
    """`hmc_step` at any temperature, with the flow's density at its end.

    A network's gradient would cost a solve per leapfrog step, so its trajectory follows `p` alone.
    A second acceptance test corrects for that (Christen and Fox 2005).
    """
    mixture = flow.mixture

    def guiding(x: Array) -> Array:
        log_p = target.log_density(x)
        if flow.weights is not None:
            return log_p
        return beta * log_p + (1 - beta) * mixture.log_density(mixture.whitening.inv(x))

    def one(row: tuple[Array, Array]) -> tuple[Array, ...]:
        end, guided, *rest = _in_a_mode(row[0], row[1], guiding, mixture, tuning)
        return end, target.log_density(end) if flow.weights is None else guided, *rest

    move_keys, accept_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
    x, log_p, log_ratio, accepted, diverged = target.over_rows(one, (move_keys, particles.x))
    new = Particles(x, log_p, *score(flow, x))
    if flow.weights is not None:
        gain = (new.log_q - particles.log_q) - (new.log_p - particles.log_p)
        log_ratio += jnp.where(beta < 1, (1 - beta) * gain, 0)
    return metropolis(accept_keys, particles, new, log_ratio)[0], accepted, diverged


def _in_a_mode(
    key: Array, x: Array, log_density: Callable, mixture: Mixture, tuning: LocalMove
) -> tuple[Array, ...]:
    """A `trajectory` under the metric of a mode, which is drawn by the point's affinity to it.

    Its third result is the log ratio with which a second test corrects for that draw.
    """

    def log_shares(x: Array) -> Array:
        return mixture.log_affinities(mixture.whitening.inv(x))

    label_key, key = jax.random.split(key)
    label: Any = jax.random.categorical(label_key, log_shares(x)) if len(mixture) > 1 else 0
    metric = jax.tree.map(lambda a: a[label], tuning.metric)
    end, value, accepted, diverged = trajectory(
        key, log_density, x, lambda z: metric.scale * metric.spread(z), tuning
    )
    change = log_shares(end)[label] - log_shares(x)[label] if len(mixture) > 1 else 0 * accepted
    return end, value, change, accepted, diverged


def trajectory(
    key: Array, log_density: Callable, x: Array, spread: Callable, tuning: LocalMove
) -> tuple[Array, Array, Array, Array]:
    """One chain's Hamiltonian move, in units that the linear `spread` takes to those of `x`.

    It gives the new point, its log density, the acceptance probability and whether it diverged.
    """
    hmc, (size_key, key) = blackjax().hmc, jax.random.split(key)

    def shifted(offset: Array) -> Array:
        return log_density(x + spread(offset))

    # Random step sizes break periodic orbits, and the smallest get into narrow necks.
    size = tuning.step_size * 1.4 * jnp.exp(-0.5 * jax.random.normal(size_key) ** 2)
    state = hmc.init(jnp.zeros_like(x), shifted)
    state, info = hmc.build_kernel()(
        key, state, shifted, size, jnp.ones_like(x), tuning.num_leapfrog
    )
    return x + spread(state.position), state.logdensity, info.acceptance_rate, info.is_divergent


def metropolis(
    keys: Array, current: Particles, proposal: Particles, log_ratio: Array
) -> tuple[Particles, Array]:
    """Accept or refuse each proposal, and give the probabilities."""
    valid = ~jnp.isnan(log_ratio) & jnp.isfinite(proposal.log_p)
    probability = jnp.where(valid, jnp.exp(jnp.minimum(log_ratio, 0)), 0)
    accept = jax.vmap(jax.random.uniform)(keys) < probability
    chosen = jax.tree.map(lambda new, old: jnp.where(accept, new.T, old.T).T, proposal, current)
    return chosen, probability
