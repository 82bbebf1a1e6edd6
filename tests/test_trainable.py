"""Flows that SVI, or a user's own loop, trains."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from helpers import KEY, banana_draws, curved_flow, mass, normal
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.reparam import TransformReparam
from sklearn.datasets import make_moons

import numpyro_cnf as cnf


@pytest.mark.long
def test_only_network_weights_train_and_a_fitted_flow_stays_normalised(banana):
    data = jnp.asarray(banana_draws(np.random.default_rng(1), 64) * [1, 0.5])

    def model():
        with numpyro.plate("rows", len(data)):
            numpyro.sample("x", cnf.trainable("flow", banana.distribution), obs=data)

    svi = SVI(model, lambda: None, optax.adamw(2e-3, weight_decay=0.5), Trace_ELBO())
    result = svi.run(KEY, 100, progress_bar=False)
    trained = cnf.trainable("flow", banana.distribution, params=result.params)
    assert list(result.params) == ["flow"] and result.losses[-1] < result.losses[0] - 10
    assert isinstance(trained.transforms[0].steps, cnf.AdaptiveSteps)
    assert trained.transforms[1:] == banana.distribution.transforms[1:]
    assert_allclose(mass(trained, (-5, 5), (-4, 12)), 1, atol=0.01)


@pytest.mark.long
def test_a_users_own_loop_cannot_exploit_the_default_solver():
    data = jnp.asarray(make_moons(128, noise=0.05, random_state=0)[0])
    optimizer = optax.adam(0.02)

    def build(field):
        return cnf.CNFDistribution(normal(2), cnf.CNFTransform(field))

    def step(carry, _):
        field, state = carry
        updates, state = optimizer.update(
            jax.grad(lambda f: -build(f).log_prob(data).mean())(field), state
        )
        return (eqx.apply_updates(field, updates), state), None

    field = cnf.MLPField(2, key=KEY, width=16)
    flow = build(jax.lax.scan(step, (field, optimizer.init(field)), length=800)[0][0])
    assert -flow.log_prob(data).mean() < 1.0
    assert cnf.solver_error(KEY, flow).mean < 0.005


def test_a_flow_with_no_weights_is_refused():
    rate = jnp.ones(2)
    flow = cnf.CNFDistribution(normal(2), cnf.CNFTransform(lambda t, x, c: rate * x))
    with pytest.raises(ValueError, match="no weights"):
        cnf.trainable("flow", flow)
    with pytest.raises(ValueError, match="no entry 'flow'"):
        cnf.trainable("flow", curved_flow(), params={})


@pytest.mark.long
def test_a_reparameterised_trainable_prior_is_right_or_raises():
    flow, y = curved_flow(1), jnp.array([[5.0], [5.5], [6.0]])

    @handlers.reparam(config={"z": TransformReparam()})
    def model():
        prior = cnf.trainable("flow", flow)
        with numpyro.plate("rows", 3):
            numpyro.sample("y", dist.Normal(numpyro.sample("z", prior), 0.5).to_event(1), obs=y)

    guide = AutoNormal(model)
    params = (
        SVI(model, guide, optax.adam(0.01), Trace_ELBO(4)).run(KEY, 300, progress_bar=False).params
    )
    draws = Predictive(model, guide=guide, params=params, num_samples=200)(KEY)
    assert_allclose(draws["z"].mean(), 5.5, atol=0.3)
    with pytest.raises(ValueError, match="untrained weights"):
        guide.sample_posterior(KEY, params, sample_shape=(2,))
