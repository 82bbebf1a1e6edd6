"""Tempering, its moves, and the verdict."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, fitted, normal_mixture, perturbed, target_of, vector
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import sample
from scipy import stats
from tqdm import tqdm

import numpyro_cnf as cnf
from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import Flow, Weights
from numpyro_cnf._mcmc import tempering
from numpyro_cnf._ode.steps import VariableSteps
from numpyro_cnf._posterior import missing_mass
from numpyro_cnf._posterior.correction import total_error
from numpyro_cnf._posterior.importance import importance_sample
from numpyro_cnf._posterior.tempered import temper
from numpyro_cnf._search import modes
from numpyro_cnf._search.gaussian import Gaussian
from numpyro_cnf._search.mixture import Mixture

QUIET = functools.partial(tqdm, disable=True)


def round_gaussian(loc, scale):
    return Whitening.from_moments(np.array(loc, float), scale**2 * np.eye(len(loc)))


def skewed():
    vector("x", dist.Gamma(0.5, 1.0), 6)


def fit_one_gaussian(**options):
    """Fit `skewed` with no network, and add no Gaussian for the tails that the first one misses."""
    with mock.patch.object(missing_mass, "MAX_ATTEMPTS", 1):
        return fitted(skewed, max_steps=0, **options)


@pytest.fixture(scope="module")
def tempered():
    return fit_one_gaussian()


def test_gaussians_for_missing_tails_make_tempering_unnecessary():
    result = fitted(skewed, max_steps=0)
    assert result.reliable and result.method != "tempered" and result.num_modes == 1
    assert abs(result.log_evidence) < min(0.03, 4 * result.log_evidence_error)
    draws = result.resample(KEY, (5000,))["x"].ravel()
    assert stats.kstest(draws, stats.gamma(0.5).cdf).statistic < 0.015


def test_a_poor_flow_is_tempered_to_the_posterior(tempered):
    assert tempered.reliable and tempered.method == "tempered" and tempered.pareto_k > 0.7
    assert abs(tempered.log_evidence) < min(0.03, 4 * tempered.log_evidence_error)
    truth = stats.gamma(0.5).cdf
    plain, corrected = (f(KEY, (5000,))["x"].ravel() for f in (tempered.sample, tempered.resample))
    assert stats.kstest(corrected, truth).statistic < 0.015 < stats.kstest(plain, truth).statistic
    assert "Trust `resample`" in repr(tempered) and "only approximate" in repr(tempered)


def test_a_tempered_posterior_is_saved_whole(tempered, tmp_path):
    cnf.save(tmp_path / "posterior", tempered)
    loaded = cnf.load(tmp_path / "posterior", model=skewed)
    assert repr(loaded) == repr(tempered) and loaded.num_evaluations == tempered.num_evaluations
    assert_array_equal(loaded.resample(KEY, (9,))["x"], tempered.resample(KEY, (9,))["x"])


def test_too_little_effort_is_not_trusted_and_the_advice_works():
    result = fit_one_gaussian(effort=0.001)
    assert not result.reliable and "Do not trust" in repr(result) and "effort=0.004" in repr(result)
    assert fit_one_gaussian(effort=0.016).reliable


def interrupt_at(monkeypatch, owner, name, call):
    original, calls = getattr(owner, name), []

    def interrupted(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize("where", [(modes, "ascend", 2), (tempering.Path, "follow", 2)])
def test_ctrl_c_returns_what_there_is(where, monkeypatch):
    interrupt_at(monkeypatch, *where)
    result = fit_one_gaussian()
    assert result.interrupted and not result.reliable and "interrupted before" in repr(result)
    assert np.median(result.resample(KEY, (2000,))["x"]) == pytest.approx(0.227, abs=0.1)


@pytest.mark.long
def test_more_modes_than_can_be_listed_are_tempered_from_the_prior():
    def model():
        sample("y", dist.Normal(vector("x", dist.Normal(0.2, 1.5), 9) ** 2, 0.5), obs=3.0)

    x = np.linspace(-5, 5, 2001)
    density = stats.norm(0.2, 1.5).pdf(x) * stats.norm(x**2, 0.5).pdf(3)
    result = fitted(model, effort=0.15)
    assert result.reliable and result.method == "tempered"
    assert result.log_evidence == pytest.approx(9 * np.log(np.trapezoid(density, x)), abs=0.06)
    positive = (result.resample(KEY, (8000,))["x"] > 0).mean(0)
    assert_allclose(positive, density[x > 0].sum() / density.sum(), atol=0.04)


def two_modes():
    sample("x", normal_mixture([0.3, 0.7], [[-4.0, -4.0], [4.0, 4.0]], [1.0, 0.05]))


MODES = [
    Gaussian(round_gaussian([4, 4], 0.05), np.log(0.7)),
    Gaussian(round_gaussian([-4, -4], 1), np.log(0.3)),
]


@pytest.mark.long
def test_tempering_from_a_network_with_the_wrong_modes_weights(rng):
    mixture = Mixture.of([mode.map for mode in MODES], np.array([0.2, 0.8]))
    weights = perturbed(Weights.identity(KEY, mixture, 8), 0.15)
    flow = Flow(mixture, weights, VariableSteps(8)).on_host()
    result, _ = temper(rng, target_of(two_modes), flow, MODES, ["a", "b"], 0.05, QUIET)
    assert result.doubt is None and abs(result.log_evidence) < 0.03
    narrow = result.x.min(1) > 2
    assert result.weights @ narrow == pytest.approx(0.7, abs=0.02)
    assert_allclose([result.x[narrow].std(0), result.x[~narrow].std(0) / 20], 0.05, rtol=0.04)


@pytest.mark.long
def test_runs_that_agree_but_lost_a_mode_are_not_trusted(rng):
    flow = Flow(Mixture(MODES[1].map))
    result, _ = temper(rng, target_of(two_modes), flow, MODES, ["a", "b"], 0.02, QUIET)
    assert result.log_evidence_error < 0.01 and "lost a mode" in result.doubt


def test_runs_that_agree_but_did_not_mix_are_not_trusted(rng, monkeypatch):
    # The moves are slow along `b`, where the start is also too narrow.
    slow = jax.tree.map(lambda a: jnp.asarray(a)[None], round_gaussian([0, 0], 1))
    slow = slow.with_fields(scale=jnp.array([[1, 1e-4]]))
    monkeypatch.setattr(tempering, "estimate_metric", lambda *_: slow)
    start = round_gaussian([0, 0], 1).with_fields(scale=np.array([0.003, 0.01]))
    mode, target = Gaussian(start, -20.0), target_of(lambda: vector("x", dist.Normal(), 2))
    result, _ = temper(rng, target, Flow(Mixture(start)), [mode], ["a", "b"], 0.02, QUIET)
    assert abs(result.log_evidence) > 1 and "did not mix along b" in result.doubt


def test_jumps_do_not_hide_tails_that_local_moves_cannot_fill(rng, monkeypatch):
    slow = jax.tree.map(lambda a: jnp.asarray(a)[None], round_gaussian([0], 0.05))
    monkeypatch.setattr(tempering, "estimate_metric", lambda *_: slow)
    start, target = round_gaussian([0], 1), target_of(lambda: vector("x", dist.Cauchy(), 1))
    flow, mode = Flow(Mixture(start)), Gaussian(start, -0.3)
    result, _ = temper(rng, target, flow, [mode], ["x"], 0.02, QUIET)
    assert result.log_evidence < -0.1 and result.doubt and result.unreached > 0.07


def test_the_evidences_error_bar_matches_its_scatter(rng):
    target = target_of(lambda: vector("x", dist.Normal(), 2))
    flow = Flow(Mixture(round_gaussian([0.3, 0], 1.3)))
    each = [importance_sample(rng, target, flow, hurry=True) for _ in range(200)]
    errors = [found.log_evidence / total_error(found, target, flow, 0.0) for found in each]
    assert abs(np.mean(errors)) < 0.25 and np.std(errors) == pytest.approx(1, abs=0.15)
