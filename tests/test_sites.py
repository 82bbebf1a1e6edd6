"""A learned prior in use: its modes under NUTS, values given by name, masks and training."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from helpers import KEY, count_solves, linear_flow, linear_log_prob, nuts
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Predictive, Trace_ELBO, log_likelihood
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.reparam import TransformReparam
from numpyro.infer.util import compute_log_probs, initialize_model, log_density

import numpyro_cnf as cnf
from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._model.model import Model

NAMED = linear_flow().with_fields(layout=Layout(("a", "b"), ((), ())))
A, B = jnp.linspace(-1, 1, 5), jnp.linspace(2, 3, 5)


def model(prior=NAMED, y=None):
    sites = cnf.sample_sites("all", prior)
    numpyro.sample("y", dist.Normal(sites["a"] + 10 * sites["b"], 1e-3), obs=y)


IN_BASE = handlers.reparam(model, {"all": TransformReparam()})


@pytest.fixture(scope="module")
def blobs():
    rng = np.random.default_rng(0)
    centre = rng.choice([-2.0, 2.0], 4000, p=[0.35, 0.65])
    data = {"a": rng.normal(centre, 0.25), "b": rng.normal(centre, 0.3)}
    return cnf.fit(KEY, data, num_steps=800, progress_bar=False).distribution


def test_default_nuts_gives_each_mode_its_weight(blobs, tmp_path):
    cnf.save(tmp_path / "prior", blobs)
    prior = cnf.load(tmp_path / "prior")

    def tilted():
        numpyro.factor("y", -0.25 * cnf.sample_sites("all", prior)["a"])

    assert_allclose((nuts(tilted)["a"] < 0).mean(), 0.35 * np.e / (0.35 * np.e + 0.65), atol=0.07)


def test_samplers_take_one_solve_and_go_through_the_flow_only_for_several_modes(blobs, banana):
    z = {"all": jnp.array([0.3, -0.5])}
    for prior, solves_to_constrain in ((blobs, 1), (banana.distribution, 0)):
        info = initialize_model(
            KEY, lambda p=prior: cnf.sample_sites("all", p), validate_grad=False
        )
        assert count_solves(info.potential_fn, z) == 1
        assert count_solves(info.postprocess_fn, z) == solves_to_constrain
        if prior is blobs:
            assert_allclose(info.potential_fn(z), 0.17 + np.log(2 * np.pi), rtol=1e-5)


@pytest.mark.long
def test_a_stock_guide_covers_both_modes(blobs):
    def prior():
        cnf.sample_sites("all", blobs)

    guide = AutoNormal(prior, init_scale=0.5)
    svi = SVI(prior, guide, optax.adam(optax.cosine_decay_schedule(0.05, 300)), Trace_ELBO(8))
    draws = guide.sample_posterior(
        KEY, svi.run(KEY, 300, progress_bar=False).params, sample_shape=(2000,)
    )
    assert_allclose((draws["a"] < 0).mean(), 0.35, atol=0.04)


def test_a_conditional_prior_with_several_modes_samples_its_base_unless_it_has_a_value():
    args, x = (NAMED.with_fields(several_modes=True).given(jnp.ones(2)), 0.0), jnp.ones(2)
    for form in (model, IN_BASE):
        trace = handlers.trace(handlers.seed(form, 0)).get_trace(*args)
        assert [name for name in trace if trace[name]["type"] == "sample"] == ["all_base", "y"]
    for handler in (handlers.substitute, handlers.condition):
        terms = compute_log_probs(handler(model, {"all": x}), args, {}, {})[0]
        assert_allclose(terms["all"], linear_log_prob(x, np.ones(2)), rtol=1e-4)


@pytest.mark.parametrize("form", [model, IN_BASE, handlers.scope(model, "old")])
def test_predictive_uses_values_given_by_name(form):
    prefix = "old/" * isinstance(form, handlers.scope)
    draws = Predictive(form, {prefix + "a": A, prefix + "b": B})(KEY)
    assert_allclose(draws[prefix + "y"], A + 10 * B, atol=0.01)
    assert_allclose(draws[prefix + "all"], np.c_[A, B], rtol=1e-6)


@pytest.mark.parametrize("form", [model, IN_BASE])
def test_a_whole_set_of_draws_is_used_with_any_change_made_to_it(form):
    draws = Predictive(form, num_samples=5)(KEY)
    y = draws.pop("y")
    assert_allclose(Predictive(form, draws)(KEY)["y"], y, atol=0.01)
    changed = Predictive(form, {**draws, "a": A})(KEY)
    assert_allclose(changed["y"], A + 10 * draws["b"], atol=0.01)
    assert_allclose(changed["a"], A, rtol=1e-6)
    assert list(log_likelihood(form, draws, y=0.0)) == ["y"]


@pytest.mark.parametrize("form", [model, IN_BASE])
def test_conditioning_on_every_variable_counts_their_density(form):
    value, _ = log_density(handlers.condition(form, {"a": 1.0, "b": 0.0}), (NAMED, 1.0), {}, {})
    truth = linear_log_prob(np.array([1.0, 0.0])) + dist.Normal(0.0, 1e-3).log_prob(0.0)
    assert_allclose(value, truth, rtol=1e-4)


@pytest.mark.skipif(
    numpyro.__version__.startswith("0.21.") and jax.__version_info__ >= (0, 11),
    reason="these releases together cannot make the graph of any model that holds an array",
)
def test_the_models_graph_has_only_the_real_sites():
    parents = numpyro.infer.inspect.get_model_relations(model)["sample_sample"]
    assert parents == {"all": [], "a": ["all"], "b": ["all"], "y": ["a", "b"]}


def test_do_fixes_one_variable_and_leaves_the_other():
    plain = Predictive(model, num_samples=5)(KEY)
    draws = Predictive(handlers.do(model, {"a": 2.0}), num_samples=5)(KEY)
    assert_allclose(draws["y"], 2 + 10 * plain["b"], atol=0.01)


def test_values_under_a_plate_and_in_a_scan():
    def plated():
        with numpyro.plate("rows", 5):
            model()

    def scanned():
        scan(lambda *_: (None, model()), None, None, 5)

    for form in (plated, scanned):
        assert_allclose(
            Predictive(form, {"a": A[None], "b": B[None]})(KEY)["y"][0], A + 10 * B, atol=0.01
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Predictive(model, {"a": A}), r"\['a'\] but not for \['b'\]"),
        (Predictive(handlers.condition(model, {"b": 1.0}), num_samples=2), r"\['b'\] but not"),
        (Predictive(IN_BASE, {"all": np.c_[A, B]}), "'all', but the model samples its base"),
    ],
)
def test_values_that_cannot_be_used_are_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call(KEY)


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_a_mask_per_coordinate_is_refused(shape):
    def masked(mask):
        numpyro.sample("x", NAMED, obs=jnp.ones(shape), obs_mask=mask)

    with pytest.raises(ValueError, match="masks only whole vectors"):
        log_density(masked, (np.ones(shape, bool),), {}, {"x_unobserved": jnp.zeros(shape)})
    if shape == (2, 2):  # Two rows of two coordinates, masked by row.
        value = log_density(
            masked, (np.array([True, False]),), {}, {"x_unobserved": jnp.zeros(shape)}
        )
        assert_allclose(value[0], linear_log_prob([[1.0, 1.0], [0, 0]]).sum(), rtol=1e-4)


def test_a_fitted_flow_trains_only_under_error_control(banana, tmp_path):
    x = jnp.array([[0.5, 1.0]])
    cnf.save(tmp_path / "prior", banana.distribution)

    def gradient(flow):
        def loss(block):
            return eqx.tree_at(lambda f: f.transforms[0], flow, block).log_prob(x).sum()

        return jax.eval_shape(jax.grad(loss), flow.transforms[0])

    for flow in (banana.distribution, cnf.load(tmp_path / "prior")):
        with pytest.raises(ValueError, match=r"with_steps\(cnf.AdaptiveSteps"):
            gradient(flow)
    adaptive = banana.distribution.with_steps(cnf.AdaptiveSteps())
    assert jax.tree.structure(gradient(adaptive)) == jax.tree.structure(adaptive.transforms[0])


def test_reports_name_the_variables_and_not_their_vector():
    assert Model.of(model, (NAMED, 0.0), {}).variables == ["a", "b"]
    assert Model.of(lambda: numpyro.sample("all", NAMED), (), {}).variables == ["all"]
