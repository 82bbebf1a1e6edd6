"""`log_prob` with its gradient, beside the stock diffrax recipe and zuko."""

import importlib.util

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import numpyro_cnf as cnf
from benchmarks import stock
from benchmarks.timing import cold, race
from numpyro_cnf._ode.products import product
from numpyro_cnf._ode.runge_kutta import tableau_of
from numpyro_cnf._ode.steps import VariableSteps

KEY = jax.random.key(0)
TSIT5 = cnf.FixedSteps(10, solver=diffrax.Tsit5())


class OwnField(eqx.Module):
    """A field as a user would write it."""

    net: eqx.nn.MLP

    def __init__(self, dim, width):
        self.net = eqx.nn.MLP(dim + 1, dim, width, 2, jnp.tanh, key=KEY)

    def __call__(self, t, x, condition):
        return self.net(jnp.append(x, t))


def mlp(dim, width=64, **options):
    """The default field, with noise on its weights so that it moves."""
    rng, field = np.random.default_rng(0), cnf.MLPField(dim, key=KEY, width=width, **options)
    return jax.tree.map(lambda w: w + 0.5 * width**-0.5 * rng.standard_normal(w.shape), field)


def flow_of(fields, dim, steps=TSIT5, t1=1.0):
    blocks = [cnf.CNFTransform(field, steps=steps, t1=t1) for field in fields]
    return cnf.CNFDistribution(dist.Normal(np.zeros(dim, np.float32), 1.0), blocks)


def points(*shape):
    return jnp.asarray(np.random.default_rng(1).standard_normal(shape), float)


def with_gradient(log_prob, fields, x):
    """A call for the value and the gradient: in the weights, or in the value of one point."""
    arrays, rest = eqx.partition(fields, eqx.is_array)

    def total(arrays, x):
        return log_prob(eqx.combine(arrays, rest), x).mean()

    compiled = jax.jit(jax.value_and_grad(total, int(x.ndim == 1)))
    return lambda: compiled(arrays, x)


def compare(case, fields, x, seconds, t1=1.0, adaptive=None, key=None):
    steps = cnf.AdaptiveSteps(rtol=adaptive, atol=adaptive) if adaptive else TSIT5
    calls = [
        with_gradient(lambda f, x: flow_of(f, x.shape[-1], steps, t1).log_prob(x), fields, x),
        with_gradient(
            lambda f, x: stock.log_prob(f, x, t1=t1, adaptive=adaptive, key=key), fields, x
        ),
    ]
    cold()
    first, later = race(calls, seconds)
    if key is None:
        np.testing.assert_allclose(calls[0]()[0], calls[1]()[0], rtol=1e-3)
    return {
        "case": case,
        "ours ms": 1e3 * later[0],
        "peer ms": 1e3 * later[1],
        "speed-up": later[1] / later[0],
        "ours first s": first[0],
        "peer first s": first[1],
    }


def against_zuko(dim, width, batch, seconds):
    """Equal width; zuko at its default tolerance, and ours with the least work to match it."""
    import torch
    import zuko

    torch.manual_seed(0)
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    peer = zuko.flows.CNF(dim, hidden_features=(width, width), exact=True).to(device)
    tight = zuko.flows.CNF(dim, hidden_features=(width, width), atol=1e-10, rtol=1e-9).to(device)
    tight.load_state_dict(peer.state_dict())
    fields, x = [mlp(dim, width)], points(batch, dim)
    rows = torch.tensor(np.asarray(x), device=device)
    with torch.no_grad():
        error = float(
            (peer().log_prob(rows[:32]) - tight.double()().log_prob(rows[:32].double()))
            .abs()
            .mean()
        )
    exact = flow_of(fields, dim, cnf.FixedSteps(64)).log_prob(x)
    ours_at = [cnf.FixedSteps(n) for n in range(1, 33)]
    ours_at += [cnf.FixedSteps(n, solver=diffrax.Tsit5()) for n in range(1, 22)]
    for steps in sorted(ours_at, key=lambda s: s.n * len(tableau_of(s.solver).nodes)):
        trial = flow_of(fields, dim, VariableSteps(steps.n, steps.solver))
        if np.abs(trial.log_prob(x) - exact).mean() <= max(error, 1e-5):
            break

    def theirs():
        peer.zero_grad()
        loss = peer().log_prob(rows).mean()
        loss.backward()
        return loss.item()

    ours = with_gradient(lambda f, x: flow_of(f, dim, steps).log_prob(x), fields, x)
    later = race([ours, theirs], seconds)[1]
    return {
        "case": f"{dim}-D, width {width}, batch {batch}, against zuko "
        f"(error {error:.0e}; {steps.n} {type(steps.solver).__name__} steps)",
        "ours ms": 1e3 * later[0],
        "peer ms": 1e3 * later[1],
        "speed-up": later[1] / later[0],
    }


def product_share(row, dim, width, batch, seconds):
    """The share of this machine's matrix-product rate that a case reaches."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    a, square = points(size, size), jax.jit(lambda a: product(a, a))
    rate = 2 * size**3 / race([lambda: square(a)], seconds)[1][0]
    # Sixty evaluations of four products: forward, recomputed (less one), and twice backward.
    flops = 60 * 2 * batch * (8 * width**2 + 7 * dim * width)
    share = flops / (row["ours ms"] / 1e3) / rate
    return {"case": f"{dim}-D runs at {share:.0%} of the measured {rate / 1e9:,.0f} GFLOP/s"}


def run(options):
    # This also starts the compiler, which would otherwise count against the first call.
    tiny = compare("2-D, width 8, batch 10", [mlp(2, 8)], points(10, 2), 0)
    if options.quick:
        yield tiny
        return
    on_cpu = jax.default_backend() == "cpu"
    width, batch = (128, 256) if on_cpu else (256, 4096)
    wide, name = ([mlp(43, width)], points(batch, 43), 4.0), f"43-D, width {width}, batch {batch}"
    squash = [cnf.ConcatSquashField(2, key=key) for key in jax.random.split(KEY)]
    yield compare("2-D, width 64, batch 500", [mlp(2)], points(500, 2), 4.0)
    yield (row := compare(name, *wide))
    yield compare(f"{name}, against Hutchinson", *wide, key=KEY)
    yield compare("one 10-D point, width 64", [mlp(10)], points(10), 3.0)
    yield compare("ConcatSquash stack, 2-D, batch 500", squash, points(500, 2), 3.0, t1=0.5)
    own = [OwnField(10, 64)]
    for label, fields, adaptive in (
        ("own field", own, None),
        ("adaptive", [mlp(10)], 1e-5),
        ("adaptive, own field", own, 1e-5),
    ):
        for size, x in (("10-D, batch 256", points(256, 10)), ("one 10-D point", points(10))):
            yield compare(f"{label}, {size}", fields, x, 2.0, adaptive=adaptive)
    if importlib.util.find_spec("zuko"):
        yield against_zuko(2, 64, 500, 1.0)
        yield against_zuko(43, width, batch, 1.0)
    yield product_share(row, 43, width, batch, 1.0)
