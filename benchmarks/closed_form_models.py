"""Small models whose evidence and moments have closed forms.

`noisy_signs`, `threshold_dose` and `asymmetric_loss` led to the test for missing mass before
tempering. The other thirty played no part in any default.
"""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, factor, plate, sample
from scipy import special, stats

from benchmarks.hard_models import Problem

PROBLEMS = {}


def register(function):
    PROBLEMS[function.__name__] = function
    return function


def sample_enumerated(name, distribution):
    return sample(name, distribution, infer={"enumerate": "parallel"})


def get_moments(distribution):
    return distribution.mean(), distribution.std()


def get_dirichlet_moments(concentration):
    return get_moments(stats.beta(concentration, concentration.sum() - concentration))


def mix_components(log_masses, **moments):
    """Return the log of the total mass, and each site's moments from those in each component."""
    weights, mixed = special.softmax(log_masses), {}
    for name, pair in moments.items():
        means, sds = np.broadcast_arrays(*pair)
        mean = weights @ means
        mixed[name] = mean, np.sqrt(weights @ ((means - mean) ** 2 + sds**2))
    return special.logsumexp(log_masses), mixed


def solve_linear(design, y, noise, prior_mean, prior_sd):
    """Return the log evidence and the moments of a linear model with independent normal priors."""
    dim = design.shape[1]
    matrix = np.r_[design * prior_sd / noise, np.eye(dim)]
    response = np.r_[(y - design @ np.broadcast_to(prior_mean, dim)) / noise, np.zeros(dim)]
    q, r = np.linalg.qr(matrix)
    residual, inverse = response - q @ (q.T @ response), np.linalg.inv(r)
    log_det = len(y) * np.log(2 * np.pi * noise**2) / 2 + np.log(np.abs(np.diag(r))).sum()
    mean, sd = prior_mean + prior_sd * (inverse @ q.T @ response), np.linalg.norm(inverse, axis=1)
    return -residual @ residual / 2 - log_det, (mean, prior_sd * sd)


def create_linear_problem(design, truth, noise, prior_mean, prior_sd):
    y = design @ truth + np.random.default_rng(len(design)).normal(0, noise, len(design))

    def model(design, y):
        beta = sample("beta", dist.Normal(prior_mean, prior_sd).expand([len(truth)]).to_event(1))
        sample("y", dist.Normal(design @ beta, noise), obs=y)

    log_evidence, moments = solve_linear(design, y, noise, prior_mean, prior_sd)
    return Problem(model, {"design": design, "y": y}, log_evidence, {"beta": moments})


def truncate_normal(mean, sd, low=-np.inf, high=np.inf):
    """Return the log mass of a normal between the bounds, and its moments there."""
    a, b = (low - mean) / sd, (high - mean) / sd
    mass = np.where(a > 0, special.ndtr(-a) - special.ndtr(-b), special.ndtr(b) - special.ndtr(a))
    return np.log(mass), get_moments(stats.truncnorm(a, b, mean, sd))


# Smooth densities.


@register
def unknown_variance():
    rng = np.random.default_rng(1)
    design = rng.normal(size=(9, 3))
    y = design @ [1.0, -2.0, 0.0] + rng.normal(0, 0.7, 9)

    def model():
        sd = jnp.sqrt(sample("variance", dist.InverseGamma(2.0, 1.0)))
        beta = sample("beta", dist.Normal(jnp.zeros(3), 3 * sd).to_event(1))
        sample("y", dist.Normal(design @ beta, sd), obs=y)

    shape, covariance = (
        np.eye(9) + 9 * design @ design.T,
        np.linalg.inv(design.T @ design + np.eye(3) / 9),
    )
    variance = stats.invgamma(2 + 9 / 2, scale=1 + y @ np.linalg.solve(shape, y) / 2)
    beta = covariance @ design.T @ y, np.sqrt(variance.mean() * np.diag(covariance))
    log_evidence = stats.multivariate_t(shape=shape / 2, df=4).logpdf(y)
    return Problem(model, {}, log_evidence, {"variance": get_moments(variance), "beta": beta})


@register
def collinear():
    rng = np.random.default_rng(2)
    design = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 8)) + rng.normal(0, 1e-3, (40, 8))
    return create_linear_problem(design, rng.normal(size=8), 0.05, 0.0, 10.0)


@register
def waiting_times():
    y = np.array([310.0, 2900.0])

    def model():
        sample("y", dist.Gamma(0.7, sample("rate", dist.Gamma(0.3, 20.0))), obs=y)

    rate = stats.gamma(0.3 + 1.4, scale=1 / (20 + y.sum()))
    log_joint = (
        stats.gamma(0.3, scale=1 / 20).logpdf(1e-3) + stats.gamma(0.7, scale=1e3).logpdf(y).sum()
    )
    return Problem(model, {}, log_joint - rate.logpdf(1e-3), {"rate": get_moments(rate)})


@register
def bearings():
    y = np.array([3.0, -2.9, 2.6, -3.1])

    def model():
        direction = sample("direction", dist.VonMises(0.5, 0.4))
        deterministic("cosine", jnp.cos(direction))
        sample("y", dist.VonMises(direction, 2.0), obs=y)

    resultant = 0.4 * np.exp(0.5j) + 2 * np.exp(1j * y).sum()
    bessel, angle = special.iv([0, 1, 2], abs(resultant)), np.angle(resultant)
    mean = np.cos(angle) * bessel[1] / bessel[0]
    second = (1 + np.cos(2 * angle) * bessel[2] / bessel[0]) / 2
    log_evidence = np.log(bessel[0] / special.i0(0.4)) - 4 * np.log(2 * np.pi * special.i0(2.0))
    return Problem(model, {}, log_evidence, {"cosine": (mean, np.sqrt(second - mean**2))})


@register
def small_units():
    y = np.array([6.1e-24, 7.4e-24, 5.2e-24])

    def model():
        mass = sample("mass", dist.LogNormal(-50.0, 4.0))
        sample("y", dist.LogNormal(jnp.log(mass), 0.2), obs=y)

    log_evidence, (mean, sd) = solve_linear(np.ones((3, 1)), np.log(y), 0.2, -50.0, 4.0)
    mass = get_moments(stats.lognorm(sd[0], scale=np.exp(mean[0])))
    return Problem(model, {}, log_evidence - np.log(y).sum(), {"mass": mass})


# Mass at a bound.


@register
def no_failures():
    def model():
        sample("y", dist.Binomial(4000, sample("p", dist.Beta(0.4, 0.4))), obs=4000)

    log_evidence = stats.betabinom(4000, 0.4, 0.4).logpmf(4000)
    return Problem(model, {}, log_evidence, {"p": get_moments(stats.beta(4000.4, 0.4))})


@register
def negative_flux():
    y = np.array([-4.0, -0.5, 2.0])

    def model():
        with plate("source", 3):
            sample("y", dist.Normal(sample("flux", dist.HalfNormal(10.0))), obs=y)

    log_mass, flux = truncate_normal(y * 100 / 101, np.sqrt(100 / 101), low=0)
    log_evidence = np.sum(np.log(2) + log_mass + stats.norm(0, np.sqrt(101)).logpdf(y))
    return Problem(model, {}, log_evidence, {"flux": flux})


@register
def reversed_order():
    def model():
        low = sample("low", dist.Normal())
        high = sample("high", dist.TruncatedNormal(low, 2.0, low=low))
        deterministic("gap", high - low)
        sample("y", dist.Normal(high - low, 0.5), obs=-1.0)
        sample("z", dist.Normal(low, 1.0), obs=0.6)

    log_mass, gap = truncate_normal(-4 / 4.25, np.sqrt(1 / 4.25), low=0)
    log_evidence = np.log(2) + log_mass + stats.norm(0, np.sqrt([4.25, 2])).logpdf([-1, 0.6]).sum()
    return Problem(model, {}, log_evidence, {"gap": gap, "low": (0.3, np.sqrt(0.5))})


@register
def nested_uniforms():
    def model():
        p = sample("p", dist.Uniform(0.0, sample("limit", dist.Uniform())))
        sample("y", dist.Binomial(30, p), obs=27)

    # The prior of p is -log(p), whose integral against a beta kernel is a digamma difference.
    a = 28 + np.arange(3)
    zeroth, first, second = special.beta(a, 4) * (special.psi(a + 4) - special.psi(a))
    p = first / zeroth, np.sqrt(second / zeroth - (first / zeroth) ** 2)
    return Problem(model, {}, np.log(special.comb(30, 27) * zeroth), {"p": p})


@register
def box_corner():
    y = np.array([5.3, 4.99, -0.4, 2.0, 0.0])

    def model():
        x = sample("x", dist.Uniform(jnp.zeros(5), 5.0).to_event(1))
        sample("y", dist.Normal(x, 0.1), obs=y)

    log_mass, x = truncate_normal(y, 0.1, 0, 5)
    return Problem(model, {}, np.sum(log_mass - np.log(5)), {"x": x})


@register
def empty_categories():
    counts, prior = np.array([41, 0, 0, 7, 0, 2]), np.full(6, 1 / 6)

    def model():
        sample("y", dist.Multinomial(50, sample("p", dist.Dirichlet(prior))), obs=counts)

    log_evidence = stats.dirichlet_multinomial(prior, 50).logpmf(counts)
    return Problem(model, {}, log_evidence, {"p": get_dirichlet_moments(prior + counts)})


# Discontinuous densities.


@register
def guarantee_time():
    y = np.array([12.4, 10.9, 15.0, 11.3, 13.7, 10.6])

    def model():
        start = sample("start", dist.Normal(8.0, 3.0))
        factor("y", jnp.where(y > start, np.log(0.5) - 0.5 * (y - start), -jnp.inf).sum())

    # The likelihood tilts the prior by exp(3 * start).
    log_mass, start = truncate_normal(8 + 3 * 9, 3.0, high=y.min())
    log_evidence = 6 * np.log(0.5) - 0.5 * y.sum() + 3 * 8 + 9 * 9 / 2 + log_mass
    return Problem(model, {}, log_evidence, {"start": start})


@register
def rate_switch():
    rng = np.random.default_rng(3)
    times = np.sort(np.r_[rng.uniform(0, 12, 24), rng.uniform(12, 40, 14)])

    def model():
        switch = sample("switch", dist.Uniform(0.0, 40.0))
        log_rates = jnp.where(times < switch, np.log(2.0), np.log(0.5))
        factor("events", log_rates.sum() - 2 * switch - 0.5 * (40 - switch))

    edges = np.r_[0, times, 40]
    widths, before = np.diff(edges), np.arange(39)
    log_masses = (2 * before - 38) * np.log(2) - 20 - 1.5 * edges[:-1]
    log_masses += np.log(-np.expm1(-1.5 * widths) / 1.5 / 40)
    switch = get_moments(stats.truncexpon(1.5 * widths, edges[:-1], 1 / 1.5))
    return Problem(model, {}, *mix_components(log_masses, switch=switch))


@register
def noisy_signs():
    y = np.array([1.0, 0.0, 1.0])

    def model():
        x = sample("x", dist.Normal(-1.0, 1.0).expand([3]).to_event(1))
        sample("y", dist.Bernoulli(jnp.where(x > 0, 0.95, 0.05)), obs=y)

    log_prior, x = truncate_normal(-1.0, 1.0, np.array([-np.inf, 0]), np.array([0, np.inf]))
    signs = np.array(list(itertools.product((0, 1), repeat=3)))
    log_masses = np.sum(log_prior[signs] + np.log(np.where(signs == y, 0.95, 0.05)), 1)
    return Problem(model, {}, *mix_components(log_masses, x=(x[0][signs], x[1][signs])))


@register
def rounded_sum():
    def model():
        a, b = sample("a", dist.Normal(0.0, 2.0)), sample("b", dist.Normal(0.0, 2.0))
        total = deterministic("total", a + b)
        deterministic("difference", a - b)
        factor("y", jnp.where(jnp.round(total) == 4, 0.0, -jnp.inf))

    log_mass, total = truncate_normal(0.0, np.sqrt(8), 3.5, 4.5)
    return Problem(model, {}, log_mass, {"total": total, "difference": (0.0, np.sqrt(8))})


@register
def threshold_dose():
    doses, y = np.arange(1, 10), np.array([1, 0, 2, 1, 4, 3, 7, 6, 8])

    def model():
        threshold = sample("threshold", dist.Uniform(0.0, 10.0))
        low, high = sample("low", dist.Beta(1.0, 3.0)), sample("high", dist.Beta(2.0, 1.0))
        sample("y", dist.Binomial(10, jnp.where(doses < threshold, low, high)), obs=y)

    below, hits = np.arange(10), np.r_[0, y.cumsum()]
    low = 1 + hits, 3 + 10 * below - hits
    high = 2 + y.sum() - hits, 1 + 10 * (9 - below) - (y.sum() - hits)
    log_masses = special.betaln(*low) + special.betaln(*high) + np.log(3 * 2 / 10)
    log_evidence, moments = mix_components(
        log_masses + np.log(special.comb(10, y)).sum(),
        threshold=get_moments(stats.uniform(below, 1)),
        low=get_moments(stats.beta(*low)),
        high=get_moments(stats.beta(*high)),
    )
    return Problem(model, {}, log_evidence, moments)


@register
def asymmetric_loss():
    def model():
        x = sample("x", dist.Normal(0.0, 4.0))
        sample("y", dist.Normal(x, jnp.where(x > 1, 3.0, 0.2)), obs=0.5)

    noise = np.array([0.2, 3.0])
    total = 16 + noise**2
    bounds = np.array([-np.inf, 1]), np.array([1, np.inf])
    log_mass, x = truncate_normal(0.5 * 16 / total, 4 * noise / np.sqrt(total), *bounds)
    log_masses = log_mass + stats.norm(0, np.sqrt(total)).logpdf(0.5)
    return Problem(model, {}, *mix_components(log_masses, x=x))


@register
def box_signal():
    times = np.arange(30)
    y = -1.5 * (np.abs(times - 17.2) < 3) + np.random.default_rng(8).normal(size=30)

    def model():
        center, depth = (
            sample("center", dist.Uniform(3.0, 26.0)),
            sample("depth", dist.Normal(0, 2)),
        )
        sample("y", dist.Normal(depth * (jnp.abs(times - center) < 3)), obs=y)

    starts = np.arange(3, 26)
    boxes = np.abs(times - (starts[:, None] + 0.5)) < 3
    log_masses, moments = zip(
        *(solve_linear(box[:, None], y, 1.0, 0.0, 2.0) for box in boxes), strict=True
    )
    sites = {"center": get_moments(stats.uniform(starts, 1)), "depth": np.swapaxes(moments, 0, 1)}
    return Problem(model, {}, *mix_components(np.array(log_masses) - np.log(23), **sites))


@register
def switched_gain():
    def model():
        level, signal = sample("level", dist.Normal()), sample("signal", dist.Normal())
        sample("y", dist.Normal(jnp.where(level > 0.8, 5.0, 1.0) * signal, 0.4), obs=2.2)

    gain = np.array([1.0, 5.0])
    total = gain**2 + 0.16
    log_prior, level = truncate_normal(0, 1, np.array([-np.inf, 0.8]), np.array([0.8, np.inf]))
    log_masses = log_prior + stats.norm(0, np.sqrt(total)).logpdf(2.2)
    signal = 2.2 * gain / total, 0.4 / np.sqrt(total)
    return Problem(model, {}, *mix_components(log_masses, level=level, signal=signal))


@register
def hard_threshold():
    def model():
        x = sample("x", dist.Normal(0.0, 2.0))
        sample("y", dist.Normal(jnp.where(jnp.abs(x) > 1.5, x, 0.0), 0.6), obs=1.0)

    edges, noise_fraction = np.array([-np.inf, -1.5, 1.5, np.inf]), 0.36 / 4.36
    is_outer = np.array([1, 0, 1])
    sd = 2 * np.sqrt(np.where(is_outer, noise_fraction, 1))
    log_mass, x = truncate_normal(is_outer * (1 - noise_fraction), sd, edges[:-1], edges[1:])
    log_masses = log_mass + stats.norm(0, np.sqrt(0.36 + 4 * is_outer)).logpdf(1.0)
    return Problem(model, {}, *mix_components(log_masses, x=x))


# Large counts.


@register
def election():
    def model():
        sample("y", dist.Binomial(155_000_000, sample("p", dist.Beta(2.0, 2.0))), obs=79_431_207)

    log_evidence = stats.betabinom(155_000_000, 2, 2).logpmf(79_431_207)
    p = get_moments(stats.beta(79_431_209.0, 155_000_002.0 - 79_431_207))
    return Problem(model, {}, log_evidence, {"p": p})


@register
def photon_counts():
    rng = np.random.default_rng(4)
    exposure = rng.uniform(500, 2000, 150)
    y = rng.poisson(310 * exposure)

    def model(exposure, y):
        sample("y", dist.Poisson(sample("rate", dist.Exponential(0.01)) * exposure), obs=y)

    rate = stats.gamma(1 + y.sum(), scale=1 / (0.01 + exposure.sum()))
    log_joint = stats.expon(scale=100).logpdf(310) + stats.poisson(310 * exposure).logpmf(y).sum()
    data = {"exposure": exposure, "y": y}
    return Problem(model, data, log_joint - rate.logpdf(310), {"rate": get_moments(rate)})


@register
def base_pairs():
    counts, prior = np.array([18_204_113, 12_650_871, 12_702_440, 18_190_005, 12]), np.ones(5)

    def model():
        p = sample("p", dist.Dirichlet(prior))
        sample("y", dist.Multinomial(int(counts.sum()), p), obs=counts)

    log_evidence = stats.dirichlet_multinomial(prior, counts.sum()).logpmf(counts)
    return Problem(model, {}, log_evidence, {"p": get_dirichlet_moments(prior + counts)})


@register
def overdispersed_reads():
    y = np.array([2_100_000, 5_800_000, 3_300_000])

    def model():
        odds = sample("odds", dist.LogUniform(1e-12, 1e3))
        sample("y", dist.GammaPoisson(5.0, odds), obs=y)

    # The posterior is a beta prime, with under 1e-80 of its mass beyond the prior's bounds.
    odds = stats.betaprime(15, y.sum())
    log_choices = special.gammaln(y + 5) - special.gammaln(y + 1) - special.gammaln(5)
    log_evidence = log_choices.sum() + special.betaln(15, y.sum()) - np.log(np.log(1e15))
    return Problem(model, {}, log_evidence, {"odds": get_moments(odds)})


# Large offsets.


@register
def unix_times():
    design = np.c_[np.ones(12), np.arange(12)]
    prior_mean, prior_sd = np.array([1.7e9, 60.0]), np.array([3600.0, 1.0])
    return create_linear_problem(design, [1_700_000_841.3, 60.02], 0.05, prior_mean, prior_sd)


@register
def clock_frequency():
    y = 9_192_631_770 + np.random.default_rng(5).normal(0.3, 0.1, 8)

    def model():
        shift = sample("shift", dist.Normal(0.0, 2.0))
        sample("y", dist.Normal(9_192_631_770.0 + shift, 0.1), obs=y)

    log_evidence, shift = solve_linear(np.ones((8, 1)), y - 9_192_631_770, 0.1, 0.0, 2.0)
    return Problem(model, {}, log_evidence, {"shift": shift})


@register
def survey_coordinates():
    y = np.array([431_207.412, 5_411_932.087])

    def model():
        position = sample("position", dist.Uniform(np.floor(y), np.floor(y) + 1).to_event(1))
        sample("y", dist.Normal(position, 0.05), obs=y)

    log_mass, (mean, sd) = truncate_normal(y % 1, 0.05, 0, 1)
    return Problem(model, {}, log_mass.sum(), {"position": (np.floor(y) + mean, sd)})


@register
def calendar_quadratic():
    design = np.vander(np.arange(1990.0, 2025.0), 3, increasing=True)
    prior_sd = np.array([1e5, 100.0, 1.0])
    return create_linear_problem(design, [47_000.0, -48.6, 0.01264], 0.5, 0.0, prior_sd)


# Enumerated sites.


@register
def known_components():
    y = np.random.default_rng(6).normal([0.0] * 14 + [2.0] * 6)

    def model():
        weight = sample("weight", dist.Beta(0.5, 0.5))
        with plate("row", 20):
            label = sample_enumerated("label", dist.Bernoulli(weight))
            sample("y", dist.Normal(2.0 * label), obs=y)

    # Coefficient k is the likelihood summed over the labellings with k ones.
    coefficients, ones = np.poly(-np.exp(2 * y - 2)), np.arange(21)
    log_masses = np.log(coefficients / np.pi) + special.betaln(0.5 + ones, 20.5 - ones)
    weight = get_moments(stats.beta(0.5 + ones, 20.5 - ones))
    return Problem(
        model, {}, *mix_components(log_masses + stats.norm.logpdf(y).sum(), weight=weight)
    )


@register
def variable_selection():
    rng = np.random.default_rng(7)
    design = rng.normal(size=(25, 2))
    y = design @ [0.6, 0.0] + rng.normal(size=25)

    def model():
        beta = sample("beta", dist.Normal(jnp.zeros(2), 3.0).to_event(1))
        first = sample_enumerated("first", dist.Bernoulli(0.5))
        second = sample_enumerated("second", dist.Bernoulli(0.5))
        with plate("row", 25):
            mean = first * beta[0] * design[:, 0] + second * beta[1] * design[:, 1]
            sample("y", dist.Normal(mean), obs=y)

    subsets = itertools.product((0, 1), repeat=2)
    log_masses, moments = zip(
        *(solve_linear(design * subset, y, 1.0, 0.0, 3.0) for subset in subsets), strict=True
    )
    beta = np.swapaxes(moments, 0, 1)
    return Problem(model, {}, *mix_components(np.array(log_masses) - np.log(4), beta=beta))


@register
def hidden_states():
    y = np.array([-1.1, -0.7, 1.9, 2.4, 1.5, -0.9, 2.2])
    transition = np.array([[0.8, 0.2], [0.3, 0.7]])

    def model():
        means, state = sample("means", dist.Normal(jnp.zeros(2), 2.0).to_event(1)), 0
        for index, value in enumerate(y):
            probabilities = jnp.asarray(transition)[state]
            state = sample_enumerated(f"state_{index}", dist.Categorical(probabilities))
            sample(f"y_{index}", dist.Normal(means[state], 0.5), obs=value)

    paths = np.array(list(itertools.product((0, 1), repeat=7)))
    log_prior = np.log(transition[np.c_[0 * paths[:, 0], paths[:, :-1]], paths]).sum(1)
    log_masses, moments = zip(
        *(solve_linear(np.eye(2)[path], y, 0.5, 0.0, 2.0) for path in paths), strict=True
    )
    means = np.swapaxes(moments, 0, 1)
    return Problem(model, {}, *mix_components(log_prior + log_masses, means=means))


@register
def occupancy():
    y = np.array([0] * 22 + [1, 1, 2, 1, 3, 1, 1, 2])

    def model():
        share, detection = sample("share", dist.Uniform()), sample("detection", dist.Uniform())
        with plate("site", 30):
            is_present = sample_enumerated("is_present", dist.Bernoulli(share))
            sample("y", dist.Binomial(4, is_present * detection), obs=y)

    undetected = np.arange(23)
    share = 9 + undetected, 23 - undetected
    detection = 1 + y.sum(), 1 + 4 * (8 + undetected) - y.sum()
    log_masses = special.betaln(*share) + special.betaln(*detection)
    log_evidence, moments = mix_components(
        log_masses + np.log(special.comb(22, undetected) * special.comb(4, y).prod()),
        share=get_moments(stats.beta(*share)),
        detection=get_moments(stats.beta(*detection)),
    )
    return Problem(model, {}, log_evidence, moments)


@register
def unknown_trials():
    def model():
        p = sample("p", dist.Beta(1.5, 1.5))
        extra = sample_enumerated("extra", dist.Categorical(jnp.full(40, 1 / 40)))
        sample("y", dist.Binomial(9 + extra, p), obs=9)

    extra = np.arange(40)
    log_masses = stats.betabinom(9 + extra, 1.5, 1.5).logpmf(9) - np.log(40)
    p = get_moments(stats.beta(10.5, 1.5 + extra))
    return Problem(model, {}, *mix_components(log_masses, p=p))
