"""Fits under a cap on evaluations, without gradients, and from earlier work."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, banana_log_prob, normal_mixture, vector
from numpyro.infer import MCMC
from scipy import stats

import numpyro_cnf as cnf


def fit(model, **kwargs):
    return cnf.fit_posterior(KEY, model, progress_bar=False, **kwargs)


class Simulator:
    """A banana behind a callback, with an evidence of one. It counts its calls."""

    def __init__(self, interrupt_at=None, error=KeyboardInterrupt):
        self.calls, self.interrupt_at, self.error = 0, interrupt_at, error

    def _log_density(self, x):
        self.calls += 1
        if self.calls == self.interrupt_at:
            raise self.error
        a, b = np.asarray(x, float)
        return np.asarray(-(a**2) / 2 - 2 * (b - a**2) ** 2 - np.log(np.pi), x.dtype)

    def __call__(self):
        x = vector("x", dist.Normal(0.0, 3.0), 2)
        value = jax.pure_callback(self._log_density, jax.ShapeDtypeStruct((), x.dtype), x)
        numpyro.factor("y", value - dist.Normal(0.0, 3.0).log_prob(x).sum())


def banana():
    x = vector("x", dist.Normal(0.0, 3.0), 2)
    value = dist.Normal().log_prob(x[0]) + dist.Normal(x[0] ** 2, 0.5).log_prob(x[1])
    numpyro.factor("y", value - dist.Normal(0.0, 3.0).log_prob(x).sum())


def distance(draws):
    """The worst KS distance of the banana's two independent normals."""
    a, b = np.asarray(draws["x"]).T
    return max(stats.kstest(z, "norm").statistic for z in (a, 2 * (b - a**2)))


@pytest.fixture(scope="module")
def capped():
    return fit(banana, max_evaluations=10_000)


def test_a_capped_fit_is_right_and_says_how_wide_it_searched(capped):
    assert capped.reliable and capped.num_evaluations <= 10_000
    assert abs(capped.log_evidence) < 0.03
    assert distance(capped.sample(KEY, (10_000,))) < 0.03
    assert distance(capped.resample(KEY, (10_000,))) < 0.03
    basin = 1 - 0.01 ** (1 / capped.num_starts)
    assert f"under {100 * basin:.2g}% of the prior" in repr(capped)


def test_the_store_holds_the_density_of_the_model(capped):
    x, log_p = capped.store[:2]
    np.testing.assert_allclose(log_p, banana_log_prob(x), rtol=1e-3, atol=1e-3)


@pytest.mark.long
def test_values_alone_suffice_and_every_call_is_counted():
    simulator = Simulator()
    result = fit(simulator, max_evaluations=15_000)
    spent = simulator.calls
    assert result.num_evaluations - 4 <= spent <= result.num_evaluations <= 15_000
    assert result.reliable and abs(result.log_evidence) < 0.03
    assert distance(result.resample(KEY, (10_000,))) < 0.03
    assert distance(result.sample(KEY, (10_000,))) < 0.04
    assert simulator.calls == spent
    with pytest.raises(ValueError, match="no gradient"):
        MCMC(cnf.FlowHMC(result), num_warmup=2, num_samples=2, progress_bar=False).run(KEY)


def test_a_cap_that_leaves_training_a_single_draw_gives_a_verdict():
    def funnel():
        log_variance = numpyro.sample("log_variance", dist.Normal(0.0, 3.0))
        numpyro.sample("x", dist.Normal(jnp.zeros(9), jnp.exp(log_variance / 2)))

    result = fit(funnel, max_evaluations=300, max_steps=0)
    assert result.num_evaluations <= 300 and "budget" in result.doubt


@pytest.mark.parametrize("cap", [5, 60, 700])
def test_a_cap_that_is_too_small_holds_and_is_named(cap):
    simulator = Simulator()
    result = fit(simulator, max_evaluations=cap, max_steps=0)
    assert result.resample(KEY, (10,))["x"].shape == (10, 2)
    assert simulator.calls <= result.num_evaluations <= cap
    assert not result.reliable and "Do not trust" in repr(result) and "budget" in repr(result)


def test_separate_modes_get_their_weights_under_a_cap():
    centres = np.array([[-4.0, 1.0], [3.0, -2.0]])
    modes = normal_mixture([0.25, 0.75], centres, [0.2, 0.5])

    def model():
        x = vector("x", dist.Normal(0.0, 3.0), 2)
        numpyro.factor("y", modes.log_prob(x) - dist.Normal(0.0, 3.0).log_prob(x).sum())

    result = fit(model, max_evaluations=10_000)
    assert result.reliable and abs(result.log_evidence) < 0.02
    assert np.mean(result.resample(KEY, (10_000,))["x"][:, 0] < 0) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("centre, spread", [(0.0, 0.01), (6.0, 0.3)])
def test_wrong_draws_give_the_right_answer(rng, centre, spread):
    draws = {"x": rng.normal(centre, spread, (500, 2))}
    result = fit(banana, max_evaluations=10_000, draws=draws)
    assert result.reliable and abs(result.log_evidence) < 0.03
    assert distance(result.resample(KEY, (10_000,))) < 0.03


def test_draws_lead_to_a_mode_that_the_search_would_miss(rng):
    centres = np.array([[0.0, 0.0], [9.0, -9.0]])
    modes = normal_mixture([0.5, 0.5], centres, [1.0, 0.01])

    def model():
        x = vector("x", dist.Normal(0.0, 3.0), 2)
        numpyro.factor("y", modes.log_prob(x) - dist.Normal(0.0, 3.0).log_prob(x).sum())

    result = fit(model, max_evaluations=10_000, draws={"x": rng.normal(centres[1], 0.01, (50, 2))})
    assert result.num_modes == 2 and result.reliable and abs(result.log_evidence) < 0.02


@pytest.mark.long
def test_an_interrupted_fit_is_saved_and_carried_on(tmp_path):
    simulator = Simulator(interrupt_at=5000)
    first = fit(simulator, max_evaluations=15_000)
    assert first.interrupted and not first.reliable and "draws=posterior" in repr(first)
    cnf.save(tmp_path / "fit", first)
    loaded = cnf.load(tmp_path / "fit", model=simulator)
    second = fit(simulator, max_evaluations=10_000, draws=loaded)
    stored = len(first.store[0])
    assert stored > 100 and np.array_equal(second.store[0][:stored], first.store[0])
    assert second.reliable and abs(second.log_evidence) < 0.03


def test_an_error_of_the_model_keeps_what_was_evaluated():
    result = fit(Simulator(5000, ZeroDivisionError("stiff orbit")), max_evaluations=15_000)
    assert not result.reliable and "stiff orbit" in repr(result) and len(result.store[0]) > 100
    with pytest.raises(ValueError, match="give NaN"):
        fit(Simulator(20, ZeroDivisionError), max_evaluations=15_000)


def test_the_store_of_other_data_is_not_reused(capped):
    def shifted():
        numpyro.sample("y", dist.Normal(vector("x", dist.Normal(), 2)).to_event(1), obs=jnp.ones(2))

    result = fit(shifted, max_evaluations=10_000, draws=capped)
    x, log_p = result.store[:2]
    truth = stats.norm.logpdf(x).sum(1) + stats.norm.logpdf(1, x).sum(1)
    np.testing.assert_allclose(log_p, truth, rtol=1e-3, atol=1e-3)
    assert result.log_evidence == pytest.approx(2 * stats.norm(0, 2**0.5).logpdf(1), abs=0.02)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"max_evaluations": 2}, "max_evaluations"),
        ({"max_evaluations": 1000, "method": "tempered"}, "default method"),
        ({"draws": {"z": np.zeros((5, 2))}}, "lacks the site 'x'"),
        ({"draws": {"x": np.zeros((2, 5))}}, "first axis"),
        ({"draws": {"x": np.full((5, 2), np.nan)}}, "inside the supports"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        fit(banana, **options)


def test_reports_do_not_run_a_costly_site_that_they_do_not_show(capsys):
    calls = []

    def twice(x):
        calls.append(x)
        return 2 * np.asarray(x)

    def model():
        x = numpyro.sample("x", dist.Normal())
        curve = numpyro.deterministic("curve", jax.pure_callback(twice, x, x))
        numpyro.sample("y", dist.Normal(curve), obs=1.0)

    result = fit(model, max_evaluations=6000)
    calls.clear()
    result.summary()
    cnf.plot_corner(result, variables="x")
    assert list(result.resample(KEY, (5,), sites="x")) == ["x"] and not calls
    assert float(capsys.readouterr().out.splitlines()[1].split()[1]) == pytest.approx(0.4, abs=0.04)
    draws = result.resample(KEY, (5,), sites=["x", "curve"])
    assert np.array_equal(draws["curve"], 2 * draws["x"]) and len(calls) == 5
    calls.clear()
    cnf.marginal(KEY, result, "x", num_steps=1, progress_bar=False)
    assert len(calls) < 100  # A few draws show the supports. Those that it fits cost nothing.
