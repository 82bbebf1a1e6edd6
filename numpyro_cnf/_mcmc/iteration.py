"""One iteration of a batch of `FlowHMC`'s chains: a local move and a jump, where each is due."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._guides.structured import StructuredFlow, globals_of
from numpyro_cnf._mcmc.moves import LocalMove, Particles, hmc_step, jump
from numpyro_cnf._mcmc.proposal import score
from numpyro_cnf._mcmc.structured import jump_globals, jump_groups, standardised_hmc_step
from numpyro_cnf._mcmc.tuning import Plan
from numpyro_cnf._model.groups import Groups
from numpyro_cnf._model.target import Target


class Outcome(NamedTuple):
    """How each chain's moves went, under the names of `FlowHMCState`."""

    global_accept_prob: Array
    group_accept_prob: Array
    local_accept_prob: Array
    diverging: Array
    num_evaluations: Array


class Moves(NamedTuple):
    """What an iteration works with."""

    target: Target
    flow: Flow | StructuredFlow
    metric: Whitening
    groups: Groups | None

    @property
    def jump_evaluations(self) -> int:
        """The groups' jump evaluates two points before the swap and after it, and the result."""
        return 6 if self.groups else 1

    def iterate(
        self, keys: Array, i: Array, chains: Particles, plan: Plan, latest: Outcome
    ) -> tuple[Particles, Particles, Outcome]:
        """The chains after the local move and after the jump. `keys` has a row for each move.

        One of the plan's shares is 1, so a chain without the flow's density has just had a local
        move whenever a jump is due.
        """
        walks, leaps = (
            i % jnp.round(1 / s).astype(int) == 0 for s in (plan.local_share, plan.global_share)
        )
        move = LocalMove(self.metric, plan.step_size, plan.num_leapfrog)
        moved, accepted, diverging = jax.lax.cond(
            walks,
            lambda: self._walk(keys[0], chains, move),
            lambda: (chains, latest.local_accept_prob, jnp.zeros_like(latest.diverging)),
        )
        scored = jax.lax.cond(walks & leaps, self._scored, lambda chains: chains, moved)
        jumped, *rates = jax.lax.cond(
            leaps,
            lambda: self._leap(keys[1], scored, latest.group_accept_prob),
            lambda: (scored, latest.global_accept_prob, latest.group_accept_prob),
        )
        # A trajectory evaluates its start, and a standardised one evaluates its end again.
        steps = plan.num_leapfrog + 1 + isinstance(self.flow, StructuredFlow)
        count = jnp.full_like(latest.num_evaluations, walks * steps + leaps * self.jump_evaluations)
        return moved, jumped, Outcome(rates[0], rates[1], accepted, diverging, count)

    def _walk(self, keys: Array, chains: Particles, move: LocalMove) -> tuple:
        if isinstance(self.flow, StructuredFlow):
            return standardised_hmc_step(keys, chains, self.target, self.flow, move)
        return hmc_step(keys, chains, self.target, self.flow, move)

    def _scored(self, chains: Particles) -> Particles:
        flow, x = self.flow, chains.x
        theta = flow.conditional.split.separate(x)[0] if isinstance(flow, StructuredFlow) else x
        return Particles(x, chains.log_p, *score(globals_of(flow), theta))

    def _leap(self, keys: Array, chains: Particles, each: Array) -> tuple:
        if not isinstance(self.flow, StructuredFlow):
            return *jump(keys, chains, self.target, self.flow), each
        chains, accepted = jump_globals(keys, chains, self.target, self.flow)
        if self.groups:
            keys = jax.vmap(jax.random.fold_in, (0, None))(keys, 3)
            chains, each = jump_groups(keys, chains, self.target, self.flow, self.groups)
        return chains, accepted, each
