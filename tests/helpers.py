"""Flows with known densities, and models with known posteriors."""

import os
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import linalg, signal, stats

import numpyro_cnf as cnf
from numpyro_cnf._data.prepare import prepare
from numpyro_cnf._data.supports import read_support
from numpyro_cnf._data.table import read_table, read_weights
from numpyro_cnf._model.model import Model
from numpyro_cnf._priors.problem import default_problems

KEY = jax.random.key(0)
MATRIX = np.array([[0.3, -0.8], [0.5, -0.1]])
QUICK = cnf.FixedSteps(8)
needs_provenance = pytest.mark.xfail(
    numpyro.__version__.startswith("0.21.") and jax.__version_info__ >= (0, 11),
    reason="NumPyro 0.21's TraceEnum_ELBO and TraceGraph_ELBO fail on any model under JAX 0.11",
    raises=AssertionError,
    strict=True,
)


def normal_mixture(weights, locs, scales):
    """Round Gaussians. NumPyro 0.21 refuses to mix `Normal(...).to_event(1)`."""
    roots = np.reshape(scales, (-1, 1, 1)) * np.eye(np.shape(locs)[1])
    parts = dist.MultivariateNormal(jnp.asarray(locs), scale_tril=jnp.asarray(roots))
    return dist.MixtureSameFamily(dist.Categorical(jnp.asarray(weights)), parts)


class Linear(eqx.Module):
    """`dx/dt = A x + condition`."""

    matrix: jax.Array

    def __call__(self, t, x, condition):
        return (self.matrix * x).sum(1) + (0 if condition is None else condition)


def normal(dim):
    return dist.Normal(0.0, 1.0).expand([dim]).to_event(1)


def linear_flow(matrix=MATRIX, steps=QUICK, **kwargs):
    block = cnf.CNFTransform(Linear(jnp.asarray(matrix, float)), steps=steps, **kwargs)
    return cnf.CNFDistribution(normal(len(matrix)), block)


def linear_moments(condition=None, matrix=MATRIX):
    """The mean and covariance of `linear_flow`."""
    flow = linalg.expm(matrix)
    gain = np.linalg.solve(matrix, flow - np.eye(len(matrix)))
    mean = np.zeros(len(matrix)) if condition is None else np.asarray(condition) @ gain.T
    return mean, flow @ flow.T


def linear_log_prob(x, condition=None, matrix=MATRIX):
    mean, covariance = linear_moments(condition, matrix)
    centred = np.asarray(x) - mean
    return stats.multivariate_normal(cov=covariance).logpdf(centred).reshape(centred.shape[:-1])


def perturbed(field, scale=0.15, seed=1):
    """The field with noise on its weights, so that it is not the identity."""
    rng = np.random.default_rng(seed)

    def shake(leaf):
        if not eqx.is_inexact_array(leaf):
            return leaf
        return jnp.asarray(np.asarray(leaf) + scale * rng.standard_normal(leaf.shape), leaf.dtype)

    return jax.tree.map(shake, field)


def curved_flow(dim=2, steps=QUICK, seed=1):
    field = perturbed(cnf.MLPField(dim, key=KEY, width=16), seed=seed)
    return cnf.CNFDistribution(normal(dim), cnf.CNFTransform(field, steps=steps))


def mass(flow, *ranges, points=201):
    """The integral of the density over a box, by the trapezoid rule."""
    axes = [np.linspace(*span, points) for span in ranges]
    total = np.exp(np.asarray(flow.log_prob(np.stack(np.meshgrid(*axes, indexing="ij"), -1))))
    for axis in axes:
        total = np.trapezoid(total, axis, axis=0)
    return total


def count_solves(function, *args):
    """The outermost loops in the jaxpr of `function`: each solve is one."""

    def count(jaxpr):
        return sum(
            1 if eqn.primitive.name in ("scan", "while") else sum(map(count, inner(eqn.params)))
            for eqn in jaxpr.eqns
        )

    def inner(params):
        found = [getattr(value, "jaxpr", value) for value in params.values()]
        return [value for value in found if hasattr(value, "eqns")]

    return count(jax.make_jaxpr(function)(*args).jaxpr)


def banana_draws(rng, n):
    a, noise = rng.standard_normal((2, n))
    return np.stack([a, a**2 + 0.5 * noise], 1)


def banana_log_prob(x):
    return stats.norm.logpdf(x[..., 0]) + stats.norm.logpdf(x[..., 1], x[..., 0] ** 2, 0.5)


def autoregressive(rng, correlation, steps, chains, dim=3):
    """Standard normal chains of shape `(steps, chains, dim)`."""
    noise = rng.standard_normal((steps, chains, dim))
    noise[1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=0)


def _read(data, condition, weights, support):
    table, condition = read_table(data), None if condition is None else read_table(condition)
    weights = None if weights is None else read_weights(weights, table)
    return np.random.default_rng(0), table, condition, weights, read_support(support, table.layout)


def prepared(data, condition=None, weights=None):
    """The rows that `fit` would train and validate on."""
    return prepare(*_read(data, condition, weights, None), 2000)


def maps_alone(data, support=None, with_block=False, condition=None):
    """The flow that `fit` would start from. Its block is the identity, so it can be left out."""
    rng, table, condition, *_ = read = _read(data, condition, None, support)
    problem = default_problems(KEY, rng, prepare(*read, 2000), table.layout, condition)[-1]
    flow = problem.to_data_units(problem.flow).with_steps(cnf.FixedSteps(1))
    return flow if with_block else flow.with_fields(transforms=flow.transforms[1:])


def nuts(model):
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=2000, progress_bar=False)
    mcmc.run(KEY)
    return mcmc.get_samples()


def regression(design, y):
    """Conjugate, and badly scaled by its uncentred predictor."""
    variance = numpyro.sample("variance", dist.InverseGamma(3.0, 2.0))
    sigma = numpyro.deterministic("sigma", jnp.sqrt(variance))
    beta = numpyro.sample("beta", dist.Normal(0.0, 10 * sigma).expand([2]).to_event(1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal((design * beta).sum(1), sigma), obs=y)


def regression_data(n=15):
    rng = np.random.default_rng(0)
    design = np.stack([np.ones(n), rng.normal(100, 15, n)], 1)
    return design, design @ [3.0, 0.2] + rng.standard_normal(n)


def regression_truth(design, y):
    """The marginals of the variance and of the slope, and the log evidence."""
    covariance = np.linalg.inv(design.T @ design + np.eye(2) / 100)
    mean = covariance @ design.T @ y
    shape, rate = 3 + len(y) / 2, 2 + (y @ y - y @ design @ mean) / 2
    slope = stats.t(2 * shape, mean[1], np.sqrt(rate / shape * covariance[1, 1]))
    marginal = stats.multivariate_t(shape=2 / 3 * (np.eye(len(y)) + 100 * design @ design.T), df=6)
    return stats.invgamma(shape, scale=rate), slope, marginal.logpdf(y)


def regression_distance(draws):
    """The worst Kolmogorov-Smirnov distance of draws from the regression's posterior."""
    variance, slope, _ = regression_truth(*regression_data())
    pairs = (draws["variance"], variance), (draws["beta"][..., 1], slope)
    return max(stats.kstest(np.ravel(x), truth.cdf).statistic for x, truth in pairs)


def python(code, *args, **env):
    """Start `code` in a new process that can import these helpers."""
    path = os.pathsep.join(
        [str(Path(__file__).parent), str(Path(cnf.__file__).parents[1]), *sys.path]
    )
    env = {**os.environ, "PYTHONPATH": path, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **env}
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.Popen(
        command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def output(process):
    """Wait for a process from `python`, and return what it printed."""
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def vector(name, distribution, size):
    return numpyro.sample(name, distribution.expand([size]).to_event(1))


def fitted(model, *args, **options):
    return cnf.fit_posterior(KEY, model, model_args=args, progress_bar=False, **options)


def target_of(model, *args, **options):
    return Model.of(model, args, {}, **options).target
