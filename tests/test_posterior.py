"""`fit_posterior` and its diagnostics."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    normal_mixture,
    regression,
    regression_data,
    regression_distance,
    regression_truth,
    vector,
)
from numpy.testing import assert_allclose
from numpyro.infer import SVI, Trace_ELBO
from scipy import special, stats

import numpyro_cnf as cnf
from numpyro_cnf._posterior.parameters import Parameters
from numpyro_cnf._posterior.summary import table


def fit(model, **kwargs):
    return cnf.fit_posterior(KEY, model, progress_bar=False, **kwargs)


def test_a_conjugate_posterior_and_its_evidence(posterior):
    evidence = regression_truth(*regression_data())[2]
    assert abs(posterior.log_evidence - evidence) < min(
        0.02, 5 * posterior.log_evidence_error + 0.003
    )
    assert 0 < posterior.log_evidence - posterior.elbo < 0.01 and posterior.pareto_k < 0.7
    assert regression_distance(posterior.sample(KEY, (10_000,))) < 0.02
    assert regression_distance(posterior.resample(KEY, (10_000,))) < 0.02
    assert posterior.reliable and "The fit is good" in repr(posterior)
    assert repr(pickle.loads(pickle.dumps(posterior))) == repr(posterior)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_draws_are_dicts_with_the_deterministic_sites(posterior, shape):
    for draws in (posterior.sample(KEY, shape), posterior.resample(KEY, shape)):
        shapes = {name: value.shape for name, value in draws.items()}
        assert shapes == {"variance": shape, "sigma": shape, "beta": (*shape, 2)}


def test_resampling_corrects_an_unfinished_fit():
    rough = fit(lambda: numpyro.sample("x", dist.Gamma(1.0, 1.0)), max_steps=0)
    distances = [
        stats.kstest(f(KEY, (10_000,))["x"], "expon").statistic
        for f in (rough.sample, rough.resample)
    ]
    assert distances[1] < 0.02 < 0.04 < distances[0]
    assert "fit is good" not in repr(rough)
    assert rough.reliable and "only approximate" in repr(rough)


def test_a_gaussian_posterior_needs_no_training():
    result = fit(
        lambda: numpyro.sample("x", dist.Normal(jnp.array([1e3, 0.0]), jnp.array([1.0, 1e-4])))
    )
    assert len(result.losses) == 0 and abs(result.log_evidence) < 1e-3 and result.pareto_k < 0.7


@pytest.mark.long
@pytest.mark.parametrize("method", ["auto", "tempered"])
def test_separated_modes_get_their_weights(method):
    weights, centres = (
        np.array([0.1, 0.2, 0.3, 0.4]),
        6 * np.random.default_rng(0).standard_normal((4, 10)),
    )
    scales = np.array([[0.6], [1.0], [0.7], [0.5]])
    modes = normal_mixture(weights, centres, scales)

    def model():
        prior = dist.Normal(0.0, 10.0).expand([10]).to_event(1)
        x = numpyro.sample("x", prior)
        numpyro.factor("modes", modes.log_prob(x) - prior.log_prob(x))

    result = fit(model, method=method)
    nearest = np.linalg.norm(result.sample(KEY, (10_000,))["x"][:, None] - centres, axis=-1).argmin(
        1
    )
    assert_allclose(np.bincount(nearest) / 10_000, weights, atol=0.02)
    assert (result.method, result.num_modes) == ({"auto": "elbo"}.get(method, method), 4) and abs(
        result.log_evidence
    ) < 0.02


def sign_symmetry():
    a, b = (numpyro.sample(name, dist.Normal(0.0, 2.0)) for name in "ab")
    numpyro.sample("y", dist.Normal(a * b, 0.5), obs=3.0)


@pytest.mark.long
def test_modes_that_one_wide_gaussian_straddles_are_both_kept():
    result = fit(sign_symmetry, max_steps=300)
    u = np.linspace(0.01, 7, 2000)  # The product of two normals has a Bessel density.
    evidence = np.trapezoid(special.k0(u / 4) / (4 * np.pi) * stats.norm.pdf(3, u, 0.5), u)
    assert abs(result.log_evidence - np.log(evidence)) < 0.02
    assert abs((result.sample(KEY, (4000,))["a"] > 0).mean() - 0.5) < 0.04


def test_a_model_that_is_undefined_at_the_origin():
    def model():
        x = numpyro.sample("x", dist.Normal().expand([2]).to_event(1))
        numpyro.sample("y", dist.Normal(x[0] / jnp.linalg.norm(x), 100.0), obs=0.0)

    assert_allclose(fit(model).log_evidence, stats.norm.logpdf(0, 0, 100), atol=0.01)


def test_a_draw_without_a_gradient_keeps_its_weight():
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("nothing", jnp.where(x > -2, 0 * jnp.sqrt(x + 2), 0))

    result = fit(model, max_steps=0)
    assert result.rejected == 0 and abs(result.log_evidence) < 0.01


def test_draws_that_the_model_rules_out_are_rejected():
    def model():
        numpyro.factor("cut", jnp.where(numpyro.sample("x", dist.Normal()) > -0.5, 0, -jnp.inf))

    result = fit(model)
    assert (
        stats.kstest(result.sample(KEY, (5000,))["x"], stats.truncnorm(-0.5, np.inf).cdf).statistic
        < 0.03
    )
    assert_allclose(result.log_evidence, stats.norm.logsf(-0.5), atol=0.02)
    assert 0 < result.rejected < 0.35


def test_subsampling_is_undone_and_model_parameters_train():
    y = jnp.asarray(np.random.default_rng(0).normal(3, 2, 400))

    def model():
        sigma = numpyro.param("sigma", 1.0, constraint=dist.constraints.positive)
        mean = numpyro.sample("mean", dist.Normal(0.0, 100.0))
        with numpyro.plate("rows", len(y), subsample_size=10) as index:
            numpyro.sample("y", dist.Normal(mean, sigma), obs=y[index])

    result = fit(model)
    assert_allclose(result.params["sigma"], y.std(ddof=1), rtol=0.01)
    truth = stats.norm(y.mean(), y.std() / 20)
    assert stats.kstest(result.sample(KEY, (5000,))["mean"], truth.cdf).statistic < 0.03


@pytest.mark.parametrize("name", ["p", "loc"])
def test_a_parameter_far_from_its_start(name):
    def model():
        mean = numpyro.sample("mean", dist.Normal(numpyro.param(name, 0), 3.0))
        numpyro.sample("y", dist.Normal(mean), obs=900.0)

    result = fit(model)
    assert result.reliable and result.params[name] == pytest.approx(900, abs=0.1)
    assert result.log_evidence == pytest.approx(stats.norm(0, 10**0.5).logpdf(0), abs=0.01)


def test_parameters_that_are_still_improving_are_not_trusted(monkeypatch):
    def model():
        mean = numpyro.sample("mean", dist.Normal(numpyro.param("p", 0.0), 3.0))
        numpyro.sample("y", dist.Normal(mean), obs=900.0)

    monkeypatch.setattr(Parameters, "approach", lambda self, *_: self.initial)
    result = fit(model)
    assert not result.reliable and "['p'] had not converged" in repr(result)


@pytest.mark.long
def test_two_thin_curved_modes_train_as_one_would():
    def banana(x, centre, scale):
        u, v = (x - centre) / scale
        return dist.Normal().log_prob(u) + dist.Normal(u**2, 0.3).log_prob(v) - 2 * np.log(scale)

    def model():
        x = vector("x", dist.Uniform(-30.0, 30.0), 2)
        numpyro.factor("y", jnp.logaddexp(banana(x, -10.0, 0.2), banana(x, 8.0, 0.4)))

    result = fit(model, max_steps=500)
    assert result.log_evidence == pytest.approx(np.log(2 / 60**2), abs=0.03)
    assert result.num_modes == 2 and result.log_evidence - result.elbo < 0.05


def test_a_posterior_keeps_its_data_when_its_guide_moves_on():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=y)

    result = fit(model, model_args=(np.zeros(1),))
    svi = SVI(model, result.guide, numpyro.optim.Adam(1e-3), Trace_ELBO())
    moved = svi.get_params(svi.init(KEY, np.full(1, 4.0), init_params=result.params))
    assert result.guide.median(moved)["x"] == pytest.approx(2, abs=0.03)
    assert result.resample(KEY, (4000,))["x"].mean() == pytest.approx(0, abs=0.04)


def test_bad_arguments_name_the_cause():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal())
        with numpyro.plate("rows", 100, subsample_size=5):
            numpyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    with pytest.raises(ValueError, match="all the data"):
        fit(model, model_args=(np.zeros(5),))
    with pytest.raises(TypeError, match=r"model_args=\(y,\)"):
        fit(regression, model_args=np.ones(3))
    with pytest.raises(ValueError, match="'tempered'"):
        fit(regression, method="smc")
    with pytest.raises(TypeError, match="random key"):
        cnf.fit_posterior(regression, KEY)


def test_the_summary_has_the_exact_moments_and_interval(posterior, capsys):
    posterior.summary(0.8)
    header, *rows, _, verdict = capsys.readouterr().out.splitlines()
    found = {row.split()[0]: list(map(float, row.split()[1:])) for row in rows}
    assert header.split() == ["mean", "std", "median", "10.0%", "90.0%"]
    assert list(found) == ["beta[0]", "beta[1]", "variance"] and verdict in str(posterior)
    slope = regression_truth(*regression_data())[1]
    truth = slope.mean(), slope.std(), slope.median(), *slope.interval(0.8)
    assert_allclose(found["beta[1]"], truth, atol=0.2 * slope.std())
    posterior.summary(sites="sigma")
    assert capsys.readouterr().out.splitlines()[1].split()[0] == "sigma"
    with pytest.raises(ValueError, match="no sites .'slope'"):
        posterior.summary(sites=["slope"])


@pytest.mark.parametrize(("loc", "scale"), [(2e-9, 1e-10), (1.0, 1e-8), (1e6, 1e3), (3.0, 0.0)])
def test_a_table_resolves_the_spread_in_any_units(rng, loc, scale):
    x = rng.normal(loc, scale, 1000)
    mean, std = map(float, table({"x": x}, 0.9).splitlines()[1].split()[1:3])
    assert_allclose([mean, std], [x.mean(), x.std()], rtol=0, atol=0.06 * scale)
