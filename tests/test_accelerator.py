"""What a GPU will be given: its programs, the sizes of its work, and its waits for the host."""

import collections
import contextlib
import re
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, banana_draws, normal, perturbed, target_of, vector

import numpyro_cnf as cnf
from numpyro_cnf import _device
from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import Flow, Weights
from numpyro_cnf._guides.objective import PathObjective
from numpyro_cnf._mcmc import tempering
from numpyro_cnf._model import target as targets
from numpyro_cnf._ode.steps import VariableSteps
from numpyro_cnf._posterior.tempered import _size_and_budget
from numpyro_cnf._search.mixture import Mixture
from numpyro_cnf._training import loop

GB = 2**30
DESIGN = np.random.default_rng(0).normal(size=(20, 3))
UNIT = Mixture(Whitening.from_moments(np.zeros(3), np.eye(3)))


def with_products(y=DESIGN[:, 0]):
    beta = vector("beta", dist.Normal(), 3)
    numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", DESIGN @ beta)), obs=y)


@contextlib.contextmanager
def on_a_gpu(memory=16 * GB):
    """The package makes the choices that it would make there."""
    settings = dict(jax.config.values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        patch.setattr(_device, "_memory", lambda: memory)
        jax.clear_caches()
        try:
            yield patch
        finally:
            jax.clear_caches()
    assert dict(jax.config.values) == settings


def test_jax_default_device_overrides_the_default_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not _device.on_cpu()
    for device in ("cpu", jax.devices("cpu")[0]):
        with jax.default_device(device):
            assert _device.on_cpu()


def check_for_cuda(function, *args):
    arrays, rest = eqx.partition(args, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)

    def flat(*leaves):
        return jax.tree.leaves(function(*eqx.combine(structure.unflatten(leaves), rest)))

    # Exporting refuses a host callback, and any other call that a GPU's runtime may lack.
    text = jax.export.export(jax.jit(flat), platforms=["cuda"])(*leaves).mlir_module()
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    assert products and "callback" not in text
    assert not [line for line in products if "HIGHEST, HIGHEST" not in line]


class Reached(Exception):
    pass


def arguments_of(module, name, call):
    """The arguments with which `call` first reaches a function."""

    def stop(*args):
        raise Reached(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Reached) as reached:
        patch.setattr(module, name, stop)
        call()
    return reached.value.args


def test_the_check_catches_default_precision_and_callbacks():
    with pytest.raises(AssertionError):
        check_for_cuda(jnp.matmul, DESIGN.T, DESIGN)
    with pytest.raises((AssertionError, NotImplementedError, ValueError)):
        check_for_cuda(lambda x: jax.pure_callback(np.sin, x, x), jnp.ones(2))


@pytest.mark.parametrize("rows", [(), (5,)])
def test_densities_and_draws_lower_for_cuda(banana, rows):
    net = eqx.nn.MLP(2, 2, 8, 1, key=KEY)
    base = dist.MultivariateNormal(jnp.zeros(2), jnp.eye(2))
    own = cnf.CNFDistribution(base, cnf.CNFTransform(lambda t, x, _: net(x)))
    with on_a_gpu():
        for flow in (banana.distribution, own):
            gradient = jax.value_and_grad(lambda x, flow=flow: flow.log_prob(x).sum())
            check_for_cuda(gradient, jnp.ones((*rows, 2)))
            check_for_cuda(lambda flow: flow.sample(KEY, rows), flow)


@pytest.mark.parametrize("method", ["flow_matching", "likelihood"])
def test_a_chunk_of_a_priors_training_lowers_for_cuda(rng, method):
    data = banana_draws(rng, 4000)
    args = arguments_of(loop, "_run", lambda: cnf.fit(KEY, data, method=method, progress_bar=False))
    with on_a_gpu():
        check_for_cuda(loop._run, *args)


def test_a_posteriors_training_and_correction_lower_for_cuda(rng):
    weights = perturbed(Weights.identity(KEY, UNIT, 8))
    with on_a_gpu():
        target, optimizer = target_of(with_products), loop._default_optimizer()
        objective = PathObjective(targets.on_device(UNIT), target, cnf.FixedSteps(4), 8, True)
        chunk = jax.random.key_data(KEY), np.array([0, 5, 5], np.int32), np.ones(5, np.float32)
        state = jax.tree.map(jnp.zeros_like, loop._start.__wrapped__(weights, optimizer))
        check_for_cuda(loop._run, state, objective, optimizer, *chunk, None)
        for function in (targets._values, targets._gradients):
            check_for_cuda(function, target, DESIGN.astype(jnp.result_type(float)))
        flow = Flow(UNIT, weights, VariableSteps(4)).on_host()
        path = tempering.Path(rng, target, flow, 64, several_modes=False, on_sweep=lambda _: None)
        check_for_cuda(
            tempering._sweep, *arguments_of(tempering, "_sweep", lambda: path.pilot(1e12))
        )


def test_a_step_of_flow_hmc_lowers_for_cuda():
    with on_a_gpu() as patch:
        posterior = cnf.fit_posterior(KEY, with_products, progress_bar=False)
        flow = Flow(UNIT, perturbed(Weights.identity(KEY, UNIT, 8)), VariableSteps(4))
        patch.setattr(type(posterior.guide), "flow_of", lambda *_: targets.on_device(flow))
        patch.setattr("numpyro_cnf._mcmc.kernel.cheapest_proposal", lambda flow, *_: flow)
        kernel = cnf.FlowHMC(posterior)
        state = kernel.init(jax.random.split(KEY, 4), 10, None, (), {})
        check_for_cuda(lambda state: kernel.sample(state, (), {}), state)
        check_for_cuda(kernel.postprocess_fn((), {}), {"beta": jnp.ones(3)})


def largest_array(jaxpr):
    """The numbers in the largest array inside the outermost loops."""

    def sizes(jaxpr, inside):
        for equation in jaxpr.eqns:
            if inside:
                yield from (variable.aval.size for variable in equation.outvars)
            for body in jax.extend.core.jaxprs_in_params(equation.params):
                yield from sizes(body, inside or equation.primitive.name in ("scan", "while"))

    return max(sizes(jaxpr, False))


@pytest.mark.parametrize("memory", [4 * GB, 60 * GB])
@pytest.mark.parametrize(("dim", "depth"), [(2, 2), (100, 3), (2000, 2)])
def test_a_solve_fills_a_gpu_within_its_memory(memory, dim, depth):
    field = jax.eval_shape(lambda: cnf.MLPField(dim, key=KEY, width=128, depth=depth))

    def log_prob(field, x):
        block = cnf.CNFTransform(field, steps=cnf.FixedSteps(2))
        return cnf.CNFDistribution(normal(dim), block).log_prob(x)

    with on_a_gpu(memory):
        jaxpr = jax.make_jaxpr(log_prob)(field, jax.ShapeDtypeStruct((10**6, dim), np.float32))
    assert memory / 2000 < 4 * largest_array(jaxpr.jaxpr) < memory / 100


@pytest.mark.parametrize("dim", [3, 2000, 200_000])
def test_a_models_batches_follow_the_device_and_the_dimension(dim):
    flow = Flow(Mixture(Whitening(np.zeros(dim), np.ones(dim), np.eye(dim, 1), np.ones(1))))

    def sizes(memory):
        with on_a_gpu(memory):
            target = target_of(lambda: vector("x", dist.Normal(), dim))
            return np.array([target.batch, target.block, _size_and_budget(target, flow, 1)[0]])

    small, large = sizes(4 * GB), sizes(60 * GB)
    assert (small <= large).all() and (small < large).any()
    assert 4 * dim * small.max() < 4 * GB / 30 and 4 * dim * large.max() < 60 * GB / 100
    assert (large * dim >= np.minimum(10**6, 2048 * dim)).all()


@contextlib.contextmanager
def counting_reads():
    """Count the arrays that the host reads, by the file that asked for each."""
    kind, reads = type(jnp.zeros(1)), collections.Counter()

    def counted(read):
        def count(*args, **kwargs):
            frame = sys._getframe()
            while frame and "numpyro_cnf/_" not in frame.f_code.co_filename:
                frame = frame.f_back
            reads[frame and frame.f_globals["__name__"].rpartition(".")[2]] += 1
            return read(*args, **kwargs)

        return count

    with pytest.MonkeyPatch.context() as patch:
        for name in ("__buffer__", "__array__", "__bool__", "__float__", "__int__", "__index__"):
            patch.setattr(kind, name, counted(getattr(kind, name)))
        yield reads


def test_training_waits_for_the_host_only_between_chunks(rng):
    a, b = banana_draws(rng, 4000).T
    with counting_reads() as reads:
        result = cnf.fit(KEY, {"a": a, "b": b}, num_steps=800, progress_bar=False)
    chunks = len(result.validation_steps) - 1
    assert chunks <= 24 and chunks <= reads["loop"] <= 2 * chunks
    assert reads.total() < 5 * chunks + 100


def test_a_search_waits_once_for_all_its_starts(monkeypatch):
    sizes, in_blocks = [], targets.in_blocks

    def counted(function, arrays, size):
        sizes.append(len(arrays[0]))
        return in_blocks(function, arrays, size)

    monkeypatch.setattr(targets, "in_blocks", counted)
    posterior = cnf.fit_posterior(KEY, with_products, progress_bar=False)
    assert 0 < len(sizes) < 200 and max(sizes) >= posterior.num_starts / 2 > 4000


def test_tempered_runs_wait_for_the_host_only_between_temperatures(rng):
    target = target_of(with_products)
    path = tempering.Path(
        rng, target, Flow(UNIT), 256, several_modes=False, on_sweep=lambda _: None
    )
    stages, counts = path.pilot(1e12)[0], []
    for sweeps in (2, 20):
        with counting_reads() as reads:
            path.follow([stage._replace(sweeps=sweeps) for stage in stages])
        counts.append(reads.total())
    assert len(stages) < counts[0] == counts[1]
