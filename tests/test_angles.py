"""Periodic variables, and fields that fade away from their data."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from helpers import KEY, maps_alone, mass, nuts, perturbed
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from numpyro.infer.reparam import TransformReparam
from numpyro.infer.util import initialize_model
from scipy import stats

import numpyro_cnf as cnf
from numpyro_cnf._ode.region import Region, dynamics_in


def winding(rng, rows):
    """An hour of the day that is anywhere, a level that follows it, and their log density."""
    phase, noise = rng.vonmises(np.pi, 1.0, rows), rng.normal(0, 0.4, rows)
    truth = stats.vonmises(1.0, np.pi).logpdf(phase) + stats.norm(0, 0.4).logpdf(noise)
    data = {"hour": 12 + 12 * phase / np.pi, "level": np.sin(2 * phase) + noise}
    return data, truth + np.log(np.pi / 12)


@pytest.fixture(scope="module")
def daily():
    data, support = winding(np.random.default_rng(0), 4000)[0], {"hour": cnf.periodic(0, 24)}
    options = {"method": "flow_matching", "num_steps": 3000, "progress_bar": False}
    return cnf.fit(KEY, data, support=support, **options).distribution


def test_the_density_is_right_normalised_and_smooth_across_the_seam(daily, rng, tmp_path):
    fresh, truth = winding(rng, 5000)
    assert 0 < np.mean(truth - daily.log_prob(fresh)) < 0.04
    assert_allclose(mass(daily, (0, 24), (-4, 4)), 1, atol=0.005)
    hours = np.array([23.8, 23.9, 24, 0, 0.1, 0.2, 24.1, -0.1])
    seam = np.asarray(daily.log_prob({"hour": hours, "level": 0.5}))
    assert_allclose(seam[[2, 6, 7]], seam[[3, 4, 1]], atol=1e-3)
    assert np.abs(np.diff(seam[[0, 1, 3, 4, 5]], 3)).max() < 0.02
    cnf.save(tmp_path / "flow", daily)
    assert np.array_equal(cnf.load(tmp_path / "flow").log_prob(fresh), daily.log_prob(fresh))
    error = cnf.solver_error(KEY, daily)
    assert error.mean < 0.005 and error.round_trip < 0.05


@pytest.mark.long
@pytest.mark.parametrize("form", ["named", "base", "plain"])
def test_samplers_see_a_proper_density_with_no_seam(daily, form, rng):
    """Importance sampling of the potential gives a mass of 1, and the prior's mean cosine."""

    def model():
        numpyro.sample("all", daily) if form == "plain" else cnf.sample_sites("all", daily)

    config = {"all": TransformReparam()} if form == "base" else {}
    info = initialize_model(KEY, numpyro.handlers.reparam(model, config), validate_grad=False)
    (name,), proposal = info.param_info.z, stats.multivariate_normal(cov=2.5 * np.eye(3))
    z = proposal.rvs(40_000, rng)
    potential, sites = jax.jit(jax.vmap(lambda z: (info.potential_fn(z), info.postprocess_fn(z))))(
        {name: z}
    )
    weights = np.exp(-potential - proposal.logpdf(z))
    assert_allclose(weights.mean(), 1, atol=0.05)
    cosine = np.cos(np.pi / 12 * sites["all"][:, 0])
    assert_allclose(np.average(cosine, weights=weights), 0.446, atol=0.05)  # I1(1) / I0(1).


@pytest.mark.parametrize("concentration", [0.3, 30.0])
@pytest.mark.long
def test_nuts_crosses_the_seam(rng, concentration):
    flow = maps_alone(
        {"angle": rng.vonmises(np.pi, concentration, 3000)}, constraints.circular, True
    )

    def model():
        angle = cnf.sample_sites("all", flow)["angle"]
        numpyro.factor("y", 30 * jnp.cos(angle - np.pi))

    draws = nuts(model)["angle"] % (2 * np.pi)
    assert_allclose(np.mean(draws < np.pi), 0.5, atol=0.07)
    assert_allclose(draws.std(), (30 + concentration) ** -0.5, rtol=0.1)


def test_a_ridge_that_winds_round_a_torus(rng):
    first, offset = rng.uniform(0, 360, (2, 4000)), rng.normal(0, 11.5, (2, 4000))
    x, fresh = np.stack([first, (offset - 2 * first) % 360], -1)
    flow = maps_alone(x, cnf.periodic(0, 360))
    truth = stats.norm(0, 11.5).logpdf(offset[1]) - np.log(360)
    assert abs(np.mean(truth - flow.log_prob(fresh))) < 0.01
    draws = np.asarray(flow.sample(KEY, (4000,)))
    assert_allclose(stats.circstd(draws @ [2, 1], 360), 11.5, rtol=0.05)


def test_a_chain_of_angles_that_each_follow_the_last(rng):
    steps = rng.vonmises(0, 10.0, (2, 3000, 8))
    steps[..., 0] = rng.uniform(-np.pi, np.pi, (2, 3000))
    x, fresh = (steps.cumsum(-1) + np.pi) % (2 * np.pi) - np.pi
    truth = stats.vonmises(10.0).logpdf(steps[1, :, 1:]).sum(1) - np.log(2 * np.pi)
    assert abs(np.mean(truth - maps_alone(x, constraints.circular).log_prob(fresh))) < 0.03


def test_tight_angles_keep_their_correlations_across_the_seam(rng):
    truth = stats.multivariate_normal([np.pi, 0, 5], 1e-4 * (0.99 + 0.01 * np.eye(3)), seed=rng)
    x, fresh = truth.rvs((2, 3000))
    seen = {"angles": (x[:, :2] + np.pi) % (2 * np.pi) - np.pi, "size": x[:, 2]}
    flow = maps_alone(seen, {"angles": constraints.circular})
    assert abs(np.mean(truth.logpdf(fresh) - flow.log_prob(fresh))) < 0.01


@pytest.mark.parametrize("ends", [(1, 1), (0, np.inf), (3, 2)])
def test_a_period_needs_two_ends(ends):
    with pytest.raises(ValueError, match="`low` under `high`"):
        cnf.periodic(*ends)


def own_field(t, x, condition):
    return jnp.tanh(t + x[::-1] * x + condition)


@pytest.mark.long
@pytest.mark.parametrize("angles", [(), (0, 2)])
@pytest.mark.parametrize("kind", ["closed form", "deep", "concat squash", "own"])
def test_a_confined_field_has_its_true_divergence_repeats_and_fades(kind, angles, rng):
    field = own_field
    if kind != "own":
        build = cnf.ConcatSquashField if kind == "concat squash" else cnf.MLPField
        field = build(3, key=KEY, width=8, depth=3 if kind == "deep" else 2, condition_dim=1)
        field = perturbed(field.with_extra_inputs(KEY, len(angles)), 0.3)
    periods = np.array([9.0, 5.0])[: len(angles)]
    region = Region(-jnp.ones(4), jnp.ones(4), jnp.asarray(periods), angles)

    @eqx.filter_jit
    def evaluate(x, c):
        dynamics = dynamics_in(region, field, x[:, 0], c[:, 0])
        clock = dynamics.clock(jnp.asarray(0.4))

        def trace(x, c):
            return jnp.trace(jax.jacfwd(dynamics.velocity, 1)(clock, x, dynamics.context(c)))

        return *dynamics.exact(clock, x, dynamics.context(c)), jax.vmap(trace, 1)(x, c)

    x, c = np.split(rng.uniform(-1.6, 1.6, (4, 20)), [3])
    velocity, divergence, truth = evaluate(x, c)
    assert_allclose(divergence, truth, atol=1e-4)
    assert np.abs(velocity).mean() > 0.03
    turned = x.copy()
    turned[list(angles)] += periods[:, None]
    assert_allclose(evaluate(turned, c)[0], velocity, atol=1e-4)
    for far in (evaluate(x + [[0], [8], [0]], c), evaluate(x, c + 8)):
        assert not np.any(far[0]) and not np.any(far[1])


@pytest.mark.long
def test_an_angle_with_a_condition(rng):
    c = rng.standard_normal(3000)
    x = {"angle": rng.vonmises(3 + 0.5 * c, 50.0)}
    flow = maps_alone(x, constraints.circular, True, condition=c).given(0.4)

    def model():
        cnf.sample_sites("all", flow)

    draws = nuts(model)["angle"] % (2 * np.pi)
    assert_allclose([draws.mean(), draws.std()], [3.2, 50**-0.5], atol=0.03)
