"""ArviZ objects, pickles and files say what the fit knows."""

import dataclasses
import json
import pickle

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import saved_models
from helpers import KEY, fitted
from numpy.testing import assert_allclose
from numpyro import handlers, sample
from numpyro.infer import MCMC
from safetensors import safe_open
from scipy import stats
from test_old_files import FORMAT_2

import numpyro_cnf as cnf

pytestmark = pytest.mark.usefixtures("unoptimised")
Y = np.array([0.5, 1.0, 2.0, 0.1, 0.7, 0.0, 0.0, 0.0])


def padded_rows(y=None):
    mean = sample("mean", dist.Normal())
    with numpyro.plate("rows", 8), handlers.mask(mask=jnp.arange(8) < 5):
        sample("y", dist.Normal(mean), obs=y)


@pytest.fixture(scope="module")
def capped():
    return fitted(padded_rows, Y, max_evaluations=3000, max_steps=0)


def load_fixture(name):
    path = FORMAT_2 / f"{name}.posterior.safetensors"
    return cnf.load(path, model=getattr(saved_models, name), model_args=({},))


def test_arviz_ess_does_not_exceed_the_distinct_draws(capped):
    tree = cnf.to_arviz(capped, KEY, num_samples=40_000)
    distinct_count = len(np.unique(tree.posterior["mean"]))
    assert 0.4 * distinct_count < float(az.ess(tree)["mean"]) < 1.2 * distinct_count


@pytest.mark.long
def test_arviz_ess_allows_for_dependent_particles(posterior):
    """Ten near copies of each draw stand in for the descendants of one particle."""
    independent = posterior.latents(KEY, 400, corrected=True)
    particles = np.repeat(independent, 10, 0) * (1 + 1e-6 * np.arange(4000)[:, None] / 4000)
    tempered = dataclasses.replace(posterior, particles=particles, particle_weights=np.ones(4000))
    assert float(az.ess(cnf.to_arviz(tempered, KEY))["variance"]) == pytest.approx(400, rel=0.4)


def test_an_unreliable_result_warns_when_it_is_drawn_from_or_exported(capped):
    unreliable = dataclasses.replace(capped, doubt="the cause.")
    for export in (
        unreliable.sample,
        unreliable.resample,
        lambda key: cnf.to_arviz(unreliable, key),
    ):
        with pytest.warns(UserWarning, match="not reliable: the cause"):
            export(KEY)


def test_masked_rows_are_no_observations(capped):
    tree = cnf.to_arviz(capped, KEY, dims={"y": ["row"]}, coords={"row": list("abcdefgh")})
    expected = stats.norm(float(tree.posterior["mean"][0, 0])).logpdf(Y[:5])
    assert_allclose(tree.log_likelihood["y"][0, 0], expected, 1e-5)
    assert list(tree.observed_data["y"].y_unmasked_row) == list("abcde")
    assert az.loo(tree).n_data_points == 5


def test_flow_hmc_without_arguments_exports_the_log_likelihood(capped):
    mcmc = MCMC(cnf.FlowHMC(capped), num_warmup=5, num_samples=5, progress_bar=False)
    mcmc.run(KEY)
    actual = az.from_numpyro(mcmc, log_likelihood=True).log_likelihood["y"][0, :, 0]
    assert_allclose(actual, stats.norm(mcmc.get_samples()["mean"]).logpdf(Y[0]), 1e-5)


def test_a_grouped_posterior_and_its_kernel_are_picklable_after_use():
    posterior = load_fixture("grouped")
    expected, kernel = posterior.resample(KEY, (10,))["effect"], cnf.FlowHMC(posterior)
    start = kernel.init(KEY, 10, None, (), {}).z["effect"]
    posterior, kernel = pickle.loads(pickle.dumps((posterior, kernel)))
    assert_allclose(posterior.resample(KEY, (10,))["effect"], expected, atol=1e-5)
    assert_allclose(kernel.init(KEY, 10, None, (), {}).z["effect"], start)


def test_a_description_is_valid_json_and_keeps_infinities(capped, tmp_path):
    cnf.save(tmp_path / "fit", dataclasses.replace(capped, pareto_k=np.inf))
    with safe_open(tmp_path / "fit", "numpy") as file:
        json.loads(file.metadata()["description"], parse_constant=pytest.fail)
    assert cnf.load(tmp_path / "fit", model=padded_rows, model_args=(Y,)).pareto_k == np.inf


def test_save_needs_no_working_simulator(tmp_path):
    state = {"is_broken": False}

    def simulate(x):
        assert not state["is_broken"]
        return np.asarray(x)

    def model():
        x = sample("x", dist.Normal())
        sample("y", dist.Normal(jax.pure_callback(simulate, x, x)), obs=1.0)

    posterior = fitted(model, max_evaluations=500, max_steps=0)
    state["is_broken"] = True
    cnf.save(tmp_path / "fit", posterior)
    state["is_broken"] = False
    assert np.array_equal(cnf.load(tmp_path / "fit", model=model).store[1], posterior.store[1])


def test_load_notices_a_changed_prior_beside_a_large_likelihood(tmp_path):
    def model(prior_scale):
        sample("y", dist.Normal(sample("mean", dist.Normal(0.0, prior_scale))), obs=1.0)
        numpyro.factor("many_rows", -1e7)

    cnf.save(tmp_path / "fit", fitted(model, 10.0, max_evaluations=500, max_steps=0))
    assert cnf.load(tmp_path / "fit", model=model, model_args=(10.0,)).num_modes == 1
    with pytest.raises(ValueError, match="differ"):
        cnf.load(tmp_path / "fit", model=model, model_args=(10.5,))
