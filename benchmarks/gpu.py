"""A report on a GPU within eight minutes: a check of correctness, then the figures.

It needs no data, and no package that `numpyro_cnf` does not. Each part has a new process and a
time limit, so one that fails or hangs costs only its own row.
"""

import multiprocessing
import os
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import numpyro_cnf as cnf
from benchmarks.workers import alone

# The project's goal beside any peer, and the time for 100,000 groups.
MIN_SPEEDUP, MAX_GROUP_SECONDS = 2, 60

# The parts import what they need, so that this process takes none of the GPU's memory.


def check(quick):
    """A density beside the CPU's, and the evidence of a regression beside its closed form."""
    from benchmarks import solves

    dim, width = (3, 8) if quick else (43, 256)
    flow = jax.device_get(solves.flow_of([solves.mlp(dim, width)], dim, cnf.FixedSteps(8)))
    x = np.asarray(solves.points(500, dim))
    log_prob = np.asarray(flow.log_prob(x))
    with jax.default_device(jax.devices("cpu")[0]):
        gap = float(np.abs(log_prob - flow.log_prob(x)).max())

    rng = np.random.default_rng(0)
    design = rng.normal(size=(400, dim))
    y = design @ rng.normal(size=dim) + 0.1 * rng.normal(size=400)

    def model():
        beta = numpyro.sample("beta", dist.Normal().expand([dim]).to_event(1))
        numpyro.sample("y", dist.Normal(design @ beta, 0.1), obs=y)

    posterior = cnf.fit_posterior(jax.random.key(0), model, progress_bar=False)
    truth = stats.multivariate_normal(cov=design @ design.T + 0.01 * np.eye(400)).logpdf(y)
    miss = abs(posterior.log_evidence - truth)
    passes = gap < 1e-3 and miss < 0.02 and posterior.reliable
    return f"`log_prob` within {gap:.1g} of the CPU's, evidence within {miss:.1g}", passes


def _against_stock(dim, width, shape, seconds):
    from benchmarks import solves

    row = solves.compare("", [solves.mlp(dim, width)], solves.points(*shape, dim), seconds)
    figure = f"{row['speed-up']:.3g}x: {row['ours ms']:.3g} ms, {row['peer ms']:.3g} ms"
    return figure, not seconds or row["speed-up"] >= MIN_SPEEDUP


def batch(quick):
    return _against_stock(2, 8, (10,), 0) if quick else _against_stock(43, 256, (4096,), 2)


def point(quick):
    return _against_stock(2, 8, (), 0) if quick else _against_stock(10, 64, (), 1)


def sampling(quick):
    from benchmarks import chains, simulated_models

    row = chains.by_time(*simulated_models.load(), None, 0, quick)
    rates = f"{row['ours /s']:,.0f} and {row['NUTS /s']:,.0f} a second"
    passes = quick or (row["R-hat"] < 1.01 and row["speed-up"] >= MIN_SPEEDUP)
    return f"{row['speed-up']:.3g}x: {rates}", passes


def groups(quick):
    from benchmarks import large

    kwargs, start = large.logistic_data(100 if quick else 100_000), time.perf_counter()
    options = {"model_kwargs": kwargs, "progress_bar": False}
    posterior = cnf.fit_posterior(jax.random.key(0), large.logistic_groups, **options)
    seconds = time.perf_counter() - start
    return f"{seconds:.0f} s", posterior.reliable and (quick or seconds <= MAX_GROUP_SECONDS)


# The most seconds of each. They add up to seven and a half minutes.
PARTS = (
    (check, 60, "correctness"),
    (batch, 60, "43-D, width 256, batch 4,096, against stock diffrax"),
    (point, 50, "one 10-D point, against stock diffrax"),
    (sampling, 130, "`FlowHMC`'s effective draws, against vectorised NUTS"),
    (groups, 150, "`fit_posterior` with 100,000 groups"),
)


def run(options):
    if jax.default_backend() == "cpu" and not options.quick:
        return
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for part, seconds, case in PARTS:
        try:
            # A shared CPU may be far slower, and the quick mode only shows that all of it runs.
            figure, passes = alone(part, options.quick, seconds=None if options.quick else seconds)
        except multiprocessing.TimeoutError:
            figure, passes = f"unfinished after {seconds} s", False
        except Exception as error:
            figure, passes = repr(error), False
        case = f"a tiny stand-in for {part.__name__}" if options.quick else case
        yield {"case": case, "figure": figure, "passes": "yes" if passes else "no"}
