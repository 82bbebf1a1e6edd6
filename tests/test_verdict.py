"""The verdict tests the whole prior, and refuses no proper posterior."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, fitted, vector
from numpyro import handlers, sample
from numpyro.distributions import constraints
from numpyro.infer.reparam import CircularReparam
from scipy import integrate, special, stats

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._model.model import Model
from numpyro_cnf._posterior import missing_mass
from numpyro_cnf._search.connectivity import count_modes
from numpyro_cnf._search.gaussian import Gaussian
from numpyro_cnf._search.mixture import Mixture


@pytest.mark.parametrize("dim", [1, 3, 30])
@pytest.mark.parametrize("mass", [0.0, 0.05, 2.0])
def test_outside_draws_measure_the_mass_of_a_plateau(rng, dim, mass):
    covariance = 0.5 + 0.5 * np.eye(dim)
    mode = Whitening.from_moments(np.zeros(dim), covariance)

    def log_densities(x):
        """A correlated normal, and a plateau from 20 to 30 in its first coordinate."""
        others = stats.multivariate_normal(cov=covariance[1:, 1:]) if dim > 1 else None
        on_plateau = (
            mass / 10 * (np.abs(x[:, 0] - 25) < 5) * (others.pdf(x[:, 1:]) if others else 1)
        )
        with np.errstate(divide="ignore"):
            return np.logaddexp(Gaussian(mode, 0).log_density(x), np.log(on_plateau))

    density = missing_mass.Density(
        log_densities, 1, lambda rng, n: rng.normal(0, 30, (n, dim)), lambda x: 0 * x[:, 0]
    )
    missing = missing_mass.estimate_missing_mass(
        rng, density, Flow(Mixture(mode)), [Gaussian(mode, 0)], log_evidence=0, draw_count=8192
    )
    assert missing.mass == pytest.approx(mass, rel=0.2)
    assert missing.gaussian.map.loc[0] == pytest.approx(25, abs=1) if mass else not missing.gaussian


@pytest.mark.parametrize("cap", [pytest.param(None, marks=pytest.mark.long), 30_000])
def test_density_that_rounding_creates_at_a_huge_shape_is_not_missing_mass(cap):
    y = np.random.default_rng(0).negative_binomial(2, 0.4, 200)

    def model():
        shape = jnp.exp(sample("log_shape", dist.Normal(0.0, 2.0)))
        sample("y", dist.NegativeBinomial2(3.0, shape), obs=y)

    grid = np.linspace(0, 3, 501) - 0.7
    shapes = np.exp(grid[:, None])
    log_density = stats.nbinom(shapes, shapes / (shapes + 3)).logpmf(y).sum(1)
    log_density += stats.norm(0, 2).logpdf(grid)
    posterior = fitted(model, max_steps=0, max_evaluations=cap)
    expected = special.logsumexp(log_density) + np.log(grid[1] - grid[0])
    assert posterior.reliable and posterior.log_evidence == pytest.approx(expected, abs=0.02)


TIMES = np.arange(60)
SERIES = np.where(TIMES < 22, 1.0, -0.5) + np.random.default_rng(0).standard_normal(60)


def change_point():
    time, means = sample("time", dist.Uniform(0.0, 59.0)), vector("means", dist.Normal(0.0, 3.0), 2)
    sample("y", dist.Normal(jnp.where(time > TIMES, means[0], means[1])), obs=SERIES)


@pytest.mark.long
@pytest.mark.parametrize("cap", [None, 100_000])
def test_a_change_point_has_its_mass_far_from_the_mode(cap):
    log_masses = [
        sum(
            stats.multivariate_normal(cov=np.eye(len(y)) + 9).logpdf(y)
            for y in np.split(SERIES, [i])
        )
        for i in range(1, 60)
    ]
    posterior = fitted(change_point, max_steps=0, max_evaluations=cap)
    assert posterior.reliable
    assert posterior.log_evidence == pytest.approx(
        special.logsumexp(log_masses) - np.log(59), abs=0.03
    )
    early = np.mean(posterior.resample(KEY, (8000,))["time"] < 10)
    assert early == pytest.approx(special.softmax(log_masses)[:10].sum(), abs=0.015)


def test_mass_that_stays_missing_fails_the_verdict(monkeypatch):
    def find_mass(*_, **__):
        return missing_mass.MissingMass(
            0.25, Gaussian(Whitening.from_moments(np.ones(1), np.eye(1)), 0)
        )

    monkeypatch.setattr(missing_mass, "estimate_missing_mass", find_mass)
    posterior = fitted(lambda: sample("x", dist.Normal()), max_steps=0)
    assert "about 20% of the posterior" in posterior.doubt
    assert posterior.log_evidence_error == pytest.approx(np.log(1.25), abs=0.01)


@pytest.mark.long
@pytest.mark.parametrize("penalty", [-1e30, -999.0])
def test_a_finite_penalty_is_a_region_without_mass(penalty):
    def model():
        x = sample("x", dist.Normal(3.0, 1.0))
        numpyro.factor("y", jnp.where(jnp.abs(x) < 1.5, 0.0, penalty))

    posterior = fitted(model, max_steps=0)
    expected = np.log(integrate.quad(stats.norm(3).pdf, -1.5, 1.5)[0])
    assert posterior.reliable and posterior.log_evidence == pytest.approx(expected, abs=0.03)
    assert np.abs(posterior.sample(KEY, (1000,))["x"]).max() < 1.5


def sample_flat(name, support=constraints.real, shape=()):
    return sample(name, dist.ImproperUniform(support, (), shape))


@pytest.mark.long
def test_a_flat_prior_far_from_the_starts_is_proper_under_a_cap(rng):
    x = np.c_[np.ones(40), rng.gamma(4, 0.4, (40, 1)) + 0.4 * rng.normal(size=(40, 5))]
    y = x @ (400 * rng.normal(size=6)) + 300 * rng.normal(size=40)

    def model():
        beta, sigma = sample_flat("beta", shape=(6,)), sample_flat("sigma", constraints.positive)
        sample("y", dist.Normal(x @ beta, sigma).to_event(1), obs=y)

    posterior = fitted(model, max_evaluations=20_000)
    beta = posterior.resample(KEY, (4000,))["beta"]
    assert posterior.reliable and not posterior.is_evidence_defined
    assert np.abs((beta.mean(0) - np.linalg.lstsq(x, y)[0]) / beta.std(0)).max() < 0.15


def with_every_kind_of_prior():
    sample_flat("flat")
    sample("masked", dist.Normal().mask(False))
    flat = dist.ImproperUniform(constraints.real, (), ())
    sample("transformed", dist.TransformedDistribution(flat, dist.transforms.ExpTransform()))
    sample("proper", dist.Normal().mask(np.array(True)))
    sample("y", dist.Normal(jnp.zeros(2)), obs=1.0, obs_mask=jnp.array([True, False]))
    with handlers.reparam(config={"angle": CircularReparam()}):
        sample("angle", dist.VonMises(0.0, 1.0))


def test_the_verdict_names_the_sites_whose_prior_is_improper(posterior):
    model = Model.of(with_every_kind_of_prior, (), {})
    assert posterior.is_evidence_defined and "improper" not in repr(posterior)
    improper = dataclasses.replace(posterior, model=model)
    assert improper.reliable and not improper.is_evidence_defined
    assert "the prior of flat, masked, transformed is improper" in repr(improper)
    assert "and the evidence" not in repr(improper)


def test_gaussians_along_two_rings_are_two_modes():
    centers, gaussians = np.array([[-3.5, 0.0], [3.5, 0.0]]), []
    for center, angle in zip(np.repeat(centers, 6, 0), np.arange(12) * np.pi / 3, strict=True):
        axes = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        covariance = axes * [0.01, 0.3] @ axes.T
        gaussians.append(Whitening.from_moments(center + 1.95 * axes[:, 0], covariance))

    def log_densities(x):
        radii = np.linalg.norm(x[:, None] - centers, axis=-1)
        return special.logsumexp(stats.norm(2, 0.1).logpdf(radii), 1)

    assert count_modes(log_densities, gaussians) == 2


@pytest.mark.parametrize(("distance", "expected"), [(2.5, 1), (4.0, 2)])
def test_two_normals_are_two_modes_only_with_a_barrier(distance, expected):
    locs = np.array([[0.0, 0.0], [distance, 0.0]])
    gaussians = [Whitening.from_moments(loc, np.eye(2)) for loc in locs]

    def log_densities(x):
        return special.logsumexp(-((x[:, None] - locs) ** 2).sum(-1) / 2, 1)

    assert count_modes(log_densities, gaussians) == expected
