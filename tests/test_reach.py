"""Whether a posterior has left the reach of a learned prior."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, linear_flow
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import TransformReparam
from scipy import stats

import numpyro_cnf as cnf
from numpyro_cnf._priors.reach import coverage_of, with_coverage

RNG = np.random.default_rng(0)
NOISE = RNG.standard_normal((1000, 2))
NEAR, FAR = 0.2 * NOISE + [1, -1], 0.2 * NOISE + [0, 4]


def fit(data, num_steps=1, **options):
    options |= {"method": "flow_matching", "num_steps": num_steps, "progress_bar": False}
    return cnf.fit(KEY, data, **options).distribution


@pytest.fixture(scope="module")
def prior():
    """A standard normal, from 2,000 rows. Its outskirts hold 50 of them."""
    return fit(dict(zip("ab", np.random.default_rng(1).standard_normal((2, 2000)), strict=True)))


def test_the_share_is_that_beyond_the_edge_of_the_outskirts(prior):
    wide = 1.5 * NOISE
    found, edge = cnf.reach(prior, wide), stats.chi2(2).isf(50 / 2000)
    assert found.share == pytest.approx(np.mean((wide**2).sum(1) > edge), abs=0.04)
    assert found.within and "within reach" in repr(found)
    assert cnf.reach(prior, {"a": NEAR[:, 0], "b": NEAR[:, 1]}).share == 0
    far = cnf.reach(prior, FAR)
    assert far.share == 1 and not far.within
    assert "Do not trust" in repr(far) and "['a', 'b'] had few rows" in repr(far)


@pytest.mark.long
def test_in_many_columns_a_typical_point_passes_and_one_far_column_does_not():
    rng = np.random.default_rng(2)
    flow, small = fit(rng.standard_normal((3000, 40))), 0.05 * rng.standard_normal((100, 40))
    assert cnf.reach(flow, small + rng.choice([-1, 1], 40)).within
    assert not cnf.reach(flow, small + 4.5 * np.eye(40)[7]).within


def test_the_gap_between_two_modes_is_beyond_reach():
    rng = np.random.default_rng(3)
    x = rng.standard_normal((3000, 2)) + rng.choice([-5, 5], (3000, 1)) * [1, 0]
    flow = fit(x, num_steps=500)
    assert cnf.reach(flow, 0.3 * NOISE + [5, 0]).within
    assert not cnf.reach(flow, 0.3 * NOISE).within


def test_a_condition_beyond_the_rows_is_named():
    c = np.random.default_rng(4).uniform(0, 1, 1000)
    flow = fit(c + NOISE[:, 0], condition=c)
    assert cnf.reach(flow.given(0.9), NOISE[:, 1:] + 0.9).within
    assert "under a condition" in cnf.reach(flow.given(1.3), NOISE[:, 1:] + 1.3).doubt


def sampled(prior):
    numpyro.sample("x", prior)


def named(prior):
    cnf.sample_sites("x", prior)


def reparameterised(prior):
    with numpyro.handlers.reparam(config={"z": TransformReparam()}):
        cnf.sample_sites("z", prior)


def divided_out(prior):
    numpyro.factor("prior", -prior.log_prob(numpyro.sample("x", dist.Normal(jnp.zeros(2), 9.0))))


@pytest.mark.parametrize("model", [sampled, named, reparameterised, divided_out])
def test_each_way_to_use_a_prior_is_seen(prior, model):
    for x, share in ((NEAR, 0), (FAR, 1)):
        assert cnf.reach(model, {"x": x, "z_base": x}, model_args=(prior,)).share == share


def test_a_prior_in_a_scan_is_seen(prior):
    def model():
        scan(lambda carry, _: (carry, numpyro.sample("x", prior)), 0, None, length=2)

    assert cnf.reach(model, {"x": np.stack([NEAR, NEAR], 1)}).within
    assert not cnf.reach(model, {"x": np.stack([NEAR, FAR], 1)}).within


def test_a_density_counts_as_far_as_the_model_depends_on_it(prior):
    def mixture(shift):
        x = numpyro.sample("x", dist.Normal(jnp.zeros(2), 9.0).to_event(1))
        numpyro.factor("either", jnp.logaddexp(prior.log_prob(x), prior.log_prob(x - shift)))

    assert cnf.reach(mixture, {"x": FAR}, model_args=(np.array([0, 4.0]),)).share < 0.01
    assert not cnf.reach(mixture, {"x": FAR}, model_args=(np.array([0, -4.0]),)).within


def test_in_a_plate_chance_passes_and_a_far_element_is_named(prior):
    def model():
        with numpyro.plate("groups", 200):
            numpyro.sample("x", prior)

    x = NOISE[:200] + 0.05 * np.random.default_rng(5).standard_normal((20, 200, 2))
    assert cnf.reach(model, {"x": x}).within
    x[:, 17] += 8
    assert "element [17]" in cnf.reach(model, {"x": x}).doubt


@pytest.mark.long
def test_the_verdict_of_a_fit_says_so_and_is_saved(prior, tmp_path):
    def model(y):
        numpyro.sample("y", dist.Normal(cnf.sample_sites("x", prior)["b"], 0.3), obs=y)

    near, far = (
        cnf.fit_posterior(KEY, model, model_args=(jnp.array(y),), progress_bar=False)
        for y in (1.0, 4.5)
    )
    assert near.reliable and not far.reliable
    assert "Do not trust" in repr(far) and "had few rows" in repr(far)
    cnf.save(tmp_path / "far", far)
    assert cnf.load(tmp_path / "far", model=model, model_args=(4.5,)).doubt == far.doubt


@pytest.mark.long
def test_the_record_survives_a_file_and_a_marginal_keeps_its_source_s_rows(prior, tmp_path):
    cnf.save(tmp_path / "prior", prior)
    assert cnf.reach(cnf.load(tmp_path / "prior"), 1.5 * NOISE) == cnf.reach(prior, 1.5 * NOISE)
    part = cnf.marginal(KEY, prior, "a", num_steps=1, progress_bar=False)
    assert coverage_of(part).rows == pytest.approx(2000)


NESTINGS = {
    "jit": lambda f, x: jax.jit(f)(x[1]),
    "vmap": lambda f, x: jax.vmap(jax.vmap(f), 1)(x[:, None]),
    "scan": lambda f, x: jax.lax.scan(lambda total, row: (total + f(row), None), 0.0, x)[0],
    "cond": lambda f, x: jax.lax.cond(x[0, 0] > -9, lambda: f(x[1]), lambda: f(x[0] + 99)),
}


@pytest.mark.long
@pytest.mark.parametrize("name", NESTINGS)
def test_a_log_prob_inside_the_models_own_transformation_is_seen(prior, name):
    def model():
        x = numpyro.sample("x", dist.Normal(jnp.zeros((2, 2)), 9.0).to_event())
        numpyro.factor("prior", NESTINGS[name](prior.log_prob, x).sum())

    assert cnf.reach(model, {"x": np.stack([NEAR, NEAR], 1)}).share == 0
    assert cnf.reach(model, {"x": np.stack([NEAR, FAR], 1)}).share == 1


def test_a_marginal_of_a_flow_without_a_record_has_none(prior):
    source = with_coverage(prior, None)
    assert coverage_of(cnf.marginal(KEY, source, "a", num_steps=1, progress_bar=False)) is None


def test_what_cannot_be_checked_is_said(prior):
    def looped():
        x = numpyro.sample("x", prior)
        numpyro.factor(
            "twice", jax.lax.while_loop(lambda v: v > 0, lambda _: prior.log_prob(x), 1.0)
        )

    with pytest.warns(UserWarning, match="inside a `while_loop`"):
        cnf.reach(looped, {"x": NEAR})
    with pytest.raises(ValueError, match="no record of the rows"):
        cnf.reach(linear_flow(), NEAR)
    with pytest.raises(ValueError, match=r"shape \(draws, 2\)"):
        cnf.reach(prior, NEAR.T)
