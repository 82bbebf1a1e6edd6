"""Step policies: how a flow's ODE is integrated."""

from typing import Any, final

import diffrax
import equinox as eqx
import jax
import numpy as np

from numpyro_cnf import _checks
from numpyro_cnf._ode.runge_kutta import RK4

MAX_STEPS = 65_536


@final
class FixedSteps(eqx.Module):
    """Integrate with `n` equal steps: the fastest policy, but one with no error control.

    Never train through it with a loss of your own: the optimiser learns to exploit the
    solver's error. `fit` and `trainable` guard against that.

    Args:
        n: The number of steps.
        solver: Any diffrax solver.
        adjoint: A diffrax adjoint. The default has derivatives of every order and mode,
            and its memory grows with `n`.

    Examples:
        >>> cnf.FixedSteps(10, solver=diffrax.Tsit5())
        FixedSteps(10, solver=Tsit5)
    """

    n: int = eqx.field(static=True)
    solver: diffrax.AbstractSolver = eqx.field(static=True)
    adjoint: diffrax.AbstractAdjoint | None = eqx.field(static=True)

    def __init__(
        self,
        n: int,
        *,
        solver: diffrax.AbstractSolver = RK4(),
        adjoint: diffrax.AbstractAdjoint | None = None,
    ):
        _check_parts(solver, adjoint)
        self.n, self.solver, self.adjoint = _checks.count("n", n, most=MAX_STEPS), solver, adjoint

    def __repr__(self) -> str:
        return f"FixedSteps({self.n}, solver={type(self.solver).__name__})"


@final
class AdaptiveSteps(eqx.Module):
    """Choose the steps for each point separately, to meet a tolerance.

    The error norm covers the point and its log-determinant. A point that needs more than
    `max_steps` steps gives NaN.

    Args:
        rtol: The relative tolerance of each step.
        atol: The absolute tolerance of each step.
        solver: Any diffrax solver with an error estimate.
        max_steps: The most steps, accepted or not, for one point.
        adjoint: A diffrax adjoint. The default has derivatives of every order and mode.

    Examples:
        >>> cnf.AdaptiveSteps(rtol=1e-6, atol=1e-6)
        AdaptiveSteps(rtol=1e-06, atol=1e-06, solver=Tsit5)
    """

    rtol: float = eqx.field(static=True)
    atol: float = eqx.field(static=True)
    solver: diffrax.AbstractSolver = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    adjoint: diffrax.AbstractAdjoint | None = eqx.field(static=True)

    def __init__(
        self,
        *,
        rtol: float = 1e-5,
        atol: float = 1e-5,
        solver: diffrax.AbstractSolver = diffrax.Tsit5(),
        max_steps: int = 400,
        adjoint: diffrax.AbstractAdjoint | None = None,
    ):
        _check_parts(solver, adjoint)
        if not isinstance(solver, diffrax.AbstractAdaptiveSolver):
            raise ValueError(
                f"{type(solver).__name__} has no error estimate, so it cannot choose its steps. "
                "Use `diffrax.Tsit5()`, or use this solver in `FixedSteps`."
            )
        self.rtol = 0.0 if rtol == 0 else _checks.positive("rtol", rtol)
        self.atol = _checks.positive("atol", atol)
        self.max_steps = _checks.count("max_steps", max_steps, most=MAX_STEPS)
        self.solver, self.adjoint = solver, adjoint

    def __repr__(self) -> str:
        solver = type(self.solver).__name__
        return f"AdaptiveSteps(rtol={self.rtol:g}, atol={self.atol:g}, solver={solver})"


@final
class VariableSteps(eqx.Module):
    """Equal explicit steps whose count is an array, so that trying many counts compiles once.

    It has no reverse-mode derivative.
    """

    n: Any = eqx.field(converter=lambda n: n if isinstance(n, jax.Array) else np.asarray(n))
    solver: diffrax.AbstractSolver = eqx.field(static=True, default=RK4())


@final
class UnevenSteps(eqx.Module):
    """Explicit steps between given `edges`, which rise from 0 to 1."""

    edges: jax.Array
    solver: diffrax.AbstractSolver = eqx.field(static=True, default=RK4())


Steps = FixedSteps | AdaptiveSteps | VariableSteps | UnevenSteps


def _check_parts(solver: Any, adjoint: Any) -> None:
    if not isinstance(solver, diffrax.AbstractSolver):
        raise TypeError(
            f"`solver` must be a diffrax solver, such as `diffrax.Tsit5()`, but got {solver!r}."
        )
    if adjoint is not None and not isinstance(adjoint, diffrax.AbstractAdjoint):
        raise TypeError(
            "`adjoint` must be a diffrax adjoint, such as "
            f"`diffrax.RecursiveCheckpointAdjoint()`, but got {adjoint!r}."
        )
