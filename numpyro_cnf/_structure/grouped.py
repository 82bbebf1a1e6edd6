"""The marginal density of the globals over independent groups: approximate, and unbiased."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_cnf._device import power_of_two, widening
from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._model.groups import Groups, NotSeparable
from numpyro_cnf._model.target import Rows, Values, in_blocks, on_device
from numpyro_cnf._stats.lattice import SIZES
from numpyro_cnf._structure.averages import Averages, Rule, average
from numpyro_cnf._structure.conditional import Conditional
from numpyro_cnf._structure.marginal import Fits, Marginal
from numpyro_cnf._structure.mixtures import Table
from numpyro_cnf._structure.settle import Settled, settle, sigma_points


@dataclasses.dataclass(frozen=True)
class _Settings:
    tolerance: float = 1e-4
    """The nats that a fit may leave in all. The gradient's error goes with the root of this."""
    mixture_tolerance: float = 2e-5
    """The same for each group, with several components. Those that overlap settle slowly."""
    lattice_tolerance: float = 2e-3
    """The same for each group, before a lattice with heavy tails, which needs only a rough fit."""
    step_overhead: float = 5000.0
    """The nanoseconds of one step, beside its arithmetic."""
    call: float = 8e6
    """The nanoseconds that one call from the host should last."""
    shapes: tuple[tuple[float, float], ...] = ((1.6, 1.2), (1.3, 2.0), (1.1, 4.0))
    """The scales and tails to try. A trial may miss a far tail, so the heaviest that suffices is
    taken. Lighter ones suit groups with more coordinates."""
    gaussian: tuple[float, float] = (1.0, 1000.0)
    """A shape with no tails, which is exact for Gaussian locals and is kept for them."""
    variance: tuple[float, float] = (0.01, 0.15)
    """The variance of the log estimate to aim for: while a lattice is cheap, and beyond."""
    cheap: float = 1e5
    """The nanoseconds of such a lattice."""
    pilot: int = 2**15
    """The groups, over all its values of the globals, on which a rule is tried."""


_SETTINGS = _Settings()


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Grouped(Marginal):
    """`evaluate` gives the ELBO of the groups' Gaussians, and `estimates` the density itself."""

    groups: Groups
    typical_steps: int = 4
    """Those of one fit near the posterior."""
    must_separate: bool = True
    """Whether an estimate raises `NotSeparable`. Far from the posterior, rounding can cause it."""

    def measured(self, theta: Rows) -> "Grouped":
        """The same marginal, whose costs are those of fits at `theta`."""
        before = self.target.tally.count
        self.evaluate(theta)
        ratio = (self.target.tally.count - before) / len(theta) / self.typical_evaluations
        return dataclasses.replace(self, typical_steps=math.ceil(ratio * self.typical_steps))

    @property
    def typical_evaluations(self) -> int:
        """Those of the model in one fit."""
        points = len(sigma_points(self.groups.split.width)[0]) * self.conditional.num_components
        return self.typical_steps * points

    @property
    def point_cost(self) -> float:
        """The nanoseconds of one point of a lattice. It needs no gradient."""
        return self.groups.cost / 3 + _SETTINGS.step_overhead / 5 + self._algebra

    @property
    def _algebra(self) -> float:
        return self.target.dim * (2 + self.groups.split.width * self.conditional.num_components)

    @property
    def cost(self) -> float:
        arithmetic = self.typical_evaluations * (self.groups.cost / 2 + self._algebra)
        return arithmetic + self.typical_steps * _SETTINGS.step_overhead

    def fit(self, theta: Rows, tables: np.ndarray) -> Fits:
        tables, rest, gradients, _ = self._settled(theta, tables, _tolerance(tables))
        return Fits(tables, _total(tables[:, 0, -1], rest), gradients.astype(float))

    def _settled(self, theta: Rows, tables: np.ndarray, tolerance: float) -> Settled:
        settled = self._in_blocks(
            _settle_rows, (theta, tables, np.arange(len(theta))), np.float32(tolerance)
        )
        self._spend(int(settled.evaluations.sum()))
        return settled

    def estimates(self, theta: Rows, seeds: np.ndarray, rule: Rule) -> Iterator[Averages]:
        """The lattices of each row, in parts. A row and its seed always give the same weights.

        `seeds` has a last axis of three: two numbers shift the lattices, and one picks the points.
        """
        for rows in self.parts(len(theta)):
            tables = self.conditional.table(theta[rows])
            rough = _SETTINGS.lattice_tolerance * tables.shape[-1]
            tolerance = _tolerance(tables) if rule[1:] == _SETTINGS.gaussian else rough
            tables = self._settled(theta[rows], tables, tolerance).table
            yield self._averages(theta[rows], tables, seeds[rows], rule)

    def _averages(self, theta: Rows, tables: np.ndarray, seeds: np.ndarray, rule: Rule) -> Averages:
        arrays = rule.arrays(self.groups.split.width)
        averages = self._in_blocks(_average_rows, (theta, tables, seeds), *arrays)
        self._spend(len(theta) * (rule.size * tables.shape[1] + 1))
        if self.must_separate and not averages.separable.all():
            raise NotSeparable
        return averages

    def log_estimates(self, theta: Rows, seeds: np.ndarray, rule: Rule) -> Values:
        """The logs of unbiased estimates of the density."""
        parts = self.estimates(theta, seeds, rule)
        return np.concatenate([_total(part.log_means, part.rest) for part in parts])

    def verify(self, rng: np.random.Generator, theta: np.ndarray) -> None:
        """Raise `NotSeparable` if the groups depend on each other around their fits."""
        self.log_estimates(theta[None], new_seeds(rng, 1), Rule(SIZES[0], *_SETTINGS.shapes[0]))

    def best_rule(self, rng: np.random.Generator, gaussian: Whitening) -> tuple[Rule, np.ndarray]:
        """The smallest lattice that is precise under `gaussian`, and each group's variance."""
        count = int(np.clip(_SETTINGS.pilot // self.groups.split.num_groups, 8, 256))
        theta = gaussian(rng.standard_normal((count, self.dim)))
        tables = np.concatenate([fits.tables for fits in self.fits(theta)])

        def variances(rule: Rule) -> np.ndarray:
            first, second = (
                self._averages(theta, tables, new_seeds(rng, len(theta)), rule).log_means
                for _ in range(2)
            )
            # The means' difference over their sum is bounded, even if one of them is zero.
            return 2 * np.mean(np.nan_to_num(np.tanh((first - second) / 2)) ** 2, 0, float)

        rule, shapes = Rule(SIZES[0], *_SETTINGS.gaussian), list(_SETTINGS.shapes)
        if (each := variances(rule)).sum() < _SETTINGS.variance[0] / 10:
            return rule, each
        for size in SIZES:
            is_cheap = size * self.conditional.num_components * self.point_cost < _SETTINGS.cheap
            trials = {}
            for shape in shapes:
                trials[shape] = each = variances(rule := Rule(size, *shape))
                if each.sum() <= _SETTINGS.variance[not is_cheap] / 2 ** _SETTINGS.shapes.index(
                    shape
                ):
                    return rule, each
            best = min(shapes, key=lambda shape: trials[shape].sum())
            shapes = [shape for shape in shapes if trials[shape].sum() < 10 * trials[best].sum()]
        return Rule(size, *best), trials[best]

    def rechecked(
        self, rng: np.random.Generator, theta: Rows, seeds: np.ndarray, rule: Rule
    ) -> np.ndarray:
        """By how much each group's log estimate falls at most, when these rows get new seeds."""
        first, second = (
            np.concatenate([part.log_means for part in self.estimates(theta, s, rule)])
            for s in (seeds, new_seeds(rng, len(theta)))
        )
        return np.nan_to_num(first - second, posinf=0).max(0).clip(0)

    def _in_blocks(self, function: Callable, rows: tuple, *shared: Any) -> Any:
        # The measured cost would change the size, and compile `function` again.
        cost = self.cost / self.typical_steps * Grouped.typical_steps
        size = power_of_two(_SETTINGS.call / cost, 1, 32)
        size *= widening(size * self.conditional.coefficients[0, 0].size, 256 // size)
        return in_blocks(lambda *block: function(self.groups, block, *shared), rows, size)

    def _spend(self, count: int) -> None:
        self.target.tally.count += count
        self.tick(count)

    def tilted(self, tilt: Conditional, theta: Rows) -> tuple[Values, Rows]:
        """`evaluate`, with the regression `tilt` added."""
        (values, gradients), placed = self.evaluate(theta), on_device(tilt)
        extra, slopes = in_blocks(lambda rows: _tilts(placed, rows), [theta], 256)
        return values + extra, gradients + slopes


def enlarged(rule: Rule) -> Rule | None:
    """A rule with several times the points and the heaviest tails, if there is one."""
    sizes = SIZES[SIZES.index(rule.size) + 1 :]
    return Rule(sizes[min(2, len(sizes) - 1)], *_SETTINGS.shapes[0]) if sizes else None


def new_seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    """Seeds for `Grouped.estimates`."""
    return rng.integers(2**32, size=(count, 3), dtype=np.uint32)


def _tolerance(table: Table) -> float:
    count, _, groups = table.shape[-3:]
    return _SETTINGS.tolerance if count == 1 else _SETTINGS.mixture_tolerance * groups


def _total(levels: np.ndarray, rest: np.ndarray) -> Values:
    with np.errstate(invalid="ignore"):
        total = levels.sum(-1, float) + rest
    return np.where(np.isfinite(total), total, -np.inf)


@jax.jit
def _settle_rows(groups: Groups, rows: tuple, tolerance: Array) -> Settled:
    def one(row: tuple) -> Settled:
        theta, table, is_new = row
        blank = Settled(table, jnp.zeros(()), theta, jnp.zeros((), int))
        return jax.lax.cond(is_new, lambda: settle(groups, theta, table, tolerance), lambda: blank)

    # The rows that only fill a block repeat its last number.
    return jax.lax.map(one, (*rows[:2], jnp.diff(rows[2], prepend=-1) > 0))


@jax.jit
def _average_rows(groups: Groups, rows: tuple, step: Array, rule: Rule) -> Averages:
    return jax.vmap(functools.partial(average, groups, step=step, rule=rule))(*rows)


@jax.jit
def _tilts(tilt: Conditional, theta: Array) -> tuple[Array, Array]:
    return jax.vmap(jax.value_and_grad(lambda theta: tilt.table(theta).sum()))(theta)
