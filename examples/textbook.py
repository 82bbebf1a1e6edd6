"""The standard two-moons recipe for a CNF, as arguments of `fit`."""

import diffrax
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
import optax

import numpyro_cnf as cnf


def textbook_settings(key, updates):
    """Two ConcatSquash blocks over [0, 0.5] at step 0.05, and two batches of 500 per update."""
    steps = cnf.FixedSteps(10, solver=diffrax.Tsit5())
    blocks = [
        cnf.CNFTransform(cnf.ConcatSquashField(2, key=k, width=64, depth=3), steps=steps, t1=0.5)
        for k in jax.random.split(key)
    ]
    return {
        "flow": cnf.CNFDistribution(dist.Normal(jnp.zeros(2), 1.0), blocks),
        "optimizer": optax.MultiSteps(optax.adamw(1e-3, weight_decay=1e-5), 2),
        "batch_size": 500,
        "num_steps": 2 * updates,
    }
