"""Learned priors, against densities that are known."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from helpers import (
    KEY,
    Linear,
    banana_draws,
    banana_log_prob,
    mass,
    normal,
    regression,
    regression_data,
)
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS, Predictive
from scipy import stats
from scipy.special import logsumexp
from sklearn.datasets import make_moons

import numpyro_cnf as cnf
from numpyro_cnf._priors import objectives
from numpyro_cnf._training.loop import History, Objective, Plan, train

TIGHT = cnf.AdaptiveSteps(rtol=1e-6, atol=1e-6)


def fit(data, **kwargs):
    return cnf.fit(KEY, data, progress_bar=False, **kwargs)


def quick(data, **kwargs):
    return fit(data, method="flow_matching", **{"num_steps": 1500, **kwargs})


@pytest.fixture(scope="module")
def moons():
    return [make_moons(10_000, noise=0.05, random_state=seed)[0] for seed in (0, 1)]


@pytest.mark.long
def test_default_fit_of_two_moons_is_near_the_truth(moons):
    train, test = moons
    centres = make_moons(400, shuffle=False)[0]
    truth = logsumexp(stats.norm.logpdf(test[:, None], centres, 0.05).sum(-1), 1) - np.log(400)
    result = fit(train)
    log_prob = result.distribution.log_prob(test)
    assert 0 < truth.mean() - log_prob.mean() < 0.02
    assert (
        abs(log_prob.mean() - result.distribution.with_steps(TIGHT).log_prob(test).mean()) < 0.005
    )
    assert result.validation_loss == result.validation_losses.min()
    block = result.distribution.transforms[0]
    assert block.field.width == 32 and block.steps.n <= 5


@pytest.mark.long
def test_likelihood_training_does_not_exploit_the_solver(moons):
    flow = fit(moons[0], method="likelihood", num_steps=400).distribution
    loss = -flow.log_prob(moons[1]).mean()
    assert loss < 0.6
    assert abs(loss + flow.with_steps(TIGHT).log_prob(moons[1]).mean()) < 0.005


@pytest.mark.long
def test_that_check_would_catch_unguarded_training(moons, monkeypatch):
    """The reported training loss runs away from the converged loss only without the guard."""
    block = cnf.CNFTransform(cnf.MLPField(2, key=KEY, width=32), steps=cnf.FixedSteps(2))

    def gap():
        flow = cnf.CNFDistribution(normal(2), block)
        result = fit(moons[0], flow=flow, num_steps=600, batch_size=128)
        return result.validation_losses[-1] - result.losses[-50:].mean()

    assert abs(gap()) < 0.1
    monkeypatch.setattr(objectives, "GUARD_WEIGHT", 0.0)
    assert gap() > 1


@pytest.mark.long
def test_the_result_has_the_fewest_steps_that_meet_the_tolerance(banana):
    flow = banana.distribution
    n = flow.transforms[0].steps.n
    error = cnf.solver_error(KEY, flow)
    assert error.mean < 0.005 and error.p99 < 0.05 and banana.solver_error.mean < 0.005
    fewer = cnf.solver_error(KEY, flow.with_steps(cnf.FixedSteps(n - 1)))
    assert max(fewer.mean, fewer.p99 / 10) > 0.0035
    assert_allclose(mass(flow, (-5, 5), (-4, 20), points=301), 1, atol=0.01)
    assert len(banana.losses) == 800 and "Validation loss" in repr(banana)


@pytest.mark.long
def test_far_from_its_data_a_flow_is_its_base_and_on_the_way_its_steps_hold(banana, rng):
    flow, x = banana.distribution, banana_draws(rng, 2000)
    far = np.array([[12.0, 0.0], [-9.0, 9.0], [0.0, -1e6]])
    assert np.array_equal(flow.transforms[0].solve(far)[0], far)
    draws = flow.sample(KEY, (200_000,))
    assert np.all(np.abs(draws[:, 0]) < 7) and np.all(draws[:, 1] > -8)
    wide = x.mean(0) + 1.5 * (x - x.mean(0))
    errors = np.abs(flow.log_prob(wide) - flow.with_steps(TIGHT).log_prob(wide))
    assert np.quantile(errors, 0.95) < 0.05


@pytest.mark.long
def test_extreme_scales_and_offsets_change_nothing_but_the_units(rng):
    scale, offset = np.array([1e-6, 1e6]), np.array([1e-3, -1e9])
    test = banana_draws(rng, 5000)
    flow = quick(banana_draws(rng, 4000) * scale + offset).distribution
    assert 0 < (banana_log_prob(test) - flow.log_prob(test * scale + offset)).mean() < 0.05


@pytest.mark.long
def test_heavy_tails_in_one_dimension_and_outliers(rng):
    flow = quick(rng.standard_t(2, 4000)).distribution
    test = rng.standard_t(2, (5000, 1))
    assert (stats.t(2).logpdf(test[:, 0]) - flow.log_prob(test)).mean() < 0.03
    assert -60 < flow.log_prob(np.array([1000.0])) < -12  # The truth is -20.
    light = quick(rng.standard_normal(4000), num_steps=100).distribution
    assert light.log_prob(np.array([1000.0])) > -200  # A Gaussian gives -500,000.


@pytest.mark.long
def test_a_scale_that_all_columns_share(rng, tmp_path):
    truth = stats.multivariate_t(shape=0.5 + 0.5 * np.eye(20), df=2, seed=rng)
    flow, test = quick(truth.rvs(4000), num_steps=20).distribution, truth.rvs(4000)
    assert 0 < (truth.logpdf(test) - flow.log_prob(test)).mean() < 0.6
    norms = (np.linalg.norm(x, axis=1) for x in (flow.sample(KEY, (4000,)), test))
    assert stats.ks_2samp(*norms).statistic < 0.1
    cnf.save(tmp_path / "flow", flow)
    assert flow.transforms[0].field.harmonics == 1
    assert np.array_equal(cnf.load(tmp_path / "flow").log_prob(test), flow.log_prob(test))


@pytest.mark.long
def test_rows_that_are_memorised_get_no_likelihood(rng):
    z = rng.standard_normal((300, 10))
    result = fit(np.c_[z, z**2 + 0.3 * rng.standard_normal(z.shape)])
    assert [name for name, _ in result.stages] == ["flow matching"]
    assert result.validation_loss < result.gaussian_loss - 1


class Still(Objective):
    def draw(self, key):
        return None

    def loss(self, params, batch):
        return params.sum(), params.sum()


@pytest.mark.parametrize(("rise", "best"), [(0.1, -1.0), (1.0, 0.0)])
def test_training_waits_out_a_small_rise_and_stops_at_a_large_one(rise, best):
    losses, plan = iter([rise] * 9 + [-1.0]), Plan("", 10, 1, 3, 0.0, optax.identity())
    arguments = jnp.ones(1), 0.0, Still(), lambda _: next(losses), plan, History(), None, False
    assert train(KEY, *arguments)[1] == best


@pytest.mark.long
def test_few_rows_are_never_worse_than_a_gaussian(rng):
    covariance = 0.9999 + 0.0001 * np.eye(3)
    result = fit(rng.multivariate_normal(np.zeros(3), covariance, 100))
    test = rng.multivariate_normal(np.zeros(3), covariance, 5000)
    assert result.validation_loss <= result.gaussian_loss + 1e-4
    truth = stats.multivariate_normal(cov=covariance).logpdf(test)
    assert (truth - result.distribution.log_prob(test)).mean() < 0.25


def test_repeated_rows_do_not_leak_into_validation(rng):
    result = quick(rng.permutation(np.repeat(rng.standard_normal((150, 2)), 30, 0)))
    test = rng.standard_normal((5000, 2))
    assert (stats.norm.logpdf(test).sum(1) - result.distribution.log_prob(test)).mean() < 0.15


@pytest.mark.long
@pytest.mark.parametrize("dim", [1, 2])
def test_rounded_values_make_no_spikes(rng, dim):
    flow = quick(np.round(2 * rng.standard_normal((4000, dim))).astype(int)).distribution
    line = np.linspace(-3, 3, 25)[:, None] * np.ones(dim)
    assert_allclose(flow.log_prob(line), stats.norm(0, 2).logpdf(line).sum(1), atol=0.35)


def test_weights_over_many_orders_of_magnitude(rng):
    x = rng.uniform([-5, -4], [5, 16], (60_000, 2))
    flow = quick(x, weights=1e-200 * np.exp(banana_log_prob(x))).distribution
    test = banana_draws(rng, 5000)
    assert (banana_log_prob(test) - flow.log_prob(test)).mean() < 0.05


@pytest.mark.long
def test_a_conditional_density_by_name(rng):
    def simulate(n):
        c = rng.uniform(-2, 2, n)
        return stats.norm(3 * c + np.sin(2 * c), 0.3 * np.exp(c / 2)), 1e4 + 100 * c

    truth, c = simulate(4000)
    flow = fit(truth.rvs(random_state=rng), condition={"dose": c}, num_steps=1500).distribution
    truth, c = simulate(2000)
    x = truth.rvs(random_state=rng)
    assert (truth.logpdf(x) - flow.given({"dose": c}).log_prob(x[:, None])).mean() < 0.04
    assert_allclose(flow.given(1e4).sample(KEY, (4000,)).std(), 0.3, rtol=0.12)
    assert flow.given(c).batch_shape == flow.given(c[:, None]).batch_shape == (2000,)
    with pytest.raises(ValueError, match="needs a condition"):
        flow.log_prob(x[:, None])


@pytest.mark.long
def test_bounds_by_name_hold_and_the_density_is_right_near_them(rng):
    def draw(n):
        return {
            "rate": rng.exponential(size=n),
            "angle": rng.uniform(2, 5, n),
            "shares": rng.dirichlet([2, 3, 4], n),
            "cuts": np.sort(rng.standard_normal((n, 2))),
        }

    support = {
        "rate": constraints.positive,
        "angle": constraints.interval(2, 5),
        "shares": constraints.simplex,
        "cuts": constraints.ordered_vector,
    }
    flow, test = quick(draw(10_000), support=support, num_steps=4000).distribution, draw(5000)
    shares = stats.dirichlet([2, 3, 4]).logpdf(test["shares"].T)
    truth = -test["rate"] - np.log(3 / 2) + shares + stats.norm.logpdf(test["cuts"]).sum(1)
    error = truth - flow.log_prob(test)
    assert abs(error.mean()) < 0.04
    assert abs(error[(test["rate"] < 0.02) | (test["angle"] > 4.95)].mean()) < 0.15
    sites = Predictive(lambda: cnf.sample_sites("all", flow), num_samples=5000, parallel=True)(KEY)
    assert all(support[name](sites[name]).all() for name in support)
    assert sites["shares"].shape == (5000, 3) and sites["rate"].shape == (5000,)
    with pytest.warns(UserWarning, match="Out-of-support"):
        assert np.all(flow.log_prob({**test, "angle": 5.5}) == -np.inf)


@pytest.mark.long
def test_augmented_flows_return_only_the_real_variables(rng):
    result = quick({"x": rng.standard_normal(4000) * 0.3 + rng.choice([-1, 1], 4000)}, augment=2)
    sites = Predictive(
        lambda: cnf.sample_sites("joint", result.distribution), num_samples=4000, parallel=True
    )(KEY)
    assert sites["joint"].shape == (4000, 3) and "joint with" in repr(result)
    assert (
        stats.kstest(sites["x"], lambda x: stats.norm([[-1], [1]], 0.3).cdf(x).mean(0)).statistic
        < 0.05
    )
    with pytest.raises(ValueError, match="joint"):
        result.distribution.log_prob({"x": 0.0})


@pytest.mark.long
def test_a_custom_field_with_hutchinson_and_a_users_optimiser(rng):
    field, optimizer = Linear(0.5 * jnp.ones((2, 2))), optax.MultiSteps(optax.adam(0.02), 2)
    result = fit(
        rng.standard_normal((4000, 2)),
        field=field,
        divergence="hutchinson",
        optimizer=optimizer,
        num_steps=400,
    )
    assert result.validation_losses[0] > result.gaussian_loss + 0.2
    assert result.validation_loss < result.gaussian_loss + 0.01


def test_an_optimiser_that_reads_the_loss_under_a_current_mesh(rng):
    data, mesh = banana_draws(rng, 4000), jax.make_mesh((jax.device_count(),), ("rows",))
    stop = optax.contrib.reduce_on_plateau(factor=1e-9, patience=1, rtol=0.5)
    with jax.set_mesh(mesh):
        result = quick(
            data, optimizer=optax.chain(optax.adam(0.01), stop), num_steps=160, mesh=mesh
        )
    # The loss does not halve in a step, so the rate falls to nothing and the weights settle.
    assert result.validation_losses[-1] != result.validation_losses[0]
    assert_allclose(result.validation_losses[-1], result.validation_losses[-3], atol=1e-5)


@pytest.mark.long
def test_yesterdays_posterior_is_todays_prior():
    def draws(model, *args):
        mcmc = MCMC(
            NUTS(model, dense_mass=True), num_warmup=500, num_samples=10_000, progress_bar=False
        )
        mcmc.run(KEY, *args)
        return {name: mcmc.get_samples()[name] for name in ("variance", "beta")}

    design, y = regression_data(40)
    prior = quick(
        draws(regression, design[:20], y[:20]), support={"variance": constraints.positive}
    )

    def update():
        old = cnf.sample_sites("earlier", prior.distribution)
        mean = (design[20:] * old["beta"]).sum(1)
        numpyro.sample("y", dist.Normal(mean, jnp.sqrt(old["variance"])), obs=y[20:])

    updated, whole = draws(update), draws(regression, design, y)
    for name, reference in whole.items():
        assert np.all(np.abs(updated[name].mean(0) - reference.mean(0)) < 0.1 * reference.std(0))
        assert_allclose(updated[name].std(0), reference.std(0), rtol=0.1)


def test_named_sites_start_stock_algorithms_at_the_datas_scale(rng):
    prior = quick({"far": 1e4 + rng.standard_normal(500)}, num_steps=20).distribution
    start = numpyro.infer.util.initialize_model(KEY, lambda: cnf.sample_sites("p", prior))
    assert abs(start.postprocess_fn(start.param_info.z)["far"] - 1e4) < 5
    with handlers.seed(rng_seed=0), numpyro.plate("rows", 3):
        assert cnf.sample_sites("p", prior)["far"].shape == (3,)


@pytest.mark.long
def test_ctrl_c_keeps_the_best_fit_and_flow_carries_on(rng, monkeypatch):
    a, b = banana_draws(rng, 4000).T
    record = History.record

    def interrupt(history, loss):
        if len(history.validation_losses) == 2:
            raise KeyboardInterrupt
        record(history, loss)

    with monkeypatch.context() as patch:
        patch.setattr(History, "record", interrupt)
        first = fit({"a": a, "b": b}, num_steps=300)
    assert first.interrupted and first.validation_loss < first.validation_losses[0]
    second = fit({"b": b, "a": a}, flow=first.distribution, num_steps=150)
    assert abs(second.validation_losses[0] - first.validation_loss) < 0.02
    assert second.validation_loss < first.validation_loss - 0.02
    assert second.distribution.layout.names == ("a", "b")


@pytest.mark.long
def test_non_finite_training_recovers_or_raises(rng):
    data = banana_draws(rng, 4000)
    with pytest.raises(FloatingPointError, match="not finite"):
        quick(data, optimizer=optax.sgd(np.nan), num_steps=160)
    result = quick(data, optimizer=optax.sgd(10.0), num_steps=400)
    assert np.isinf(result.validation_losses).any()
    assert result.validation_loss < result.validation_losses[0]
    assert np.isfinite(result.distribution.log_prob(data)).all()


def test_the_same_key_gives_the_same_fit_and_the_bar_can_be_turned_off(rng, capsys):
    data = banana_draws(rng, 4000)
    first = cnf.fit(jax.random.PRNGKey(0), data, method="flow_matching", num_steps=40)
    assert "flow matching" in capsys.readouterr().err
    assert np.array_equal(first.losses, quick(data, num_steps=40).losses)
    assert capsys.readouterr() == ("", "")


def test_losses_are_in_the_datas_units_under_a_support(rng):
    truth = stats.lognorm(0.5, scale=1000)
    result = fit(truth.rvs((4000, 2), rng), support=constraints.positive, num_steps=1)
    losses = [result.validation_loss, result.gaussian_loss]
    assert_allclose(losses, 2 * truth.entropy(), atol=3 * result.validation_error)
    # A row's loss is `z**2 / 2 + z / 2` in each column, and a constant.
    assert 1.5 / 4000 < result.validation_error**2 < 1.5 / 300
