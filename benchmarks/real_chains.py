"""Learned priors on input like real chains: tails, dependent rows, angles and cosmology."""

import jax
import numpy as np
import pandas as pd
from numpyro.distributions import constraints
from scipy import signal, special, stats

import numpyro_cnf as cnf
from benchmarks.timing import timed

BOUNDS = {
    "omegabh2": (0.005, 0.1),
    "omegach2": (0.001, 0.99),
    "theta": (0.5, 10.0),
    "tau": (0.01, 0.8),
    "logA": (1.61, 3.91),
    "ns": (0.8, 1.2),
}


def fit(seed, options, data, **settings):
    steps = 10 if options.quick else None
    return cnf.fit(jax.random.key(seed), data, num_steps=steps, progress_bar=False, **settings)


def _bent(rng, rows, dim):
    z, half = rng.standard_normal((rows, dim)), dim // 2
    z[:, half:] = np.sin(1.5 * z[:, : dim - half]) + 0.3 * z[:, half:]
    return z


def _mixture(rng, rows, dim):
    centres = 2.5 * np.random.default_rng(1).standard_normal((4, dim))
    return centres[rng.integers(4, size=rows)] + rng.standard_normal((rows, dim))


def _mixed(rng, rows, dim):
    return np.random.default_rng(2).standard_normal((dim, dim)).dot(rng.random((dim, rows))).T


def _ring(rng, rows):
    angle, radius = rng.uniform(0, 2 * np.pi, rows), rng.normal(1, 0.08, rows)
    return np.c_[radius * np.cos(angle), radius * np.sin(angle), rng.normal(np.cos(2 * angle), 0.3)]


def _skewed(rng, rows, dim):
    shared = rng.standard_normal((rows, 1))
    return stats.gamma(5).ppf(special.ndtr(0.7 * shared + 0.71 * rng.standard_normal((rows, dim))))


def _folded(rng, rows):
    z = rng.standard_normal((rows, 7))
    return np.c_[z[:, :3], np.abs(z[:, :2]) + 0.2 * z[:, 3:5], np.abs(z[:, 5:])]


# Each gives rows and their support. None has a true chance of 1e-8 of a value beyond 15 sd.
LIGHT = {
    "two arcs, 3,000 x 2": lambda rng: (_bent(rng, 3000, 2) + rng.choice([-2, 2], (3000, 1)), None),
    "ring, 4,000 x 3": lambda rng: (_ring(rng, 4000), None),
    "half-normal, 2,000 x 4": lambda rng: (
        np.abs(rng.normal(size=(2000, 4))),
        constraints.positive,
    ),
    "beta, 500 x 5": lambda rng: (rng.beta(1.5, 6, (500, 5)), None),
    "folded, 6,000 x 7": lambda rng: (_folded(rng, 6000), None),
    "mixture, 5,000 x 10": lambda rng: (_mixture(rng, 5000, 10), None),
    "gamma, 3,000 x 12": lambda rng: (_skewed(rng, 3000, 12), constraints.positive),
    "mixed uniform, 4,000 x 16": lambda rng: (_mixed(rng, 4000, 16), None),
    "bent, 5,000 x 20": lambda rng: (_bent(rng, 5000, 20), None),
    "skewed, 4,000 x 30": lambda rng: (_skewed(rng, 4000, 30), None),
}


def tails(options):
    draws = 1000 if options.quick else 500_000
    for name in options.select(list(LIGHT)[3:4] if options.quick else LIGHT):
        beyond, farthest = [], []
        for seed in range(1 if options.quick else options.seeds):
            x, support = LIGHT[name](np.random.default_rng(seed))
            flow = fit(seed, options, x, support=support).distribution
            distance = np.abs(flow.sample(jax.random.key(9), (draws,)) - x.mean(0)) / x.std(0)
            beyond.append(int((~(distance < 15)).any(1).sum()))
            farthest.append(float(np.max(distance)))
        yield {"table": name, "most beyond 15 sd": max(beyond), "farthest, sd": np.max(farthest)}


def heavy_tails(options):
    for seed in range(1 if options.quick else options.seeds):
        x = np.random.default_rng(seed).standard_t(3, 500 if options.quick else 50_000)
        draws = fit(seed, options, x).distribution.sample(jax.random.key(9), (20 * len(x),))
        low, high = np.quantile(draws, [0.001, 0.999]) / stats.t(3).ppf([0.001, 0.999])
        yield {"seed": seed, "0.1% quantile / truth": low, "99.9% quantile / truth": high}


def gaussian_chains(rng, correlation, steps, chains, dim):
    """Stationary chains of shape `(steps, chains, dim)` with this lag-one correlation."""
    noise = rng.standard_normal((steps, chains, dim))
    noise[1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=0)


ORDERS = {
    "one chain": lambda rng, rho: gaussian_chains(rng, rho, 8000, 1, 6),
    "4 chains end to end": lambda rng, rho: gaussian_chains(rng, rho, 2000, 4, 6).swapaxes(0, 1),
    "32 walkers interleaved": lambda rng, rho: gaussian_chains(rng, rho, 250, 32, 6),
}


def dependent(options):
    for rho in [0.9] if options.quick else [0.0, 0.5, 0.9, 0.97, 0.99]:
        for order in options.select(list(ORDERS)[2:] if options.quick else ORDERS):
            excess, sizes = [], []
            for seed in range(1 if options.quick else options.seeds):
                rng = np.random.default_rng(seed)
                mixing = np.eye(6) + 0.4 * rng.standard_normal((6, 6))
                x = ORDERS[order](rng, rho).reshape(-1, 6) @ mixing
                fresh, result = rng.standard_normal((20_000, 6)) @ mixing, fit(seed, options, x)
                gaussian = stats.multivariate_normal(x.mean(0), np.cov(x.T)).logpdf(fresh)
                excess.append(float(np.mean(gaussian - result.distribution.log_prob(fresh))))
                sizes.append(result.effective_rows)
            yield {
                "correlation": rho,
                "order": order,
                "worst loss over a Gaussian": max(excess),
                "median effective rows": float(np.median(sizes)),
                "one long chain's": 8000 * (1 - rho) / (1 + rho),
            }


def _ridge(winding, wobble):
    def draw(rng, rows):
        first, offset = rng.uniform(-np.pi, np.pi, rows), rng.normal(0, 0.2, rows)
        second = (winding * first + wobble * np.sin(2 * first) + offset + np.pi) % (2 * np.pi)
        return np.c_[first, second - np.pi], stats.norm(0, 0.2).logpdf(offset) - np.log(2 * np.pi)

    return draw


def _basins(rng, rows):
    centres, shares = np.array([[-1.1, -0.8], [-2.2, 2.9], [1.0, 0.7]]), np.array([0.5, 0.4, 0.1])
    x = rng.vonmises(centres[rng.choice(3, rows, p=shares)], 12.0)
    terms = stats.vonmises(12.0, centres).logpdf(x[:, None]).sum(-1)
    return x, special.logsumexp(terms, 1, shares)


TORI = {
    "straight ridge": _ridge(1, 0.0),
    "ridge that winds twice": _ridge(2, 0.0),
    "wavy ridge": _ridge(1, 0.8),
    "three basins": _basins,
}


def angles(options):
    for name in options.select(list(TORI)[:1] if options.quick else TORI):
        divergences, seconds = [], []
        for seed in range(1 if options.quick else options.seeds):
            rng = np.random.default_rng(seed)
            (x, _), (fresh, truth) = TORI[name](rng, 5000), TORI[name](rng, 20_000)
            result, time = timed(lambda: fit(seed, options, x, support=constraints.circular))  # noqa: B023
            divergences.append(float(np.mean(truth - result.distribution.log_prob(fresh))))
            seconds.append(time)
        yield {"density": name, "worst KL": max(divergences), "first fit s": seconds[0]}


def cosmology(options):
    """Fit chains 1 to 4, and score 5 to 8, whose spread gives that score's standard error."""
    support = {name: constraints.interval(*ends) for name, ends in BOUNDS.items()}
    for name in options.select(["prior", "planck", "des", "joint"] if options.data else []):
        table = pd.read_csv(options.data / "chains" / f"{name}.csv")
        seen, others = table[table.chain <= 4], table[table.chain > 4]
        for label, declared in (("declared", support), ("none", None)):
            result = fit(0, options, seen[list(BOUNDS)], weights=seen.weight, support=declared)
            losses = -np.asarray(result.distribution.log_prob(others), float)
            batches = np.array_split(np.arange(len(others)), 40)
            means = [np.average(losses[b], weights=others.weight.iloc[b]) for b in batches]
            loss, error = np.average(losses, weights=others.weight), stats.sem(means)
            yield {
                "chain": name,
                "bounds": label,
                "rows": len(seen),
                "effective": round(result.effective_rows),
                "printed loss": f"{result.validation_loss:.3f} ± {result.validation_error:.3f}",
                "other chains": f"{loss:.3f} ± {error:.3f}",
                "gap in errors": (loss - result.validation_loss)
                / np.hypot(error, result.validation_error),
            }
