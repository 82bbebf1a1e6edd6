"""`FlowHMC` beside NumPyro's NUTS: effective draws per second, and per model evaluation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer import NUTS

import numpyro_cnf as cnf
from benchmarks import accuracy, reference_models, simulated_models
from benchmarks.guides import fitted, worst_ks
from benchmarks.timing import timed

COUNTED = ("sparse_credit", "item_response", "volatility")
"""These are compared by evaluations, which do not depend on the device."""


class Chains(NamedTuple):
    draws: dict
    """By site, with the chains on the first axis."""
    effective: float
    """The effective draws of the worst coordinate."""
    setup_seconds: float
    """With compilation and warm-up."""
    seconds: float
    warmup_evaluations: int
    evaluations: int

    @property
    def rate(self):
        return self.effective / self.seconds

    @property
    def pooled(self):
        return {site: value.reshape(-1, *value.shape[2:]) for site, value in self.draws.items()}

    @property
    def r_hat(self):
        return max(np.max(split_gelman_rubin(v.astype(float))) for v in self.draws.values())


def sample(kernel, kwargs, seed, chains, warmup, length):
    """The loop is compiled ahead of time, so nothing can compile inside the timed run."""
    counter = "num_steps" if isinstance(kernel, NUTS) else "num_evaluations"

    def advance(state, count):
        def step(i, carry):
            state = kernel.sample(carry[0], (), kwargs)
            draws = jax.tree.map(lambda all, z: all.at[i].set(z), carry[1], state.z)
            return state, draws, carry[2] + getattr(state, counter).sum()

        empty = jax.tree.map(lambda z: jnp.zeros((max(warmup, length), *z.shape)), state.z)
        return jax.lax.fori_loop(0, count, step, (state, empty, 0))

    def prepare():
        key = jax.random.key(seed)
        keys = jax.random.split(key, chains) if chains > 1 else key
        state = jax.tree.map(_strongly_typed, kernel.init(keys, warmup, None, (), kwargs))
        compiled = jax.jit(advance).lower(state, warmup).compile()
        return compiled, *compiled(state, warmup)[::2]

    (compiled, state, spent), setup = timed(prepare)
    (_, z, evaluations), seconds = timed(lambda: compiled(state, length))
    z = jax.tree.map(lambda a: a[:length].swapaxes(0, 1) if chains > 1 else a[None, :length], z)
    draws = jax.device_get(jax.vmap(jax.vmap(kernel.postprocess_fn((), kwargs)))(z))
    effective = np.min([np.min(effective_sample_size(v.astype(float))) for v in draws.values()])
    return Chains(draws, float(effective), setup, seconds, int(spent), int(evaluations))


def _strongly_typed(leaf):
    dtype = jnp.result_type(leaf)
    return leaf if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) else jnp.asarray(leaf, dtype)


def by_time(model, kwargs, reference, seed, quick):
    """Against NUTS at its best chain count."""
    ours, peers = (
        ((256, 150, 500), [(1, 500, 4000), (32, 500, 400)])
        if jax.default_backend() == "cpu"
        else ((1024, 100, 500), [(1024, 150, 60)])
    )
    if quick:
        ours, peers = (4, 10, 20), [(1, 10, 20)]
    posterior, fitting = fitted(model, kwargs, seed, max_steps=8 if quick else None)
    kernel, building = timed(lambda: cnf.FlowHMC(posterior))
    chains = sample(kernel, kwargs, seed, *ours)
    nuts = [sample(NUTS(model), kwargs, seed, *shape) for shape in peers]
    best = max(run.rate for run in nuts)
    row = {
        "KS": reference and worst_ks(chains.pooled, reference),
        "R-hat": chains.r_hat,
        "ours /s": chains.rate,
        "NUTS /s": best,
        "speed-up": chains.rate / best,
        "ours, a million s": fitting + building + chains.setup_seconds + 1e6 / chains.rate,
        "NUTS, a million s": min(run.setup_seconds + 1e6 / run.rate for run in nuts),
    }
    if reference and "tau" in reference:
        low = [np.quantile(draws["tau"], 0.05) for draws in (chains.pooled, reference)]
        row["5% of tau / reference"] = low[0] / low[1]
    return row


def by_evaluations(problem, seed):
    """Evaluations per effective draw, from 4,000 draws each. Those of the fit stand apart."""
    posterior = fitted(problem.model, problem.kwargs, seed)[0]
    ours = sample(cnf.FlowHMC(posterior), problem.kwargs, seed, 4, 250, 1000)
    nuts = sample(NUTS(problem.model), problem.kwargs, seed, 1, 1000, 4000)
    costs = [run.evaluations / run.effective for run in (ours, nuts)]
    whole = [(run.warmup_evaluations + run.evaluations) / run.effective for run in (ours, nuts)]
    return {
        "moments": max(accuracy.errors(ours.pooled, problem.moments)),
        "R-hat": ours.r_hat,
        "our evaluations": costs[0],
        "NUTS evaluations": costs[1],
        "over NUTS": costs[0] / costs[1],
        "with warm-up": whole[0] / whole[1],
        "evaluations of the fit": float(posterior.num_evaluations),
    }


def summary(name, rows):
    """The medians over the seeds, but the worst errors, and the range of the comparison."""
    row = {"model": name}
    for column in rows[0]:
        values = [each[column] for each in rows]
        combined = np.max if column in ("KS", "moments", "R-hat") else np.median
        row[column] = None if None in values else float(combined(values))
        if column in ("speed-up", "over NUTS"):
            row[f"{column}, range"] = f"{min(values):.3g} to {max(values):.3g}"
    return row


def run(options):
    seeds = range(1 if options.quick else options.seeds)
    if options.quick or not options.data:
        case = *simulated_models.load(), None
        yield summary("arma", [by_time(*case, seed, options.quick) for seed in seeds])
        return
    for name in options.select(reference_models.NAMES):
        case = reference_models.load(name, options.data / "posteriors")
        yield summary(name, [by_time(*case, seed, False) for seed in seeds])
    for name in options.select(COUNTED if jax.default_backend() == "cpu" else ()):
        problem = accuracy.load(name, options.data)[0]
        yield summary(name, [by_evaluations(problem, seed) for seed in seeds])
