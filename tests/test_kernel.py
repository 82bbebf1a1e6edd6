"""`FlowHMC` under stock `MCMC`."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    fitted,
    normal_mixture,
    perturbed,
    regression_data,
    regression_distance,
    target_of,
    vector,
)
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from scipy import stats

import numpyro_cnf as cnf
from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.distributions import base_of
from numpyro_cnf._guides.flow import Flow, Weights, draw_base
from numpyro_cnf._mcmc.metric import estimate_metric
from numpyro_cnf._mcmc.moves import Particles, jump
from numpyro_cnf._mcmc.proposal import SOLVER, propose, score
from numpyro_cnf._mcmc.tuning import Tuner
from numpyro_cnf._mcmc.work import Work
from numpyro_cnf._model.target import on_device
from numpyro_cnf._search.mixture import Mixture

DATA = regression_data()


def run(kernel, *args, extra_fields=(), **options):
    defaults = {
        "num_warmup": 150,
        "num_samples": 500,
        "num_chains": 32,
        "chain_method": "vectorized",
    }
    mcmc = MCMC(kernel, progress_bar=False, **{**defaults, **options})
    mcmc.run(KEY, *args, extra_fields=extra_fields)
    return mcmc


def untrained(model):
    guide = cnf.AutoCNFNormal(model)
    trace = handlers.trace(handlers.seed(guide, 0)).get_trace()
    return guide, {name: site["value"] for name, site in trace.items() if site["type"] == "param"}


@pytest.mark.long
def test_vectorised_chains_with_the_whole_interface(posterior, capsys, monkeypatch):
    monkeypatch.setattr("numpyro_cnf._mcmc.network._MOST_JUMPS", 0)  # Jump through the network.
    fields = ("global_accept_prob", "local_accept_prob", "local_share", "step_size")
    fields += ("global_share", "num_leapfrog")
    mcmc = run(cnf.FlowHMC(posterior), *DATA, extra_fields=fields, thinning=2)
    draws, extra = mcmc.get_samples(group_by_chain=True), mcmc.get_extra_fields()
    assert draws["sigma"].shape == (32, 250) and regression_distance(draws) < 0.02
    assert (
        extra["global_accept_prob"].mean() > 0.9 and 0.6 < extra["local_accept_prob"].mean() < 0.95
    )
    assert not any(np.ptp(extra[name]) for name in fields[2:])
    rarer, other = sorted([extra["local_share"][0], extra["global_share"][0]])
    assert rarer < 0.3 and other == 1 and extra["num_leapfrog"][0] <= 4
    mcmc.print_summary()
    assert "Number of divergences" in capsys.readouterr().out
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(jax.random.key(1), *DATA)
    assert mcmc.last_state.i[0] == 1150 and mcmc.last_state.step_size[0] == extra["step_size"][0]
    assert regression_distance(mcmc.get_samples()) < 0.02


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [{"num_chains": 1, "jit_model_args": True}, {"num_chains": 2, "chain_method": "sequential"}],
)
def test_other_chain_methods(posterior, options):
    mcmc = run(cnf.FlowHMC(posterior.guide, posterior.params), *DATA, num_samples=3000, **options)
    assert regression_distance(mcmc.get_samples()) < 0.035


def skewed():
    numpyro.sample("x", dist.Gamma(2.0, 1.0))
    numpyro.sample("y", dist.StudentT(5.0))


@pytest.mark.parametrize(
    ("shift", "log_scale", "roughness"), [(2, 0, 0), (0, -1.5, 0), (1, -1, 0.25)]
)
@pytest.mark.long
def test_a_poor_flow_still_gives_the_posterior(shift, log_scale, roughness):
    guide, params = untrained(skewed)
    network = perturbed(params["auto_cnf_weights"]["network"], roughness)
    params["auto_cnf_weights"] = {
        "network": network,
        "shift": jnp.full(2, 1.0 * shift),
        "log_scale": jnp.full(2, 1.0 * log_scale),
    }
    draws = run(cnf.FlowHMC(guide, params)).get_samples()
    assert stats.kstest(draws["x"], stats.gamma(2).cdf).statistic < 0.025
    assert stats.kstest(draws["y"], stats.t(5).cdf).statistic < 0.025


@pytest.mark.long
@pytest.mark.parametrize("modes", [1, 3])
def test_a_trusted_density_is_that_of_the_map_that_makes_the_jumps(modes, rng):
    sizes = np.geomspace(1, 0.01, modes)
    maps = [Whitening.from_moments(rng.normal(0, 3, 2), s**2 * (np.eye(2) + 0.9)) for s in sizes]
    mixture = Mixture.of(maps, np.full(modes, 1 / modes))
    weights = perturbed(Weights.identity(KEY, mixture, 16), 0.21)
    flow = on_device(Flow(mixture, weights, cnf.FixedSteps(3, solver=SOLVER)))

    @jax.jit
    def by_autodiff(keys):
        z = jax.vmap(lambda key: draw_base(key, flow.mixture, ()))(keys)
        jacobians = jax.vmap(jax.jacfwd(lambda z: flow.push(z)[0]))(z)
        x, *drawn = propose(flow, keys)
        return (
            base_of(flow.mixture).log_prob(z) - jnp.linalg.slogdet(jacobians)[1],
            *drawn,
            *score(flow, x),
        )

    truth, log_q, trusted, scored, trusted_there = by_autodiff(jax.random.split(KEY, 3000))
    errors = np.abs(log_q - truth)
    assert 0.3 < trusted.mean() < 1 and errors[~trusted].max() > 0.02
    assert errors[trusted].mean() < 0.005 and np.quantile(errors[trusted], 0.99) < 0.02
    # A chain that walked to a point judges it as a jump to it did.
    assert trusted_there[trusted].mean() > 0.97
    assert_allclose(scored[trusted], log_q[trusted], atol=2e-3)


@pytest.mark.long
def test_chains_start_where_most_of_the_flow_is_impossible():
    def model():
        numpyro.factor("cut", jnp.where(numpyro.sample("x", dist.Normal()) > 0, 0, -jnp.inf))

    guide, params = untrained(model)
    params["auto_cnf_weights"]["shift"] -= 2
    draws = run(cnf.FlowHMC(guide, params), num_chains=256, num_samples=50).get_samples()
    assert stats.kstest(draws["x"], stats.halfnorm.cdf).statistic < 0.03


def test_a_given_length_is_kept_and_evaluations_are_counted():
    calls = []

    def tick(x):
        calls.append(x.size)
        return np.zeros_like(x)

    def model():
        x = jax.lax.stop_gradient(numpyro.sample("x", dist.Normal()))
        numpyro.factor("tick", jax.pure_callback(tick, x, x, vmap_method="broadcast_all"))

    kernel = cnf.FlowHMC(*untrained(model), num_leapfrog=7)
    state = kernel.init(jax.random.split(KEY, 8), 30, None, (), {})
    step, counts = jax.jit(lambda state: kernel.sample(state, (), {})), []
    calls.clear()
    for _ in range(70):
        state = step(state)
        counts.append(int(state.num_evaluations[0]))
    assert sum(calls) == 8 * sum(counts)
    # The flow is exact, so after warm-up only every twentieth jump has a trajectory beside it.
    assert counts[:30] == [9] * 30 and sorted(counts[30:]) == [1] * 38 + [9] * 2


@jax.jit(static_argnums=0)
def plan_for(tuner, accepted, quarter_orbit):
    """Warm up on exact moves in a unit Gaussian, whose first coordinate has a slow orbit."""
    noise = np.random.default_rng(0).standard_normal((3, 90, 256, 2))

    def at(x):
        return Particles(x, -(x**2).sum(1) / 2, None, None)

    def step(carry, row):
        (x, tuning, plan), (i, momentum, draw, luck) = carry, row
        angle = jnp.minimum(plan.num_leapfrog / jnp.array([quarter_orbit, 2]), 1) * np.pi / 2
        moved = x * jnp.cos(angle) + momentum * jnp.sin(angle)
        jumped = jnp.where(luck < accepted, draw, moved)
        path = at(x), at(moved), at(jumped)
        return (jumped, *tuner.update(tuning, i, 90, path, 0.85, accepted)), None

    rows = np.arange(90), *noise[:2], stats.norm.cdf(noise[2, ..., :1])
    return jax.lax.scan(step, (noise[1, -1], *tuner.start(2)), rows)[0][2]


def test_warm_up_spends_work_on_the_move_that_repays_it():
    cheap = Tuner(Work(jump=1, leapfrog=1, trajectory=1, rescoring=0, keeping=0), None, False)
    assert_allclose(plan_for(cheap, 0.99, 4.0)[2:], (1, 0.05))
    _, length, _, local_share = plan_for(cheap, 0.0, 48.0)
    assert length in (32, 48) and local_share == 1
    costly = dataclasses.replace(cheap, work=cheap.work._replace(jump=1000))
    assert_allclose(plan_for(costly, 0.99, 4.0)[2:], (0.01, 1))


def test_the_metric_balances_the_draws_against_their_gradients(rng):
    # A logistic variable has variance pi**2 / 3, and its score has 1 / 3. A flat one has no score.
    x = np.c_[rng.logistic(0, 5, 20_000), rng.uniform(0, 12**0.5, 20_000)]
    target = types.SimpleNamespace(evaluate=lambda x: (None, -np.tanh(x / 10) * [0.2, 0]))
    mixture = Mixture(Whitening.from_moments(np.zeros(2), np.eye(2)))
    assert_allclose(estimate_metric(mixture, x, target).scale[0], [5 * np.pi**0.5, 1], rtol=0.01)


def test_the_kernels_model_has_every_row():
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        with numpyro.plate("rows", 50, subsample_size=10):
            numpyro.sample("y", dist.Normal(mean), obs=numpyro.subsample(jnp.arange(50.0), 0))

    trace = handlers.trace(cnf.FlowHMC(fitted(model)).model).get_trace()
    assert_allclose(trace["y"]["value"], np.arange(50))


@pytest.mark.long
def test_separated_modes_get_their_weights_where_nuts_does_not():
    def model():
        numpyro.sample("x", normal_mixture([0.2, 0.8], [[-8.0] * 3, [8.0] * 3], [1.0, 1.0]))

    guide, params = untrained(model)
    params["auto_cnf_preconditioner"]["mode_logits"] = jnp.zeros(2)  # The flow's weights are wrong.
    ours, nuts = run(cnf.FlowHMC(guide, params)), run(NUTS(model))
    shares = [(mcmc.get_samples()["x"][:, 0] > 0).mean() for mcmc in (ours, nuts)]
    assert ours.last_state.global_share[0] == 1
    assert abs(shares[0] - 0.8) < 0.02 < 0.1 < abs(shares[1] - 0.8)


def test_new_data_of_the_same_shape_is_targeted_and_other_shapes_are_refused():
    def model(y):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("x", dist.Normal().expand(y.shape)), 1.0), obs=y
        )

    kernel = cnf.FlowHMC(
        cnf.fit_posterior(KEY, model, model_args=(np.zeros(2),), progress_bar=False)
    )
    assert_allclose(run(kernel, np.full(2, 6.0)).get_samples()["x"].mean(0), 3, atol=0.04)
    with pytest.raises(ValueError, match="fitted to"):
        run(kernel, np.zeros(3))
    with pytest.raises(TypeError, match=r"FlowHMC\(guide, params\)"):
        cnf.FlowHMC(model)


def test_no_jump_starts_from_a_point_whose_density_is_not_trusted():
    """The flow is the posterior, so every other jump is accepted."""
    target = target_of(lambda: vector("x", dist.Normal(), 2))
    flow = on_device(Flow(Mixture(Whitening.from_moments(np.zeros(2), np.eye(2)))))
    level, trusted = jnp.full(4, -np.log(2 * np.pi)), jnp.array([True, False, True, False])
    start = Particles(jnp.zeros((4, 2)), level, level, trusted)
    moved, probability = jax.jit(jump)(jax.random.split(KEY, 4), start, target, flow)
    assert_allclose(probability, trusted, atol=1e-4)
    assert np.array_equal(moved.x.any(1), trusted)
