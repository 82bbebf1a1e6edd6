"""The model means what it means to NumPyro, with the data that it had when the fit started."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, fitted, target_of
from jax.experimental import io_callback
from numpy.testing import assert_allclose
from numpyro import handlers, sample
from numpyro.infer import MCMC, init_to_value
from random_models import compare_with_numpyro
from scipy import special, stats

import numpyro_cnf as cnf
from numpyro_cnf._model import groups
from numpyro_cnf._model.jaxprs import Dependence
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.padding import Subsample, log_padding
from numpyro_cnf._model.program import Program
from numpyro_cnf._model.split import Split

pytestmark = pytest.mark.usefixtures("unoptimised")
POINTS = np.array([[-0.7], [0.2], [1.5]])
SETTINGS = {"lower": 0.0}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
def test_a_random_model_agrees_with_numpyro(seed):
    assert compare_with_numpyro(seed) in ("agrees", "refused")


def with_held_out_row():
    mean = sample("mean", dist.Normal())
    sample("y", dist.Normal(mean + sample("effect", dist.Normal())), obs=0.0)
    sample("held_out", dist.Normal(mean), obs=9.0)


@pytest.mark.parametrize(
    ("options", "expected_sites"),
    [
        ({"hide": ["held_out"]}, ["mean", "effect", "y"]),
        ({"hide": ["held_out", "effect"]}, ["mean", "effect", "y"]),
        ({"expose": ["mean"]}, ["mean", "effect", "y", "held_out"]),
    ],
)
def test_a_guide_searches_hidden_latents_and_not_held_out_rows(options, expected_sites):
    blocked = handlers.block(handlers.seed(with_held_out_row, 0), **options)
    assert list(cnf.AutoCNFNormal(blocked).model_for().whole.trace) == expected_sites


def test_masked_labels_do_not_change_the_density():
    def model():
        mean = sample("mean", dist.Normal())
        with numpyro.plate("rows", 3), handlers.mask(mask=jnp.arange(3) < 1):
            label = sample("label", dist.Categorical(jnp.ones(3) / 3))
            sample("y", dist.Normal(mean + label), obs=jnp.ones(3))

    likelihood = special.logsumexp(stats.norm(POINTS + np.arange(3)).logpdf(1), 1) - np.log(3)
    expected = likelihood + stats.norm.logpdf(POINTS[:, 0])
    assert_allclose(target_of(model).log_densities(POINTS), expected, atol=1e-5)


def test_the_padding_of_a_subsample_follows_its_indices():
    def model():
        with numpyro.plate("rows", 4):
            sample("y", dist.Normal(), obs=jnp.ones(4), obs_mask=jnp.arange(4) < 2)

    traced, free = Model.of(model, (), {}), {"y_unobserved": jnp.array([5.0, 0.5])}
    subsample = Subsample("rows", jnp.array([3, 1]))
    padding = log_padding(traced.trace, traced.padded_masks, free, subsample)
    assert_allclose(padding, 2 * stats.norm.logpdf(0.5), rtol=1e-6)


def test_enumeration_without_a_plate_is_refused():
    def model():
        mean = sample("mean", dist.Normal()) + 3 * sample("label", dist.Bernoulli(0.5))
        sample("y", dist.Normal(mean), obs=jnp.array([0.0, 3.0]))

    with pytest.raises(ValueError, match="Missing a plate"):
        fitted(model)


def test_the_call_style_of_mcmc_run_names_the_arguments():
    for args, kwargs in (((1.0,), {}), ((), {"y": 1.0})):
        with pytest.raises(TypeError, match="model_args.*model_kwargs"):
            cnf.fit_posterior(KEY, with_held_out_row, *args, **kwargs)


def test_a_model_that_is_valid_only_at_init_loc_fn_fits_and_loads(tmp_path):
    def model():
        width = sample("width", dist.ImproperUniform(dist.constraints.real, (), ()))
        sample("z", dist.Normal(width, 1.0), obs=100.0)
        sample("y", dist.Normal(0.0, width - 50), obs=1.0)

    posterior = fitted(model, init_loc_fn=init_to_value(values={"width": 100.0}))
    cnf.save(tmp_path / "fit", posterior)
    draws = cnf.load(tmp_path / "fit", model=model).resample(KEY, (4000,))
    assert draws["width"].mean() == pytest.approx(100, abs=0.1)


def bounded_by_a_global(data):
    x = sample("x", dist.Uniform(SETTINGS["lower"], SETTINGS["lower"] + 20))
    sample("y", dist.Normal(x, 2.0), obs=data["y"])


def test_a_result_ignores_later_changes_and_flow_hmc_takes_its_own_arguments(monkeypatch):
    buffer = np.full(32, 10, np.float32)
    data = {"y": buffer[-buffer.ctypes.data % 64 // 4 :][:16]}  # JAX can alias an aligned array.
    posterior = fitted(bounded_by_a_global, data)
    pickled, kernel = pickle.dumps(posterior), cnf.FlowHMC(posterior)
    data["y"] += 1
    mcmc = MCMC(kernel, num_warmup=100, num_samples=300, progress_bar=False)
    mcmc.run(KEY, data)
    assert mcmc.get_samples()["x"].mean() == pytest.approx(11, abs=0.2)
    monkeypatch.setitem(SETTINGS, "lower", 100.0)
    assert posterior.resample(KEY, (4000,))["x"].mean() == pytest.approx(10, abs=0.05)
    assert np.all(cnf.to_arviz(posterior, KEY).observed_data["y"] == 10)
    with pytest.raises(ValueError, match="has changed since"):
        pickle.loads(pickled).resample(KEY)


def find_groups(model, *args):
    traced = Model.of(model, args, {})
    return groups.Groups.find(traced.target, Split.along(traced.layout, traced.trace, "groups"))


def with_group_likelihood(log_likelihood):
    with numpyro.plate("groups", 5):
        effect = sample("effect", dist.Normal(sample("scale", dist.Normal())))
    numpyro.factor("y", log_likelihood(effect))


def test_compiled_code_is_not_shared_between_derivative_rules_with_other_data():
    compute_gradient = jax.jit(jax.grad(lambda u, found: found(jnp.zeros(0), u)[0].sum()))
    for y in np.array([[1.0], [7.0]]) * np.ones(5):
        log_likelihood = jax.custom_jvp(jnp.square)
        log_likelihood.defjvps(lambda tangent, _, effect, y=y: (y - effect) * tangent)
        found = find_groups(lambda f=log_likelihood: with_group_likelihood(f))
        assert_allclose(compute_gradient(jnp.zeros((2, 5)), found)[0], y)


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint])
def test_groups_are_found_in_a_sum_inside_a_call(transform):
    assert find_groups(lambda: with_group_likelihood(transform(lambda u: jnp.sum(u**2))))


def test_groups_are_found_when_equal_evaluations_differ_in_their_last_digits(monkeypatch, rng):
    def evaluate_with_noise(*args, evaluate=groups._evaluate):
        arrays = evaluate(*args)
        return [a * (1 + 4 * jnp.finfo(a.dtype).eps * rng.uniform(size=a.shape)) for a in arrays]

    monkeypatch.setattr(groups, "_evaluate", evaluate_with_noise)
    assert find_groups(lambda: with_group_likelihood(jnp.square))
    assert not find_groups(lambda: with_group_likelihood(lambda u: u * jnp.roll(u, 1)))


def test_no_cache_keeps_the_data_of_a_program():
    data = jnp.arange(1234.0)
    Program.trace(lambda x, data=data: (x * data).sum(), jax.ShapeDtypeStruct((), data.dtype))
    reference = weakref.ref(data)
    del data
    gc.collect()
    assert reference() is None


def test_an_io_callback_counts_against_the_cap_and_is_not_run_for_other_sites():
    calls = []

    def model():
        x = sample("x", dist.Normal())
        mean = io_callback(lambda x: calls.append(x) or np.asarray(x), x, x)
        sample("y", dist.Normal(mean), obs=1.0)

    posterior = fitted(model, max_evaluations=500, max_steps=0)
    posterior.summary()
    jax.effects_barrier()
    assert 400 < len(calls) <= posterior.num_evaluations <= 500


def test_a_callback_inside_custom_root_is_found():
    def model():
        x = sample("x", dist.Normal())
        root = jax.lax.custom_root(
            lambda root: jnp.sinh(root) - x,
            0.0,
            lambda function, _: jax.pure_callback(np.arcsinh, x, -function(0.0)),
            lambda linear_map, y: y / linear_map(1.0),
        )
        sample("y", dist.Normal(root), obs=1.0)

    expected = stats.norm.logpdf(POINTS) + stats.norm.logpdf(1, np.arcsinh(POINTS))
    assert_allclose(target_of(model).log_densities(POINTS), expected[:, 0], atol=1e-5)


def test_dependence_follows_each_carry_of_a_loop():
    def shift(carry, _=None):
        return (carry[0] + 1, carry[2], carry[3], carry[3]), None

    def run_loops(a, b):
        scanned = jax.lax.scan(shift, (a, a, a, b), length=3)[0]
        looped = jax.lax.while_loop(lambda c: c[0] < 3, lambda c: shift(c)[0], (a, a, a, b))
        bounded = jax.lax.while_loop(lambda c: c < b, lambda c: c + 1, a)
        branched = jax.lax.cond(a > 0, lambda: (a, b), lambda: (a, a))
        return scanned[:2], looped[:2], branched, bounded

    flags = Dependence().propagate(jax.make_jaxpr(run_loops)(0.0, 0.0), [False, True])
    assert flags == [False, True] * 3 + [True]
