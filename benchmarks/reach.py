"""How wrong posteriors are under a learned prior, when `reach` passes them and when it does not."""

import jax
import numpy as np
import numpyro
import pandas as pd
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer.util import log_density

import numpyro_cnf as cnf
from benchmarks import known_densities, real_chains
from benchmarks.workers import in_processes

POSTERIORS, DRAWS = 100, 2000
# Each likelihood is a Gaussian with this share of the prior's spread.
NARROW = 0.25
HALVES = (1, 4), (5, 8)


def moments(x, log_weights):
    weights = np.exp(log_weights - np.max(log_weights))
    mean = np.average(x, 0, weights)
    return mean, np.sqrt(np.average((x - mean) ** 2, 0, weights)), weights / weights.sum()


def errors_once(name, quick):
    """For centres that are typical and for ones ever further out: the verdict and the error."""
    model, rng = known_densities.DENSITIES[name], np.random.default_rng(0)
    rows = known_densities.draws_of(model, 0, known_densities.ROWS)[0]
    options = {"support": known_densities.SUPPORTS.get(name), "num_steps": 1 if quick else None}
    flow = cnf.fit(jax.random.key(0), rows, progress_bar=False, **options).distribution

    @jax.jit
    @jax.vmap
    def truth(x):
        return log_density(handlers.seed(model, 0), (), {}, flow.layout.unpack(x))[0]

    fresh, values, _ = known_densities.draws_of(model, 1, 50_000)
    fresh, count = np.asarray(flow.layout.pack(fresh)), 1 if quick else POSTERIORS
    outer = np.argsort(values)[np.geomspace(1, 5000, count).astype(int) - 1]
    root, found = NARROW * np.linalg.cholesky(np.cov(fresh.T)), []
    for centre in np.r_[fresh[:count], fresh[outer]]:
        x = centre + rng.standard_normal((DRAWS, len(centre))) @ root.T
        x = x[np.asarray(flow.support(x))]
        x = np.resize(x, (DRAWS, len(centre)))
        exact, spread, _ = moments(x, np.asarray(truth(x), float))
        mean, _, weights = moments(x, np.asarray(flow.log_prob(x), float))
        within = cnf.reach(flow, x[rng.choice(DRAWS, 1000, p=weights)]).within
        found.append((within, np.abs((mean - exact) / spread).max()))
    within, error = map(np.array, zip(*found, strict=True))

    def typical(errors):
        return "{:.2f}, {:.2f}".format(*np.quantile(errors, [0.5, 0.95])) if errors.size else ""

    return {
        "density": name,
        "typical centres refused": float(np.mean(~within[:count])),
        "passed: median and 95% error": typical(error[within]),
        "refused: median and 95% error": typical(error[~within]),
    }


def errors(options):
    names = ["bounded"] if options.quick else options.select(known_densities.DENSITIES)
    yield from in_processes(errors_once, [(name, options.quick) for name in names])


def product_once(folder, seed, chains):
    """`planck * des / prior` from three flows, beside the chain of the joint analysis."""
    names, key, flows = list(real_chains.BOUNDS), jax.random.key(seed), {}
    support = {name: constraints.interval(*ends) for name, ends in real_chains.BOUNDS.items()}
    for name in ("planck", "des", "prior"):
        chain = pd.read_csv(folder / f"{name}.csv")
        chain = chain[chain.chain.between(*chains)] if name == "des" else chain
        options = {"weights": chain.weight, "support": support, "progress_bar": False}
        flows[name] = cnf.fit(key, chain[names], **options).distribution

    def model():
        x = cnf.sample_sites("cosmology", flows["planck"])
        numpyro.factor("des", flows["des"].log_prob(x) - flows["prior"].log_prob(x))

    posterior, joint = (
        cnf.fit_posterior(key, model, progress_bar=False),
        pd.read_csv(folder / "joint.csv"),
    )
    draws, (mean, spread, _) = (
        posterior.resample(key, (4000,)),
        moments(joint[names], np.log(joint.weight)),
    )
    error = np.abs([draws[name].mean() for name in names] - mean) / spread
    rows = joint[names].sample(1000, weights=joint.weight, replace=True, random_state=0)
    return {
        "chains of des": "{} to {}".format(*chains),
        "seed": seed,
        "worst mean, sd": error.max(),
        "reliable": posterior.reliable,
        "beyond des": cnf.reach(flows["des"], draws).share,
        "joint chain beyond des": cnf.reach(flows["des"], rows).share,
    }


def product(options):
    seeds = range(options.seeds if options.data and not options.quick else 0)
    cases = [(seed, (1, 8)) for seed in seeds] + [(s, c) for s in seeds[:1] for c in HALVES]
    yield from in_processes(product_once, [(options.data / "chains", *case) for case in cases])
