"""Hierarchical models with answers from quadrature over the groups and over the globals."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import plate, sample
from scipy import special, stats

from benchmarks.hard_models import Problem, on_grid


def _by_quadrature(axes, log_prior, log_terms, z, local="z"):
    """The evidence and the moments, from a grid over the globals and one over a group's local.

    `log_terms(**globals)` gives each group's log density at each of `z`, with the groups first.
    """
    grids = dict(zip(axes, np.meshgrid(*axes.values(), indexing="ij"), strict=True))
    logs, powers = [], []
    for values in zip(*(grid.ravel() for grid in grids.values()), strict=True):
        theta = dict(zip(axes, values, strict=True))
        terms = log_terms(**theta)
        weights = np.exp(terms - (top := terms.max(1, keepdims=True)))
        total = weights.sum(1)
        logs.append(log_prior(**theta) + np.sum(top[:, 0] + np.log(total * (z[1] - z[0]))))
        powers.append([weights @ z / total, weights @ z**2 / total])
    weights = special.softmax(logs)
    edges = weights.reshape([len(axis) for axis in axes.values()])
    assert all(np.take(edges, [0, -1], i).sum() < 2e-3 for i in range(edges.ndim)), "a short grid"
    first, second = np.tensordot(weights, np.array(powers), 1)
    moments = {local: (first, np.sqrt(second - first**2))}
    for name, grid in grids.items():
        mean = weights @ grid.ravel()
        moments[name] = mean, np.sqrt(weights @ (grid.ravel() - mean) ** 2)
    cell = np.prod([axis[1] - axis[0] for axis in axes.values()])
    return special.logsumexp(logs) + np.log(cell), moments


def _normal(x, loc=0.0, scale=1.0):
    return -0.5 * ((x - loc) / scale) ** 2 - np.log(scale * np.sqrt(2 * np.pi))


def _span(centre, radius, count=31):
    return np.linspace(centre - radius, centre + radius, count)


def indexed_counts(groups=400):
    """Poisson counts in groups of unequal size, some empty, reached through an index."""
    rng = np.random.default_rng(0)
    group = rng.choice(groups, 3 * groups, p=rng.dirichlet(np.ones(groups)))
    y = rng.poisson(np.exp(rng.normal(-0.5, 1.2, groups))[group])

    def model(group, y):
        level, scale = sample("level", dist.Normal(0.0, 5.0)), sample("scale", dist.HalfNormal(2.0))
        with plate("groups", groups):
            z = sample("z", dist.Normal(level, scale))
        with plate("rows", len(y)):
            sample("y", dist.Poisson(jnp.exp(z[group])), obs=y)

    z, radius = np.linspace(-14, 12, 700), 10 / np.sqrt(groups)
    sums, sizes, constants = (
        np.bincount(group, w, groups)[:, None] for w in (y, None, special.gammaln(y + 1))
    )
    likelihood = sums * z - sizes * np.exp(z) - constants
    truth = _by_quadrature(
        {
            "level": _span(-0.5, 1.3 * radius),
            "scale": np.linspace(max(1.2 - radius, 0.1), 1.2 + 1.3 * radius, 31),
        },
        lambda level, scale: _normal(level, 0, 5) + _normal(scale, 0, 2) + np.log(2),
        lambda level, scale: likelihood + _normal(z, level, scale),
        z,
    )
    return Problem(model, {"group": group, "y": y}, *truth)


def two_mode_locals(groups=300):
    """Each group sees only the square of its value. Its modes are apart, or else merge."""
    rng = np.random.default_rng(1)
    y = rng.normal(rng.normal(0.7, 1.5, groups) ** 2, 0.4)

    def model(y):
        level, scale = sample("level", dist.Normal(0.7, 0.2)), sample("scale", dist.LogNormal())
        with plate("groups", groups):
            sample("y", dist.Normal(sample("z", dist.Normal(level, scale)) ** 2, 0.4), obs=y)

    z = np.linspace(-7, 7, 1400)
    likelihood = _normal(y[:, None], z**2, 0.4)
    truth = _by_quadrature(
        {"level": _span(0.7, 0.9), "scale": np.linspace(0.3, 1.6 + 9 / np.sqrt(groups), 61)},
        lambda level, scale: _normal(level, 0.7, 0.2) + stats.lognorm(1).logpdf(scale),
        lambda level, scale: likelihood + _normal(z, level, scale),
        z,
    )
    return Problem(model, {"y": y}, *truth)


def non_centred(groups=500):
    """Logistic random intercepts, written as a scale times standard normals."""
    rng = np.random.default_rng(2)
    trials = rng.integers(1, 12, groups)
    y = rng.binomial(trials, special.expit(rng.normal(-1.0, 2.0, groups)))

    def model(trials, y):
        level, scale = sample("level", dist.Normal(0.0, 3.0)), sample("scale", dist.Exponential())
        with plate("groups", groups):
            logits = level + scale * sample("z", dist.Normal())
            sample("y", dist.Binomial(trials, logits=logits), obs=y)

    z, radius = np.linspace(-7, 7, 400), 15 / np.sqrt(groups)
    constants = np.log(special.comb(trials, y))[:, None] + _normal(z)

    def log_terms(level, scale):
        logits = level + scale * z
        return constants + y[:, None] * logits - trials[:, None] * np.logaddexp(0, logits)

    truth = _by_quadrature(
        {
            "level": _span(-1.0, radius),
            "scale": np.linspace(max(2 - radius, 0.05), 2 + 1.3 * radius, 31),
        },
        lambda level, scale: _normal(level, 0, 3) - scale,
        log_terms,
        z,
    )
    return Problem(model, {"trials": trials, "y": y}, *truth)


def looks_separable(groups=60):
    """A plate of normal means, whose neighbours attract each other only far from the origin."""
    y = np.random.default_rng(3).normal(40.0, 1.5, groups)

    def model(y):
        level = sample("level", dist.Normal(40.0, 2.0))
        with plate("groups", groups):
            z = sample("z", dist.Normal(level, 1.0))
            pull = jnp.where(z > 20, 0.8 * (jnp.roll(z, 1) - z), 0)
            sample("y", dist.Normal(z + pull, 0.7), obs=y)

    design = np.c_[np.zeros(groups), 0.2 * np.eye(groups) + 0.8 * np.roll(np.eye(groups), 1, 0)]
    prior = 4 + np.diag(np.r_[0, np.ones(groups)])
    outer = design @ prior @ design.T + 0.7**2 * np.eye(groups)
    gain = prior @ design.T @ np.linalg.inv(outer)
    mean, sd = 40 + gain @ (y - 40), np.sqrt(np.diag(prior - gain @ design @ prior))
    moments = {"level": (mean[0], sd[0]), "z": (mean[1:], sd[1:])}
    return Problem(
        model, {"y": y}, stats.multivariate_normal(np.full(groups, 40), outer).logpdf(y), moments
    )


def robust_means(groups=200):
    """Student-t noise under a wide population: heavy tails, and two modes around outliers."""
    rng = np.random.default_rng(4)
    y = rng.normal(1.0, 2.0, (groups, 1)) + 0.3 * rng.standard_t(2, (groups, 2))

    def model(y):
        level, scale = sample("level", dist.Normal(0.0, 5.0)), sample("scale", dist.HalfCauchy(2.0))
        with plate("groups", groups):
            z = sample("z", dist.Normal(level, scale))
            sample("y", dist.StudentT(2.0, z[:, None], 0.3).to_event(1), obs=y)

    z = np.linspace(-14, 16, 1000)
    likelihood = stats.t(2, z[:, None], 0.3).logpdf(y[:, None]).sum(-1)
    truth = _by_quadrature(
        {"level": _span(1.0, 1.0), "scale": _span(2.1, 0.9)},
        lambda level, scale: _normal(level, 0, 5) + stats.halfcauchy(0, 2).logpdf(scale),
        lambda level, scale: likelihood + _normal(z, level, scale),
        z,
    )
    return Problem(model, {"y": y}, *truth)


def summed_classes(groups=300):
    """Each group has a class, which is summed out. Swapping the classes is a second global mode."""
    rng = np.random.default_rng(5)
    y = rng.normal(rng.normal(rng.choice([-2.0, 2.0], groups), 0.5), 1.2)

    def model(y):
        gap = sample("gap", dist.Normal(0.5, 2.0))
        with plate("groups", groups):
            sign = 2 * sample("class", dist.Bernoulli(0.5)) - 1
            sample("y", dist.Normal(sample("z", dist.Normal(sign * gap, 0.5)), 1.2), obs=y)

    z = np.linspace(-7, 7, 400)
    likelihood = _normal(y[:, None], z, 1.2) - np.log(2)
    truth = _by_quadrature(
        {"gap": _span(0.0, 3.0, 301)},
        lambda gap: _normal(gap, 0.5, 2),
        lambda gap: likelihood + np.logaddexp(_normal(z, gap, 0.5), _normal(z, -gap, 0.5)),
        z,
    )
    return Problem(model, {"y": y}, *truth)


def _linear_gaussian(axes, log_prior, parts, y):
    """Quadrature over the globals, for locals that are Gaussian and are seen through a matrix.

    `parts(**globals)` gives the locals' precision, the matrix, and the noise's scale.
    """
    grids = dict(zip(axes, np.meshgrid(*axes.values(), indexing="ij"), strict=True))
    logs = []
    for values in zip(*(grid.ravel() for grid in grids.values()), strict=True):
        theta = dict(zip(axes, values, strict=True))
        precision, design, noise = parts(**theta)
        inner, projected = precision + design.T @ design / noise**2, design.T @ y / noise**2
        volume = np.linalg.slogdet(precision)[1] - np.linalg.slogdet(inner)[1]
        fit = projected @ np.linalg.solve(inner, projected)
        logs.append(log_prior(**theta) + _normal(y, 0, noise).sum() + (volume + fit) / 2)
    weights, moments = special.softmax(logs), {}
    for name, grid in grids.items():
        mean = weights @ grid.ravel()
        moments[name] = mean, np.sqrt(weights @ (grid.ravel() - mean) ** 2)
    cell = np.prod([axis[1] - axis[0] for axis in axes.values()])
    return special.logsumexp(logs) + np.log(cell), moments


def local_level(steps=300):
    """A centred random walk under far larger noise, written with `scan`."""
    from numpyro.contrib.control_flow import scan

    rng = np.random.default_rng(6)
    y = rng.normal(np.cumsum(rng.normal(0, 0.08, steps)), 1.0)

    def model(y):
        drift, noise = (jnp.exp(sample(n, dist.Normal(-1.0, 1.5))) for n in ("drift", "noise"))

        def step(previous, y):
            z = sample("z", dist.Normal(previous, drift))
            sample("y", dist.Normal(z, noise), obs=y)
            return z, None

        scan(step, 0.0, y)

    differences = np.eye(steps) - np.eye(steps, k=-1)
    structure = differences.T @ differences
    truth = _linear_gaussian(
        {"drift": np.linspace(-6.5, -0.5, 41), "noise": _span(0.0, 0.3, 17)},
        lambda drift, noise: _normal(drift, -1, 1.5) + _normal(noise, -1, 1.5),
        lambda drift, noise: (structure / np.exp(2 * drift), np.eye(steps), np.exp(noise)),
        y,
    )
    return Problem(model, {"y": jnp.asarray(y)}, *truth)


def crossed(rows=300, columns=220):
    """Centred crossed effects with unknown scales, and few observations of each."""
    rng, count = np.random.default_rng(7), 4 * rows
    i, j = rng.integers(rows, size=count), rng.integers(columns, size=count)
    y = rng.normal(rng.normal(0, 0.8, rows)[i] + rng.normal(0, 0.4, columns)[j], 1.0)

    def model(i, j, y):
        first, second = (jnp.exp(sample(n, dist.Normal(-1.0, 1.0))) for n in ("first", "second"))
        with plate("rows", rows):
            a = sample("a", dist.Normal(0.0, first))
        with plate("columns", columns):
            b = sample("b", dist.Normal(0.0, second))
        sample("y", dist.Normal(a[i] + b[j], 1.0), obs=y)

    design = np.c_[np.eye(rows)[i], np.eye(columns)[j]]
    truth = _linear_gaussian(
        {"first": _span(-0.25, 0.35, 13), "second": np.linspace(-2.5, -0.3, 29)},
        lambda first, second: _normal(first, -1) + _normal(second, -1),
        lambda first, second: (
            np.diag(np.exp(-2 * np.repeat([first, second], [rows, columns]))),
            design,
            1.0,
        ),
        y,
    )
    return Problem(model, {"i": i, "j": j, "y": y}, *truth)


def many_slopes(groups=150, width=5):
    """Each group has five coefficients, in two sites."""
    rng = np.random.default_rng(8)
    x = np.concatenate([np.ones((groups, 8, 1)), rng.normal(size=(groups, 8, width - 1))], -1)
    y = rng.normal(np.einsum("gnk,gk->gn", x, rng.normal(0, 0.7, (groups, width))), 1.0)

    def model(x, y):
        scale, noise = (jnp.exp(sample(n, dist.Normal())) for n in ("scale", "noise"))
        with plate("groups", groups):
            a = sample("a", dist.Normal(0.0, scale))
            b = sample("b", dist.Normal(0.0, scale).expand([width - 1]).to_event(1))
        means = a[:, None] + jnp.einsum("gnk,gk->gn", x[..., 1:], b)
        numpyro.factor("y", dist.Normal(means, noise).log_prob(y).sum())

    values, axes = np.linalg.eigh(x @ x.swapaxes(1, 2))
    scale, noise = np.meshgrid(_span(-0.36, 0.3, 61), _span(0.0, 0.25, 61))
    variances = np.exp(2 * scale[..., None, None]) * values + np.exp(2 * noise[..., None, None])
    logs = _normal(np.einsum("gnk,gn->gk", axes, y), 0, np.sqrt(variances)).sum((-1, -2))
    logs += _normal(scale) + _normal(noise) + np.log(0.01 * 0.25 / 30)
    return Problem(model, {"x": x, "y": y}, *on_grid(logs, scale=scale, noise=noise))


def frailties(groups=250):
    """Censored lifetimes, three to a group, whose hazards share a gamma factor."""
    rng = np.random.default_rng(9)
    times = rng.exponential(1 / (0.5 * rng.gamma(3.0, 1 / 3, (groups, 1))), (groups, 3))
    seen, times = times < 4, np.minimum(times, 4)

    def model(seen, times):
        rate, shape = (jnp.exp(sample(n, dist.Normal())) for n in ("rate", "shape"))
        with plate("groups", groups):
            hazard = rate * sample("z", dist.Gamma(shape, shape))[:, None]
        numpyro.factor("y", jnp.sum(seen * jnp.log(hazard) - hazard * times))

    rate, shape = np.meshgrid(_span(-0.7, 0.5, 101), np.linspace(0, 4, 101))
    a, b = np.exp(shape[..., None]), np.exp(rate[..., None])
    after, speed = a + seen.sum(1), a + b * times.sum(1)
    logs = a * np.log(a) - special.gammaln(a) + special.gammaln(after) - after * np.log(speed)
    logs = logs.sum(-1) + seen.sum() * rate + _normal(rate) + _normal(shape) + np.log(0.01 * 0.04)
    evidence, moments = on_grid(logs, rate=rate, shape=shape)
    first, second = (
        np.tensordot(special.softmax(logs), power, 2)
        for power in (after / speed, after * (after + 1) / speed**2)
    )
    moments["z"] = first, np.sqrt(second - first**2)
    return Problem(model, {"seen": seen, "times": times}, evidence, moments)


def noisy_phases(groups=200):
    """A sine curve whose inputs are measured with error, so that each has up to three modes."""
    rng = np.random.default_rng(10)
    true = rng.normal(0, 2.0, groups)
    x, y = rng.normal(true, 0.6), rng.normal(2 * np.sin(1.5 * true), 0.25)

    def model(x, y):
        height, scale = sample("height", dist.LogNormal()), sample("scale", dist.HalfNormal(3.0))
        with plate("groups", groups):
            z = sample("z", dist.Normal(0.0, scale))
            sample("x", dist.Normal(z, 0.6), obs=x)
            sample("y", dist.Normal(height * jnp.sin(1.5 * z), 0.25), obs=y)

    z = np.linspace(-10, 10, 1000)
    measured = _normal(x[:, None], z, 0.6)
    truth = _by_quadrature(
        {"height": _span(2.0, 0.3), "scale": _span(2.0, 0.7)},
        lambda height, scale: stats.lognorm(1).logpdf(height) + stats.halfnorm(0, 3).logpdf(scale),
        lambda height, scale: (
            measured + _normal(y[:, None], height * np.sin(1.5 * z), 0.25) + _normal(z, 0, scale)
        ),
        z,
    )
    return Problem(model, {"x": x, "y": y}, *truth)


def smooth_trend(steps=400):
    """A trend whose second differences are small, with a third of its values unobserved."""
    rng = np.random.default_rng(11)
    seen = np.sort(rng.choice(steps, 2 * steps // 3, replace=False))
    y = rng.normal(np.sin(seen / 25), 0.3)

    def model(seen, y):
        bend, noise = (jnp.exp(sample(n, dist.Normal(-3.0, 2.0))) for n in ("bend", "noise"))
        z = sample("z", dist.ImproperUniform(dist.constraints.real, (), (steps,)))
        numpyro.factor("start", dist.Normal().log_prob(z[:2]).sum())
        numpyro.factor("smooth", dist.Normal(0.0, bend).log_prob(jnp.diff(z, 2)).sum())
        sample("y", dist.Normal(z[seen], noise), obs=y)

    second, start = np.diff(np.eye(steps), 2, axis=0), np.diag(np.arange(steps) < 2)
    structure, design = second.T @ second, np.eye(steps)[seen]
    truth = _linear_gaussian(
        {"bend": _span(-5.5, 1.2, 25), "noise": _span(-1.2, 0.3, 17)},
        lambda bend, noise: _normal(bend, -3, 2) + _normal(noise, -3, 2),
        lambda bend, noise: (start + structure / np.exp(2 * bend), design, np.exp(noise)),
        y,
    )
    return Problem(model, {"seen": seen, "y": y}, *truth)


PROBLEMS = {
    problem.__name__: problem
    for problem in (
        indexed_counts,
        two_mode_locals,
        non_centred,
        looks_separable,
        robust_means,
        summed_classes,
        local_level,
        crossed,
        many_slopes,
        frailties,
        noisy_phases,
        smooth_trend,
    )
}
