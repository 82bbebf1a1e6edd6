"""The search for modes, and the Gaussians that it gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import normal_mixture, vector
from numpy.testing import assert_allclose
from numpyro import sample
from scipy import special, stats
from tqdm import tqdm

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.start import search, start_from
from numpyro_cnf._model.model import Model
from numpyro_cnf._search.ascent import ascend
from numpyro_cnf._search.gaussian import between
from numpyro_cnf._search.mixture import Mixture


def modes_of(fn, rng, effort=1.0):
    model, quiet = Model.of(fn, (), {}), functools.partial(tqdm, disable=True)
    found = search(
        rng, model, model.target, model.prior(model.target), np.zeros((1, model.dim)), effort, quiet
    )
    start = start_from(rng, model, model.target, found.gaussians, model.layout)
    return found, np.exp(start.mixture.log_weights)


def test_ascents_reach_the_top_of_a_curved_valley(rng):
    def rosenbrock(x):
        a, b = x.T
        gradient = np.stack([400 * a * (b - a**2) + 2 * (1 - a), 200 * (a**2 - b)], 1)
        return -100 * (b - a**2) ** 2 - (1 - a) ** 2, gradient

    optima = ascend(rosenbrock, rng.normal(0, 2, (50, 2)), 300, 1e-12)
    assert optima.converged.all()
    assert_allclose(optima.x, 1, atol=1e-3)


def test_a_mode_that_dominates_a_thousandth_of_the_prior(rng):
    centres, scales = np.array([[2.0] * 7, [-2.0] * 7]), np.array([[1.0], [0.25]])

    def model():
        x = vector("x", dist.Normal(0.0, 3.0), 7)
        numpyro.factor("y", jax.nn.logsumexp(dist.Normal(centres, scales).log_prob(x).sum(1)))

    found, weights = modes_of(model, rng)
    truth = special.softmax(stats.norm(0, np.hypot(3, scales)).logpdf(centres).sum(1))
    assert_allclose(weights, truth[::-1], atol=0.01)
    assert not found.crowded


def test_one_small_basin_makes_the_search_go_on(rng):
    centres, scales = np.array([[2.0] * 7, [-2.0] * 7]), np.array([[1.0], [0.3]])

    def model(narrow):
        parts = dist.Normal(centres, scales if narrow else 1.0)
        x = vector("x", dist.Normal(0.0, 3.0), 7)
        numpyro.factor("y", jax.nn.logsumexp(parts.log_prob(x).sum(1)))

    even, uneven = (modes_of(functools.partial(model, n), rng)[0] for n in (False, True))
    assert even.num_starts < 9000 and uneven.num_starts > 30_000


def test_a_period_among_hundreds_of_aliases(rng):
    t = rng.uniform(0, 300, 40)
    y = np.sin(2 * np.pi * t / 2.71) + rng.normal(0, 0.7, 40)

    def model():
        wave = jnp.sin(2 * np.pi * t / sample("period", dist.Uniform(1.0, 30.0)))
        sample("y", dist.Normal(wave, 0.7).to_event(1), obs=y)

    grid = np.geomspace(1, 30, 100_000)
    log_l = stats.norm(np.sin(2 * np.pi * t / grid[:, None]), 0.7).logpdf(y).sum(1)
    found = special.logsumexp([mode.elbo for mode in modes_of(model, rng)[0].gaussians])
    assert found == pytest.approx(special.logsumexp(log_l, b=np.gradient(grid) / 29), abs=0.03)


@pytest.mark.long
@pytest.mark.parametrize("dim", [6, 12])
def test_modes_are_listed_until_there_are_too_many(dim, rng):
    def model():
        sample("y", dist.Normal(vector("x", dist.Normal(0.0, 2.0), dim) ** 2, 0.3), obs=4.0)

    found, weights = modes_of(model, rng, 0.25)
    assert found.crowded == (dim == 12)
    if not found.crowded:
        assert_allclose(weights, np.full(64, 1 / 64), rtol=0.1)


def test_a_spike_does_not_hide_the_slab_around_it(rng):
    mixture = normal_mixture([0.3, 0.7], np.zeros((2, 10)), [1.0, 0.1])
    assert_allclose(modes_of(lambda: sample("x", mixture), rng)[1], [0.7, 0.3], atol=0.01)


@pytest.mark.long
@pytest.mark.parametrize("y", [[3.0], [1.0, 3.0], [0.2, -0.2, 1.2, 0.2, -1.0]])
def test_the_neck_of_a_funnel_is_no_mode(y, rng):
    def model():
        scale = sample("scale", dist.HalfNormal(2.0))
        with numpyro.plate("groups", len(y)):
            sample("y", dist.Normal(sample("mean", dist.Normal(0.0, scale))), obs=np.array(y))

    found = modes_of(model, rng)[0]
    assert len(found.gaussians) == 1 and not found.crowded


def test_a_gaussian_in_a_corner_has_the_moments_of_the_posterior(rng):
    def model():
        numpyro.factor("cut", jnp.where((vector("x", dist.Normal(), 3) > 1).all(), 0, -jnp.inf))

    (mode,), truth = modes_of(model, rng)[0].gaussians, stats.truncnorm(1, np.inf)
    assert_allclose(mode.map.loc, truth.mean(), atol=0.15)
    assert_allclose(mode.map.scale, truth.std(), rtol=0.3)


def random_gaussians(rng, count):
    roots = rng.standard_normal((count, 3, 3)) * np.geomspace(1, 0.01, count)[:, None, None]
    pairs = list(zip(rng.normal(0, 3, (count, 3)), roots @ roots.swapaxes(1, 2), strict=True))
    return [Whitening.from_moments(*pair) for pair in pairs], pairs


def test_a_mixture_has_the_density_of_its_gaussians(rng):
    (maps, pairs), weights = random_gaussians(rng, 3), np.array([0.5, 0.3, 0.2])
    mixture, labels = Mixture.of(maps, weights), np.arange(60) % 3
    z = mixture.place(labels, rng.standard_normal((60, 3)))
    parts = [stats.multivariate_normal(*pair).logpdf(mixture.whitening(z)) for pair in pairs]
    truth = special.logsumexp(parts, 0, weights[:, None])
    assert_allclose(mixture.log_density(z) - mixture.whitening.log_det(), truth, atol=1e-6)
    assert_allclose(mixture.component(2)(np.eye(3)), maps[2](np.eye(3)), atol=1e-8)


def test_the_way_between_two_gaussians_has_both_as_its_ends(rng):
    maps = random_gaussians(rng, 2)[0]
    first, middle, last = between(*maps, np.array([0, 0.5, 1]))
    assert_allclose([first(np.eye(3)), last(np.eye(3))], [m(np.eye(3)) for m in maps], atol=1e-8)
    assert middle.log_det() == pytest.approx((maps[0].log_det() + maps[1].log_det()) / 2)
