"""Seven posteriors from posteriordb (stan-dev/posteriordb, BSD 3-Clause), as NumPyro models.

Their data and reference draws are read from a folder: see docs/performance.md.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints


def _flat(name, support=constraints.real, shape=()):
    return numpyro.sample(name, dist.ImproperUniform(support, (), shape))


def eight_schools_centered(y, sigma):
    """Hierarchical normal means; a funnel between tau and theta."""
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("school", len(y)):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def eight_schools_noncentered(y, sigma):
    """The same posterior, with theta = mu + tau * z."""
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("school", len(y)):
        z = numpyro.sample("z", dist.Normal(0.0, 1.0))
        theta = numpyro.deterministic("theta", mu + tau * z)
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def garch11(y, sigma1):
    """GARCH(1, 1), flat over alpha0 > 0 and the triangle alpha1 + beta1 < 1."""
    mu = _flat("mu")
    alpha0 = _flat("alpha0", constraints.positive)
    # Stick breaking: Beta(1, 2) times Uniform(0, 1) is uniform on the triangle.
    alpha1 = numpyro.sample("alpha1", dist.Beta(1.0, 2.0))
    share = numpyro.sample("beta1_share", dist.Uniform(0.0, 1.0))
    beta1 = numpyro.deterministic("beta1", (1.0 - alpha1) * share)

    def step(variance, shock):
        variance = shock + beta1 * variance
        return variance, variance

    first = jnp.square(sigma1)
    _, rest = jax.lax.scan(step, first, alpha0 + alpha1 * (y[:-1] - mu) ** 2)
    scale = jnp.sqrt(jnp.concatenate([first[None], rest]))
    numpyro.sample("y", dist.Normal(mu, scale).to_event(1), obs=y)


def kidiq_interaction(kid_score, mom_hs, mom_iq):
    """Regression on uncentred predictors: strongly correlated and badly scaled."""
    beta = _flat("beta", shape=(4,))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    design = jnp.stack([jnp.ones_like(mom_iq), mom_hs, mom_iq, mom_hs * mom_iq], -1)
    numpyro.sample("kid_score", dist.Normal(design @ beta, sigma).to_event(1), obs=kid_score)


def low_dim_gauss_mix(y):
    """Mixture of two normals with ordered means; theta weighs the lower one."""
    mu = _flat("mu", constraints.ordered_vector, (2,))
    numpyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = numpyro.sample("theta", dist.Beta(5.0, 5.0))
    low = jnp.log(theta) + dist.Normal(mu[0], sigma[0]).log_prob(y)
    high = jnp.log1p(-theta) + dist.Normal(mu[1], sigma[1]).log_prob(y)
    numpyro.factor("y", jnp.logaddexp(low, high).sum())


def gp_regr(x, y):
    """Hyperparameters of a squared-exponential GP; sigma is the noise *variance*."""
    rho = numpyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = numpyro.sample("alpha", dist.HalfNormal(2.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    kernel = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2)
    tril = jnp.linalg.cholesky(kernel + sigma * jnp.eye(len(x)))
    likelihood = dist.MultivariateNormal(jnp.zeros_like(y), scale_tril=tril, validate_args=False)
    numpyro.sample("y", likelihood, obs=y)


def hmm_example(y):
    """Two-state hidden Markov model with unit-variance normal emissions."""
    rows = [numpyro.sample(name, dist.Dirichlet(jnp.ones(2))) for name in ("theta1", "theta2")]
    mu = _flat("mu", constraints.positive_ordered_vector, (2,))
    numpyro.factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1.0).log_prob(mu).sum())
    log_transition = jnp.log(jnp.stack(rows))
    log_emission = dist.Normal(mu, 1.0).log_prob(y[:, None])

    def step(message, emission):
        moved = jnp.logaddexp(message[0] + log_transition[0], message[1] + log_transition[1])
        return moved + emission, None

    message, _ = jax.lax.scan(step, log_emission[0], log_emission[1:])
    numpyro.factor("y", jnp.logaddexp(message[0], message[1]))


# name -> (model, stem of its data and reference files)
_POSTERIORS = {
    "eight_schools_centered": (eight_schools_centered, "eight_schools"),
    "eight_schools_noncentered": (eight_schools_noncentered, "eight_schools"),
    "garch11": (garch11, "garch11"),
    "kidiq_interaction": (kidiq_interaction, "kidiq_interaction"),
    "low_dim_gauss_mix": (low_dim_gauss_mix, "low_dim_gauss_mix"),
    "gp_regr": (gp_regr, "gp_regr"),
    "hmm_example": (hmm_example, "hmm_example"),
}
NAMES = tuple(_POSTERIORS)


def load(name, folder):
    """Return `(model, kwargs, reference)` for one of `NAMES`."""
    if name not in _POSTERIORS:
        raise KeyError(f"unknown posterior {name!r}; choose from {NAMES}")
    model, stem = _POSTERIORS[name]
    data = json.loads((folder / "data" / f"{stem}.json").read_text())
    kwargs = {key: jnp.asarray(np.asarray(value, float)) for key, value in data.items()}
    with np.load(folder / "reference" / f"{stem}.npz") as stored:
        reference = dict(stored)
    return model, kwargs, reference
