"""New data that agree with a learned prior, and new data that leave its reach."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import options
from numpyro.infer import MCMC, NUTS

import numpyro_cnf as cnf


def model(prior, seen):
    earlier = cnf.sample_sites("earlier", prior)
    numpyro.sample("seen", dist.Normal(earlier["rate"], 0.4), obs=seen)


def main():
    args, rng, key = options(__doc__), np.random.default_rng(0), jax.random.key(0)
    rate, noise = rng.standard_normal((2, 3000))
    chain = {"rate": 68 + rate, "density": 0.3 + 0.02 * np.tanh(rate) + 0.01 * noise}
    prior = cnf.fit(key, chain, num_steps=1 if args.short else None).distribution

    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=1000, progress_bar=False)
    for seen in (69.0, 73.0):
        mcmc.run(key, prior, seen)
        print(f"NUTS at {seen}:", cnf.reach(model, mcmc.get_samples(), model_args=(prior, seen)))
    print(cnf.fit_posterior(key, model, model_args=(prior, 73.0), progress_bar=False))


if __name__ == "__main__":
    main()
