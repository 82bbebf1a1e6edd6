"""Hard posteriors with answers from closed forms or quadrature.

`narrow_modes` helped to set how long the search goes on. No default was set on the others.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import sample
from scipy import special, stats


class Problem(NamedTuple):
    model: Callable
    kwargs: dict
    log_evidence: float | None
    moments: dict
    """The true mean and standard deviation, by site."""


def _vector(name, distribution, size):
    return sample(name, distribution.expand([size]).to_event(1))


def on_grid(log_masses, **values):
    """The log of the total mass of a grid's cells, and the moments of each of `values`."""
    weights = special.softmax(log_masses)
    moments = {}
    for name, value in values.items():
        mean = np.sum(weights * value)
        moments[name] = mean, np.sqrt(np.sum(weights * (value - mean) ** 2))
    return special.logsumexp(log_masses), moments


def narrow_modes():
    """Five modes in nine dimensions, whose scales differ by a factor of three."""
    centres, prior_scale = np.random.default_rng(11).normal(0, 2.5, (5, 9)), 3.0
    weights, scales = np.full(5, 0.2), np.array([1.2, 0.9, 0.7, 0.5, 0.4])

    def model():
        x = _vector("x", dist.Normal(0.0, prior_scale), 9)
        parts = dist.Normal(centres, scales[:, None]).log_prob(x).sum(1)
        numpyro.factor("y", jax.nn.logsumexp(parts + np.log(weights)))

    total = (prior_scale**2 + scales**2)[:, None]
    log_masses = np.log(weights) + stats.norm(0, np.sqrt(total)).logpdf(centres).sum(1)
    shares, means = special.softmax(log_masses), centres * prior_scale**2 / total
    second = shares @ (means**2 + (prior_scale * scales[:, None]) ** 2 / total)
    moments = {"x": (shares @ means, np.sqrt(second - (shares @ means) ** 2))}
    return Problem(model, {}, special.logsumexp(log_masses), moments)


def needles():
    """Four modes in six dimensions, each thin in its own random directions."""
    rng = np.random.default_rng(17)
    centres, axes = rng.normal(0, 2, (4, 6)), np.linalg.qr(rng.standard_normal((4, 6, 6)))[0]
    variances = np.exp(rng.uniform(np.log(0.05), np.log(1.0), (4, 1, 6))) ** 2
    covariances = (axes * variances) @ axes.swapaxes(1, 2)

    def model():
        prior = dist.Normal(0.0, 3.0)
        x = _vector("x", prior, 6)
        parts = dist.MultivariateNormal(centres, scale_tril=np.linalg.cholesky(covariances))
        numpyro.factor("y", jax.nn.logsumexp(parts.log_prob(x)) - prior.log_prob(x).sum())

    variance = centres.var(0) + np.diagonal(covariances.mean(0))
    return Problem(model, {}, np.log(4), {"x": (centres.mean(0), np.sqrt(variance))})


def fringes():
    """A position from three phases, each known only up to whole turns: hundreds of modes."""
    waves, y = np.array([[5.0, 0.6], [-1.1, 4.3], [2.9, 3.2]]), np.array([0.4, -2.0, 1.1])

    def model():
        x = _vector("x", dist.Normal(1.0, 3.5), 2)
        numpyro.factor("y", jnp.sum(np.array([12, 12, 1.5]) * jnp.cos(waves @ x - y)))

    axis = np.arange(-17, 19, 0.025)
    x = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    log_prior = stats.norm(1, 3.5).logpdf(x).sum(1) + 2 * np.log(0.025)
    log_l = np.cos(x @ waves.T - y) @ [12, 12, 1.5]
    log_evidence, moments = on_grid(log_prior + log_l, a=x[:, 0], b=x[:, 1])
    return Problem(model, {}, log_evidence, {"x": tuple(np.transpose([*moments.values()]))})


def sign_flips():
    """Ten amplitudes seen through their squares: 1,024 modes."""
    y, grid = np.linspace(2, 5, 10), np.linspace(-6, 6, 60_001)

    def model():
        sample("y", dist.Normal(_vector("x", dist.Normal(0.4, 1.5), 10) ** 2, 0.4), obs=y)

    log_prior = stats.norm(0.4, 1.5).logpdf(grid) + np.log(grid[1] - grid[0])
    each = [on_grid(log_prior + stats.norm(grid**2, 0.4).logpdf(v), x=grid) for v in y]
    moments = {"x": tuple(np.transpose([moments["x"] for _, moments in each]))}
    return Problem(model, {}, sum(log_mass for log_mass, _ in each), moments)


def curved_modes():
    """Three thin arcs of different sizes in four dimensions."""
    centres = np.array([[-6.0, 0, 3, 1], [5, 5, -2, 0], [1, -7, 0, -4]])
    weights, scales = np.array([0.5, 0.3, 0.2]), np.array([[0.6], [0.15], [0.3]])
    bends = np.array([0.8, -1.2, 0.5])

    def model():
        prior = dist.Normal(0.0, 6.0)
        x = _vector("x", prior, 4)
        a, b, c, d = ((x - centres) / scales).T
        parts = dist.Normal().log_prob(a) + dist.Normal(bends * (a**2 - 1), 0.25).log_prob(b)
        parts += dist.Normal().log_prob(c) + dist.Normal(a * c, 0.5).log_prob(d)
        log_mixture = jax.nn.logsumexp(parts + np.log(weights / scales[:, 0] ** 4))
        numpyro.factor("y", log_mixture - prior.log_prob(x).sum())

    variances = scales**2 * np.array([[1, 2 * bend**2 + 0.25**2, 1, 1.25] for bend in bends])
    mean = weights @ centres
    return Problem(
        model, {}, 0.0, {"x": (mean, np.sqrt(weights @ (variances + (centres - mean) ** 2)))}
    )


def product_ridge():
    """Two factors of which only the product is measured, and well."""

    def model():
        a, b = sample("a", dist.Normal(0.5, 1.0)), sample("b", dist.Normal(0.0, 1.5))
        sample("y", dist.Normal(a * b, 0.05), obs=1.2)

    a = np.linspace(-7, 8, 300_001)
    log_l = stats.norm(0, np.hypot(1.5 * a, 0.05)).logpdf(1.2)
    return Problem(model, {}, *on_grid(log_l + stats.norm(0.5).logpdf(a) + np.log(5e-5), a=a))


def transit_period():
    """The period of smooth dips in a sparse light curve."""
    rng = np.random.default_rng(13)
    t = rng.uniform(0, 400, 120)

    def dips(period, xp):
        return -xp.exp(8 * (xp.cos(2 * np.pi * t / period) - 1))

    y = dips(7.31, np) + rng.normal(0, 0.55, len(t))

    def model():
        sample("y", dist.Normal(dips(sample("period", dist.Uniform(2.0, 40.0)), jnp), 0.55), obs=y)

    grid = np.geomspace(2, 40, 200_000)
    log_l = stats.norm(dips(grid[:, None], np), 0.55).logpdf(y).sum(1)
    return Problem(model, {}, *on_grid(log_l + np.log(np.gradient(grid) / 38), period=grid))


def nightly_aliases():
    """A frequency, a phase and an offset, from observations at nearly the same hour each night."""
    rng = np.random.default_rng(14)
    t = rng.choice(90, 35, replace=False) - 45 + rng.normal(0, 0.025, 35)
    y = np.sin(2 * np.pi * 0.23 * t + 3) + 0.5 + rng.normal(0, 0.6, 35)

    def model():
        angle = 2 * np.pi * t * sample("frequency", dist.Uniform(0.02, 3.0))
        wave = jnp.sin(angle + sample("phase", dist.Uniform(-np.pi, np.pi)))
        sample("y", dist.Normal(wave + sample("offset", dist.Normal()), 0.6), obs=y)

    frequency = np.linspace(0.02, 3, 20_000)[:, None]
    phase = (np.arange(120) + 0.5) * np.pi / 60 - np.pi
    noise = stats.multivariate_normal(cov=1 + 0.36 * np.eye(35))
    log_l = np.stack([noise.logpdf(y - np.sin(2 * np.pi * frequency * t + p)) for p in phase], 1)
    return Problem(
        model, {}, *on_grid(log_l - np.log(log_l.size), frequency=frequency, phase=phase)
    )


def unknown_limits():
    """Both ends of a uniform distribution, so the mode is in a corner of the possible region."""
    y = np.random.default_rng(15).uniform(1, 3, 25)

    def model():
        low, high = sample("low", dist.Normal(0.0, 3.0)), sample("high", dist.Normal(2.0, 3.0))
        inside = (low < y.min()) & (high > y.max())
        width = jnp.where(inside, high - low, 1)
        numpyro.factor("y", jnp.where(inside, -len(y) * jnp.log(width), -jnp.inf))

    steps = (np.arange(2000) + 0.5) * 1e-3
    low, high = y.min() - steps[:, None], y.max() + steps
    log_prior = stats.norm(0, 3).logpdf(low) + stats.norm(2, 3).logpdf(high) + np.log(1e-6)
    return Problem(model, {}, *on_grid(log_prior - 25 * np.log(high - low), low=low, high=high))


def ordered_by_a_cut():
    """Five normal variables that a factor, and no transform, keeps in order."""

    def model():
        x = _vector("x", dist.Normal(), 5)
        numpyro.factor("order", jnp.where((jnp.diff(x) > 0).all(), 0, -jnp.inf))

    x = np.linspace(-8, 8, 16_001)
    log_densities = [
        stats.norm.logpdf(x) + k * stats.norm.logcdf(x) + (4 - k) * stats.norm.logsf(x)
        for k in range(5)
    ]
    moments = np.transpose([on_grid(log_density, x=x)[1]["x"] for log_density in log_densities])
    return Problem(model, {}, -np.log(120), {"x": tuple(moments)})


def weak_groups():
    """Thirty centred group means whose scale the data barely tell from zero."""
    rng = np.random.default_rng(16)
    errors = rng.uniform(0.7, 2, 30)
    y = rng.normal(1, np.hypot(errors, 0.5))

    def model():
        level, scale = sample("level", dist.Normal(0.0, 3.0)), sample("scale", dist.Exponential())
        with numpyro.plate("groups", 30):
            sample("y", dist.Normal(sample("mean", dist.Normal(level, scale)), errors), obs=y)

    level, scale = np.linspace(-2, 4, 601)[:, None], (np.arange(800) + 0.5) * 0.005
    log_l = stats.norm(level[..., None], np.hypot(scale[:, None], errors)).logpdf(y).sum(-1)
    log_prior = stats.norm(0, 3).logpdf(level) - scale + np.log(0.01 * 0.005)
    return Problem(model, {}, *on_grid(log_l + log_prior, level=level, scale=scale))


PROBLEMS = {
    build.__name__: build
    for build in (
        narrow_modes,
        needles,
        fringes,
        sign_flips,
        curved_modes,
        product_ridge,
        transit_period,
        nightly_aliases,
        unknown_limits,
        ordered_by_a_cut,
        weak_groups,
    )
}
