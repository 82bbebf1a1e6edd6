"""A prior from a short chain and its log densities, and then without its nuisance parameters."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import options
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density

import numpyro_cnf as cnf


def decay(times, counts):
    rate = numpyro.sample("rate", dist.LogNormal(-1.0, 1.0))
    height = numpyro.sample("height", dist.Gamma(2.0, 0.1))
    background = numpyro.sample("background", dist.Gamma(2.0, 0.5))
    mean = background + height * jax.numpy.exp(-rate * times)
    numpyro.sample("counts", dist.Poisson(mean), obs=counts)


def main():
    args, key, times = options(__doc__), jax.random.key(0), np.arange(12.0)
    data = times, np.random.default_rng(0).poisson(3 + 20 * np.exp(-0.4 * times))
    mcmc = MCMC(NUTS(decay), num_warmup=500, num_samples=4000, progress_bar=False)
    mcmc.run(key, *data)
    draws = mcmc.get_samples()
    both = jax.value_and_grad(lambda row: log_density(decay, data, {}, row)[0])
    values, scores = jax.vmap(both)(draws)

    def first_half(tree):
        return jax.tree.map(lambda a: a[:2000], tree)

    steps, support = 50 if args.short else None, dict.fromkeys(draws, dist.constraints.positive)
    known = {"log_density": first_half(values), "score": first_half(scores)}
    result = cnf.fit(key, first_half(draws), support=support, num_steps=steps, **known)
    errors = (result.distribution.log_prob(draws) - values)[2000:]
    print(f"{result}\nOn later draws, the log density is off by {errors.std():.3f} nats.")

    rate = cnf.marginal(key, result.distribution, "rate", num_steps=steps).sample(key, (20_000,))
    for label, each in (("chain", draws["rate"]), ("marginal", rate)):
        print(f"Quantiles of the rate, {label}: {np.quantile(each, [0.05, 0.5, 0.95]).round(3)}")


if __name__ == "__main__":
    main()
