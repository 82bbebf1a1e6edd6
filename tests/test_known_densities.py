"""`fit` with the log densities of its rows and their gradients, and `marginal`."""

import dataclasses

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, fitted, maps_alone
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import stats

import numpyro_cnf as cnf
from numpyro_cnf._data.densities import read_densities
from numpyro_cnf._data.rows import Rows
from numpyro_cnf._data.table import read_table
from numpyro_cnf._posterior.marginal import _from_flow
from numpyro_cnf._priors.informed import Known, inner_flow

POSITIVE = {"rate": constraints.positive}


def log_p(row):
    level = dist.Normal(jax.numpy.sin(row["rate"]), 0.4).log_prob(row["level"])
    return dist.Gamma(4.0).log_prob(row["rate"]) + level


def table(seed, count):
    rng = np.random.default_rng(seed)
    rate = rng.gamma(4.0, size=count)
    rows = {"rate": rate, "level": rng.normal(np.sin(rate), 0.4)}
    return rows, *jax.device_get(jax.vmap(jax.value_and_grad(log_p))(rows))


ROWS, VALUES, SCORES = table(0, 1000)


def fit(**known):
    return cnf.fit(KEY, ROWS, support=POSITIVE, num_steps=1200, progress_bar=False, **known)


def divergence(result):
    fresh, truth, _ = table(1, 10_000)
    return float(np.mean(truth - result.distribution.log_prob(fresh)))


@pytest.fixture(scope="module")
def sharp():
    return fit(log_density=VALUES + 300, score=SCORES)


def test_values_and_scores_give_a_far_closer_fit(sharp):
    with pytest.warns(UserWarning) as caught:
        plain = fit(log_density=-VALUES, score=jax.tree.map(lambda a: -2 * a, SCORES))
    first, second = (str(warning.message) for warning in caught)
    assert "wrong sign" in first and "chi-squared" in second and first in repr(plain)
    assert abs(divergence(sharp)) < divergence(plain) / 3
    assert divergence(fit(log_density=VALUES)) < divergence(plain) / 1.5
    assert "learned from `log_density` and `score`" in repr(sharp)


@pytest.mark.parametrize(
    "error, cause",
    [
        (np.log(ROWS["rate"]), "missing Jacobian"),
        (stats.norm.logpdf(np.random.default_rng(2).normal(size=(1000, 3))).sum(1), "dropped"),
    ],
)
def test_values_of_another_density_leave_the_plain_fit(error, cause):
    with pytest.warns(UserWarning, match=cause):
        result = fit(log_density=VALUES + error)
    assert result.validation_loss == result.validation_losses[result.validation_steps <= 600].min()


@pytest.mark.long
def test_a_flows_own_densities_pull_back_to_those_of_its_network(rng):
    """With an angle, a simplex and a condition, against autodiff."""
    data = {"hour": rng.normal(23, 2, 300) % 24, "shares": rng.dirichlet([2, 3, 4], 300)}
    support, c = {"hour": cnf.periodic(0, 24), "shares": constraints.simplex}, rng.gamma(2, 1, 300)
    flow = cnf.fit(KEY, data, condition=c, support=support, num_steps=1, progress_bar=False)
    flow = flow.distribution.without_validation()

    def own(flow, x):
        values, pullback = jax.vjp(flow.given(c).log_prob, x)
        return values, pullback(jax.numpy.ones(300))[0]

    values, scores = own(flow, flow.layout.pack(data))
    densities = read_densities(data, read_table(data), read_table(c), values, scores)
    known = Known.of(flow, densities, Rows(c[:, None], None, np.ones(300), 0, np.arange(300)))[0]
    inner_values, inner_scores = own(inner_flow(flow), known.u)
    assert np.ptp(known.values + known.log_det - inner_values) < 1e-3
    assert_allclose(known.scores + known.log_det_slopes, inner_scores, atol=0.02)


@pytest.mark.parametrize(
    "known, message",
    [
        ({"log_density": VALUES[1:]}, r"shape \(1000,\)"),
        ({"log_density": np.r_[-np.inf, VALUES[1:]]}, "infinite value in row 0"),
        ({"score": {"rate": SCORES["rate"]}}, "form of `data`"),
        ({"score": SCORES, "augment": 1}, "augmented"),
    ],
)
def test_bad_densities_name_the_cause(known, message):
    with pytest.raises(ValueError, match=message):
        fit(**known)


@pytest.mark.long
def test_a_marginal_keeps_its_support_and_survives_a_file(sharp, tmp_path):
    flow = cnf.marginal(KEY, sharp.distribution, "rate", num_steps=1, progress_bar=False)
    cnf.save(tmp_path / "flow", flow)
    flow, rates = cnf.load(tmp_path / "flow"), np.array([2.0, 4.0, 6.0])
    assert_allclose(flow.log_prob({"rate": rates}), stats.gamma(4).logpdf(rates), atol=0.08)
    assert not flow.support(np.array([-0.1]))


@pytest.mark.long
def test_a_conditional_of_a_posterior_and_a_bound_that_moves():
    def model():
        top = numpyro.sample("top", dist.LogNormal(0.0, 0.5))
        numpyro.sample("x", dist.Uniform(0.0, top))
        numpyro.sample("z", dist.Normal(jax.numpy.log(top), 0.5))

    posterior, options = fitted(model), {"num_steps": 1, "progress_bar": False}
    draws = cnf.marginal(KEY, posterior, "top", given="z", **options).given({"z": 1.0})
    logs = np.log(draws.sample(KEY, (4000,))[:, 0])
    assert stats.kstest(logs, stats.norm(0.5, 0.125**0.5).cdf).statistic < 0.03
    support = cnf.marginal(KEY, posterior, ["x"], **options).support
    assert support(np.array([50.0])) and not support(np.array([-0.1]))
    with pytest.raises(ValueError, match="not reliable.*too far"):
        cnf.marginal(KEY, dataclasses.replace(posterior, doubt="too far"), "x")
    with pytest.raises(ValueError, match="no variable 'y'"):
        cnf.marginal(KEY, posterior, "y")
    with pytest.raises(ValueError, match="twice"):
        cnf.marginal(KEY, posterior, "x", given="x")


@pytest.mark.long
def test_a_share_of_a_simplex_keeps_its_range(rng):
    shares = dict(zip("abc", rng.dirichlet([2, 3, 4], 2000).T, strict=True))
    options = {"num_steps": 1, "progress_bar": False}
    source = cnf.fit(KEY, shares, support=constraints.simplex, **options).distribution
    flow = cnf.marginal(KEY, source, "a", **options)
    assert stats.kstest(flow.sample(KEY, (4000,))[:, 0], stats.beta(2, 7).cdf).statistic < 0.05
    assert not flow.support(np.array([1.1])) and not flow.support(np.array([-0.1]))


def test_a_marginal_keeps_angles_spheres_and_a_range_over_all_variables():
    rng = np.random.default_rng(0)
    hour, arrow = rng.uniform(0, 24, 200), rng.normal(1, 1, (200, 3))
    rows = {"hour": hour, "arrow": arrow / np.linalg.norm(arrow, axis=1, keepdims=True)}
    flow = maps_alone(rows, {"hour": cnf.periodic(0, 24), "arrow": constraints.sphere})
    supports = _from_flow(KEY, flow, ["hour", "arrow"])[1]
    assert supports["hour"].period == 24 and supports["arrow"] is constraints.sphere

    rows, ends = {"a": hour, "b": rng.uniform(30, 40, 200)}, np.array([[0.0, 30], [24, 40]])
    draws, supports = _from_flow(KEY, maps_alone(rows, constraints.interval(*ends)), ["b"])
    assert (supports["b"].lower_bound, supports["b"].upper_bound) == (30, 40)
    assert draws["b"].mean() == pytest.approx(rows["b"].mean(), abs=0.3)
