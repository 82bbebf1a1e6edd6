"""`fit_posterior` and `AutoCNFNormal`, beside reference draws and NumPyro's guides."""

import functools

import jax
import numpy as np
import optax
from numpyro.infer import SVI, Trace_ELBO, autoguide
from scipy import stats

import numpyro_cnf as cnf
from benchmarks import reference_models, simulated_models
from benchmarks.timing import cold, timed

KEY = jax.random.key(0)
STOCK = (autoguide.AutoMultivariateNormal, autoguide.AutoIAFNormal, autoguide.AutoBNAFNormal)


def worst_ks(draws, reference):
    """The largest Kolmogorov-Smirnov distance over the reference's scalar components."""
    a, b = (
        np.hstack([np.reshape(d[k], (len(d[k]), -1)) for k in reference])
        for d in (draws, reference)
    )
    return float(stats.ks_2samp(a, b, method="asymp").statistic.max())


def elbo(model, guide, params, kwargs, draws):
    def loss(key):
        return Trace_ELBO(1000).loss(key, params, model, guide, **kwargs)

    return -float(np.asarray(jax.lax.map(loss, jax.random.split(KEY, draws // 1000)), float).mean())


def stock_guide(make, model, kwargs, steps=10_000, draws=100_000, rate=1e-2):
    """The ELBO and the seconds of a NumPyro guide under Adam with cosine decay."""
    cold()
    guide = make(model)
    svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(rate, steps)), Trace_ELBO(8))
    result, seconds = timed(
        lambda: svi.run(KEY, steps, progress_bar=False, stable_update=True, **kwargs)
    )
    return np.nan_to_num(elbo(model, guide, result.params, kwargs, draws), nan=-np.inf), seconds


def fitted(model, kwargs, seed=0, **settings):
    cold()
    fit = functools.partial(cnf.fit_posterior, model_kwargs=kwargs, progress_bar=False, **settings)
    return timed(lambda: fit(jax.random.key(seed), model))


def run(options):
    quick = options.quick or not options.data
    for name in ["arma"] if quick else options.select(reference_models.NAMES):
        if quick:
            model, kwargs, reference = *simulated_models.load(), None
        else:
            model, kwargs, reference = reference_models.load(name, options.data / "posteriors")
        posterior, seconds = fitted(model, kwargs, max_steps=8 if options.quick else None)
        sizes = (8, 1000) if options.quick else (10_000, 100_000)
        peers = [stock_guide(make, model, kwargs, *sizes) for make in STOCK[: 1 if quick else None]]
        guide = cnf.AutoCNFNormal(model)
        svi = SVI(model, guide, optax.adam(3e-3), Trace_ELBO(32))
        params = svi.run(KEY, 8 if options.quick else 3000, progress_bar=False, **kwargs).params
        draws = guide.sample_posterior(KEY, params, sample_shape=(10_000,))
        yield {
            "model": name,
            "gap": posterior.log_evidence - posterior.elbo,
            "best stock gap": posterior.log_evidence - max(value for value, _ in peers),
            "fit s": seconds,
            "BNAF s": peers[-1][1],
            "plain SVI KS": reference and worst_ks(draws, reference),
        }
