"""Learn a population's distribution from noisy observations, along with each member's value."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from common import options
from numpyro.infer import SVI, Trace_ELBO
from scipy import stats

import numpyro_cnf as cnf

NOISE, SIZE = 0.5, 4000
SHARES, MODES = np.array([0.3, 0.7]), stats.norm([-2.0, 1.0], [0.4, 0.5])


def main():
    args = options(__doc__)
    rng = np.random.default_rng(0)
    values = MODES.rvs((SIZE, 2), random_state=rng)[np.arange(SIZE), rng.choice(2, SIZE, p=SHARES)]
    y = jnp.asarray(values + NOISE * rng.standard_normal(SIZE))[:, None]

    field = cnf.MLPField(1, key=jax.random.key(0), width=16)
    population = cnf.CNFDistribution(dist.Normal(jnp.zeros(1), 1.5), cnf.CNFTransform(field))

    def model(y):
        prior = cnf.trainable("population", population)
        with numpyro.plate("members", SIZE, subsample_size=200) as index:
            value = numpyro.sample("value", prior)
            numpyro.sample("y", dist.Normal(value, NOISE).to_event(1), obs=y[index])

    def guide(y):
        """An amortised guide: a Gaussian whose mean and scale are smooth functions of `y`."""
        knots = jnp.linspace(-4, 3, 15)
        shift = numpyro.param("shift", jnp.zeros_like(knots))
        log_scale = numpyro.param("log_scale", jnp.full_like(knots, -1))
        with numpyro.plate("members", SIZE, subsample_size=200) as index:
            loc = y[index] + jnp.interp(y[index], knots, shift)
            scale = jnp.exp(jnp.interp(y[index], knots, log_scale))
            numpyro.sample("value", dist.Normal(loc, scale).to_event(1))

    steps = 600 if args.short else 3000
    svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.01, steps)), Trace_ELBO())
    params = svi.run(jax.random.key(1), steps, y).params
    learned = cnf.trainable("population", population, params=params)

    x = np.linspace(-8, 8, 1601)
    density, truth = np.exp(learned.log_prob(x[:, None])), MODES.pdf(x[:, None]) @ SHARES
    print(f"Mass of the learned prior: {np.trapezoid(density, x):.3f}")
    print(f"Mass in the left mode: {np.trapezoid(density * (x < -0.6), x):.2f}, truly {SHARES[0]}")
    print(f"Total variation from the truth: {np.trapezoid(abs(density - truth), x) / 2:.3f}")
    ax = cnf.plot_density(learned, np.asarray(y))
    ax.plot(x, truth, "k--")
    ax.set(xlim=(-4.5, 3.5), xlabel="value")
    ax.legend(["learned population", "noisy observations", "true population"])
    plt.savefig(args.output / "empirical_bayes.png")


if __name__ == "__main__":
    main()
