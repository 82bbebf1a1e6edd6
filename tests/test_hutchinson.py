"""The stochastic divergence is unbiased, and reaches only objectives that stay unbiased."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, MATRIX, curved_flow, linear_flow, linear_log_prob, linear_moments
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import RenyiELBO
from numpyro.infer.util import potential_energy

import numpyro_cnf as cnf

pytestmark = pytest.mark.usefixtures("unoptimised")

X = np.array([0.4, -0.7])
# For a linear field, one Rademacher estimate is off by plus or minus this.
SPREAD = abs(MATRIX[0, 1] + MATRIX[1, 0])


@pytest.mark.long
@pytest.mark.parametrize("noise", ["rademacher", "gaussian"])
def test_value_and_gradient_are_unbiased(noise):
    flow, rows = curved_flow(), jnp.tile(X, (20_000, 1))

    def estimate(flow):
        return flow.estimate_log_prob(KEY, rows, noise=noise).mean()

    value, gradient = jax.value_and_grad(estimate)(flow)
    exact_value, exact_gradient = jax.value_and_grad(lambda flow: flow.log_prob(X))(flow)
    assert_allclose(value, exact_value, atol=0.02)
    for a, b in zip(
        *(jax.tree.leaves(g.transforms) for g in (gradient, exact_gradient)), strict=True
    ):
        assert_allclose(a, b, atol=0.03 * max(1, np.abs(b).max()))


@pytest.mark.parametrize("probes", [1, 4, 16])
def test_variance_falls_as_one_over_probes(probes):
    estimates = linear_flow().expand([20_000]).estimate_log_prob(KEY, X, probes)
    assert_allclose(estimates.mean(), linear_log_prob(X), atol=0.01)
    assert_allclose(estimates.var(), SPREAD**2 / probes, rtol=0.05)


@pytest.mark.parametrize(("particles", "rows"), [(1, 1), (4, 1), (1, 9)])
def test_the_elbo_has_fresh_probes_per_step_particle_and_row(particles, rows):
    def model():
        numpyro.sample("x", linear_flow().expand([rows]).to_event(1), obs=jnp.tile(X, (rows, 1)))

    elbo = cnf.HutchinsonELBO(particles)
    losses = jax.vmap(lambda k: elbo.loss(k, {}, model, lambda: None))(jax.random.split(KEY, 4000))
    assert_allclose(-losses.mean() / rows, linear_log_prob(X), atol=0.02)
    assert_allclose(losses.var(), SPREAD**2 * rows / particles, rtol=0.1)


def test_a_flow_guide_is_estimated_and_a_mixture_is_not():
    keys, elbo = jax.random.split(KEY, 2000), cnf.HutchinsonELBO()

    def gaussian():
        numpyro.sample("z", dist.MultivariateNormal(*linear_moments()))

    def flow():
        numpyro.sample("z", linear_flow())

    def mixture():
        parts = [linear_flow(), linear_flow()]
        numpyro.sample("x", dist.MixtureGeneral(dist.Categorical(jnp.ones(2) / 2), parts), obs=X)

    losses = jax.vmap(lambda key: elbo.loss(key, {}, gaussian, flow))(keys)
    assert_allclose([losses.mean(), losses.std()], [0, SPREAD], atol=0.02)
    losses = jax.vmap(lambda key: elbo.loss(key, {}, mixture, lambda: None))(keys)
    assert_allclose(losses, -linear_log_prob(X), atol=1e-4)


def test_nuts_and_renyi_see_exact_densities():
    flow = linear_flow()

    def model():
        numpyro.sample("z", flow)

    def guide():
        numpyro.sample("z", dist.MultivariateNormal(*linear_moments()))

    cnf.HutchinsonELBO().loss(KEY, {}, model, guide)  # This must leave nothing on the flow.
    energy = potential_energy(handlers.seed(model, 0), (), {}, {"z": X})
    assert_allclose(-energy, linear_log_prob(X), atol=1e-4)
    assert abs(RenyiELBO(num_particles=64).loss(KEY, {}, model, guide)) < 1e-3
