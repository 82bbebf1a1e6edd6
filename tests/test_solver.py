"""Fields, divergences and step policies, against autodiff and closed forms."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    KEY,
    MATRIX,
    Linear,
    curved_flow,
    linear_flow,
    linear_log_prob,
    linear_moments,
    perturbed,
)
from numpy.testing import assert_allclose

import numpyro_cnf as cnf

pytestmark = pytest.mark.usefixtures("unoptimised")


class Wrapped(eqx.Module):
    net: eqx.nn.MLP

    def __call__(self, t, x, condition):
        return self.net(jnp.concatenate([x, t[None], condition]))


class OwnDivergence(cnf.VectorField):
    rate: jax.Array

    def __call__(self, t, x, condition=None):
        return self.rate * jnp.sin(x + t) + condition[0]

    def with_divergence(self, t, x, condition=None):
        return self(t, x, condition), jnp.sum(self.rate * jnp.cos(x + t))


def mlp(depth):
    return lambda: perturbed(cnf.MLPField(3, key=KEY, width=8, depth=depth, condition_dim=2))


FIELDS = {
    "mlp1": mlp(1),
    "mlp2": mlp(2),
    "mlp3": mlp(3),
    "squash2": lambda: cnf.ConcatSquashField(3, key=KEY, width=8, depth=2, condition_dim=2),
    "squash3": lambda: perturbed(cnf.ConcatSquashField(3, key=KEY, width=8, condition_dim=2)),
    "module": lambda: Wrapped(eqx.nn.MLP(6, 3, 8, 1, jnp.tanh, key=KEY)),
    "own": lambda: OwnDivergence(jnp.array([0.5, -1.0, 0.8])),
    "function": lambda: lambda t, x, c: jnp.tanh(x[::-1] * x + t * c[0]),
}
POLICIES = {
    "rk4": cnf.FixedSteps(16),
    "adaptive": cnf.AdaptiveSteps(),
    "tsit5": cnf.FixedSteps(8, solver=diffrax.Tsit5()),
    "checkpoints": cnf.FixedSteps(16, adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=2)),
    "backsolve": cnf.AdaptiveSteps(adjoint=diffrax.BacksolveAdjoint()),
    "not_runge_kutta": cnf.FixedSteps(200, solver=diffrax.ReversibleHeun()),
    "implicit": cnf.AdaptiveSteps(solver=diffrax.Kvaerno5()),
}
X, CONDITION = np.split(np.random.default_rng(0).standard_normal((4, 5)), [3], axis=1)


def reference(field, x, condition):
    """The map and its log-determinant, by plain midpoint steps and `slogdet`."""

    def move(x):
        def step(x, t):
            middle = x + field(t, x, condition) / 800
            return x + field(t + 1 / 800, middle, condition) / 400, None

        return jax.lax.scan(step, x, jnp.arange(400) / 400)[0]

    return move(x), jnp.linalg.slogdet(jax.jacfwd(move)(x))[1]


@pytest.mark.parametrize("name", [n for n in FIELDS if n not in ("module", "function")])
def test_divergence_is_the_trace_of_the_jacobian(name):
    field = FIELDS[name]()
    for t, x, c in zip([0.0, 0.3, 1.0, -2.0], X, CONDITION, strict=True):
        velocity, divergence = field.with_divergence(jnp.asarray(t), x, c)
        assert_allclose(velocity, field(t, x, c), atol=1e-6)
        assert_allclose(divergence, jnp.trace(jax.jacfwd(field, 1)(t, x, c)), atol=1e-5)


CONTRACT_CASES = [(f, p) for f in FIELDS for p in ("rk4", "adaptive")]
CONTRACT_CASES += [("mlp2", p) for p in list(POLICIES)[2:]] + [("module", "backsolve")]
QUICK_CASES = [("mlp2", "rk4"), ("mlp2", "adaptive"), ("own", "rk4")]


@pytest.mark.parametrize(
    ("field", "policy"),
    [pytest.param(*c, marks=() if c in QUICK_CASES else pytest.mark.long) for c in CONTRACT_CASES],
)
def test_contract(field, policy):
    """The map, its inverse, the log-determinant and the gradients all match the reference."""
    arrays, rest = eqx.partition(FIELDS[field](), eqx.is_array)

    def ours(arrays, x, c):
        block = cnf.CNFTransform(eqx.combine(arrays, rest), steps=POLICIES[policy], condition=c)
        return block.call_with_intermediates(x)

    def theirs(arrays, x, c):
        return jax.vmap(lambda x, c: reference(eqx.combine(arrays, rest), x, c))(x, c)

    def with_gradient(solve):
        def total(*inputs):
            y, log_det = solve(*inputs)
            return jnp.sin(y).sum() + log_det.sum(), (y, log_det)

        return jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(arrays, X, CONDITION)

    with jax.default_matmul_precision("highest"):
        expected = with_gradient(theirs)
    actual = with_gradient(ours)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, rtol=2e-3, atol=2e-3)
    block = cnf.CNFTransform(FIELDS[field](), steps=POLICIES[policy], condition=CONDITION)
    assert_allclose(block.inv(expected[1][0]), X, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "policy"), [("module", "adaptive"), ("mlp3", "tsit5"), ("mlp2", "rk4")]
)
def test_one_point_matches_the_reference(name, policy):
    """One point stores its products, or finds the divergences of a step's stages together."""
    field = FIELDS[name]()

    def ours(x):
        return cnf.CNFTransform(field, steps=POLICIES[policy], condition=CONDITION[0]).solve(x)[1]

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.value_and_grad(lambda x: reference(field, x, CONDITION[0])[1]))(X[0])
    for a, b in zip(jax.jit(jax.value_and_grad(ours))(X[0]), expected, strict=True):
        assert_allclose(a, b, rtol=2e-3, atol=2e-4)


@pytest.mark.long
@pytest.mark.parametrize("name", ["mlp2", "squash2"])
def test_a_wide_batch_matches_the_reference(name):
    """Wide batches move the gates into the weights."""
    x, c = np.tile(X, (64, 1)), np.tile(CONDITION, (64, 1))

    def ours(field):
        return cnf.CNFTransform(field, steps=POLICIES["rk4"], condition=c).solve(x)[1].mean()

    def theirs(field):
        return jax.vmap(lambda x, c: reference(field, x, c)[1])(X, CONDITION).mean()

    actual = jax.jit(jax.value_and_grad(ours))(FIELDS[name]())
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.value_and_grad(theirs))(FIELDS[name]())
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, rtol=2e-3, atol=2e-3)


def test_an_adaptive_gradient_over_many_steps_ignores_a_failed_row():
    """`dx/dt = x**2` ends at `x / (1 - x)`. From 0.99 that takes dozens of steps."""
    block = cnf.CNFTransform(lambda t, x, _: x**2, steps=cnf.AdaptiveSteps(rtol=1e-10, atol=1e-10))
    with jax.enable_x64():
        slopes = jax.jit(jax.grad(lambda x: block(x)[:2].sum()))(jnp.array([[0.1], [0.99], [3.0]]))
        assert_allclose(slopes[:, 0], [1 / 0.9**2, 1 / 0.01**2, 0], rtol=1e-5)


@pytest.mark.parametrize("steps", [cnf.FixedSteps(8), cnf.AdaptiveSteps()])
def test_linear_field_gives_the_gaussian_of_its_matrix_exponential(steps):
    assert_allclose(
        linear_flow(steps=steps).log_prob(X[:, :2]), linear_log_prob(X[:, :2]), atol=1e-4
    )


@pytest.mark.parametrize(("t0", "t1"), [(2.0, 0.5), (-1.0, 1.0), (0.5, 0.5)])
def test_any_time_interval(t0, t1):
    flow = linear_flow(steps=cnf.AdaptiveSteps(), t0=t0, t1=t1)
    expected = linear_log_prob(X[:, :2], matrix=MATRIX * (t1 - t0 + 1e-12))
    assert_allclose(flow.log_prob(X[:, :2]), expected, atol=1e-3)


@pytest.mark.parametrize(("t0", "t1"), [(0.0, 1.0), (1.0, 0.0)])
@pytest.mark.parametrize(
    ("solver", "order"),
    [
        (diffrax.Euler(), 1),
        (diffrax.Heun(), 2),
        (diffrax.Bosh3(), 3),
        (cnf.RK4(), 4),
        (cnf.RK38(), 4),
        (diffrax.Dopri5(), 5),
    ],
)
def test_order_of_convergence(solver, order, t0, t1):
    def error(n):
        block = cnf.CNFTransform(
            lambda t, x, _: 2 * t * x, steps=cnf.FixedSteps(n, solver=solver), t0=t0, t1=t1
        )
        return abs(float(block(np.ones(1))[0]) - np.exp(t1**2 - t0**2))

    with jax.enable_x64():
        assert order - 0.25 < np.log2(error(32) / error(64)) < order + 1.1


@pytest.mark.parametrize(("t0", "t1"), [(0.0, 1.0), (1.0, 0.0)])
def test_rk4_is_an_ordinary_diffrax_solver(t0, t1):
    term = diffrax.ODETerm(lambda t, y, _: 2 * t * y)
    solution = diffrax.diffeqsolve(term, cnf.RK4(), t0, t1, (t1 - t0) / 16, jnp.ones(()))
    assert_allclose(solution.ys[0], np.exp(t1**2 - t0**2), rtol=1e-5)


@pytest.mark.parametrize("steps", [cnf.FixedSteps(8), cnf.AdaptiveSteps(rtol=1e-9, atol=1e-9)])
def test_gradients_match_finite_differences(steps):
    with jax.enable_x64():
        field = curved_flow().transforms[0].field

        @jax.jit
        def loss(field, x):
            return cnf.CNFTransform(field, steps=steps).log_abs_det_jacobian(x, None).sum()

        inputs = field, jnp.asarray(X[:, :2])
        direction = perturbed(jax.tree.map(jnp.zeros_like, inputs), 1.0)
        ends = [
            loss(*jax.tree.map(lambda a, d, h=h: a + h * d, inputs, direction))
            for h in (1e-5, -1e-5)
        ]
        products = jax.tree.map(jnp.vdot, jax.grad(loss, (0, 1))(*inputs), direction)
        assert_allclose(sum(jax.tree.leaves(products)), (ends[0] - ends[1]) / 2e-5, rtol=1e-4)


@pytest.mark.parametrize("steps", [cnf.FixedSteps(8), cnf.AdaptiveSteps()])
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_hessian_is_the_negative_precision(steps, outer):
    hessian = jax.jit(outer(jax.grad(linear_flow(steps=steps).log_prob)))(jnp.ones(2))
    assert_allclose(hessian, -np.linalg.inv(linear_moments()[1]), atol=1e-3)


def test_a_closure_over_a_traced_value_gets_its_gradient():
    def end(rate):
        return cnf.CNFTransform(lambda t, x, _: rate * x)(jnp.ones(1))[0]

    assert_allclose(jax.jit(jax.vmap(jax.grad(end)))(jnp.array([0.0, 1.0])), [1, np.e], rtol=1e-4)


@pytest.mark.parametrize("steps", [cnf.FixedSteps(8), cnf.AdaptiveSteps(rtol=1e-3, atol=1e-3)])
def test_a_row_does_not_depend_on_its_batch(steps):
    flow = curved_flow(steps=steps)
    batch = flow.log_prob(np.array([[0.3, -0.2], [30.0, 40.0], [np.nan, 0.0]]))
    assert_allclose(batch[0], flow.log_prob(np.array([0.3, -0.2])), atol=3e-6)
    assert np.isfinite(batch[1]) and np.isnan(batch[2])


@pytest.mark.parametrize("steps", [cnf.FixedSteps(50), cnf.AdaptiveSteps()])
def test_a_failed_solve_is_nan(steps):
    """`dx/dt = x**2` leaves for infinity before `t = 1` from any start above 1."""
    y, log_det = cnf.CNFTransform(lambda t, x, _: x**2, steps=steps).solve(np.array([[0.5], [3.0]]))
    assert_allclose([y[0, 0], log_det[0]], [1, np.log(4)], rtol=1e-3)
    assert np.isnan(y[1]).all() and np.isnan(log_det[1])


def test_running_out_of_steps_is_nan():
    assert np.isnan(linear_flow(steps=cnf.AdaptiveSteps(max_steps=2)).log_prob(np.ones(2)))


def test_an_implicit_solver_takes_fixed_steps():
    flow = linear_flow(steps=cnf.FixedSteps(16, solver=diffrax.Kvaerno3()))
    assert_allclose(flow.log_prob(np.ones(2)), linear_log_prob(np.ones(2)), atol=1e-3)


def test_chunked_batches_match_the_closed_form():
    x, c = np.random.default_rng(0).standard_normal((2, 140_001, 2))
    assert_allclose(linear_flow().given(c).log_prob(x), linear_log_prob(x, c), rtol=1e-4)


def test_checkpoints_hold_gradient_memory_constant():
    def memory(n, adjoint):
        def loss(matrix, x):
            block = cnf.CNFTransform(Linear(matrix), steps=cnf.FixedSteps(n, adjoint=adjoint))
            return block(x).sum()

        compiled = jax.jit(jax.grad(loss)).lower(jnp.eye(2), jnp.ones((200, 2))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=4)
    assert memory(400, adjoint) < 1.2 * memory(20, adjoint) < memory(400, None) / 10


def test_the_default_field_starts_as_the_identity():
    y, log_det = cnf.CNFTransform(cnf.MLPField(3, key=KEY), steps=cnf.FixedSteps(1)).solve(X)
    assert_allclose(y, X, rtol=1e-6)
    assert not log_det.any()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cnf.FixedSteps(0), "at least 1"),
        (lambda: cnf.FixedSteps(2.5), "integer"),
        (lambda: cnf.FixedSteps(10**9), "limit"),
        (lambda: cnf.FixedSteps(2, solver=diffrax.Tsit5), "diffrax solver"),
        (lambda: cnf.AdaptiveSteps(solver=cnf.RK4()), "no error estimate"),
        (lambda: cnf.AdaptiveSteps(atol=-1), "positive"),
        (lambda: cnf.MLPField(0, key=KEY), "dim"),
        (lambda: cnf.CNFTransform(Linear(MATRIX), steps=8), "FixedSteps"),
        (lambda: cnf.CNFTransform(MATRIX), "callable"),
        (
            lambda: cnf.CNFTransform(lambda t, x, c: x.sum())(np.ones(2)),
            r"shape \(2,\), but got \(\)",
        ),
        (lambda: cnf.CNFTransform(FIELDS["mlp2"]())(X), "needs a condition"),
        (lambda: cnf.CNFTransform(FIELDS["mlp2"](), condition=X), r"\(\.\.\., 2\)"),
        (lambda: cnf.CNFTransform(FIELDS["mlp2"]())(CONDITION), r"\(\.\.\., 3\)"),
    ],
)
def test_bad_arguments_name_the_cause(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
