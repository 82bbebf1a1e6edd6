"""A weighted Metropolis chain with an angle, as the prior of a second analysis.

A star's velocity is `amplitude * cos(2 pi t + phase)`. The first season left a chain in the usual
form: one row for each accepted point, with the number of steps spent there as its weight. The
phase lies across the seam at 0 = 360 degrees. A grid over both seasons checks the result.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from common import options
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS

import numpyro_cnf as cnf

NOISE, LARGEST = 4.0, 20.0


def velocity(amplitude, phase, t):
    return amplitude * jnp.cos(2 * np.pi * t + jnp.deg2rad(phase))


def log_likelihood(amplitude, phase, t, seen):
    return -0.5 * (((seen - velocity(amplitude, phase, t)) / NOISE) ** 2).sum(-1)


def first_season(rng, t, seen, steps):
    """Random-walk Metropolis under flat priors."""
    density = jax.jit(lambda point: log_likelihood(*point, t, seen))
    rows, level = [[8.0, 0.0, 0]], -np.inf
    for _ in range(steps):
        amplitude, phase = rows[-1][:2] + rng.normal(0, [1.5, 25.0])
        new = float(density((amplitude, phase))) if 0 < amplitude < LARGEST else -np.inf
        if np.log(rng.random()) < new - level:
            rows.append([amplitude, phase % 360, 0])
            level = new
        rows[-1][2] += 1
    return pd.DataFrame(rows[100:], columns=["amplitude", "phase", "weight"])


def summary(amplitude, phase, weights=None):
    """Means and standard deviations, with the phase between -180 and 180 degrees."""
    cells = []
    for values in (amplitude, (phase + 180) % 360 - 180):
        mean = np.average(values, weights=weights)
        cells.append((mean, np.average((values - mean) ** 2, weights=weights) ** 0.5))
    return np.array(cells)


def main():
    args = options(__doc__)
    rng = np.random.default_rng(0)
    t = rng.random(24)
    seen = np.asarray(velocity(8.0, 355.0, t)) + NOISE * rng.standard_normal(24)
    chain = first_season(rng, t[:12], seen[:12], 40_000)

    # The rows stay in their order, from which `fit` measures how much they are worth.
    prior = cnf.fit(
        jax.random.key(0),
        chain[["amplitude", "phase"]],
        weights=chain["weight"],
        support={"amplitude": constraints.interval(0, LARGEST), "phase": cnf.periodic(0, 360)},
        num_steps=50 if args.short else None,
    )
    print(prior)

    def second_season(t, seen):
        star = cnf.sample_sites("first_season", prior.distribution)
        mean = velocity(star["amplitude"], star["phase"], t)
        numpyro.sample("seen", dist.Normal(mean, NOISE), obs=seen)

    mcmc = MCMC(NUTS(second_season), num_warmup=500, num_samples=1000 if args.short else 8000)
    mcmc.run(jax.random.key(1), t[12:], seen[12:])
    updated = summary(*(np.asarray(mcmc.get_samples()[name]) for name in ("amplitude", "phase")))

    grid = np.reshape(np.meshgrid(np.linspace(0, LARGEST, 200), np.arange(360.0)), (2, -1, 1))
    exact = summary(*grid[..., 0], np.asarray(jax.nn.softmax(log_likelihood(*grid, t, seen))))
    print(f"\n{'':12}{'chain as prior':>18}{'both seasons':>18}")
    for name, *cells in zip(("amplitude", "phase"), updated, exact, strict=True):
        print(f"{name:12}" + "".join(f"{f'{m:.2f} +/- {s:.2f}':>18}" for m, s in cells))
    agree = np.all(np.abs(updated - exact) < 0.15 * exact[:, 1:])
    print("The two posteriors", "agree." if agree else "differ.")


if __name__ == "__main__":
    main()
