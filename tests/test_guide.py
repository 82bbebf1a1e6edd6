"""`AutoCNFNormal` under stock SVI."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from helpers import (
    KEY,
    count_solves,
    linear_flow,
    mass,
    needs_provenance,
    regression,
    regression_data,
    regression_distance,
    regression_truth,
)
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.distributions import transforms
from numpyro.infer import MCMC, NUTS, SVI, Predictive, RenyiELBO, Trace_ELBO, TraceEnum_ELBO
from numpyro.infer.autoguide import AutoGuideList, AutoNormal
from numpyro.infer.reparam import NeuTraReparam
from numpyro.infer.util import initialize_model, log_density
from scipy import stats

import numpyro_cnf as cnf

DATA = regression_data()


def train(model, *args, guide=None, steps=600, loss=None, optimizer=None, **kwargs):
    guide = cnf.AutoCNFNormal(model) if guide is None else guide
    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(5e-3, steps))
    svi = SVI(model, guide, optimizer, loss or Trace_ELBO(32))
    return guide, svi.run(KEY, steps, *args, progress_bar=False, **kwargs).params


def draws_of(guide, params, n=5000):
    return guide.sample_posterior(KEY, params, sample_shape=(n,))


def funnel():
    v = numpyro.sample("v", dist.Normal(0.0, 1.5))
    numpyro.sample("x", dist.Normal(0.0, jnp.exp(v / 2)))


@pytest.fixture(scope="module")
def fitted():
    return train(regression, *DATA, steps=1000, optimizer=optax.adamw(3e-3, weight_decay=0.1))


@pytest.mark.long
def test_a_badly_scaled_regression_on_every_route(fitted):
    guide, params = fitted
    draws = draws_of(guide, params)
    assert regression_distance(draws) < 0.04
    assert_allclose(draws["sigma"] ** 2, draws["variance"], rtol=1e-4)
    assert (
        regression_distance(
            Predictive(guide, params=params, num_samples=5000, parallel=True)(KEY, *DATA)
        )
        < 0.04
    )
    z = guide.get_base_dist().sample(KEY, (5000,))
    assert_allclose(
        guide.get_transform(params)(z),
        guide.get_posterior(params).sample(KEY, (5000,)),
        rtol=1e-4,
        atol=1e-5,
    )
    assert cnf.solver_error(KEY, guide.get_posterior(params)).mean < 0.005


def test_median_and_quantiles(fitted):
    guide, params = fitted
    variance = regression_truth(*DATA)[0]
    assert_allclose(guide.median(params)["variance"], variance.median(), rtol=0.04)
    quantiles = guide.quantiles(params, [0.1, 0.9])
    assert_allclose(quantiles["variance"], variance.ppf([0.1, 0.9]), rtol=0.05)
    assert quantiles["beta"].shape == (2, 2)


def test_parameters_alone_define_the_posterior(fitted):
    guide, params = fitted
    params, expected = pickle.loads(pickle.dumps(params)), draws_of(guide, params)
    fresh = cnf.AutoCNFNormal(regression).sample_posterior(KEY, params, *DATA, sample_shape=(5000,))
    assert_allclose(fresh["beta"], expected["beta"], rtol=1e-6)
    assert_allclose(
        draws_of(pickle.loads(pickle.dumps(guide)), params)["beta"], expected["beta"], rtol=1e-6
    )
    unseen = cnf.AutoCNFNormal(regression)  # It sets itself up inside Predictive's loop.
    draws = Predictive(unseen, params=params, num_samples=2000, parallel=True)(KEY, *DATA)
    assert regression_distance(draws) < 0.05
    assert regression_distance(draws_of(unseen, params)) < 0.04


@pytest.mark.long
def test_weight_decay_and_resuming_leave_the_preconditioner_exact(fitted, monkeypatch):
    params, name = fitted[1], "auto_cnf_preconditioner"
    untrained = train(regression, *DATA, steps=1)[1]
    monkeypatch.setattr(cnf.AutoCNFNormal, "_search", lambda *_: pytest.fail("searched again"))
    guide, resumed = train(
        regression, *DATA, steps=20, init_params=params, optimizer=optax.adamw(1e-4)
    )
    for other in (untrained[name], resumed[name]):
        assert jax.tree.all(jax.tree.map(np.array_equal, other, params[name]))
    assert regression_distance(draws_of(guide, resumed)) < 0.04


def test_misuse_names_the_cause(fitted):
    guide, params = fitted
    with pytest.raises(ValueError, match="lacks .*auto_cnf_weights"):
        guide.sample_posterior(KEY, {})
    with pytest.raises(TypeError, match="model's arguments"):
        cnf.AutoCNFNormal(regression).sample_posterior(KEY, params)
    with pytest.raises(ValueError, match="3 latent coordinates"):
        cnf.AutoCNFNormal(funnel).sample_posterior(KEY, params)


@pytest.mark.long
def test_neutra_with_a_plate_and_a_wrapper_takes_two_solves():
    def model():
        with numpyro.plate("groups", 3):
            numpyro.sample("rate", dist.Gamma(jnp.array([2.0, 3.0, 4.0]), 1.0))

    neutra = NeuTraReparam(*train(model, steps=200))
    neutra.transform = transforms.ComposeTransform([neutra.transform])
    reparameterised = neutra.reparam(model)
    info = initialize_model(KEY, reparameterised)
    assert count_solves(info.potential_fn, info.param_info.z) == 2
    mcmc = MCMC(NUTS(reparameterised), num_warmup=150, num_samples=1500, progress_bar=False)
    mcmc.run(KEY)
    assert_allclose(mcmc.get_samples()["rate"].mean(0), [2, 3, 4], rtol=0.07)


@pytest.mark.long
@pytest.mark.parametrize(
    "handler",
    [handlers.scale(scale=1.0), handlers.scale(scale=2.5), handlers.mask(mask=np.ones(3, bool))],
)
def test_neutra_counts_the_log_determinant_once(handler):
    def model():
        with numpyro.plate("groups", 3), handler:
            numpyro.sample("x", dist.Normal(1.0, 0.3))

    guide, params = train(model, steps=1)
    z, transform = jnp.array([0.3, -1.0, 0.5]), guide.get_transform(params)
    expected = log_density(model, (), {}, {"x": transform(z)})[0]
    expected += np.linalg.slogdet(jax.jacfwd(transform)(z))[1]
    warped = NeuTraReparam(guide, params).reparam(model)
    assert_allclose(log_density(warped, (), {}, {"auto_shared_latent": z})[0], expected, atol=0.01)


@pytest.mark.parametrize("loss", [Trace_ELBO(32), RenyiELBO(num_particles=32)])
@pytest.mark.long
def test_a_funnel(loss):
    draws = draws_of(*train(funnel, steps=1000, loss=loss))
    assert stats.kstest(draws["v"] / 1.5, "norm").statistic < 0.04
    assert stats.kstest(draws["x"] / np.exp(draws["v"] / 2), "norm").statistic < 0.04


@pytest.mark.long
def test_one_particle_and_a_high_rate_stay_normalised():
    guide, params = train(funnel, steps=3000, loss=Trace_ELBO(), optimizer=optax.adam(1e-2))
    flow = guide.get_posterior(params)
    assert cnf.solver_error(KEY, flow).mean < 0.005
    assert_allclose(mass(flow, (-7, 7), (-20, 20), points=301), 1, atol=0.03)


@pytest.mark.long
def test_every_kind_of_support_and_bounds_that_depend_on_other_sites():
    def model():
        top = numpyro.sample("top", dist.Gamma(4.0, 1.0))
        numpyro.sample("below", dist.Uniform(0.0, top))
        numpyro.sample("shares", dist.Dirichlet(jnp.array([2.0, 3.0, 5.0])))
        numpyro.sample("factor", dist.LKJCholesky(2, 3.0))

    draws = draws_of(*train(model))
    assert stats.kstest(draws["top"], stats.gamma(4).cdf).statistic < 0.04
    assert stats.kstest(draws["below"] / draws["top"], "uniform").statistic < 0.04
    assert_allclose(draws["shares"].mean(0), [0.2, 0.3, 0.5], atol=0.015)
    assert_allclose(draws["factor"][:, 1, 0].var(), 1 / 7, rtol=0.1)


@pytest.mark.long
def test_subsampled_data_and_a_model_parameter_with_one_latent():
    y = jnp.asarray(np.random.default_rng(0).normal(50, 2, 2000))

    def model():
        sigma = numpyro.param("sigma", 1.5, constraint=dist.constraints.positive)
        mean = numpyro.sample("mean", dist.Normal(0.0, 100.0))
        numpyro.deterministic("ratio", mean / sigma)
        with numpyro.plate("rows", len(y), subsample_size=100):
            numpyro.sample("y", dist.Normal(mean, sigma), obs=numpyro.subsample(y, 0))

    guide, params = train(model, steps=1000)
    draws = draws_of(guide, params)
    assert_allclose(params["sigma"], y.std(), rtol=0.02)
    assert_allclose(draws["ratio"], draws["mean"] / params["sigma"], rtol=1e-5)
    assert_allclose(draws["mean"].mean(), y.mean(), atol=0.015)
    assert_allclose(draws["mean"].std(), y.std() / len(y) ** 0.5, rtol=0.15)


@pytest.mark.long
def test_a_far_away_flow_prior_and_a_model_with_no_second_derivative():
    @jax.custom_vjp
    def penalty(x):
        return x**2 / 2

    def slope(x):
        return jax.pure_callback(
            lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims"
        )

    penalty.defvjp(lambda x: (x**2 / 2, x), lambda x, g: (g * slope(x),))
    shift = transforms.AffineTransform(np.array([1e4, 0.0]), np.array([1.0, 1e-4]))
    prior = cnf.CNFDistribution(linear_flow(steps=cnf.FixedSteps(3)), shift)

    def model():
        numpyro.sample("z", prior)
        numpyro.factor(
            "f",
            -penalty(numpyro.sample("flat", dist.ImproperUniform(dist.constraints.real, (), ()))),
        )

    draws, expected = draws_of(*train(model, steps=100)), np.asarray(prior.sample(KEY, (5000,)))
    assert all(
        stats.ks_2samp(a, b).statistic < 0.05 for a, b in zip(draws["z"].T, expected.T, strict=True)
    )
    assert stats.kstest(draws["flat"], "norm").statistic < 0.04


@pytest.mark.long
def test_a_prior_with_two_modes_keeps_both():
    def model():
        modes = dist.Normal(jnp.array([-6.0, 6.0]), jnp.array([0.5, 1.0]))
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(jnp.array([0.3, 0.7])), modes))

    assert_allclose((draws_of(*train(model, steps=200))["x"] > 0).mean(), 0.7, atol=0.03)


@pytest.mark.long
def test_non_finite_regions_do_not_ruin_training():
    def model():
        x = numpyro.sample("x", dist.Normal(2.0, 1.0))
        numpyro.factor("root", jnp.log(jnp.sqrt(x)))  # NaN below zero.

    guide, params = train(model)
    x = draws_of(guide, params)["x"]
    assert (Predictive(guide, params=params, num_samples=500, parallel=True)(KEY)["x"] > 0).all()
    grid = np.linspace(0, 8, 2000)
    assert_allclose(
        x.mean(), np.average(grid, weights=grid**0.5 * stats.norm.pdf(grid, 2)), atol=0.08
    )
    assert (x > 0).all()


@needs_provenance
@pytest.mark.long
def test_hidden_discrete_sites_are_enumerated():
    pytest.importorskip("funsor")
    rng = np.random.default_rng(0)
    y = jnp.asarray(np.r_[rng.normal(-5, 1, 100), rng.normal(5, 1, 100)])

    def model():
        means = numpyro.sample("means", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
        with numpyro.plate("rows", len(y)):
            k = numpyro.sample(
                "k", dist.Categorical(jnp.ones(2) / 2), infer={"enumerate": "parallel"}
            )
            numpyro.sample("y", dist.Normal(means[k], 1.0), obs=y)

    with pytest.raises(ValueError, match="TraceEnum_ELBO"):
        train(model)
    guide = cnf.AutoCNFNormal(handlers.block(handlers.seed(model, 0), hide=["k"]))
    means = draws_of(
        *train(model, guide=guide, steps=100, loss=TraceEnum_ELBO(8, max_plate_nesting=1))
    )["means"]
    assert_allclose(np.sort(means.mean(0)), y.reshape(2, -1).mean(1), atol=0.03)
    assert_allclose(means.std(0), 0.1, rtol=0.15)


@pytest.mark.long
def test_in_a_guide_list():
    def model():
        a, b = (
            numpyro.sample("a", dist.Normal(0.0, 10.0)),
            numpyro.sample("b", dist.Normal(0.0, 0.1)),
        )
        numpyro.sample("y", dist.Normal(a + b, 0.1), obs=30.0)

    guide = AutoGuideList(model)
    guide.append(cnf.AutoCNFNormal(handlers.block(handlers.seed(model, 0), hide=["b"])))
    guide.append(
        AutoNormal(
            handlers.block(handlers.seed(model, 0), hide=["a"]),
            init_loc_fn=numpyro.infer.init_to_mean,
        )
    )
    draws = draws_of(*train(model, guide=guide, steps=1000))
    assert_allclose([draws["a"].mean(), draws["a"].std()], [29.994, 0.1], atol=0.02)


@pytest.mark.long
def test_thousands_of_dimensions_take_linear_memory():
    scales = np.geomspace(1e-2, 1e2, 2000)

    def model():
        numpyro.sample("x", dist.Normal(5.0, scales).to_event(1))

    guide, params = train(model, steps=5, loss=Trace_ELBO(2), optimizer=optax.adam(1e-5))
    assert max(leaf.size for leaf in jax.tree.leaves(params)) <= 2000 * 256
    standard = (draws_of(guide, params, 400)["x"] - 5) / scales
    assert np.abs(standard.mean(0)).max() < 0.25 and np.abs(standard.std(0) - 1).max() < 0.2


def line(x, y=None):
    mean = numpyro.deterministic("mean", numpyro.sample("slope", dist.Normal()) * x)
    numpyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)


@pytest.mark.long
def test_other_data_start_a_new_search_and_prediction_needs_no_response():
    x = jnp.ones(400)
    guide, first = train(line, x, 0 * x, steps=5)
    for options in ({"init_params": first}, {"guide": guide}):
        guide, params = train(line, x, 30 * x, steps=5, **options)
        draws = guide.sample_posterior(KEY, params, jnp.array([1.0, 2.0]), sample_shape=(2000,))
        assert set(draws) == {"mean", "slope"}
        assert_allclose(draws["mean"].mean(0), np.array([30, 60]) * 400 / 401, atol=0.02)


@pytest.mark.long
def test_missing_observations_and_forward_derivatives():
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        mean = jax.lax.while_loop(lambda m: m > 1e9, jnp.negative, mean)
        with numpyro.plate("rows", 2):
            numpyro.sample("y", dist.Normal(mean), obs=jnp.ones(2), obs_mask=jnp.arange(2) < 1)

    options = {"forward_mode_differentiation": True}
    guide = cnf.AutoCNFNormal(model, width=2, **options)
    draws = draws_of(*train(model, guide=guide, steps=100, loss=Trace_ELBO(2), **options))
    assert stats.kstest(draws["mean"], stats.norm(0.5, 0.5**0.5).cdf).statistic < 0.03
    assert stats.kstest(draws["y"][:, 1], stats.norm(0.5, 1.5**0.5).cdf).statistic < 0.03


def local_latents():
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal()).sum()), obs=0.0)


def flat(name="x"):
    return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), ()))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: numpyro.sample("y", dist.Normal(), obs=0.0), "no latent sites"),
        (lambda: numpyro.sample("k", dist.Poisson(1.0)), "handle discrete.*'k'"),
        (local_latents, "'rows'.*local latent variables.*depend on each other"),
        (lambda: numpyro.factor("f", flat() * jnp.nan), "any starting point"),
        (lambda: numpyro.sample("x", dist.Normal().expand([10**6])), "limit"),
    ],
)
def test_unsuitable_models_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        handlers.seed(cnf.AutoCNFNormal(model), 0)()


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (flat, "improper.* x"),
        (lambda: numpyro.factor("f", -((flat("a") + flat("b")) ** 2)), "improper.* a, b"),
        (lambda: numpyro.sample("y", dist.Bernoulli(logits=flat()), obs=1), "improper"),
    ],
)
def test_an_improper_posterior_gives_no_draws(model, message):
    with pytest.raises(ValueError, match=message):
        cnf.fit_posterior(KEY, model, progress_bar=False)
    guide = cnf.AutoCNFNormal(model)
    with pytest.warns(UserWarning, match=message), pytest.raises(ValueError, match=message):
        handlers.seed(handlers.mask(guide, False), 0)()
