"""The models of the posteriors in `fixtures/`. They must stay as they are."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.reparam import TransformReparam

import numpyro_cnf as cnf


def modes(prior):
    x = numpyro.sample("x", dist.Normal(0.5, 2.0).expand([2]).to_event(1))
    numpyro.sample("y", dist.Normal(x**2, 0.3).to_event(1), obs=jnp.array([4.0, 3.0]))


def angle(prior):
    phase = numpyro.sample("phase", dist.VonMises(0.5, 2.0))
    numpyro.sample("y", dist.Normal(jnp.sin(phase), 0.5), obs=0.3)


def named_prior(prior):
    old = cnf.sample_sites("old", prior)
    numpyro.sample("y", dist.Normal(old["size"] + jnp.cos(old["phase"]), 1.0), obs=2.0)


def base_of_prior(prior):
    numpyro.handlers.reparam(named_prior, {"old": TransformReparam()})(prior)


def plain_prior(prior):
    numpyro.sample("y", dist.Normal(numpyro.sample("old", prior).sum(), 1.0), obs=2.0)


MODELS = {f.__name__: f for f in (modes, angle, named_prior, base_of_prior, plain_prior)}


# The models of format 2. Each takes the flows of that format by name.


def grouped(flows):
    y = np.random.default_rng(0).normal(1.0, 2.0, 30)
    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    with numpyro.plate("groups", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.sample("effect", dist.Normal(mean, 2.0))), obs=y)


def banded(flows):
    y = np.random.default_rng(0).normal(size=60).cumsum()
    scale = numpyro.sample("scale", dist.LogNormal(0.0, 0.2))
    level = numpyro.sample("level", dist.GaussianRandomWalk(scale, len(y)))
    numpyro.sample("y", dist.Normal(level, 0.5).to_event(1), obs=y)


def capped(flows):
    rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    numpyro.sample("y", dist.Poisson(rate), obs=jnp.array([0, 2, 1]))


def tempered(flows):
    x = numpyro.sample("x", dist.Normal(0.0, 1.5))
    numpyro.sample("y", dist.Normal(0.0, jnp.exp(x)))


def own_parameter(flows):
    x = numpyro.sample("x", dist.Normal(numpyro.param("location", 0.0)))
    numpyro.sample("y", dist.Normal(x), obs=2.0)


def enumerated(flows):
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("rows", 3):
        label = numpyro.sample("label", dist.Bernoulli(0.3))
        y, is_observed = jnp.array([0.5, 1.0, 2.0]), jnp.array([True, True, False])
        numpyro.sample("y", dist.Normal(mean + label), obs=y)
        numpyro.sample("flag", dist.Bernoulli(logits=mean), obs=1, obs_mask=is_observed)


def float64(flows):
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal(1e6, 1.0)), 0.01), obs=1e6)


def named_sites(flows):
    numpyro.sample("y", dist.Normal(cnf.sample_sites("old", flows["bimodal"])["a"], 3.0), obs=1.0)


def reparameterized_sites(flows):
    numpyro.handlers.reparam(named_sites, {"old": TransformReparam()})(flows)


def plain_site(flows):
    numpyro.sample("y", dist.Normal(numpyro.sample("old", flows["bimodal"])[0], 3.0), obs=1.0)


# Format 2 holds fits of these to another density than NumPyro's in exact arithmetic.


def _with_held_out_row(flows):
    mean = numpyro.sample("mean", dist.Normal())
    numpyro.sample("y", dist.Normal(mean), obs=0.0)
    numpyro.sample("held_out", dist.Normal(mean), obs=9.0)


blocked_observation = numpyro.handlers.block(_with_held_out_row, hide=["held_out"])


def masked_labels(flows):
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("rows", 4), numpyro.handlers.mask(mask=jnp.arange(4) < 2):
        label = numpyro.sample("label", dist.Bernoulli(0.5))
        numpyro.sample("y", dist.Normal(mean + label), obs=jnp.ones(4))


def scalar_obs_mask(flows):
    mean = numpyro.sample("mean", dist.Normal())
    numpyro.sample("y", dist.Bernoulli(logits=mean), obs=1, obs_mask=True)


def missing_plate(flows):
    mean = numpyro.sample("mean", dist.Normal())
    label = numpyro.sample("label", dist.Bernoulli(0.5))
    numpyro.sample("y", dist.Normal(mean + 3 * label), obs=jnp.array([0.0, 3.0]))


def large_count(flows):
    probability = numpyro.sample("probability", dist.Uniform())
    numpyro.sample("y", dist.Binomial(10**6, probability), obs=3 * 10**5)


def mass_at_bound(flows):
    numpyro.sample("rate", dist.Beta(3.0, 0.15))
