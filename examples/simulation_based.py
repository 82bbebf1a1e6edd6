"""Amortised simulation-based inference: learn p(parameters | data) from simulations alone."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from common import options
from numpyro.distributions import constraints

import numpyro_cnf as cnf


def simulate(rng, n):
    """Throw a ball at an unknown speed and angle, and measure only how far it goes."""
    throw = {"speed": rng.uniform(5, 15, n), "angle": rng.uniform(0.1, 1.4, n)}
    distance = throw["speed"] ** 2 * np.sin(2 * throw["angle"]) / 9.81
    return throw, distance + 0.5 * rng.standard_normal(n)


def main():
    args = options(__doc__)
    rng = np.random.default_rng(0)
    throws, distances = simulate(rng, 20_000)
    support = {"speed": constraints.interval(5, 15), "angle": constraints.interval(0.1, 1.4)}
    result = cnf.fit(
        jax.random.key(0),
        throws,
        condition=distances,
        support=support,
        num_steps=50 if args.short else None,
    )
    print(result)

    # The one fit answers for any observation. Rejection sampling checks it.
    throws, distances = simulate(rng, 1_000_000)
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
    for ax, seen in zip(axes, (4.0, 10.0, 18.0), strict=True):
        posterior = result.distribution.given(seen)
        kept = {name: values[np.abs(distances - seen) < 0.03] for name, values in throws.items()}
        speed = posterior.sample(jax.random.key(1), (10_000,))[:, 0]
        print(
            f"{seen:4} m: speed {speed.mean():.2f} +/- {speed.std():.2f}, "
            f"by rejection {kept['speed'].mean():.2f} +/- {kept['speed'].std():.2f}"
        )
        cnf.plot_density(posterior, kept, ax=ax).set_title(f"thrown {seen:g} m")
    figure.savefig(args.output / "simulation_based.png", dpi=80)


if __name__ == "__main__":
    main()
