"""Infer a population from a catalogue of posteriors, each made under another, broad prior."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import options
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS

import numpyro_cnf as cnf

TRUTH = {"mean": 30.0, "spread": 7.0}
MASSES, DISTANCES = (5.0, 100.0), (0.5, 4.0)
CATALOGUE_PRIOR = dist.LogUniform(*MASSES)


def masses(mean, spread):
    return dist.TruncatedNormal(mean, spread, low=MASSES[0], high=MASSES[1])


def signal(mass, distance):
    """A redshifted mass and an amplitude, as for merging black holes."""
    expected = jax.numpy.stack([mass * (1 + distance / 4), mass / distance], -1)
    return dist.Normal(expected, np.array([6.0, 5.0])).to_event(1)


def posterior_draws(rng, seen):
    """One object's posterior under the catalogue's prior, by rejection."""
    mass = np.exp(rng.uniform(*np.log(MASSES), 60_000))
    distance = rng.uniform(*DISTANCES, len(mass))
    fit = np.asarray(signal(mass, distance).log_prob(seen))
    kept = np.log(rng.random(len(mass))) < fit - fit.max()
    return {"mass": mass[kept], "distance": distance[kept]}


def population():
    return masses(
        numpyro.sample("mean", dist.Uniform(10, 60)), numpyro.sample("spread", dist.Uniform(2, 20))
    )


def from_catalogue(catalogue):
    """A posterior over its prior is the likelihood. The distances' prior stays, so it cancels."""
    shared = population()
    with numpyro.plate("objects", catalogue.batch_shape[0]):
        mass = cnf.sample_sites("object", catalogue)["mass"]
        numpyro.factor("new prior", shared.log_prob(mass) - CATALOGUE_PRIOR.log_prob(mass))


def from_data(seen):
    shared = population()
    with numpyro.plate("objects", len(seen)):
        mass = numpyro.sample("mass", shared)
        distance = numpyro.sample("distance", dist.Uniform(*DISTANCES))
        numpyro.sample("seen", signal(mass, distance), obs=seen)


def main():
    short, rng, key = options(__doc__).short, np.random.default_rng(0), jax.random.key(0)
    count, length = (3, 50) if short else (40, 3000)
    true_masses = masses(**TRUTH).sample(key, (count,))
    seen = signal(true_masses, rng.uniform(*DISTANCES, count)).sample(jax.random.key(1))
    support = {"mass": constraints.interval(*MASSES), "distance": constraints.interval(*DISTANCES)}
    tables = [posterior_draws(rng, one) for one in seen]
    result = cnf.fit_many(key, tables, support=support, num_steps=1 if short else None)
    print(result)

    draws = []
    for model, given in ((from_catalogue, result.distribution), (from_data, seen)):
        mcmc = MCMC(NUTS(model), num_warmup=length // 5, num_samples=length)
        mcmc.run(key, given)
        draws.append(mcmc.get_samples())
    print(cnf.reach(from_catalogue, draws[0], model_args=(result.distribution,)))
    for name, truth in TRUTH.items():
        ours, joint = (f"{d[name].mean():.2f} +/- {d[name].std():.2f}" for d in draws)
        print(f"{name}: truth {truth:g}, from the catalogue {ours}, from a joint fit {joint}")


if __name__ == "__main__":
    main()
