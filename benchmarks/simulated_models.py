"""A model on simulated data, for the runs that have no data folder."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.signal import lfilter


def arma(y):
    """ARMA(1, 1)."""
    mu = numpyro.sample("mu", dist.Normal(0.0, 10.0))
    phi, theta = (numpyro.sample(name, dist.Uniform(-1.0, 1.0)) for name in ("phi", "theta"))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))

    def step(error, residual):
        return (residual - theta * error,) * 2

    errors = jax.lax.scan(step, jnp.zeros(()), y[1:] - mu - phi * y[:-1])[1]
    numpyro.factor("y", dist.Normal(0.0, sigma).log_prob(errors).sum())


def load():
    """`(model, kwargs)`, with data from a fixed seed."""
    noise = np.random.default_rng(0).standard_normal(200)
    return arma, {"y": jnp.asarray(0.5 + lfilter([1, 0.3], [1, -0.7], noise))}
