"""L-BFGS from many starts at once, on the host.

Each iteration makes one call of a batched function, whether a start is moving or
backtracking. The search therefore compiles nothing beyond the model's own gradient.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from numpyro_cnf._model.target import Rows, Values

Evaluate = Callable[[Rows], tuple[Values, Rows]]
"""Rows to their values, which are `-inf` on failure, and their gradients."""


class Density(Protocol):
    """What a search needs of a log density. `Target` explains the members."""

    @property
    def dim(self) -> int: ...

    @property
    def cost(self) -> float: ...

    @property
    def has_gradient(self) -> bool: ...

    def evaluate(self, x: Rows) -> tuple[Values, Rows]: ...

    def lacks_gradient(self, x: Rows) -> np.ndarray: ...

    def rounding(self, x: Rows) -> Values: ...


_MEMORY = 8
# A start has arrived once this many steps in a row promise less than the tolerance.
_STALLS = 4


class Optima(NamedTuple):
    """Where each start ended."""

    x: Rows
    values: Values
    converged: np.ndarray


def ascend(evaluate: Evaluate, x: Rows, max_steps: int, tolerance: float = 1e-5) -> Optima:
    """Climb from each row of `x`. The first step has unit length."""
    x = x.copy()
    value, gradient = evaluate(x)
    result = Optima(x.copy(), value.copy(), np.zeros(len(x), bool))
    moves, changes = np.zeros((2, _MEMORY, *x.shape))
    scale = 1 / np.maximum(np.linalg.norm(gradient, axis=1), 1e-12)
    step: np.ndarray = np.ones(len(x))
    stalls = np.where(np.isfinite(value), 0, _STALLS)
    rows: np.ndarray = np.arange(len(x))
    for i in range(max_steps):
        if not (active := stalls < _STALLS).all():
            result.converged[rows[~active]] = True
            rows, x, value, gradient, scale, step, stalls = (
                a[active] for a in (rows, x, value, gradient, scale, step, stalls)
            )
            moves, changes = moves[:, active], changes[:, active]
        if not len(rows):
            break
        move = step[:, None] * _direction(gradient, moves, changes, scale, i)
        new_value, new_gradient = evaluate(x + move)
        expected, change = _dot(move, gradient), gradient - new_gradient
        # The allowance lets a start cross a plateau that float32 cannot resolve.
        accepted = new_value >= value + 1e-4 * expected - 2e-7 * np.abs(value)
        curvature = _dot(move, change)
        learned = accepted & (curvature > 0)
        moves[i % _MEMORY, learned], changes[i % _MEMORY, learned] = move[learned], change[learned]
        scale[learned] = curvature[learned] / _dot(change, change)[learned]
        x[accepted], value[accepted] = (x + move)[accepted], new_value[accepted]
        gradient[accepted] = new_gradient[accepted]
        step = np.where(learned, 1, np.where(accepted, np.minimum(4 * step, 1e12), step / 4))
        stalls = np.where(expected > tolerance, 0, stalls + 1)
        result.x[rows], result.values[rows] = x, value
    return result


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", a, b)


def _direction(
    gradient: Rows, moves: np.ndarray, changes: np.ndarray, scale: Values, iteration: int
) -> Rows:
    """The two-loop recursion (Nocedal 1980). Empty slots of the memory have no effect."""
    curvature = _dot(moves, changes)
    inverse = np.divide(1, curvature, out=np.zeros_like(curvature), where=curvature > 0)
    direction, shares = gradient.copy(), np.zeros_like(curvature)
    slots = [i % _MEMORY for i in range(max(0, iteration - _MEMORY), iteration)]
    for i in reversed(slots):
        shares[i] = inverse[i] * _dot(moves[i], direction)
        direction -= shares[i, :, None] * changes[i]
    direction *= scale[:, None]
    for i in slots:
        direction += (shares[i] - inverse[i] * _dot(changes[i], direction))[:, None] * moves[i]
    return direction
