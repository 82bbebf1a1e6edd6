"""The distribution under NumPyro's handlers and inference algorithms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from helpers import (
    KEY,
    MATRIX,
    banana_log_prob,
    linear_flow,
    linear_log_prob,
    linear_moments,
    needs_provenance,
    normal,
)
from numpy.testing import assert_allclose
from numpyro import handlers, infer
from numpyro.contrib.control_flow import scan
from numpyro.distributions import transforms
from numpyro.infer import MCMC, NUTS, SVI, Predictive, autoguide
from numpyro.infer.reparam import TransformReparam
from numpyro.infer.util import log_density
from scipy import stats
from scipy.special import logsumexp

import numpyro_cnf as cnf

pytestmark = pytest.mark.usefixtures("unoptimised")

X, C = np.random.default_rng(0).standard_normal((2, 3, 3, 2))
Y = np.array([1.0, -0.5])
COVARIANCE = np.linalg.inv(np.linalg.inv(linear_moments()[1]) + np.eye(2))
MEAN = COVARIANCE @ Y


def density(model):
    return log_density(handlers.seed(model, 0), (), {}, {})[0]


def noisy(y=Y, prior=None):
    z = numpyro.sample("z", prior or linear_flow(steps=cnf.FixedSteps(3)))
    numpyro.sample("y", dist.Normal(z, 1.0).to_event(1), obs=y)


def run(model, *args, kernel=None, **kwargs):
    mcmc = MCMC(
        kernel or NUTS(model), num_warmup=200, num_samples=2000, progress_bar=False, **kwargs
    )
    mcmc.run(KEY, *args)
    return mcmc


def test_nested_plates_with_conditions_and_a_mask():
    mask = np.eye(3, dtype=bool)

    def model(x=X):
        with numpyro.plate("inner", 3), numpyro.plate("outer", 3), handlers.mask(mask=mask):
            return numpyro.sample("x", linear_flow().given(C[0]), obs=x)

    assert_allclose(density(model), linear_log_prob(X, C[0])[mask].sum(), rtol=1e-4)
    assert len(np.unique(handlers.seed(model, 0)(None))) == 18


def test_a_subsampled_plate_scales_the_density():
    def model():
        with numpyro.plate("rows", 3, subsample_size=2) as index:
            numpyro.sample("x", linear_flow(), obs=jnp.asarray(X[0])[index])

    value, trace = log_density(handlers.seed(model, 0), (), {}, {})
    assert_allclose(value, 1.5 * linear_log_prob(X[0][trace["rows"]["value"]]).sum(), rtol=1e-4)


def test_expand_to_event_and_obs_mask():
    flow = linear_flow().expand([3, 3]).to_event(1)
    assert flow.sample(KEY).shape == (3, 3, 2)
    assert_allclose(flow.log_prob(X), linear_log_prob(X).sum(1), rtol=1e-4)

    def model():
        with numpyro.plate("rows", 3):
            numpyro.sample("x", linear_flow(), obs=X[0], obs_mask=np.array([True, False, True]))

    value = log_density(model, (), {}, {"x_unobserved": X[1]})[0]
    assert_allclose(value, linear_log_prob([X[0, 0], X[1, 1], X[0, 2]]).sum(), rtol=1e-4)


@pytest.mark.parametrize("wrapper", ["none", "plate", "masked plate"])
@pytest.mark.parametrize("varying", [False, True])
def test_scan(wrapper, varying):
    """Three times and three rows, so that mixing up their axes would raise no error."""
    x, c = (X, C) if wrapper != "none" else (X[0], C[0])

    def step(_, inputs):
        flow = linear_flow().given(inputs[1]) if varying else linear_flow()
        if wrapper == "none":
            return None, numpyro.sample("x", flow, obs=inputs[0])
        with numpyro.plate("rows", 3):
            flow = flow.mask(jnp.array(True)) if "masked" in wrapper else flow
            return None, numpyro.sample("x", flow, obs=inputs[0])

    expected = linear_log_prob(x, c if varying else None).sum()
    assert_allclose(density(lambda: scan(step, None, (x, c))), expected, rtol=1e-4)


def test_latents_in_a_scan_condition_on_the_past():
    def model():
        scan(
            lambda z, _: (numpyro.sample("z", linear_flow().given(z)), None), jnp.zeros(2), None, 4
        )

    value, trace = log_density(handlers.seed(model, 0), (), {}, {})
    z = trace["z"]["value"]
    assert_allclose(value, linear_log_prob(z, np.r_[np.zeros((1, 2)), z[:-1]]).sum(), rtol=1e-4)


@needs_provenance
def test_mixture_and_enumeration_agree_with_the_sum():
    pytest.importorskip("funsor")
    centres, probs = C[0, :2], np.array([0.3, 0.7])
    expected = logsumexp(linear_log_prob(X[0][:, None], centres) + np.log(probs), 1)
    mixture = dist.MixtureGeneral(
        dist.Categorical(probs), [linear_flow().given(c) for c in centres]
    )
    assert_allclose(mixture.log_prob(X[0]), expected, rtol=1e-4)

    def model():
        with numpyro.plate("rows", 3):
            k = numpyro.sample("k", dist.Categorical(probs), infer={"enumerate": "parallel"})
            numpyro.sample("x", linear_flow().given(jnp.asarray(centres)[k]), obs=X[0])

    loss = infer.TraceEnum_ELBO(max_plate_nesting=1).loss(KEY, {}, model, lambda: None)
    assert_allclose(-loss, expected.sum(), rtol=1e-4)


def test_predictive_and_log_likelihood():
    def model(x=None):
        numpyro.sample("x", linear_flow().given(numpyro.sample("c", normal(2))), obs=x)

    draws = Predictive(model, {"c": np.tile(Y, (4000, 1))}, parallel=True)(KEY)["x"]
    assert_allclose(draws.mean(0), linear_moments(Y)[0], atol=0.08)
    assert_allclose(
        infer.log_likelihood(model, {"c": C[0]}, Y)["x"], linear_log_prob(Y, C[0]), rtol=1e-4
    )


@pytest.mark.long
@pytest.mark.parametrize("form", ["value", "base", "forward mode", "jit_model_args"])
def test_nuts_finds_the_exact_posterior(form):
    model = handlers.reparam(noisy, {"z": TransformReparam()}) if form == "base" else noisy
    kernel = NUTS(model, forward_mode_differentiation=form == "forward mode")
    mcmc = run(model, Y, linear_flow(), kernel=kernel, jit_model_args=form == "jit_model_args")
    assert_allclose(mcmc.get_samples()["z"].mean(0), MEAN, atol=0.08)
    assert_allclose(np.cov(mcmc.get_samples()["z"].T), COVARIANCE, atol=0.1)


def test_nuts_reaches_a_latent_condition():
    def model():
        numpyro.sample("x", linear_flow().given(numpyro.sample("c", normal(2))), obs=Y)

    gain, covariance = linear_moments(np.eye(2))
    expected = gain @ np.linalg.solve(covariance + gain.T @ gain, Y)
    assert_allclose(run(model).get_samples()["c"].mean(0), expected, atol=0.08)


def test_nuts_stays_inside_a_shifted_positive_support():
    tail = [transforms.ExpTransform(), transforms.AffineTransform(5.0, 2.0)]
    prior = cnf.CNFDistribution(normal(2), linear_flow().transforms + tail)
    mcmc = run(lambda: numpyro.sample("z", prior))
    assert not mcmc.get_extra_fields()["diverging"].any()
    assert_allclose(
        np.cov(np.log((mcmc.get_samples()["z"] - 5) / 2).T), linear_moments()[1], atol=0.3
    )


def test_transform_reparam_under_a_plate_with_conditions_and_bounds():
    prior = cnf.CNFDistribution(normal(2), [*linear_flow().transforms, transforms.ExpTransform()])

    @handlers.reparam(config={"z": TransformReparam()})
    def model():
        with numpyro.plate("rows", 3):
            numpyro.sample("z", prior.given(C[0]))

    draws = Predictive(model, num_samples=3000, parallel=True)(KEY)
    assert draws["z_base"].shape == (3000, 3, 2)
    assert_allclose(np.log(draws["z"]).mean(0), linear_moments(C[0])[0], atol=0.1)


@pytest.mark.parametrize(
    ("guide", "loss"),
    [
        (autoguide.AutoNormal, infer.TraceMeanField_ELBO(8)),
        pytest.param(
            autoguide.AutoDiagonalNormal, infer.TraceGraph_ELBO(8), marks=needs_provenance
        ),
        (autoguide.AutoMultivariateNormal, infer.RenyiELBO(num_particles=16)),
        (autoguide.AutoLowRankMultivariateNormal, cnf.HutchinsonELBO(8)),
        (autoguide.AutoDelta, infer.Trace_ELBO()),
        (autoguide.AutoLaplaceApproximation, infer.Trace_ELBO()),
        (autoguide.AutoIAFNormal, infer.Trace_ELBO(8)),
        (autoguide.AutoBNAFNormal, infer.Trace_ELBO(8)),
        (lambda model: autoguide.AutoDAIS(model, K=2), infer.Trace_ELBO(8)),
    ],
)
@pytest.mark.long
def test_stock_guides_and_losses(guide, loss):
    guide = guide(noisy)
    svi = SVI(noisy, guide, optax.adam(optax.cosine_decay_schedule(0.03, 1500)), loss)
    params = svi.run(KEY, 1500, progress_bar=False).params
    assert_allclose(
        guide.sample_posterior(KEY, params, sample_shape=(2000,))["z"].mean(0), MEAN, atol=0.1
    )


@pytest.mark.parametrize("reparam", [False, True])
@pytest.mark.long
def test_named_sites_match_quadrature(banana, reparam):
    def model():
        sites = cnf.sample_sites("prior", banana.distribution)
        numpyro.sample("y", dist.Normal(sites["a"] + sites["b"] / 4, 1.0), obs=1.0)

    grid = np.stack(np.meshgrid(np.linspace(-4, 4, 200), np.linspace(-3, 10, 200)), -1).reshape(
        -1, 2
    )
    weights = np.exp(banana_log_prob(grid) + stats.norm.logpdf(1, grid @ [1, 0.25]))
    # Integrate the potential that samplers see, over their own coordinates.
    config = {"prior": TransformReparam()} if reparam else {}
    info = infer.util.initialize_model(KEY, handlers.reparam(model, config))
    free = np.stack(np.meshgrid(*[np.linspace(-6, 6, 150)] * 2), -1).reshape(-1, 2)
    free = {"prior_base" if reparam else "prior": jnp.asarray(free)}
    shares = jax.nn.softmax(-jax.jit(jax.vmap(info.potential_fn))(free))
    sites = jax.jit(jax.vmap(info.postprocess_fn))(free)
    means = [jnp.sum(shares * sites[name]) for name in "ab"]
    assert_allclose(means, weights @ grid / weights.sum(), atol=0.06)


def test_sample_sites_refuses_what_it_cannot_name(banana):
    with pytest.raises(ValueError, match="no variable names"):
        cnf.sample_sites("z", linear_flow(MATRIX))
    with pytest.raises(ValueError, match="another name"):
        cnf.sample_sites("a", banana.distribution)
    with pytest.raises(TypeError, match=r"\.distribution"):
        cnf.sample_sites("z", banana)
