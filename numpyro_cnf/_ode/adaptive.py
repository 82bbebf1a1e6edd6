"""Explicit steps that each point chooses for itself, with all the points in one state.

A mapped `diffeqsolve` would choose the same way. It takes longer to compile, its
gradient holds a copy of every weight for every point, and it rules out forward mode.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from numpyro_cnf._ode.runge_kutta import Staged
from numpyro_cnf._ode.steps import AdaptiveSteps
from numpyro_cnf._ode.system import State, System

# A flow that barely moves shows no error, yet its derivatives still need resolving.
LONGEST_STEP = 0.34
_SHORTEST_STEP = 1e-7


def controller_of(steps: AdaptiveSteps) -> diffrax.PIDController:
    """The step control of one point."""
    return diffrax.PIDController(
        steps.rtol,
        steps.atol,
        norm=_error_norm,
        dtmin=_SHORTEST_STEP,
        dtmax=LONGEST_STEP,
        force_dtmin=False,
    )


def _error_norm(error: Any) -> Array:
    # Each array counts alike, so the log-determinant is not diluted by many coordinates.
    leaves = jax.tree.leaves(jax.lax.stop_gradient(error))
    return jnp.sqrt(sum(jnp.mean(leaf**2) for leaf in leaves if leaf.size))


class _Progress(NamedTuple):
    attempts: Any
    start: Array
    end: Array
    """The end of each point's next attempt. It equals `start` once the point is done or lost."""
    state: State
    accepted: Array
    grid: Array
    """Where each accepted step ended, and 1 in the unused entries."""


@eqx.filter_custom_jvp
def adaptive_steps(problem: tuple[System, State], steps: AdaptiveSteps) -> tuple:
    """The end point, the integrated divergence, whether the solve succeeded, and its grid."""
    system, state = problem
    solver, controller = Staged.of(steps.solver, error=True), controller_of(steps)
    term: Any = diffrax.ODETerm(lambda *_: None)
    order: Any = steps.solver.error_order(term)
    # With its default coefficients the controller does not use its memory of earlier steps.
    _, memory = controller.init(term, 0, 1, state, LONGEST_STEP, None, solver.func, order)

    def judge(start: Array, end: Array, old: State, new: State, error: Any) -> tuple:
        error = jax.tree.map(lambda e: jnp.where(jnp.isnan(e), jnp.inf, e), error)
        keep, next_start, next_end, _, _, result = controller.adapt_step_size(
            start, end, old, new, None, error, order, memory
        )
        moving = end > start
        carries_on = moving & (result == diffrax.RESULTS.successful)
        next_end = jnp.where(carries_on, jnp.minimum(next_end, 1), next_start)
        return keep & moving, next_start, next_end

    def attempt(now: _Progress) -> _Progress:
        new, error = system.step(solver, now.state, now.start, now.end)
        judge_all = jax.vmap(judge, -1) if now.start.ndim else judge
        keep, start, end = judge_all(now.start, now.end, now.state, new, error)
        state = jax.tree.map(functools.partial(jnp.where, keep), new, now.state)
        grid = jnp.put_along_axis(now.grid, now.accepted[None], start[None], 0, inplace=False)
        return _Progress(now.attempts + 1, start, end, state, now.accepted + keep, grid)

    def is_unfinished(now: _Progress) -> Array:
        return (now.attempts < steps.max_steps) & (now.end > now.start).any()

    zero = jnp.zeros_like(state[1])
    grid = jnp.ones((steps.max_steps, *zero.shape), zero.dtype)
    first = _Progress(0, zero, zero + LONGEST_STEP, state, zero.astype(jnp.int32), grid)
    last = jax.lax.while_loop(is_unfinished, attempt, first)
    return *last.state, last.start == 1, last.grid


@adaptive_steps.def_jvp
def _adaptive_steps_jvp(primals: tuple, tangents: tuple) -> tuple:
    """Differentiate a replay of the accepted steps.

    The replay's own result goes unused, so its forward passes skip the divergence.
    """
    problem, steps = primals
    *_, succeeded, grid = result = adaptive_steps(problem, steps)
    ends = jnp.where(succeeded, jax.lax.stop_gradient(grid), 0)
    _, tangent = eqx.filter_jvp(
        lambda problem: _replay(problem[0], problem[1], ends, steps), (problem,), tangents[:1]
    )
    return result, (*tangent, None, None)


def _replay(system: System, state: State, ends: Array, steps: AdaptiveSteps) -> State:
    solver = Staged.of(steps.solver)
    starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
    needed = _largest(jnp.sum(ends > starts, 0))
    # Two nested loops skip the unused steps, and store states, in square-root time and memory.
    side = math.isqrt(len(ends) - 1) + 1

    def loop(body: Callable, state: State, first: Any, stride: int) -> State:
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def guarded(state: State, i: Array) -> tuple[State, None]:
            return jax.lax.cond(i < needed, body, lambda state, _: state, state, i), None

        return jax.lax.scan(guarded, state, first + stride * jnp.arange(side))[0]

    def one(state: State, i: Array) -> State:
        return system.step(solver, state, starts[i], ends[i])[0]

    return loop(lambda state, first: loop(one, state, first, 1), state, 0, side)


@jax.custom_batching.custom_vmap
def _largest(counts: Array) -> Array:
    """The maximum, across enclosing `vmap`s too, so that a `cond` on it stays a branch."""
    return jnp.max(counts)


_largest.def_vmap(lambda size, batched, counts: (_largest(counts), False))
