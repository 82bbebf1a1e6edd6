"""Two other samplers that learn their proposals, nautilus and flowMC, on NumPyro models."""

import functools
import importlib.util
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to
from numpyro.infer import NUTS, init_to_uniform
from numpyro.infer.util import constrain_fn, potential_energy

from benchmarks import accuracy, reference_models
from benchmarks.guides import fitted, worst_ks
from benchmarks.timing import cold
from benchmarks.workers import in_processes

NAMES = (*reference_models.NAMES, "funnel", "rosenbrock")
_WITH_QUANTILES = (dist.Normal, dist.HalfNormal, dist.HalfCauchy, dist.Uniform)
_DRAWS = 10_000


class Result(NamedTuple):
    draws: dict
    """Constrained values by site, with the deterministic sites."""
    log_evidence: float | None
    evaluations: int
    """The points at which the model was evaluated. A value with its gradient counts once."""
    seconds: float
    """With compilation."""


def _is_latent(site):
    return site["type"] == "sample" and not site["is_observed"]


def _on_the_cube(model, kwargs):
    """The dimension, and a map from the unit cube to the log likelihood and the sites."""
    start = handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_uniform)
    sites = filter(_is_latent, handlers.trace(start).get_trace(**kwargs).values())
    free = {site["name"]: biject_to(site["fn"].support).inv(site["value"]) for site in sites}
    flat, unravel = ravel_pytree(free)

    def evaluate(point):
        quantiles, terms = unravel(jnp.clip(point, 1e-7, 1 - 1e-7)), []

        def place(site):
            if not _is_latent(site):
                return None
            prior = base = site["fn"]
            while isinstance(base, dist.Independent | dist.ExpandedDistribution):
                base = base.base_dist
            if isinstance(base, _WITH_QUANTILES):
                return base.icdf(quantiles[site["name"]])
            wide = dist.Normal(0.0, 100.0 if base.support is constraints.real else 3.0)
            z, transform = wide.icdf(quantiles[site["name"]]), biject_to(prior.support)
            x = transform(z)
            terms.extend([prior.log_prob(x), transform.log_abs_det_jacobian(z, x)])
            terms.append(-wide.log_prob(z))
            return x

        trace = handlers.trace(handlers.substitute(model, substitute_fn=place)).get_trace(**kwargs)
        terms += [s["fn"].log_prob(s["value"]) for s in trace.values() if s.get("is_observed")]
        total = sum(map(jnp.sum, terms), jnp.zeros(()))
        kept = [s for s in trace.values() if _is_latent(s) or s["type"] == "deterministic"]
        values = {site["name"]: site["value"] for site in kept}
        return jnp.where(jnp.isfinite(total), total, -jnp.inf), values

    return len(flat), evaluate


def nautilus(model, kwargs, seed):
    """nautilus with its defaults, and `discard_exploration`, which it needs to be unbiased.

    It samples a unit cube. Normal, half-normal, half-Cauchy and uniform priors map from it by
    their quantiles, which makes a hierarchy non-centred and leaves `funnel` a constant likelihood.
    Any other prior, a flat one included, is replaced by a wide normal in unconstrained units, and
    their ratio joins the likelihood. That changes neither the posterior nor the evidence. The
    normal's deviation is 100 on the real line, and 3 for logs and logits.
    """
    from nautilus import Sampler

    start = time.perf_counter()
    dim, evaluate = _on_the_cube(model, kwargs)
    likelihood = jax.jit(jax.vmap(lambda point: evaluate(point)[0]))
    sampler = Sampler(
        lambda cube: cube,
        lambda cube: np.asarray(likelihood(cube), float),
        n_dim=dim,
        vectorized=True,
        seed=seed,
    )
    sampler.run(discard_exploration=True)
    points, log_weights, _ = sampler.posterior()
    rng, weights = np.random.default_rng(seed), np.exp(log_weights)
    marks = (rng.random() + rng.permutation(_DRAWS)) / _DRAWS
    chosen = points[np.searchsorted(weights.cumsum(), marks * weights.sum())]
    draws = jax.device_get(jax.jit(jax.vmap(lambda point: evaluate(point)[1]))(chosen))
    return Result(draws, float(sampler.log_z), int(sampler.n_like), time.perf_counter() - start)


def flowmc(model, kwargs, seed):
    """flowMC's spline flow with MALA, at the sizes of its dual-moon tutorial. It has no evidence.

    It samples NumPyro's unconstrained density, so flat priors need no change. Its user must give
    starting points, and its FAQ advises coordinates of equal scale. A short run of NUTS supplies
    both, and is counted.
    """
    from flowMC.resource_strategy_bundle.RQSpline_MALA import RQSpline_MALA_Bundle
    from flowMC.Sampler import Sampler

    chains, local_steps, global_steps, loops = 100, 100, 10, 30
    start, keys = time.perf_counter(), jax.random.split(jax.random.key(seed), 3)
    unconstrained, evaluations = _pilot(keys[0], model, kwargs, chains)
    unravel = ravel_pytree(jax.tree.map(lambda a: a[0], unconstrained))[1]
    x = jax.vmap(lambda z: ravel_pytree(z)[0])(unconstrained)
    mean, sd, dim = x.mean(0), x.std(0), x.shape[1]

    def log_density(z, data):
        value = -potential_energy(model, (), kwargs, unravel(mean + sd * z))
        return jnp.where(jnp.isfinite(value), value, -jnp.inf)

    bundle = RQSpline_MALA_Bundle(
        keys[1],
        chains,
        dim,
        log_density,
        n_local_steps=local_steps,
        n_global_steps=global_steps,
        n_training_loops=loops,
        n_production_loops=loops,
        n_epochs=5,
        learning_rate=5e-3,
        batch_size=5000,
        n_max_examples=5000,
    )
    sampler = Sampler(
        n_dim=dim,
        n_chains=chains,
        rng_key=keys[2],
        resource_strategy_bundles=bundle,
        checkpoint_interval=0,
    )
    sampler.sample((x - mean) / sd, {})
    x = mean + sd * sampler.resources["positions_production"].data.reshape(-1, dim)
    constrain = jax.vmap(lambda x: constrain_fn(model, (), kwargs, unravel(x), True))
    draws = jax.device_get(jax.jit(constrain)(x))
    # Its MALA evaluates both ends of every step. Each series of steps also evaluates its start.
    evaluations += 2 * loops * chains * (2 * local_steps + global_steps + 2)
    return Result(draws, None, evaluations, time.perf_counter() - start)


def _pilot(key, model, kwargs, length, warmup=200):
    """Unconstrained draws from a short run of NUTS, and its evaluations."""
    kernel = NUTS(model, max_tree_depth=6)
    state = kernel.init(key, warmup, None, (), kwargs)

    def step(state, _):
        state = kernel.sample(state, (), kwargs)
        return state, (state.z, state.num_steps)

    z, steps = jax.lax.scan(step, state, length=warmup + length)[1]
    return jax.tree.map(lambda a: a[warmup:], z), int(steps.sum())


def ours(model, kwargs, seed, **settings):
    """`fit_posterior` and its corrected draws. The evaluations are those of both."""
    start = time.perf_counter()
    posterior = fitted(model, kwargs, seed, **settings)[0]
    draws = jax.device_get(posterior.resample(jax.random.key(seed), (_DRAWS,)))
    spent = posterior.target.tally.count
    return Result(draws, posterior.log_evidence, spent, time.perf_counter() - start)


PEERS = {"nautilus": nautilus, "flowMC": flowmc}
SAMPLERS = {"default": ours, "capped": functools.partial(ours, max_evaluations=20_000), **PEERS}


def errors(result, problem, reference):
    """The worst KS distance from reference draws, or else the errors against the known answer."""
    if reference:
        return {"KS": worst_ks(result.draws, reference)}
    mean, sd = accuracy.errors(result.draws, problem.moments)
    if result.log_evidence is None:
        return {"mean": mean, "sd": sd}
    return {"evidence": abs(result.log_evidence - problem.log_evidence), "mean": mean, "sd": sd}


def measure(name, label, data, seeds):
    """The median cost over the seeds, and the worst errors."""
    (problem, reference), results = accuracy.load(name, data), []
    for seed in range(seeds):
        cold()
        results.append(SAMPLERS[label](problem.model, problem.kwargs, seed))
    each = [errors(result, problem, reference) for result in results]
    return {
        "model": name,
        "sampler": label,
        "evaluations": round(np.median([result.evaluations for result in results])),
        "s": round(np.median([result.seconds for result in results])),
        **{name: float(np.max([found[name] for found in each])) for name in each[0]},
    }


def run(options):
    if options.quick or not options.data or not all(map(importlib.util.find_spec, PEERS)):
        return
    cases = [(name, label) for name in options.select(NAMES) for label in SAMPLERS]
    yield from in_processes(measure, [(*case, options.data, options.seeds) for case in cases])
