"""Supports, piles and tails: what the fixed maps of a fit get right before any training."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, maps_alone
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from numpyro.distributions.transforms import ComposeTransform, biject_to
from scipy import stats

import numpyro_cnf as cnf
from numpyro_cnf._distributions.domains import Box, Sphere, StickBreaking
from numpyro_cnf._distributions.spline import Splines

pytestmark = pytest.mark.usefixtures("unoptimised")

SOURCES = {
    "corr_cholesky": lambda: dist.LKJCholesky(3),
    "corr_matrix": lambda: dist.LKJ(3, 2.0),
    # NumPyro 0.21 would find its own draws outside its support, at this scale.
    "zero_sum": lambda: dist.ZeroSumNormal(50.0, (4,), validate_args=False),
    "positive_definite": lambda: dist.Wishart(5.0, jnp.eye(2)),
    "sphere": lambda: dist.ProjectedNormal(jnp.array([1.0, 0.0, -1.0])),
    "open_interval": lambda: dist.TruncatedNormal(low=0.0, high=jnp.inf),
}


@pytest.mark.long
@pytest.mark.parametrize("name", SOURCES)
def test_numpyros_own_draws_exact_or_rounded_give_its_density(name, tmp_path):
    source = SOURCES[name]()
    x, fresh = jax.jit(lambda key: source.sample(key, (2, 3000)))(KEY)
    truth = jax.jit(source.log_prob)(fresh)
    for rows in (np.asarray(x, float).round(3), x):
        flow = maps_alone({"m": rows}, support={"m": source.support})
        assert -0.01 < np.mean(truth - flow.log_prob({"m": fresh})) < 0.04
    cnf.save(tmp_path / "flow", flow)
    loaded = cnf.load(tmp_path / "flow")
    assert np.array_equal(loaded.log_prob({"m": fresh}), flow.log_prob({"m": fresh}))


def test_a_sparse_simplex_and_one_with_zeros(rng):
    x, fresh = rng.gamma(0.2, size=(2, 3000, 4))
    x, fresh = (a / a.sum(1, keepdims=True) for a in (x, fresh))
    truth = stats.dirichlet([0.2] * 4).logpdf(fresh.T)
    assert abs(np.mean(truth - maps_alone(x, support=constraints.simplex).log_prob(fresh))) < 0.04
    draws = maps_alone(x.round(2), support=constraints.simplex).sample(KEY, (3000,))
    assert_allclose((draws < 0.1).mean(), stats.beta(0.2, 0.6).cdf(0.1), atol=0.03)


@pytest.mark.parametrize("digits", [2, 3, 7])
def test_values_on_a_bound_are_taken_and_have_its_density(rng, digits):
    x = np.r_[0.2, 0.9, rng.uniform(0.2, 0.9, 6000).round(digits)].astype(np.float32)
    flow = maps_alone(x, support=constraints.interval(0.2, 0.9))
    inside, on_bound = np.split(flow.log_prob(np.array([[0.21], [0.5], [0.2], [0.9]])), 2)
    assert_allclose(inside, -np.log(0.7), atol=0.15)
    assert_allclose(on_bound, -np.log(0.7), atol=0.15 if digits == 2 else 1.0)


@pytest.mark.parametrize(
    ("column", "edge", "side"),
    [
        (lambda rng: rng.lognormal(size=2000) * (rng.random(2000) > 0.4), 0, 1),
        (lambda rng: (50 * rng.lognormal(size=2000) * (rng.random(2000) > 0.4)).round(), 0, 1),
        (lambda rng: np.minimum(rng.normal(100, 5, 2000), 111), 111, -1),
        (lambda rng: rng.poisson(0.4, 2000), 0, 1),
    ],
    ids=["zeros", "rounded", "censored", "counts"],
)
@pytest.mark.parametrize("alone", [True, False])
def test_a_pile_keeps_its_mass_and_its_side(rng, column, edge, side, alone):
    x = column(rng)
    table = x[:, None] if alone else np.c_[x, rng.standard_normal(2000)]
    flow = maps_alone(table)
    depths, data = side * (flow.sample(KEY, (2000,))[:, 0] - edge), side * (x - edge)
    assert depths.min() >= 0 and np.isfinite(flow.log_prob(table)).all()
    near = max(0.5, 0.06 * data.std())
    assert_allclose((depths < near).mean(), (data < near).mean(), atol=0.05)


def test_ordinary_ties_make_no_bound(rng):
    blocked = np.c_[np.repeat(rng.standard_normal(500), rng.geometric(0.2, 500))]
    blocked = np.c_[blocked, rng.standard_normal(len(blocked))]
    stuck = np.r_[rng.standard_normal((2000, 2)), np.full((100, 2), 5.0)]
    for table in (blocked, stuck, rng.normal(size=(3000, 2)).round(1)):
        assert maps_alone(table).support == constraints.real_vector


@pytest.mark.parametrize(
    ("truth", "support", "rows", "level", "error"),
    [
        (stats.halfnorm(), constraints.positive, 5000, 0.9999, 0.15),
        (stats.halfnorm(), None, 5000, 0.9999, 0.15),
        (stats.expon(), constraints.positive, 5000, 0.9999, 0.2),
        (stats.lognorm(1), constraints.positive, 5000, 0.9999, 0.15),
        (stats.t(3), None, 50_000, 0.999, 0.25),
    ],
)
def test_tails_are_as_heavy_as_the_datas(rng, truth, support, rows, level, error):
    flows = (maps_alone(x, support) for x in truth.rvs((5, rows), rng))
    quantiles = [ComposeTransform(flow.transforms)(stats.norm.ppf([level])) for flow in flows]
    assert_allclose(np.median(quantiles), truth.ppf(level), rtol=error)


def test_a_tight_pair_at_a_large_offset_needs_float64(rng):
    start = rng.normal(1.2e9, 1e5, 1500)
    data = {"start": start, "end": start + rng.normal(0, 10, 1500), "other": rng.random(1500)}
    with jax.enable_x64(False), pytest.raises(ValueError, match="'start' and column 'end' .*x64"):
        maps_alone(data)
    with jax.enable_x64():
        draws = maps_alone(data).sample(KEY, (3000,))
        assert_allclose(np.std(draws[:, 1] - draws[:, 0]), 10, rtol=0.1)


@jax.jit
def measured(bijection, x):
    """The round trip of `x`, the stated log-determinant, and the Jacobian of the map."""
    y = bijection(x)
    return bijection.inv(y), bijection.log_abs_det_jacobian(x, y).sum(), jax.jacobian(bijection)(x)


@pytest.mark.parametrize("kind", ["box", "sphere", "simplex", "splines"])
@given(seed=st.integers(0, 1000))
def test_bijections_invert_and_match_autodiff(kind, seed):
    rng = np.random.default_rng(seed)
    x, centre = rng.standard_normal(4), rng.standard_normal(5)
    inputs, outputs, slopes = rng.uniform(0.1, 1, (3, 4, 5))
    low, high = np.array([[-np.inf, -1, -np.inf, 0], [np.inf, np.inf, 0.5, 1]])
    bijection = {
        "box": biject_to(Box(low, high, np.full(4, 0.4))),
        "sphere": biject_to(Sphere(centre / np.linalg.norm(centre))),
        "simplex": StickBreaking(),
        "splines": Splines(inputs.cumsum(1) - 1.5, outputs.cumsum(1), slopes, np.full(4, 1.5)),
    }[kind]
    x = x / 2 if kind == "sphere" else x
    back, log_det, jacobian = measured(bijection, x)
    jacobian = np.asarray(jacobian, float)[: 4 if kind == "simplex" else None]
    assert_allclose(back, x, atol=1e-3)
    assert_allclose(log_det, np.linalg.slogdet(jacobian.T @ jacobian)[1] / 2, atol=1e-3)
