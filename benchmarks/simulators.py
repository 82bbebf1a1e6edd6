"""Posteriors that are learned from simulations, through an embedding of the raw data."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from scipy import stats

import numpyro_cnf as cnf
from benchmarks.timing import timed
from benchmarks.workers import in_processes

RANGES = {"location": (0.0, 5.0), "scale": (0.2, 3.0), "g": (0.0, 3.0), "k": (0.0, 1.0)}
OBSERVATIONS, RANKS, BINS = 50, 99, 20


class Pooled(eqx.Module):
    """A network on the mean of features of each observation, so their order is ignored."""

    each: eqx.nn.MLP
    whole: eqx.nn.MLP

    def __init__(self, key):
        keys = jax.random.split(key)
        self.each = eqx.nn.MLP(1, 32, 32, 1, jax.nn.silu, jax.nn.silu, key=keys[0])
        self.whole = eqx.nn.MLP(32, 8, 64, 1, jax.nn.silu, key=keys[1])

    def __call__(self, draws):
        return self.whole(jax.vmap(self.each)(jnp.arcsinh(draws)[:, None]).mean(0))


def g_and_k(rng, count):
    """Parameters from their prior, and draws from the g-and-k distribution of each."""
    theta = {name: rng.uniform(*ends, count) for name, ends in RANGES.items()}
    location, scale, g, k = (value[:, None] for value in theta.values())
    z = rng.standard_normal((count, OBSERVATIONS))
    return theta, location + scale * (1 + 0.8 * np.tanh(g * z / 2)) * (1 + z**2) ** k * z


def moments(draws):
    return np.stack([draws.mean(1), draws.var(1)], 1)


def fit_once(embedded, seed, quick):
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    (theta, draws), (truth, fresh) = (g_and_k(rng, 300 if quick else n) for n in (20_000, 2000))
    summary = np.asarray if embedded else moments
    options = {
        "condition": summary(draws),
        "embedding": Pooled(key) if embedded else None,
        "support": {name: constraints.interval(*ends) for name, ends in RANGES.items()},
        "num_steps": 1 if quick else None,
    }
    result, seconds = timed(lambda: cnf.fit(key, theta, progress_bar=False, **options))
    posteriors = result.distribution.given(summary(fresh))
    ranks = (posteriors.sample(key, (RANKS,)) < np.stack(list(truth.values()), 1)).sum(0)
    counts = [np.bincount(own * BINS // (RANKS + 1), minlength=BINS) for own in np.asarray(ranks).T]
    tests = {
        f"p, {name}": stats.chisquare(c).pvalue for name, c in zip(RANGES, counts, strict=True)
    }
    return {
        "condition": "embedding" if embedded else "mean and variance",
        "seed": seed,
        "loss": -float(posteriors.log_prob(truth).mean()),
        **tests,
        "s": round(seconds),
    }


def run(options):
    kinds, seeds = ([True], 1) if options.quick else ([True, False], options.seeds)
    yield from in_processes(fit_once, [(k, s, options.quick) for k in kinds for s in range(seeds)])
