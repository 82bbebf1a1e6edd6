"""Priors from rows alone, with their log densities, and with the gradients too."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers, sample
from numpyro.distributions import constraints
from numpyro.infer import Predictive
from numpyro.infer.util import log_density

import numpyro_cnf as cnf
from benchmarks.timing import timed
from benchmarks.workers import in_processes

ROWS = 4000


def normal(name, loc, scale):
    return sample(name, dist.Normal(loc, scale).to_event(jnp.ndim(loc + scale)))


def ring():
    """A ring, with two coordinates that depend on the place in it."""
    centres = 2 * jnp.stack([jnp.cos(jnp.arange(12) / 1.91), jnp.sin(jnp.arange(12) / 1.91)], 1)
    parts = dist.Normal(centres, 0.5).to_event(1)
    a = sample("a", dist.MixtureSameFamily(dist.Categorical(logits=jnp.zeros(12)), parts))
    normal("b", jnp.stack([a[0] * a[1] / 2, jnp.sin(a[0])]), 0.5)


def bounded():
    """A rate, a share and four effects that scale with them."""
    rate = sample("rate", dist.Gamma(4.0, 2.0))
    share = sample("share", dist.Beta(2 + rate, 3.0))
    normal("effects", jnp.arange(4) * share * rate / 2, 0.3 + share)


def curved():
    x = normal("x0", 0.0, 1.0)
    for i in range(1, 8):
        x = normal(f"x{i}", 1.5 * jnp.sin(x) if i % 2 else 0.4 * x**2 - 1, 0.6)


def funnel():
    spread = normal("spread", jnp.zeros(2), 0.6)
    mean = normal("mean", 0.0, 1.0)
    normal("effects", mean, jnp.exp(jnp.repeat(spread, 5)[:9]))


def layers():
    """Sixteen coordinates that are smooth functions of four others, with noise."""
    mixing = np.random.default_rng(0).normal(0, 0.6, (4, 16))
    normal("outer", 1.5 * jnp.tanh(normal("inner", jnp.zeros(4), 1.0) @ mixing + 0.5), 0.5)


DENSITIES = {model.__name__: model for model in (ring, bounded, curved, funnel, layers)}
SUPPORTS = {"bounded": {"rate": constraints.positive, "share": constraints.unit_interval}}


def draws_of(model, seed, count):
    """Draws, with their log densities and gradients."""
    draws = Predictive(model, num_samples=count)(jax.random.key(seed))
    both = jax.value_and_grad(lambda x: log_density(handlers.seed(model, 0), (), {}, x)[0])
    return jax.device_get((draws, *jax.jit(jax.vmap(both))(draws)))


def fit_once(name, seed, given, num_steps=None):
    (draws, values, scores), model = draws_of(DENSITIES[name], seed, ROWS), DENSITIES[name]
    known = dict([("log_density", values), ("score", scores)][:given])
    options = {"support": SUPPORTS.get(name), "num_steps": num_steps, "progress_bar": False}
    result, seconds = timed(lambda: cnf.fit(jax.random.key(seed), draws, **known, **options))
    fresh, truth, _ = draws_of(model, 1000, 40_000)
    errors = truth - np.asarray(result.distribution.log_prob(fresh), float)
    tails = np.abs(errors[truth < np.quantile(truth, 0.01)]).mean()
    return result.distribution.event_shape[0], errors.mean(), tails, seconds


def three_variables():
    rate = sample("rate", dist.Gamma(4.0, 2.0))
    normal("level", jnp.sin(2 * normal("phase", rate, 0.5)), 0.6 / jnp.sqrt(rate))


def marginal_once(names, given, seed, num_steps):
    """The KL divergence from the source flow's own marginal or conditional, by quadrature."""
    key, options = jax.random.key(seed), {"num_steps": num_steps, "progress_bar": False}
    draws = draws_of(three_variables, seed, ROWS)[0]
    source = cnf.fit(key, draws, support={"rate": constraints.positive}, **options).distribution
    result, seconds = timed(lambda: cnf.marginal(key, source, names, given=given, **options))
    size = 8 if num_steps else 120
    axes = {"rate": (0.02, 9.0), "phase": (-2.0, 10.0), "level": (-5.0, 5.0)}
    axes = {name: np.linspace(*ends, size) for name, ends in axes.items()}
    grid = dict(zip(axes, np.meshgrid(*axes.values(), indexing="ij"), strict=True))
    mass = np.exp(np.asarray(source.log_prob(grid), float))
    mass /= mass.sum()

    def over(kept):
        return mass.sum(tuple(i for i, name in enumerate(axes) if name not in kept), keepdims=True)

    joint = over(names + given)
    truth = joint / (over(given) + 1e-300) / np.prod([np.diff(axes[name])[0] for name in names])
    points = {name: grid[name][tuple(map(slice, joint.shape))] for name in names + given}
    log_q = np.asarray((result.given(points) if given else result).log_prob(points), float)
    return float(np.sum(joint * (np.log(truth + 1e-300) - log_q))), seconds


def marginals(options):
    cases = [(["level"], []), (["rate", "level"], []), (["level"], ["phase"])]
    cases += [(["rate", "phase"], ["level"])]
    cases, seeds, steps = (cases[2:3], 1, 2) if options.quick else (cases, options.seeds, None)
    fits = in_processes(marginal_once, [(*c, seed, steps) for c in cases for seed in range(seeds)])
    for names, given in cases:
        kl, seconds = np.max([next(fits) for _ in range(seeds)], 0)
        yield {"names": ", ".join(names), "given": ", ".join(given), "KL": kl, "s": round(seconds)}


def run(options):
    names = ["bounded"] if options.quick else options.select(DENSITIES)
    seeds, steps = (1, 8) if options.quick else (options.seeds, None)
    kinds = [2] if options.quick else [0, 1, 2]
    jobs = [
        (name, seed, given, steps) for name in names for given in kinds for seed in range(seeds)
    ]
    fits = in_processes(fit_once, jobs)
    for name in names:
        for given in kinds:
            dim, kl, tails, seconds = np.median([next(fits) for _ in range(seeds)], 0)
            label = ("rows", "values", "values and scores")[given]
            yield {"density": name, "columns": int(dim), "from": label, "KL": kl} | {
                "error in the tails": tails,
                "s": round(seconds),
            }
