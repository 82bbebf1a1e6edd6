"""Models with groups or a series, through `fit_posterior`, SVI and `FlowHMC`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from helpers import KEY
from numpy.testing import assert_allclose
from numpyro import handlers, plate, sample
from numpyro.infer import MCMC, SVI, Predictive, Trace_ELBO
from numpyro.infer.reparam import NeuTraReparam
from numpyro.infer.util import log_density
from scipy import special, stats

import numpyro_cnf as cnf

COUNTS = np.random.default_rng(0).poisson(np.exp(np.random.default_rng(1).normal(-1, 2, 40)))


def counts(y):
    """Most counts are zero, which leaves their groups skewed."""
    level = sample("level", dist.Normal(0.0, 2.0))
    with plate("sites", len(y)):
        sample("y", dist.Poisson(jnp.exp(sample("z", dist.Normal(level, 2.5)))), obs=y)


def quadrature(levels, log_prior, z, log_terms):
    """The log evidence, and the first three moments of the global and of each local."""
    logs = (
        log_prior
        + special.logsumexp(log_terms, -1).sum(1)
        + len(log_terms[0]) * np.log(z[1] - z[0])
    )
    weights = special.softmax(logs)
    local = np.tensordot(weights, special.softmax(log_terms, -1), 1)

    def moments(weights, values):
        mean = weights @ values
        second, third = (np.sum(weights * (values - mean[..., None]) ** k, -1) for k in (2, 3))
        return mean, np.sqrt(second), third / second**1.5

    evidence = special.logsumexp(logs) + np.log(levels[1] - levels[0])
    return evidence, {"level": moments(weights, levels), "z": moments(local, z)}


def counts_truth():
    levels, z = np.linspace(-5, 2, 71), np.linspace(-18, 7, 800)
    log_terms = stats.poisson(np.exp(z)).logpmf(COUNTS[:, None])
    log_terms = log_terms + stats.norm(levels[:, None, None], 2.5).logpdf(z)
    return quadrature(levels, stats.norm(0, 2).logpdf(levels), z, log_terms)


def assert_moments(draws, truth, tolerance):
    for name, (mean, sd, *_) in truth.items():
        assert_allclose((np.mean(draws[name], 0) - mean) / sd, 0, atol=tolerance, err_msg=name)
        assert_allclose(np.std(draws[name], 0) / sd, 1, atol=tolerance, err_msg=name)


@pytest.fixture(scope="module")
def fit():
    options = {"model_args": (COUNTS,), "effort": 0.3, "progress_bar": False}
    return cnf.fit_posterior(KEY, counts, max_steps=200, **options)


def test_the_correction_is_exact_for_globals_and_locals(fit):
    evidence, truth = counts_truth()
    assert fit.reliable and "within each group" in repr(fit)
    assert fit.log_evidence == pytest.approx(evidence, abs=0.02)
    draws = fit.resample(KEY, (8000,))
    assert_moments(draws, truth, 0.06)
    assert_allclose(stats.skew(draws["z"]), truth["z"][2], atol=0.2)


def test_the_shared_flow_learns_the_skew(fit):
    skews = counts_truth()[1]["z"][2]
    plain = stats.skew(fit.sample(KEY, (4000,))["z"])
    assert skews[COUNTS == 0].mean() < -0.5
    assert plain[COUNTS == 0].mean() == pytest.approx(skews[COUNTS == 0].mean(), abs=0.15)
    assert fit.log_evidence - fit.elbo < 0.3


@pytest.mark.long
def test_the_guides_density_is_that_of_its_transform(fit):
    guide, params = fit.guide, fit.params
    base, transform = guide.get_base_dist(), guide.get_transform(params)
    z = base.sample(KEY)
    x, jacobian = transform(z), jax.jacfwd(transform)(z)
    log_det = np.linalg.slogdet(jacobian)[1]
    assert transform.log_abs_det_jacobian(z, x) == pytest.approx(log_det, abs=0.01)
    assert_allclose(transform.inv(x), z, atol=1e-3)
    expected = stats.norm.logpdf(z).sum() - log_det
    assert guide.get_posterior(params).log_prob(x) == pytest.approx(expected, abs=0.01)

    warped = NeuTraReparam(guide, params).reparam(counts)
    joint = log_density(counts, (COUNTS,), {}, {"level": x[0], "z": x[1:]})[0]
    neutra = log_density(warped, (COUNTS,), {}, {"auto_shared_latent": z})[0]
    assert neutra == pytest.approx(float(joint) + log_det, abs=0.02)


def test_a_grouped_posterior_is_saved_whole(fit, tmp_path):
    cnf.save(tmp_path / "fit.safetensors", fit)
    loaded = cnf.load(tmp_path / "fit.safetensors", model=counts, model_args=(COUNTS,))
    assert repr(loaded) == repr(fit)
    for method in ("sample", "resample"):
        first, second = (getattr(p, method)(KEY, (50,))["z"] for p in (fit, loaded))
        assert_allclose(first, second, atol=1e-3)
    ratios = cnf.to_arviz(loaded, KEY, num_samples=200).sample_stats["log_importance_ratio"]
    assert float(ratios.mean()) == pytest.approx(fit.log_evidence, abs=0.5)


def run(kernel, *args, **options):
    sizes = {"num_warmup": 60, "num_samples": 250, "num_chains": 16}
    mcmc = MCMC(kernel, chain_method="vectorized", progress_bar=False, **sizes, **options)
    mcmc.run(KEY, *args, extra_fields=("group_accept_prob",))
    return mcmc.get_samples(), mcmc.get_extra_fields()["group_accept_prob"].mean()


def squares(y):
    level = sample("level", dist.Normal(1.0, 0.3))
    with plate("sites", len(y)):
        sample("y", dist.Normal(sample("z", dist.Normal(level, 2.0)) ** 2, 0.3), obs=y)


@pytest.mark.long
def test_chains_jump_between_each_groups_modes():
    y = np.linspace(2, 6, 25)
    guide = cnf.AutoCNFNormal(squares)
    trace = handlers.trace(handlers.seed(guide, 0)).get_trace(y)
    params = {name: site["value"] for name, site in trace.items() if site["type"] == "param"}
    # The data differ from the guide's, and are traced, so the chain must do the work.
    draws, accepted = run(cnf.FlowHMC(guide, params), y + 0.2, jit_model_args=True)
    levels, z = np.linspace(-1, 2.5, 71), np.linspace(-4, 4, 1000)
    log_terms = stats.norm(z**2, 0.3).logpdf(y[:, None] + 0.2)
    log_terms = log_terms + stats.norm(levels[:, None, None], 2).logpdf(z)
    assert_moments(
        draws, quadrature(levels, stats.norm(1, 0.3).logpdf(levels), z, log_terms)[1], 0.1
    )
    assert 0.4 < accepted < 0.9


@pytest.mark.long
def test_the_verdict_names_groups_that_cannot_be_corrected():
    def model():
        with plate("sites", 25):
            z = sample("z", dist.Normal(0.0, 5.0))
            noise = jnp.where(jnp.arange(25) == 7, 0.05, 100.0)
            sample("y", dist.Normal(jnp.sin(3 * z), noise), obs=0.0)

    fit = cnf.fit_posterior(KEY, model, max_steps=0, effort=0.1, progress_bar=False)
    assert not fit.reliable and "Do not trust the draws or the evidence: sites[7] may" in repr(fit)


@pytest.mark.long
def test_subsampled_locals_train_under_stock_svi():
    count = 2000
    y = np.random.default_rng(0).lognormal(1.0, 2**0.5, count)

    def model(y):
        level = sample("level", dist.Normal(0.0, 10.0))
        with plate("rows", count, subsample_size=50) as index:
            z = sample("z", dist.LogNormal(level, 1.0))
            sample("y", dist.LogNormal(jnp.log(z), 1.0), obs=y[index])

    guide, data = cnf.AutoCNFNormal(model), jnp.asarray(y)
    svi = SVI(model, guide, optax.adam(3e-3), Trace_ELBO())
    result = svi.run(KEY, 1500, data, progress_bar=False)
    mean, variance = np.log(y).mean(), 2 / count
    evidence = stats.lognorm(2**0.5, scale=np.exp(mean)).logpdf(y).sum()
    evidence += stats.norm(0, 10).logpdf(mean) + np.log(2 * np.pi * variance) / 2
    assert -result.losses[-500:].mean() == pytest.approx(evidence, abs=10)
    # A new guide needs only the parameters.
    draws = cnf.AutoCNFNormal(model).sample_posterior(
        KEY, result.params, data, sample_shape=(1000,)
    )
    truth = {"level": (mean, variance**0.5), "z": ((mean + np.log(y)) / 2, 0.5**0.5)}
    assert_moments({"level": draws["level"], "z": np.log(draws["z"])}, truth, 0.25)
    assert Predictive(guide, params=result.params, num_samples=3)(KEY, data)["z"].shape == (3, 50)


@pytest.mark.long
def test_a_centred_series_under_heavy_noise_is_right():
    rng, steps = np.random.default_rng(0), 60
    y = rng.normal(rng.normal(0, 0.2, steps).cumsum(), 1.0)

    def model():
        level = sample("level", dist.Normal(-1.0, 1.0))
        z = sample("z", dist.GaussianRandomWalk(jnp.exp(level), steps))
        sample("y", dist.Normal(z, 1.0), obs=y)

    levels, times = np.linspace(-6, 1, 141), np.arange(1, steps + 1)
    priors = np.exp(2 * levels)[:, None, None] * np.minimum.outer(times, times)
    logs = [stats.multivariate_normal(cov=prior + np.eye(steps)).logpdf(y) for prior in priors]
    logs += stats.norm(-1).logpdf(levels) + np.log(0.05)
    weights, gains = special.softmax(logs), priors @ np.linalg.inv(priors + np.eye(steps))
    means, second = gains @ y, (gains @ y) ** 2 + np.diagonal(gains, axis1=1, axis2=2)
    truth = {
        "level": (weights @ levels, np.sqrt(np.cov(levels, aweights=weights, ddof=0))),
        "z": (weights @ means, np.sqrt(weights @ second - (weights @ means) ** 2)),
    }
    fit = cnf.fit_posterior(KEY, model, effort=0.3, progress_bar=False)
    assert fit.reliable and fit.log_evidence == pytest.approx(special.logsumexp(logs), abs=0.03)
    assert_moments(fit.resample(KEY, (4000,)), truth, 0.08)
    assert_moments(run(cnf.FlowHMC(fit))[0], truth, 0.1)
