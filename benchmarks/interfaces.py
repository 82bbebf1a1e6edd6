"""Every interface that users call: its first call, its steady state and its memory."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.util import potential_energy

import numpyro_cnf as cnf
from benchmarks.solves import KEY, OwnField, flow_of, mlp, points
from benchmarks.timing import race, timed

FIXED, ADAPTIVE = cnf.FixedSteps(8), cnf.AdaptiveSteps()
# `getrusage` would report the peak of the parent process, if that was higher.
_PEAK = "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) / 1024)"


def measure_together(cases, seconds=0.3):
    """Time each `(operation, function, *args)` under `jit`, interleaved.

    Its memory is XLA's working memory, without its inputs.
    """
    built = [timed(lambda c=case: jax.jit(c[1]).lower(*c[2:]).compile()) for case in cases]
    calls = [functools.partial(f, *case[2:]) for (f, _), case in zip(built, cases, strict=True)]
    return [
        {
            "operation": case[0],
            "first s": compiling + first,
            "later ms": 1e3 * later,
            "MB": compiled.memory_analysis().temp_size_in_bytes / 2**20,
        }
        for case, (compiled, compiling), first, later in zip(
            cases, built, *race(calls, seconds), strict=True
        )
    ]


def measure(*case):
    return measure_together([case])[0]


def eager(operation, function, seconds=0.3):
    (first,), (later,) = race([function], seconds)
    return {"operation": operation, "first s": first, "later ms": 1e3 * later}


def in_new_process(operation, code):
    """Time a whole program, and take its peak resident memory on Linux."""
    peak = _PEAK if sys.platform == "linux" else "print('nan')"
    command = [sys.executable, "-c", f"{code}\n{peak}"]
    printed, seconds = timed(lambda: subprocess.check_output(command, text=True))
    return {"operation": operation, "first s": seconds, "MB": float(printed.split()[-1])}


def weights_gradient(flow, x):
    return jax.grad(lambda flow: flow.log_prob(x).sum())(flow).transforms


def estimate_gradient(flow, x):
    return jax.grad(lambda flow: flow.estimate_log_prob(KEY, x).sum())(flow).transforms


def densities(label, flow, rows):
    x = points(rows, 10)
    yield measure(f"`sample`, {label}", lambda f: f.sample(KEY, (rows,)), flow)
    yield measure(f"`log_prob`, {label}", lambda f, x: f.log_prob(x), flow, x)
    yield measure(f"gradient in the weights, {label}", weights_gradient, flow, x)

    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("z", flow), 1.0), obs=x[0])

    gradient = jax.grad(lambda z: potential_energy(model, (), {}, {"z": z}))
    yield measure(f"NUTS gradient at one point, {label}", gradient, x[1])


def inference(flow, rows):
    x = points(rows, 10)

    def observed():
        with numpyro.plate("rows", rows):
            numpyro.sample("x", cnf.trainable("flow", flow), obs=x)

    def funnel():
        scale = numpyro.sample("scale", dist.LogNormal())
        numpyro.sample("z", dist.Normal(jnp.zeros(9), scale))

    svi = SVI(observed, lambda: None, optax.adam(1e-3), Trace_ELBO())
    yield measure("SVI step, trainable prior", svi.update, svi.init(KEY))
    guide = cnf.AutoCNFNormal(funnel)
    svi = SVI(funnel, guide, optax.adam(1e-3), Trace_ELBO(32))
    state, seconds = timed(lambda: svi.init(KEY))
    yield {"operation": "`svi.init`, `AutoCNFNormal`", "first s": seconds}
    yield measure("SVI step, `AutoCNFNormal`, 32 particles", svi.update, state)
    kernel = cnf.FlowHMC(guide, svi.get_params(state))
    state = kernel.init(jax.random.split(KEY, rows), 10, None, (), {})
    yield measure(
        f"`FlowHMC` jump and local move, {rows:,} chains", lambda s: kernel.sample(s, (), {}), state
    )


def scaling():
    sizes = [(rows, 10) for rows in (1, 1000, 10_000, 100_000, 1_000_000)]
    sizes += [(1000, dim) for dim in (1, 100, 1000)]
    cases = [
        (
            f"`log_prob` of {rows:,} x {dim:,}",
            lambda f, x: f.log_prob(x),
            flow_of([mlp(dim)], dim, FIXED),
            points(rows, dim),
        )
        for rows, dim in sizes
    ]
    yield from measure_together(cases, 2.0)
    if jax.default_backend() != "cpu":
        return
    yield in_new_process(
        "whole program: `sample` and `log_prob`, a million rows",
        "from benchmarks.interfaces import *\nflow = flow_of([mlp(10)], 10, FIXED)\n"
        "flow.log_prob(flow.sample(KEY, (10**6,))).block_until_ready()",
    )
    for rows in (10**4, 10**7):
        yield in_new_process(
            f"whole program: short `fit` of {rows:,} rows ({rows * 80 / 2**20:,.0f} MB)",
            "from benchmarks.interfaces import *\n"
            f"data = np.random.default_rng(0).random(({rows}, 10))\n"
            "cnf.fit(KEY, data, num_steps=100, progress_bar=False)",
        )


def divergences(options):
    """Where Hutchinson's estimate pays: a gradient in the weights of a deep field."""
    for dim in (2,) if options.quick else (2, 10, 100):
        flow, x = flow_of([mlp(dim, depth=3)], dim, FIXED), points(128, dim)
        exact, estimated = (measure("", f, flow, x) for f in (weights_gradient, estimate_gradient))
        yield {
            "dimension": dim,
            "exact ms": exact["later ms"],
            "Hutchinson ms": estimated["later ms"],
        }


def run(options):
    rows, flow = 10 if options.quick else 1000, flow_of([mlp(10)], 10, FIXED)
    x = points(rows, 10)
    yield in_new_process("whole program: import", "import numpyro_cnf")
    yield from densities("fixed", flow, rows)
    yield eager("`log_prob` outside `jit`, one point", lambda: flow.log_prob(x[0]))
    yield eager("`sample` outside `jit`, one point", lambda: flow.sample(KEY))
    if not options.quick:
        yield from densities("adaptive", flow.with_steps(ADAPTIVE), rows)
        yield from densities("own field", flow_of([OwnField(10, 64)], 10, FIXED), rows)
    yield measure("`estimate_log_prob`", lambda f, x: f.estimate_log_prob(KEY, x), flow, x)
    conditional = flow_of([mlp(10, condition_dim=10)], 10, FIXED)
    yield measure(
        "`log_prob`, a condition per row", lambda f, x: f.given(x).log_prob(x), conditional, x
    )
    yield measure("`trajectory`, 9 times", lambda f: f.trajectory(KEY, rows), flow)
    yield from inference(flow, rows)
    with tempfile.TemporaryDirectory() as folder:
        yield eager("`save`", lambda: cnf.save(Path(folder, "flow"), flow))
        yield eager("`load`", lambda: cnf.load(Path(folder, "flow")))
    data = np.sinh(np.asarray(points(5000, 10)))
    for method in ("flow_matching", "likelihood"):
        settings = {
            "method": method,
            "num_steps": 2 if options.quick else 100,
            "progress_bar": False,
        }
        yield eager(
            f"`fit`, {method}, 100 batches", lambda s=settings: cnf.fit(KEY, data, **s).losses, 0
        )
    if not options.quick:
        yield from scaling()
