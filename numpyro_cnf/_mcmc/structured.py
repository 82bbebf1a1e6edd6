"""`FlowHMC`'s moves for groups or a series. Each leaves the posterior of one chain invariant.

A move first draws each group's component given its point. With those labels, the locals are a
function of the globals and of noise, and moves that hold the noise carry the locals along.
"""

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_cnf._guides.structured import StructuredFlow, draw_labels
from numpyro_cnf._mcmc.moves import LocalMove, Particles, metropolis, trajectory, unscored
from numpyro_cnf._mcmc.proposal import propose
from numpyro_cnf._model.groups import Groups, agree
from numpyro_cnf._model.target import Target
from numpyro_cnf._structure.conditional import Conditional
from numpyro_cnf._structure.mixtures import Labels, pick


def _standardised(key: Array, conditional: Conditional, x: Array) -> tuple[Array, Labels]:
    theta, u = conditional.split.separate(x)
    gaussians = conditional.at(theta)
    labels = draw_labels(key, gaussians.log_shares(u))
    return jnp.concatenate([theta, pick(labels, gaussians.standardise(u)).ravel()]), labels


def jump_globals(
    keys: Array, chains: Particles, target: Target, flow: StructuredFlow
) -> tuple[Particles, Array]:
    """An independence move of the globals, and its acceptance probability."""
    label_keys, draw_keys, accept_keys = jax.vmap(lambda k: jax.random.split(k, 3), out_axes=1)(
        keys
    )
    conditional = flow.conditional

    def one(row: tuple) -> tuple[Array, Array, Array]:
        key, x, theta = row
        y, labels = _standardised(key, conditional, x)
        before, (x, after) = (
            conditional.locate(y, labels)[1],
            conditional.locate(y.at[: len(theta)].set(theta), labels),
        )
        return x, target.log_density(x), after - before

    theta, log_q, trusted = propose(flow.flow, draw_keys)
    x, log_p, change = target.over_rows(one, (label_keys, chains.x, theta))
    log_ratio = (log_p - chains.log_p) + change - (log_q - chains.log_q)
    log_ratio = jnp.where(trusted & chains.trusted, log_ratio, -jnp.inf)
    return metropolis(accept_keys, chains, Particles(x, log_p, log_q, trusted), log_ratio)


def jump_groups(
    keys: Array, chains: Particles, target: Target, flow: StructuredFlow, groups: Groups
) -> tuple[Particles, Array]:
    """An independence move that each group accepts by itself, and their mean probability.

    Accepting swaps a group between the chain and the proposal. The swap stands only if both still
    have the terms that it was decided by. That test is symmetric, so the move is exact even where
    the groups are not independent.
    """

    def one(row: tuple) -> tuple[Array, Array, Array]:
        (draw_key, accept_key), x = jax.random.split(row[0]), row[1]
        theta, u = groups.split.separate(x)
        pair = jnp.stack([u, flow.draw_locals(draw_key, theta)[0]])
        log_q = jax.vmap(lambda u: flow.pull_locals(theta, u)[1])(pair)
        terms, rest = jax.vmap(groups, (None, 0))(theta, pair)
        log_ratio = jnp.diff(terms - log_q, axis=0)[0]
        probability = jnp.where(jnp.isfinite(log_ratio), jnp.exp(jnp.minimum(log_ratio, 0)), 0)
        accepted = jax.random.uniform(accept_key, probability.shape) < probability
        pair = jnp.where(accepted, pair[::-1], pair)
        new_terms, new_rest = jax.vmap(groups, (None, 0))(theta, pair)
        stands = agree(new_terms, jnp.where(accepted, terms[::-1], terms)).all()
        stands &= agree(
            jnp.concatenate([rest, new_rest])[:, None], jnp.concatenate([rest, new_rest])
        ).all()
        x = jnp.where(stands, groups.split.join(theta, pair[0]), x)
        return x, target.log_density(x), stands * probability.mean()

    x, log_p, probability = target.over_rows(one, (keys, chains.x))
    return chains._replace(x=x, log_p=log_p), probability


def standardised_hmc_step(
    keys: Array, chains: Particles, target: Target, flow: StructuredFlow, tuning: LocalMove
) -> tuple[Particles, Array, Array]:
    """A Hamiltonian move of the globals and the noise, as `hmc_step` gives it."""
    conditional, mixture = flow.conditional, flow.mixture

    def log_shares(y: Array) -> Array:
        return mixture.log_affinities(mixture.whitening.inv(y[: mixture.dim]))

    def one(row: tuple) -> tuple[Array, ...]:
        label_key, mode_key, key = jax.random.split(row[0], 3)
        y, labels = _standardised(label_key, conditional, row[1])
        mode = jax.random.categorical(mode_key, log_shares(y))
        metric = jax.tree.map(lambda a: a[mode], tuning.metric)

        def spread(offset: Array) -> Array:
            return offset.at[: mixture.dim].set(metric.scale * metric.spread(offset[: mixture.dim]))

        def log_density(y: Array) -> Array:
            x, log_volume = conditional.locate(y, labels)
            return target.log_density(x) + log_volume

        end, _, accepted, diverged = trajectory(key, log_density, y, spread, tuning)
        x = conditional.locate(end, labels)[0]
        return x, target.log_density(x), (log_shares(end) - log_shares(y))[mode], accepted, diverged

    move_keys, accept_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
    x, log_p, log_ratio, accepted, diverged = target.over_rows(one, (move_keys, chains.x))
    new = chains._replace(x=x, log_p=log_p)
    return unscored(metropolis(accept_keys, chains, new, log_ratio)[0]), accepted, diverged
