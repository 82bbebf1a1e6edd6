"""What `fit_posterior` costs beside NUTS, in evaluations of the model and in seconds."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS
from scipy import signal

import numpyro_cnf as cnf
from benchmarks import accuracy, chains, reference_models
from benchmarks.guides import worst_ks
from benchmarks.timing import timed
from benchmarks.workers import in_processes

NO_GRADIENT = "garch11_no_gradient"
BUDGETS = dict.fromkeys(reference_models.NAMES, 20_000) | {
    NO_GRADIENT: 50_000,
    "rosenbrock": 25_000,
}
COUNTED = (*reference_models.NAMES, "funnel", "rosenbrock", "seeds", "sonar")
CAPS = (2500, 3500, 5000, 7000, 10_000, 14_000, 20_000, 40_000, 80_000)
EFFECTIVE, DRAWS = 1000, 4000


def garch11_no_gradient(y, sigma1):
    """`garch11`, with its likelihood in SciPy."""

    def log_likelihood(theta):
        (mu, alpha0, alpha1, beta1), series = np.asarray(theta, float), np.asarray(y, float)
        shocks = np.r_[float(sigma1) ** 2, alpha0 + alpha1 * (series[:-1] - mu) ** 2]
        variance = signal.lfilter([1], [1, -beta1], shocks)
        terms = np.log(2 * np.pi * variance) + (series - mu) ** 2 / variance
        return (-terms.sum() / 2).astype(theta.dtype)

    mu = numpyro.sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    alpha0 = numpyro.sample("alpha0", dist.ImproperUniform(constraints.positive, (), ()))
    alpha1 = numpyro.sample("alpha1", dist.Beta(1.0, 2.0))
    share = numpyro.sample("beta1_share", dist.Uniform(0.0, 1.0))
    theta = jnp.stack([mu, alpha0, alpha1, numpyro.deterministic("beta1", (1 - alpha1) * share)])
    result = jax.ShapeDtypeStruct((), theta.dtype)
    numpyro.factor("y", jax.pure_callback(log_likelihood, result, theta))


def load(name, data):
    if name != NO_GRADIENT:
        return accuracy.load(name, data)
    problem, reference = accuracy.load("garch11", data)
    return problem._replace(
        model=garch11_no_gradient, kwargs=jax.device_get(problem.kwargs)
    ), reference


def fit(problem, seed, **settings):
    options = {"model_kwargs": problem.kwargs, "progress_bar": False} | settings
    return cnf.fit_posterior(jax.random.key(seed), problem.model, **options)


def on_a_budget(name, data, seeds):
    (problem, reference), key = load(name, data), jax.random.key(0)
    fits = [fit(problem, seed, max_evaluations=BUDGETS[name]) for seed in range(seeds)]
    row = {
        "model": name,
        "cap": BUDGETS[name],
        "evaluations": max(each.num_evaluations for each in fits),
        "reliable": f"{sum(each.reliable for each in fits)}/{seeds}",
    }
    if reference is None:
        return row | {"evidence": max(abs(f.log_evidence - problem.log_evidence) for f in fits)}
    return row | {
        "plain KS": max(worst_ks(each.sample(key, (10_000,)), reference) for each in fits),
        "KS": max(worst_ks(each.resample(key, (10_000,)), reference) for each in fits),
    }


def budget(options):
    names = options.select(BUDGETS) if options.data and not options.quick else []
    yield from in_processes(on_a_budget, [(name, options.data, options.seeds) for name in names])


def effective_draws(posterior, sites):
    """The worst coordinate's variance over that of its weighted mean, by the delta method."""
    draws = posterior.model.constrain(posterior.particles, {})
    x = np.hstack(
        [np.reshape(draws[s], (len(posterior.particles), -1)) for s in sites], dtype=float
    )
    weights = posterior.particle_weights.astype(float)
    squares = (x - weights @ x) ** 2
    return float(np.min((weights @ squares) / (weights**2 @ squares)))


def least_budget(problem, seed):
    """The evaluations under the lowest cap that suffices, and the error of that fit's means."""
    for cap in CAPS:
        posterior = fit(problem, seed, max_evaluations=cap)
        if posterior.reliable and effective_draws(posterior, problem.moments) >= EFFECTIVE:
            draws = posterior.resample(jax.random.key(seed), (10_000,))
            return posterior.num_evaluations, accuracy.errors(draws, problem.moments)[0]
    return np.inf, np.nan


def nuts_budget(problem, seed):
    """One chain's warm-up, and as much of its draws as `EFFECTIVE` takes."""
    run = chains.sample(NUTS(problem.model), problem.kwargs, seed, 1, 1000, 10_000)
    return run.warmup_evaluations + run.evaluations * EFFECTIVE / run.effective


def counted(name, data, seeds):
    problem = load(name, data)[0]
    spent, errors = np.array([least_budget(problem, seed) for seed in range(seeds)]).T
    nuts = np.median([nuts_budget(problem, seed) for seed in range(seeds)])
    return {
        "model": name,
        "evaluations": np.median(spent),
        "range": f"{spent.min():,.0f} to {spent.max():,.0f}",
        "mean": np.fmax.reduce(errors),
        "NUTS": nuts,
        "over NUTS": np.median(spent) / nuts,
    }


def evaluations(options):
    names = options.select(COUNTED) if options.data and not options.quick else []
    yield from in_processes(counted, [(name, options.data, options.seeds) for name in names])


def with_other_data(problem, seed):
    """The same problem, with noise of a fifth of its spread added to the response."""
    name = "kid_score" if "kid_score" in problem.kwargs else "y"
    y = np.asarray(problem.kwargs[name])
    noise = np.random.default_rng(seed).normal(0, y.std() / 5, y.shape)
    return problem._replace(kwargs=problem.kwargs | {name: jnp.asarray(y + noise)})


def seconds(is_ours, name, data, seed):
    """Those of a first call in a new process, and for ours those of a second data set."""
    problem, key = load(name, data)[0], jax.random.key(seed)

    def nuts():
        sizes = {"num_warmup": 1000, "num_samples": DRAWS // 4, "num_chains": 4}
        mcmc = MCMC(NUTS(problem.model), **sizes, chain_method="vectorized", progress_bar=False)
        mcmc.run(key, **problem.kwargs)
        return mcmc.get_samples()

    if not is_ours:
        return timed(nuts)[1]
    problems = problem, with_other_data(problem, seed)
    return [timed(lambda p=p: fit(p, seed).resample(key, (DRAWS,)))[1] for p in problems]


def calls(options):
    names = options.select(reference_models.NAMES) if options.data and not options.quick else []
    cases = itertools.product(names, range(options.seeds), (True, False))
    results = in_processes(seconds, [(ours, n, options.data, seed) for n, seed, ours in cases])
    for name in names:
        runs = [[*next(results), next(results)] for _ in range(options.seeds)]
        first, second, nuts = np.array(runs).T
        yield {
            "model": name,
            "first s": np.median(first),
            "NUTS s": np.median(nuts),
            "over NUTS": np.median(first / nuts),
            "second s": np.median(second),
            "over the first": np.median(second / first),
        }
