"""One conditional flow as the guide for every local latent, under a subsampled plate."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from common import options
from numpyro.infer import SVI, Trace_ELBO
from scipy import stats

import numpyro_cnf as cnf


def model(counts):
    with numpyro.plate("sites", len(counts), subsample_size=100) as index:
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0).expand([1]).to_event(1))
        numpyro.sample("counts", dist.Poisson(rate[:, 0]), obs=counts[index])


def main():
    args = options(__doc__)
    rng = np.random.default_rng(0)
    counts = jnp.asarray(rng.poisson(rng.gamma(2.0, size=5000)))

    block = cnf.CNFTransform(cnf.MLPField(1, key=jax.random.key(0), width=16, condition_dim=1))
    flow = cnf.CNFDistribution(
        dist.Normal(jnp.zeros(1), 1.0), [block, dist.transforms.ExpTransform()]
    )

    def guide(counts):
        posterior = cnf.trainable("posterior", flow)
        with numpyro.plate("sites", len(counts), subsample_size=100) as index:
            numpyro.sample("rate", posterior.given(jnp.log1p(counts[index])))

    steps = 100 if args.short else 2000
    svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.01, steps)), Trace_ELBO())
    posterior = cnf.trainable(
        "posterior", flow, params=svi.run(jax.random.key(1), steps, counts).params
    )
    for count in (0, 2, 6):
        draws = posterior.given(np.log1p(count)).sample(jax.random.key(2), (4000,))
        exact = stats.gamma(2 + count, scale=0.5)
        print(
            f"count {count}: rate {draws.mean():.2f} +/- {draws.std():.2f}, "
            f"exactly {exact.mean():.2f} +/- {exact.std():.2f}"
        )


if __name__ == "__main__":
    main()
