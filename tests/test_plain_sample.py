"""A learned prior in plain `numpyro.sample`, under NUTS and the stock guides."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from helpers import KEY, count_solves, maps_alone, nuts
from numpy.testing import assert_allclose
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions.transforms import biject_to
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from numpyro.infer.util import initialize_model
from test_old_files import FORMAT_2

import numpyro_cnf as cnf
from numpyro_cnf._distributions import coordinates


@pytest.fixture(scope="module")
def bimodal():
    """A has modes at -3 and 3, and b lies near 50."""
    return cnf.load(FORMAT_2 / "bimodal.safetensors")


@pytest.fixture(scope="module")
def positive_fraction(bimodal):
    return float(np.mean(bimodal.sample(KEY, (20_000,))[:, 0] > 0))


@pytest.fixture(scope="module")
def conditional():
    """One variable near ten times its condition, which counts as having several modes."""
    rng = np.random.default_rng(0)
    condition = rng.normal(size=1000)
    flow = maps_alone(rng.normal(10 * condition), with_block=True, condition=condition)
    return flow.with_fields(several_modes=True)


def draw_from_guide(model, guide_type, step_count=600):
    guide, optimizer = guide_type(model), optax.adam(optax.cosine_decay_schedule(0.05, step_count))
    params = (
        SVI(model, guide, optimizer, Trace_ELBO(8)).run(KEY, step_count, progress_bar=False).params
    )
    return guide.sample_posterior(KEY, params, sample_shape=(4000,))


def test_nuts_gives_each_mode_its_weight_with_one_solve(bimodal, positive_fraction):
    def model():
        sample("z", bimodal)

    assert np.mean(nuts(model)["z"][:, 0] > 0) == pytest.approx(positive_fraction, abs=0.06)
    info = initialize_model(KEY, model, validate_grad=False)
    assert count_solves(info.potential_fn, {"z": jnp.ones(2)}) == 1


def test_a_stock_guide_gives_each_mode_its_weight(bimodal, positive_fraction):
    draws = draw_from_guide(lambda: sample("z", bimodal), AutoNormal)["z"]
    assert np.mean(draws[:, 0] > 0) == pytest.approx(positive_fraction, abs=0.04)


@pytest.mark.parametrize("guide_type", [AutoNormal, AutoMultivariateNormal])
def test_a_stock_guide_works_in_physical_units(rng, guide_type):
    flow = maps_alone(rng.normal([5800.0, 4.4], [90.0, 0.1], (2000, 2)))

    def model():
        sample("y", dist.Normal(sample("z", flow)[0], 90.0), obs=5900.0)

    draws = draw_from_guide(model, guide_type)["z"][:, 0]
    assert_allclose([draws.mean(), draws.std()], [5850, 64], atol=10)


@pytest.mark.long
@pytest.mark.parametrize("form", ["plate", "scan", "mask"])
def test_the_potential_is_the_bases_under_any_handler(bimodal, form):
    def model():
        if form == "scan":
            return scan(lambda *_: (None, sample("z", bimodal)), None, None, 3)
        with (
            numpyro.plate("rows", 3),
            handlers.mask(mask=np.ones(3, bool) if form == "mask" else True),
        ):
            return sample("z", bimodal)

    z = jnp.linspace(-2, 2, 6).reshape(3, 2)
    info = initialize_model(KEY, model, validate_grad=False)
    assert_allclose(-info.potential_fn({"z": z}), dist.Normal().log_prob(z).sum(), atol=0.05)
    assert_allclose(info.postprocess_fn({"z": z})["z"], biject_to(bimodal.support)(z), atol=1e-3)


@pytest.mark.parametrize("is_event", [False, True])
def test_draws_under_a_latent_condition_use_their_own_condition(conditional, is_event):
    def model():
        flow = conditional.given(sample("condition", dist.Normal()) * jnp.ones((3, 1)))
        sample("z", flow.mask(True).to_event(1) if is_event else flow)

    info = initialize_model(KEY, model, validate_grad=False)
    values = info.postprocess_fn({"condition": jnp.array(2.0), "z": jnp.zeros((3, 1))})
    assert_allclose(values["z"], 20, atol=0.3)


@pytest.mark.long
def test_a_stock_guide_takes_a_fixed_condition_and_refuses_a_latent_one(conditional):
    draws = draw_from_guide(lambda: sample("z", conditional.given(2.0)), AutoMultivariateNormal)
    assert_allclose([draws["z"].mean(), draws["z"].std()], [20, 1], atol=0.2)
    with pytest.raises(Exception, match="cnf.sample_sites"):
        draw_from_guide(
            lambda: sample("z", conditional.given(sample("c", dist.Normal()))), AutoNormal
        )


def test_preimages_are_not_kept_after_their_trace(bimodal):
    before = len(coordinates._preimages)
    with jax.checking_leaks():
        jax.eval_shape(jax.grad(lambda z: biject_to(bimodal.support)(z).sum()), jnp.ones(2))
    gc.collect()
    assert len(coordinates._preimages) <= before
