"""A flow as a Metropolis proposal: densities that say whether their own solve was accurate.

A point is trusted if the solve from its preimage to it and back returns to the start, in place
and in density. The solver has odd order, so the errors of the two ways add and do not cancel.
Being trusted is a property of the point, whether the flow drew it or a chain walked there, so
refusing every jump to or from another point keeps the target invariant.
"""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_cnf._distributions import accuracy
from numpyro_cnf._guides.flow import Flow, LogDensities, draw_base
from numpyro_cnf._ode.steps import VariableSteps
from numpyro_cnf._search.mixture import Points

SOLVER = diffrax.Dopri5()
# The limit on the error of both ways together, in nats.
_TOLERANCE = 0.02
# The share of the flow's draws that may be refused, beyond those that rounding refuses.
_REFUSED = 0.002
_MOST_STEPS = 48


def steps_for_jumps(flow: Flow) -> int:
    """The fewest steps of `SOLVER` at which nearly all the flow's draws are trusted."""
    if flow.weights is None:
        return 1
    keys = jax.random.split(jax.random.key(0), 1024)

    def refused(n: int) -> float:
        return 1 - np.mean(_propose(flow.replace(steps=VariableSteps(n, SOLVER)), keys)[2])

    most = refused(_MOST_STEPS) + _REFUSED
    # A round trip says little about the error of one very long step.
    return max(2, accuracy.fewest(lambda n: refused(n) <= most, _MOST_STEPS) or _MOST_STEPS)


def propose(flow: Flow, keys: Array) -> tuple[Points, LogDensities, Array]:
    """One draw for each key, its log density, and whether it is trusted."""
    z = jax.vmap(lambda key: draw_base(key, flow.mixture, ()))(keys)
    (u, back), (there, home) = _legs(flow, z, (0, 1))
    log_q = flow.mixture.log_density(back) + home - flow.log_volume()
    return flow.scaled(u), log_q, _error(flow, z, back, there + home) < _TOLERANCE


def score(flow: Flow, x: Points) -> tuple[LogDensities, Array]:
    """The log density at each point, and whether it is trusted."""
    (z, _, back), (first, there, home) = _legs(flow, flow.unscaled(x), (1, 0, 1))
    log_q = flow.mixture.log_density(z) + first - flow.log_volume()
    error = jnp.maximum(_error(flow, z, back, there + home), jnp.abs(first - home))
    return log_q, error < _TOLERANCE


def _legs(flow: Flow, points: Points, starts: tuple[int, ...]) -> tuple[Array, Array]:
    """Solves one after another, from one compiled solve."""

    def leg(points: Points, start: Array) -> tuple:
        moved, log_det = flow.carry(points, start)
        return moved, (moved, log_det)

    return jax.lax.scan(leg, points, jnp.array(starts, points.dtype))[1]


def _error(flow: Flow, z: Points, back: Points, net_log_det: Array) -> Array:
    mixture = flow.mixture
    miss = mixture.stretch(mixture.log_parts(z).argmax(-1), back - z, -1)
    change = mixture.log_density(back) - mixture.log_density(z)
    return jnp.abs(miss).max(-1, initial=0) + jnp.abs(change) + jnp.abs(net_log_det)


_propose = jax.jit(propose)
