"""Files of formats 1 and 2. Their releases wrote them and their values. Never rewrite them."""

import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import saved_models
from helpers import KEY, Linear
from numpy.testing import assert_allclose
from saved_models import MODELS

import numpyro_cnf as cnf

pytestmark = pytest.mark.usefixtures("unoptimised")

FORMAT_1 = Path(__file__).parent / "fixtures" / "format_1"
VALUES = json.loads((FORMAT_1 / "values.json").read_text())
FORMAT_2 = FORMAT_1.with_name("format_2")
FORMAT_2_VALUES = json.loads((FORMAT_2 / "values.json").read_text())
# The posteriors whose density was wrong, with the cause that the verdict names.
WRONG_DENSITIES = {
    "blocked_observation": "handlers.block",
    "masked_labels": "masked entries of the site 'label'",
    "scalar_obs_mask": "masked entries of the site 'y_unobserved'",
    "missing_plate": "Missing a plate",
    "large_count": "precision",
    "mass_at_bound": "precision",
}


@pytest.mark.parametrize("name", VALUES["flows"])
def test_a_flow_gives_its_densities_and_keeps_them_when_saved_again(name, tmp_path):
    expected, template = VALUES["flows"][name], Linear(jnp.zeros((2, 2)))
    with jax.enable_x64(name == "float64"):
        flow = cnf.load(FORMAT_1 / f"{name}.safetensors", field=template)
        cnf.save(tmp_path / "again", flow)
        for loaded in (flow, cnf.load(tmp_path / "again", field=template)):
            log_prob = loaded.log_prob(np.array(expected["values"]))
            assert_allclose(log_prob, expected["log_prob"], rtol=2e-5, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Continuous inference poorly handles")
@pytest.mark.parametrize("name", MODELS)
def test_a_posterior_gives_its_densities_evidence_and_draws(name):
    expected, prior = VALUES["posteriors"][name], cnf.load(FORMAT_1 / "angle_prior.safetensors")
    path = FORMAT_1 / f"{name}.posterior.safetensors"
    posterior = cnf.load(path, model=MODELS[name], model_args=(prior,))
    flow = posterior.guide.get_posterior(posterior.params)
    assert_allclose(flow.log_prob(np.array(expected["latent"])), expected["log_prob"], atol=1e-3)
    assert posterior.log_evidence == expected["log_evidence"]
    assert posterior.reliable == (posterior.pareto_k <= 0.7)
    assert posterior.num_modes == expected["num_modes"]
    for site, draws in posterior.resample(KEY, (4000,)).items():
        assert np.all(np.abs(draws.mean(0) - np.array(expected["mean"][site])) < 0.1 * draws.std(0))
        assert_allclose(draws.std(0), expected["sd"][site], rtol=0.1)


@pytest.mark.parametrize("name", FORMAT_2_VALUES["flows"])
def test_a_flow_of_format_2_gives_its_densities(name):
    expected, template = FORMAT_2_VALUES["flows"][name], eqx.nn.Linear(4, 2, key=KEY)
    flow = cnf.load(FORMAT_2 / f"{name}.safetensors", embedding=template)
    assert flow.several_modes == expected["several_modes"]
    flow = flow if expected["condition"] is None else flow.given(np.array(expected["condition"]))
    assert_allclose(flow.log_prob(np.array(expected["values"])), expected["log_prob"], atol=1e-3)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:This posterior is not reliable")
@pytest.mark.parametrize("name", FORMAT_2_VALUES["posteriors"])
def test_a_posterior_of_format_2_keeps_its_values_and_is_doubted_if_they_were_wrong(name, tmp_path):
    expected = FORMAT_2_VALUES["posteriors"][name]
    flows = {"bimodal": cnf.load(FORMAT_2 / "bimodal.safetensors")}
    options = {"model": getattr(saved_models, name), "model_args": (flows,)}
    posterior = cnf.load(FORMAT_2 / f"{name}.posterior.safetensors", **options)
    if name in ("plain_site", "masked_labels", "blocked_observation"):
        cnf.save(tmp_path / "again", posterior)
        posterior = cnf.load(tmp_path / "again", **options)
    for field in ("log_evidence", "log_evidence_error", "num_modes", "method", "num_evaluations"):
        assert getattr(posterior, field) == expected[field]
    if name in WRONG_DENSITIES:
        assert WRONG_DENSITIES[name] in posterior.doubt and "Fit again" in posterior.doubt
    else:
        assert posterior.reliable
    with posterior.model.enter_precision():
        log_prob = posterior.flow.pull(np.array(expected["latent"]))[1]
    assert_allclose(log_prob, expected["log_prob"], atol=0.01)
    for site, draws in posterior.resample(KEY, (4000,)).items():
        draws, sd = np.asarray(draws, float), np.array(expected["sd"][site])
        assert np.all(np.abs(draws.mean(0) - np.array(expected["mean"][site])) <= 0.1 * sd)
        if (name, site) != ("tempered", "y"):  # Its tails are too heavy for 4,000 draws.
            assert_allclose(draws.std(0), sd, rtol=0.1)
