"""Simulation-based inference from raw time series, through an embedding, and its calibration."""

import equinox as eqx
import jax
import numpy as np
from common import options
from numpyro.distributions import constraints
from scipy import stats

import numpyro_cnf as cnf

RANGES = {"frequency": (0.2, 1.5), "damping": (0.1, 0.8), "noise": (0.3, 1.0)}


def simulate(rng, count):
    """An oscillator that random kicks keep going, seen with noise at 64 times."""
    theta = {name: rng.uniform(*ends, count) for name, ends in RANGES.items()}
    step, state, series = np.exp(1j * theta["frequency"] - theta["damping"]), 0, []
    for _ in range(64):
        state = step * state + rng.standard_normal(count)
        series.append(state.real + theta["noise"] * rng.standard_normal(count))
    return theta, np.stack(series, 1)


class Filters(eqx.Module):
    """The log power that passes each of some learned filters."""

    bank: eqx.nn.Conv1d

    def __init__(self, key):
        self.bank = eqx.nn.Conv1d(1, 8, 9, use_bias=False, key=key)

    def __call__(self, series):
        return jax.numpy.log((self.bank(series[None]) ** 2).mean(1))


def main():
    args, rng, key = options(__doc__), np.random.default_rng(0), jax.random.key(0)
    theta, series = simulate(rng, 500 if args.short else 20_000)
    support = {name: constraints.interval(*ends) for name, ends in RANGES.items()}
    settings = {"support": support, "num_steps": 1 if args.short else None}
    result = cnf.fit(key, theta, condition=series, embedding=Filters(key), **settings)
    print(result)

    cnf.save(args.output / "oscillator.safetensors", result.distribution)
    flow = cnf.load(args.output / "oscillator.safetensors", embedding=Filters(key))
    truth, fresh = simulate(rng, 1000)
    draws = np.moveaxis(flow.given(fresh).sample(key, (99,)), -1, 0)
    for name, own in zip(RANGES, draws, strict=True):
        counts = np.bincount((own < truth[name]).sum(0) // 10, minlength=10)
        print(
            f"{name}: the posterior has {own.std(0).mean() / truth[name].std():.2f} of the prior's "
            f"spread, and the true ranks are uniform at p = {stats.chisquare(counts)[1]:.2f}"
        )


if __name__ == "__main__":
    main()
