"""Measure solver error, and find the fewest fixed steps that meet a tolerance."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_cnf import _checks
from numpyro_cnf._distributions.bounds import DataBounds
from numpyro_cnf._distributions.distribution import CNFDistribution, require_flow
from numpyro_cnf._distributions.transform import CNFTransform, double_steps, map_blocks
from numpyro_cnf._ode.runge_kutta import RK38, tableau_of
from numpyro_cnf._ode.steps import AdaptiveSteps, FixedSteps, VariableSteps

TOLERANCE = 0.005
"""The default mean error of `log_prob`, in nats. The 99th percentile may be ten times this."""
MOST_STEPS = 2048
MOST_VALIDATION_STEPS = 320
"""A flow that needs more steps than this during training is too rough to keep."""
# A step count is chosen on one set of points and then used on others.
_MARGIN = 0.85


class SolverError(NamedTuple):
    """How far `log_prob` is from a converged solve, over draws from the distribution.

    Examples:
        >>> double = cnf.CNFTransform(lambda t, x, c: jnp.log(2.0) * x, steps=cnf.FixedSteps(4))
        >>> flow = cnf.CNFDistribution(dist.Normal(jnp.zeros(1), 1.0), double)
        >>> cnf.solver_error(jax.random.key(0), flow).mean < 0.001
        True
    """

    mean: float
    """The mean absolute error, in nats."""
    max: float
    """The largest absolute error, in nats."""
    round_trip: float
    """The largest distance, in any coordinate, from a draw to the image of its preimage,
    in standard deviations of that coordinate."""
    p99: float
    """The 99th percentile of the absolute error, in nats."""

    def __repr__(self) -> str:
        return f"SolverError({', '.join(f'{k}={v:.2g}' for k, v in self._asdict().items())})"


def solver_error(
    key: Array, distribution: CNFDistribution, *, num_samples: int = 2000
) -> SolverError:
    """Measure the error of `log_prob` against a converged solve, at the flow's own draws.

    The reference doubles its number of fourth-order steps until the result stops changing. A failed
    solve counts as an infinite error.

    Examples:
        >>> spin = cnf.CNFTransform(lambda t, x, c: jnp.sin(x[::-1]), steps=cnf.FixedSteps(8))
        >>> flow = cnf.CNFDistribution(dist.Normal(jnp.zeros(2), 1.0), spin)
        >>> cnf.solver_error(jax.random.key(0), flow).mean < 1e-3
        True
    """
    require_flow("distribution", distribution)
    shape = (_checks.count("num_samples", num_samples, least=2),)
    x = _sample(distribution, _checks.random_key(key), shape)
    reference = converged_log_prob(distribution, x, TOLERANCE / 20)
    return _summary(distribution, x, reference)


@jax.jit(static_argnums=2)
def _sample(distribution: CNFDistribution, key: Array, shape: tuple[int, ...]) -> Array:
    return distribution.sample(key, shape)


def log_prob_at(distribution: CNFDistribution, x: Array | np.ndarray) -> np.ndarray:
    """`log_prob` as a host array, with no warning for points outside the support."""
    return np.asarray(distribution.without_validation().log_prob(x), np.float64)


def converge(
    log_prob: Callable[[int], np.ndarray], precision: float, most: int, n: int = 10
) -> np.ndarray:
    """Double the steps until the mean error of `log_prob(steps)` is well under `precision`.

    Points that have not settled within `most` steps give NaN. The grids differ from those
    of training, so no weights are tuned to them.
    """
    previous = log_prob(n)
    while n < most:
        n *= 2
        current = log_prob(n)
        previous, change = current, _errors(previous, current)
        # Halving a fourth-order step leaves a fifteenth of the change; allow for less.
        solved = np.isfinite(current)
        if not solved.any() or change[solved].mean() <= 4 * precision:
            return current
    return np.where(change <= 10 * TOLERANCE, previous, np.nan)


def with_reference(distribution: CNFDistribution, n: int) -> CNFDistribution:
    """The flow with `n` fourth-order steps, whatever its own. All counts share compiled code."""
    return distribution.with_steps(VariableSteps(n, RK38()))


def converged_log_prob(
    distribution: CNFDistribution, x: Array, precision: float, most: int = MOST_STEPS
) -> np.ndarray:
    """`log_prob` from a converged solve."""
    return converge(lambda n: log_prob_at(with_reference(distribution, n), x), precision, most)


def _errors(log_prob: np.ndarray, reference: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        errors = np.where(log_prob == reference, 0, np.abs(log_prob - reference))
    return np.where(np.isnan(errors), np.inf, errors)


def _percentile(errors: np.ndarray, level: float = 0.99) -> float:
    return float(np.quantile(errors, level, method="higher"))


def _summary(distribution: CNFDistribution, x: Array, reference: np.ndarray) -> SolverError:
    errors = _errors(log_prob_at(distribution, x), reference)
    # Entries that a support fixes, such as a correlation matrix's diagonal, only round.
    spread = np.maximum(np.std(np.asarray(x), 0), 1e-6 * np.abs(x).max(0) + 1e-30)
    gap = np.abs(np.asarray(_round_trip_error(distribution, x))) / spread
    round_trip = np.where(np.isnan(gap), np.inf, gap).max()
    return SolverError(
        float(errors.mean()), float(errors.max()), float(round_trip), _percentile(errors)
    )


@jax.jit
def _round_trip_error(distribution: CNFDistribution, x: Array) -> Array:
    y = x
    for part in reversed(distribution.transforms):
        y = part.inv(y)
    for part in distribution.transforms:
        y = part(y)
    return part.difference(y, x) if isinstance(part, DataBounds) else y - x


def with_count(distribution: CNFDistribution, n: int, *, variable: bool = False) -> CNFDistribution:
    """Give each block `n` equal steps, keeping the solver of a block that has fixed steps."""

    def change(block: CNFTransform) -> CNFTransform:
        steps = block.steps if isinstance(block.steps, FixedSteps) else FixedSteps(n, solver=RK38())
        if variable and tableau_of(steps.solver) is not None:
            return block.with_steps(VariableSteps(n, steps.solver))
        return block.with_steps(dataclasses.replace(steps, n=n))

    return distribution.with_fields(transforms=map_blocks(change, distribution.transforms))


def doubled(distribution: CNFDistribution, extra: int = 0) -> CNFDistribution:
    """Give each block with fixed steps twice as many, and `extra` more."""
    return distribution.with_fields(transforms=double_steps(distribution.transforms, extra))


def calibrated(distribution: CNFDistribution, n: int) -> CNFDistribution:
    """`with_count`, for a count that was measured for these very weights."""
    blocks = with_count(distribution, n).transforms
    return distribution.with_fields(
        transforms=map_blocks(lambda b: b.with_fields(calibrated=True), blocks)
    )


def fewest(suffices: Callable[[int], bool], most: int = MOST_STEPS) -> int | None:
    """The least count up to `most` that `suffices`, by doubling and bisection."""
    low, high = 0, 1
    while not suffices(high):
        if high >= most:
            return None
        low, high = high, min(2 * high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def meets(
    log_prob: np.ndarray,
    reference: np.ndarray,
    tolerance: float = TOLERANCE,
    factor: float = 1,
    level: float = 0.99,
) -> bool:
    """Whether the mean error is within `factor` tolerances, and the `level` quantile within ten."""
    errors = _errors(log_prob, reference)[~np.isnan(reference)]
    if not errors.size:
        return False
    return max(errors.mean() / factor, _percentile(errors, level) / 10) <= _MARGIN * tolerance


def fewest_steps(
    distribution: CNFDistribution, points: list[Array], tolerance: float, tails: Array | None = None
) -> int | None:
    """The fewest steps per block that meet `tolerance` on each set of points.

    Ten times the tolerance holds for 99% of each set, and for the mean and 95% of `tails`.
    """
    sets = [(x, 1, 0.99) for x in points] + ([] if tails is None else [(tails, 10, 0.95)])
    references = [converged_log_prob(distribution, x, k * tolerance / 20) for x, k, _ in sets]

    def suffices(n: int) -> bool:
        candidate = with_count(distribution, n, variable=True)
        for (x, factor, level), reference in zip(sets, references, strict=True):
            if not meets(log_prob_at(candidate, x), reference, tolerance, factor, level):
                return False
        return True

    return fewest(suffices)


def required_steps(
    distribution: CNFDistribution, points: list[Array], tolerance: float, tails: Array | None = None
) -> int:
    """`fewest_steps`, or an error if no count meets the tolerance."""
    n = fewest_steps(distribution, points, tolerance, tails)
    if n is None:
        raise RuntimeError(
            f"The flow does not reach a tolerance of {tolerance:g} nats with {MOST_STEPS} steps. "
            "Use a larger `tolerance`, a smooth field, or float64 (`numpyro.enable_x64()`)."
        )
    return n


def calibrate(
    key: Array,
    distribution: CNFDistribution,
    shape: tuple[int, ...],
    data: Array,
    tails: Array,
    tolerance: float,
) -> tuple[int, SolverError]:
    """The step count for `data`, `tails` and draws of `shape`, and the error that it leaves."""
    draws = _sample(with_reference(distribution, 64), key, shape)
    n = required_steps(distribution, [draws, data], tolerance, tails)
    measured = with_count(distribution, n, variable=True)
    x = _sample(measured, jax.random.fold_in(key, 1), shape)
    error = _summary(measured, x, converged_log_prob(distribution, x, tolerance / 20))
    return n, error


def error_controlled(distribution: CNFDistribution) -> CNFDistribution:
    """Switch every block with fixed steps to adaptive ones, keeping its adjoint."""

    def change(block: CNFTransform) -> CNFTransform:
        if not isinstance(block.steps, FixedSteps):
            return block
        return block.with_steps(AdaptiveSteps(adjoint=block.steps.adjoint))

    return distribution.with_fields(transforms=map_blocks(change, distribution.transforms))
