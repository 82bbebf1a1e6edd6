"""The usual way to write a CNF with diffrax, as the baseline.

It maps a per-point `diffeqsolve` over the batch, with a `vjp` per dimension, and diffrax's
default `max_steps` and adjoint.
"""

import diffrax
import jax
import jax.numpy as jnp


def log_prob(fields, x, *, t1=1.0, adaptive=None, key=None):
    """The log density of each row under blocks of ten Tsit5 steps; Hutchinson's, given a key."""

    def rates(t, state, args):
        field, probe = args
        velocity, pullback = jax.vjp(lambda x: field(t, x, None), state[0])
        if probe is None:
            return velocity, jnp.trace(jax.vmap(pullback)(jnp.eye(len(velocity)))[0])
        return velocity, pullback(probe)[0] @ probe

    def one(x, probe):
        state, controller = (x, jnp.zeros(())), diffrax.ConstantStepSize()
        if adaptive:
            controller = diffrax.PIDController(adaptive, adaptive)
        for field in reversed(fields):
            problem = diffrax.ODETerm(rates), diffrax.Tsit5(), t1, 0.0, -t1 / 10
            solution = diffrax.diffeqsolve(
                *problem, state, (field, probe), stepsize_controller=controller
            )
            state = jax.tree.map(lambda a: a[0], solution.ys)
        return state[1] + jax.scipy.stats.norm.logpdf(state[0]).sum()

    probes = None if key is None else jax.random.rademacher(key, x.shape, x.dtype)
    return jax.vmap(one)(x, probes) if x.ndim > 1 else one(x, probes)
