"""Integrate each group's locals out, by importance sampling on a randomly shifted lattice.

A group's mean weight is unbiased, and the groups' shifts are independent, so the product of those
means is an unbiased estimate of the globals' marginal density. With one point of each group,
chosen by weight, it makes an exact importance sampler of the whole posterior (Tran et al. 2014).

The proposal's tails are heavy, so the weights vanish smoothly at the faces of the lattice's cube.
The error then falls much faster than that of independent draws.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import UInt32

from numpyro_cnf._model.groups import Groups, agree
from numpyro_cnf._model.split import Globals, Locals
from numpyro_cnf._stats.lattice import generator
from numpyro_cnf._structure.mixtures import Mixtures, Table, resolution


class Rule(NamedTuple):
    """A lattice, whose coordinate `t` stands for `scale * tail * sinh(ndtri(t) / tail)`."""

    size: Any
    scale: Any
    tail: Any
    """The normal deviations beyond which the tails grow heavy."""

    def arrays(self, width: int) -> tuple:
        """The arguments of `average`, which compiles once for all rules."""
        step, *rest = (
            np.asarray(a, jnp.result_type(float)) for a in (generator(self.size, width), *self[1:])
        )
        return step, Rule(np.int32(self.size), *rest)


class Averages(NamedTuple):
    """What the lattices give at one value of the globals."""

    log_means: Any
    """The log of each group's mean weight."""
    rest: Any
    u: Locals
    """One point of each group, chosen by weight."""
    separable: Any
    """Whether the groups' terms at `u` are those that they had among other neighbours."""


def average(
    groups: Groups,
    theta: Globals,
    table: Table,
    seed: UInt32[Array, "3"],
    step: Array,
    rule: Rule,
) -> Averages:
    """Weigh `rule.size` points of each component of each group. The components count equally."""
    mixtures = Mixtures.from_table(table)
    count, _, size = mixtures.locs.shape
    shift_key = jax.random.wrap_key_data(seed[:2], impl="threefry2x32")
    streams = _scrambled(seed[2] ^ _scrambled(jnp.arange(size, dtype=jnp.uint32)))
    shifts, edge = jax.random.uniform(shift_key, mixtures.locs.shape), 2.0**-24

    def weighed(index: Array) -> tuple[Locals, Array]:
        own = Mixtures(*(a[index % count][None] for a in mixtures))
        t = jnp.clip((shifts[index % count] + index // count * step[:, None]) % 1, edge, 1 - edge)
        normal = math.sqrt(2) * jax.lax.erf_inv(2 * t - 1)
        ratio = jnp.sinh(normal / rule.tail)
        u = own.place(rule.scale * rule.tail * ratio)[0]
        if count == 1:
            return u, sum(_log_density(normal, ratio, rule)) - own.log_dets[0]
        ratio = mixtures.standardise(u) / (rule.scale * rule.tail)
        parts = _log_density(rule.tail * jnp.arcsinh(ratio), ratio, rule).sum(1) - mixtures.log_dets
        return u, jax.nn.logsumexp(parts, 0) - jnp.log(count)

    def add(index: Array, state: tuple) -> tuple:
        total, chosen, chosen_terms, rest, separable = state
        # The last pass evaluates the chosen points together.
        is_last, (u, log_q) = index == count * rule.size, weighed(index)
        terms, new_rest = groups(theta, jnp.where(is_last, chosen, u))
        separable &= (index == 0) | agree(new_rest, rest)
        separable &= ~is_last | ~jnp.isfinite(total).all() | agree(terms, chosen_terms).all()
        log_weights = jnp.where(is_last | ~jnp.isfinite(terms - log_q), -jnp.inf, terms - log_q)
        total = jnp.logaddexp(total, log_weights)
        marks = (_scrambled(streams + _scrambled(index.astype(jnp.uint32))) >> 8) * edge
        taken = marks < jnp.exp(log_weights - total)
        chosen, chosen_terms = jnp.where(taken, u, chosen), jnp.where(taken, terms, chosen_terms)
        return total, chosen, chosen_terms, new_rest, separable

    first = jnp.full(size, -jnp.inf), mixtures.locs[0], jnp.zeros(size), jnp.zeros(()), True
    total, u, _, rest, separable = jax.lax.fori_loop(0, count * rule.size + 1, add, first)
    rest = jnp.where(resolution(mixtures.locs, mixtures.scales).min() > 1, rest, -jnp.inf)
    return Averages(total - jnp.log(count * rule.size), rest, u, separable)


def _scrambled(bits: Array) -> Array:
    """MurmurHash3's finaliser. JAX's own generator, once for each point, would rival the model."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return bits


def _log_density(normal: Array, ratio: Array, rule: Rule) -> Array:
    return -(normal**2 + jnp.log(2 * math.pi * rule.scale**2 * (1 + ratio**2))) / 2
