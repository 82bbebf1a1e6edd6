"""Yesterday's posterior as today's prior, compared with fitting all the data at once."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import options
from numpyro.infer import MCMC, NUTS

import numpyro_cnf as cnf


def observe(line, noise, x, y):
    numpyro.sample("y", dist.Normal(line[0] + line[1] * x, noise), obs=y)


def first_model(x, y):
    line = numpyro.sample("line", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
    observe(line, numpyro.sample("noise", dist.HalfNormal(3.0)), x, y)


def posterior_draws(model, x, y):
    mcmc = MCMC(NUTS(model, dense_mass=True), num_warmup=500, num_samples=8000, progress_bar=False)
    mcmc.run(jax.random.key(0), x, y)
    return mcmc.get_samples()


def main():
    args = options(__doc__)
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 24)
    y = 1 + 0.5 * x + rng.standard_normal(24)

    yesterday = posterior_draws(first_model, x[:12], y[:12])
    support = {"noise": dist.constraints.positive}
    prior = cnf.fit(
        jax.random.key(1), yesterday, support=support, num_steps=50 if args.short else None
    )
    cnf.save(args.output / "yesterday.safetensors", prior.distribution)
    loaded = cnf.load(args.output / "yesterday.safetensors")

    def second_model(x, y):
        known = cnf.sample_sites("yesterday", loaded)
        observe(known["line"], known["noise"], x, y)

    updated, at_once = (
        posterior_draws(second_model, x[12:], y[12:]),
        posterior_draws(first_model, x, y),
    )
    with np.printoptions(precision=3):
        for name in at_once:
            for label, draws in (("in two steps", updated), ("at once", at_once)):
                values = np.reshape(draws[name], (8000, -1))
                print(f"{name:6}{label:14}{values.mean(0)} +/- {values.std(0)}")


if __name__ == "__main__":
    main()
