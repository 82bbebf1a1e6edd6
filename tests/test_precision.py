"""Rounding does not change an answer that is called reliable."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, fitted, linear_flow, linear_log_prob, target_of
from numpy.testing import assert_allclose
from numpyro import sample
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import NeuTraReparam
from scipy import special, stats
from tqdm import tqdm

import numpyro_cnf as cnf
from numpyro_cnf._guides.start import search
from numpyro_cnf._model.float64 import call_in_float64
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.precision import PrecisionCheck
from numpyro_cnf._x64 import set_x64

pytestmark = pytest.mark.skipif(jax.config.jax_enable_x64, reason="these start from float32")
Y = np.random.default_rng(0).negative_binomial(5, 0.3, 400)


def overdispersed(prior=None):
    shape = jnp.exp(sample("log_shape", prior or dist.Cauchy(0.0, 5.0)))
    sample("y", dist.NegativeBinomial2(12.0, shape), obs=Y)


def log_joint(log_shape):
    shape = np.exp(log_shape)[:, None]
    log_likelihood = stats.nbinom(shape, shape / (shape + 12)).logpmf(Y).sum(1)
    return log_likelihood + stats.cauchy(0, 5).logpdf(log_shape)


def test_the_estimate_covers_the_true_error_and_is_small_where_that_is():
    target, x = Model.of(overdispersed, (), {}).target, np.linspace(0, 20, 11)
    errors, estimates = (
        np.abs(target.log_densities(x[:, None]) - log_joint(x)),
        target.rounding(x[:, None]),
    )
    assert (errors < 3 * estimates + 1e-3).all() and estimates[:3].max() < 0.01


@pytest.mark.long
def test_the_search_refuses_peaks_that_rounding_makes(rng):
    model, quiet = Model.of(overdispersed, (), {}), functools.partial(tqdm, disable=True)
    modes = search(
        rng, model, model.target, model.prior(model.target), np.zeros((1, 1)), 0.1, quiet
    )
    grid = np.linspace(0, 3, 301)
    assert model.target.log_densities(np.array([[40.0]]))[0] > log_joint(grid).max()
    (mode,) = modes.gaussians
    assert not modes.impropriety and not modes.crowded
    assert mode.elbo == pytest.approx(special.logsumexp(log_joint(grid)) + np.log(0.01), abs=0.02)


@pytest.mark.long
def test_a_posterior_that_lies_in_rounding_error_is_not_trusted():
    model = functools.partial(overdispersed, dist.Normal(40.0, 0.1))
    fit = cnf.fit_posterior(KEY, model, max_steps=0, effort=0.05, progress_bar=False)
    assert not fit.reliable and "rounding error" in fit.doubt


HIGHER_ORDER = {
    "jit": lambda f, x: jax.jit(f)(x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "cond": lambda f, x: jax.lax.cond(x > 0, f, jnp.zeros_like, x),
    "scan": lambda f, x: jax.lax.scan(lambda _, x: (f(x), None), 0 * x, x[None])[0],
    "while": lambda f, x: jax.lax.while_loop(
        lambda c: c[0] < 1, lambda c: (c[0] + 1, f(x)), (0.0, 0 * x)
    )[1],
    "custom_jvp": lambda f, x: with_zero_derivative(f)(x),
}


def with_zero_derivative(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda tangent, *_: 0 * tangent)
    return wrapped


@pytest.mark.parametrize("name", HIGHER_ORDER)
def test_rounding_is_seen_and_removed_inside_a_higher_order_primitive(name):
    count = jnp.array(10**7)  # A 32-bit array that the model closes over.

    def model():
        rate = sample("rate", dist.LogNormal(16.0, 1.0))

        def log_likelihood(rate):
            return count * jnp.log(rate) - rate - jax.scipy.special.gammaln(count + 1)

        numpyro.factor("y", HIGHER_ORDER[name](log_likelihood, rate))

    traced, x = Model.of(model, (), {}, forward_mode=True), np.log([[1e7]])
    assert traced.target.rounding(x)[0] > 1
    with jax.enable_x64():
        actual = traced.with_float64().target.value(jnp.asarray(x[0]), {})
    assert_allclose(actual, stats.poisson(1e7).logpmf(10**7) + stats.norm(16).logpdf(x[0]), 1e-7)


def test_a_float32_flow_is_evaluated_in_float64():
    flow = linear_flow(steps=cnf.FixedSteps(32))
    with jax.enable_x64():
        actual = target_of(lambda: sample("x", flow)).log_densities(np.ones((1, 2)))
    assert_allclose(actual, linear_log_prob(np.ones((1, 2))), 1e-6)


def test_a_float64_call_works_under_jit_and_vmap():
    def subtract_offset(x):
        return jnp.cumsum(jnp.stack([x + 1e9, -1e9]))[jnp.argmax(jnp.stack([x, 2 * x]))]

    call = jax.jit(functools.partial(call_in_float64, subtract_offset))
    assert_allclose(jax.vmap(call)(jnp.array([0.25, 0.5])), [0.25, 0.5])


def measure_rounding(model, mean, scale, perturbed_count=0):
    traced = Model.of(model, (), {})
    draws = np.random.default_rng(0).normal(mean, scale, (1024, 1))
    return PrecisionCheck(traced).measure(traced.target, draws, 16, perturbed_count)


@pytest.mark.parametrize(
    ("model", "mean", "scale", "is_sufficient"),
    [
        (lambda: sample("x", dist.Normal(100.0, 1.0)), 100, 1, True),
        (lambda: sample("x", dist.Normal(1e6, 0.01)), 1e6, 0.01, False),
        (lambda: sample("x", dist.Uniform(-1e6, 1e6)), 4e-6, 3e-7, False),
        (lambda: numpyro.deterministic("t", 2.46e6 + sample("x", dist.Normal())), 0, 0.1, False),
        (lambda: sample("x", dist.Beta(3.0, 0.25)), 5, 4, False),
        (lambda: sample("x", dist.Gamma(0.01, 1.0)), -30, 30, False),
    ],
)
def test_float32_is_compared_with_float64(model, mean, scale, is_sufficient):
    assert measure_rounding(model, mean, scale).is_sufficient == is_sufficient


@pytest.mark.long
def test_a_density_that_cancels_alike_in_both_precisions_fails():
    rounding = measure_rounding(
        functools.partial(overdispersed, dist.Normal(60.0, 0.1)), 60, 0.1, 4
    )
    assert "rounding error" in rounding.describe_failure()


def test_a_model_that_float64_cannot_trace_gets_its_error_and_no_retry():
    start = jnp.array(1e6, "float32")

    def model():
        x = sample("x", dist.Normal())
        total = jax.lax.scan(lambda c, _: (c + x, None), start, length=1)[0]
        sample("y", dist.Normal(total - 1e6, 0.01), obs=0.0)

    rounding = measure_rounding(model, 0, 0.01)
    assert rounding.extrapolated_sites is None and "rounding error" in rounding.describe_failure()


@pytest.mark.parametrize(
    ("prior", "name"),
    [(dist.Beta(0.05, 0.05), "both bounds"), (dist.Gamma(0.002, 1.0), "zero")],
)
def test_extrapolation_integrates_the_mass_at_a_bound(prior, name):
    model = Model.of(lambda: sample("x", prior), (), {}).with_float64(("x",))
    u = np.sinh(np.linspace(-10, 10, 4001))
    with jax.enable_x64():
        density = np.exp(model.target.log_densities(u[:, None]))
    assert np.trapezoid(density, u) == pytest.approx(1, abs=1e-3), name


TIMES = 2_460_000 + np.random.default_rng(0).uniform(0, 20, 50)
WAVE = np.sin(2 * np.pi * TIMES / 3.3)
SIGNAL = 2 * WAVE + np.random.default_rng(1).normal(0, 0.01, len(TIMES))
AMPLITUDE = stats.norm(WAVE @ SIGNAL / (WAVE @ WAVE + 1e-4), 0.01 / np.sqrt(WAVE @ WAVE + 1e-4))


def light_curve(times, y):
    amplitude = sample("amplitude", dist.Normal())
    sample("y", dist.Normal(amplitude * jnp.sin(2 * np.pi * times / 3.3), 0.01), obs=y)


@pytest.fixture(scope="module")
def julian():
    return fitted(light_curve, TIMES, SIGNAL)


def assert_amplitude(draws):
    draws = np.asarray(draws["amplitude"], float)
    assert abs(draws.mean() - AMPLITUDE.mean()) < 0.2 * AMPLITUDE.std()
    assert draws.std() == pytest.approx(AMPLITUDE.std(), rel=0.15)


def test_julian_dates_give_the_exact_posterior_and_change_no_setting(julian, tmp_path):
    covariance = np.outer(WAVE, WAVE) + 1e-4 * np.eye(len(WAVE))
    expected = stats.multivariate_normal(cov=covariance).logpdf(SIGNAL)
    assert julian.reliable and julian.log_evidence == pytest.approx(expected, abs=0.005)
    cnf.save(tmp_path / "fit", julian)
    loaded = cnf.load(tmp_path / "fit", model=light_curve, model_args=(TIMES, SIGNAL))
    for posterior in (julian, loaded, pickle.loads(pickle.dumps(julian))):
        assert_amplitude(posterior.resample(KEY, (2000,)))
    assert_amplitude(julian.guide.sample_posterior(KEY, julian.params, sample_shape=(2000,)))
    tree = cnf.to_arviz(julian, KEY)
    amplitude = float(tree.posterior["amplitude"][0, 0])
    assert_allclose(
        tree.log_likelihood["y"][0, 0], stats.norm(amplitude * WAVE, 0.01).logpdf(SIGNAL), 1e-6
    )
    assert not jax.config.jax_enable_x64


@pytest.mark.filterwarnings("error")
def test_a_float64_result_feeds_flow_hmc(julian):
    options = {"num_warmup": 50, "num_samples": 300, "progress_bar": False}
    mcmc = MCMC(cnf.FlowHMC(julian), num_chains=4, chain_method="vectorized", **options)
    mcmc.run(KEY, TIMES, SIGNAL)
    assert_amplitude(mcmc.get_samples())


@pytest.mark.long
def test_a_float64_result_feeds_neutra(julian):
    neutra = NeuTraReparam(julian.guide, julian.params)
    mcmc = MCMC(
        NUTS(neutra.reparam(light_curve)), num_warmup=100, num_samples=1000, progress_bar=False
    )
    mcmc.run(KEY, TIMES, SIGNAL)
    assert_amplitude(mcmc.get_samples())
    assert_amplitude(neutra.transform_sample(mcmc.get_samples()["auto_shared_latent"]))


def test_globals_that_jax_has_already_converted_are_read_again():
    times = TIMES.copy()

    def model():
        numpyro.factor("phase", jnp.sin(sample("frequency", dist.Normal()) * times).sum())

    def assert_float64_density():
        target = Model.of(model, (), {}).with_float64().capture().target
        with set_x64():
            actual = target.log_densities(np.ones((1, 1)))
        assert_allclose(actual, stats.norm.logpdf(1) + np.sin(times).sum(), atol=1e-6)

    # Each jaxpr keeps JAX's converted copy of `times` alive, as an `MCMC` object does.
    jaxprs = [jax.make_jaxpr(lambda x: x * times)(1.0)]
    assert_float64_density()
    with jax.enable_x64():
        jaxprs.append(jax.make_jaxpr(lambda x: x * times)(1.0))
    times += 1
    assert_float64_density()
    with set_x64():
        jaxprs.append(jax.make_jaxpr(lambda x: x * times)(1.0))
    assert jnp.asarray(times).dtype == jnp.result_type(float)


@pytest.mark.long
def test_an_offset_latent_has_float64_draws_that_mcmc_refuses_to_round():
    def model():
        sample("y", dist.Normal(sample("t", dist.Normal(2.46e6, 1.0)), 0.01), obs=2_460_000.125)

    posterior = fitted(model, max_evaluations=5000)
    draws = posterior.resample(KEY, (4000,))["t"]
    assert posterior.reliable and posterior.num_evaluations <= 5000
    assert_allclose([draws.mean() - 2.46e6, draws.std()], [0.125, 0.01], atol=0.001)
    mcmc = MCMC(cnf.FlowHMC(posterior), num_warmup=5, num_samples=5, progress_bar=False)
    with pytest.raises(ValueError, match=r"too coarse for the sites \['t'\]"):
        mcmc.run(KEY)


@pytest.mark.long
def test_mass_that_float64_loses_at_a_bound_is_in_the_evidence():
    def model():
        sample("successes", dist.Binomial(10, sample("rate", dist.Beta(0.05, 0.05))), obs=10)

    posterior = fitted(model)
    expected = stats.betabinom.logpmf(10, 10, 0.05, 0.05)
    assert posterior.reliable and posterior.log_evidence == pytest.approx(expected, abs=0.03)
