"""The marginal density of the globals over a series, by Laplace's method with a banded Hessian.

Coordinates that lie further apart than the band do not interact, so a few gradients give the whole
Hessian (Curtis, Powell and Reid 1974). They are differenced over a good part of a standard
deviation, which needs no second derivative and survives float32.
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.linalg import lapack

from numpyro_cnf._model.split import Split
from numpyro_cnf._model.target import Rows, Target, Values, measure_change
from numpyro_cnf._structure.bands import Band, by_step, in_line
from numpyro_cnf._structure.marginal import Fits, Marginal
from numpyro_cnf._structure.mixtures import resolution

MOST_BANDWIDTH = 64


@dataclasses.dataclass(frozen=True)
class _Settings:
    probes: int = 63
    difference: float = 0.5
    """The step of a difference, in deviations of a coordinate given all others."""
    tolerance: float = 1e-4
    most_steps: int = 60
    typical_steps: int = 5
    cells: int = 2**21


_SETTINGS = _Settings()


def diagonals_of(rng: np.random.Generator, target: Target, split: Split) -> np.ndarray:
    """The distances at which the gradient feels a move, in order. A mistake only costs time."""
    length, count = split.width * split.num_groups, _SETTINGS.probes
    lines = np.tile(rng.uniform(-1, 1, length), (count + 1, 1))
    moved = np.r_[0, length - 1, rng.integers(length, size=count - 2)]
    lines[1 + np.arange(count), moved] += 0.5
    x = split.join(rng.uniform(-0.5, 0.5, split.num_globals), by_step(lines, split.width))
    values, gradients = target.evaluate(x)
    gradients = in_line(split.separate(gradients)[1])
    has_changed = measure_change(gradients[0], gradients[1:]) > 1
    distances = np.abs(np.arange(length) - moved[:, None]) * has_changed
    first, second = np.unique(distances[::2]), np.unique(distances[1::2])
    if not np.isfinite(values).all():
        return np.arange(length)
    # A grid fills a few diagonals. If the probes disagree, they may have missed some.
    return first if np.array_equal(first, second) else np.arange(distances.max() + 1)


class _Expansion(NamedTuple):
    values: Values
    in_globals: Rows
    in_locals: Rows
    bands: np.ndarray
    """The negative Hessians, in LAPACK's lower form."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Series(Marginal):
    """Fits climb by Newton's method. One that does not arrive gets `False` from `arrived`."""

    diagonals: np.ndarray
    """Those of the Hessian that are not zero, from the main one outwards."""

    @property
    def bandwidth(self) -> int:
        """The greatest distance between coordinates that interact."""
        return int(self.diagonals[-1])

    @functools.cached_property
    def _colours(self) -> int:
        """Coordinates this far apart can move together, since no gradient feels two of them."""
        felt = np.union1d(self.diagonals, -self.diagonals)
        return next(n for n in itertools.count(len(felt)) if len(set(felt % n)) == len(felt))

    @property
    def cost(self) -> float:
        gradients = (2 * self._colours + 1) * (self.target.cost + 10 * self.target.dim)
        factor = self.target.dim * (60 + self.bandwidth**2 / 4)
        return (_SETTINGS.typical_steps + self.dim) * (gradients + factor)

    def fit(self, theta: Rows, tables: np.ndarray) -> Fits:
        size = max(1, _SETTINGS.cells // ((2 * self._colours + self.bandwidth) * self.target.dim))
        cuts = range(size, len(theta), size)
        parts = map(self._fit, np.split(theta, cuts), np.split(tables, cuts))
        return Fits(*map(np.concatenate, zip(*parts, strict=True)))

    def _fit(self, theta: Rows, tables: np.ndarray) -> Fits:
        width = self.conditional.split.width
        u, steps, here, factors, _ = self.climb(theta, tables)
        log_dets = np.log(factors[:, 0]).sum(1)
        values = here.values - log_dets + u.shape[1] * np.log(2 * np.pi) / 2
        gradients = here.in_globals.copy()
        for j in range(self.dim):
            gradients[:, j] -= self._log_det_slopes(theta, u, steps, here, factors, j)
        tables = np.stack([Band.table(*row, width) for row in zip(u, factors, strict=True)])
        is_sound = np.isfinite(values) & (resolution(u, 1 / factors[:, 0]).min(1) > 1)
        return Fits(tables, np.where(is_sound, values, -np.inf), gradients)

    def climb(self, theta: Rows, tables: np.ndarray) -> tuple:
        """The optima, the differences' steps, the expansions, their factors, and which arrived."""
        width = self.conditional.split.width
        u, log_scales = (
            in_line(tables[:, 0, :width]).copy(),
            in_line(tables[:, 0, width : 2 * width]),
        )
        steps = _SETTINGS.difference * np.exp(np.clip(log_scales, -30, 30))
        here, rates = self._expansion(theta, u, steps), np.ones(len(u))
        factors = _factors(here.bands, steps)
        active, arrived = np.flatnonzero(np.isfinite(here.values)), np.zeros(len(u), bool)
        for _ in range(_SETTINGS.most_steps):
            if not len(active):
                break
            moves = rates[active, None] * _solved(factors[active], here.in_locals[active])
            gains = np.sum(moves * here.in_locals[active], 1) / 2
            wanted = _SETTINGS.difference / np.sqrt(np.abs(here.bands[active, 0]))
            wanted = np.fmin(wanted, 10 * steps[active])
            trial = self._expansion(theta[active], u[active] + moves, wanted)
            before = here.values[active]
            accepted = trial.values >= before - 1e-6 * (np.abs(before) + u.shape[1])
            rows = active[accepted]
            u[rows], steps[rows] = u[rows] + moves[accepted], wanted[accepted]
            for old, new in zip(here, trial, strict=True):
                old[rows] = new[accepted]
            factors[rows] = _factors(here.bands[rows], steps[rows])
            # Newton's method squares the error, so the step just taken was the last one needed.
            arrived[active] = accepted & (rates[active] == 1) & (gains**2 < _SETTINGS.tolerance)
            rates[active] = np.where(accepted, np.minimum(4 * rates[active], 1), rates[active] / 4)
            active = active[~arrived[active] & (rates[active] > 1e-8)]
        return u, steps, here, factors, arrived

    def _log_det_slopes(
        self, theta: Rows, u: Rows, steps: Rows, here: _Expansion, factors: np.ndarray, j: int
    ) -> Values:
        """The change in the Gaussian's log height as global `j` moves, and the optimum with it."""
        unit, size = np.eye(self.dim)[j], 1e-3 * (1 + np.abs(theta[:, j]))
        pushed = self._gradients(theta + size[:, None] * unit, u)[1]
        curvature = np.abs(pushed - here.in_globals)[:, j] / size
        size = np.fmin(10 * size, 0.2 / np.sqrt(curvature))
        moved = theta + size[:, None] * unit
        u = u + _solved(factors, self._gradients(moved, u)[2] - here.in_locals)
        others = _factors(self._expansion(moved, u, steps).bands, steps)
        return np.log(others[:, 0] / factors[:, 0]).sum(1) / size

    def _gradients(self, theta: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, ...]:
        split = self.conditional.split
        x = split.join(theta, by_step(u, split.width))
        values, gradients = self.target.evaluate(x.reshape(-1, x.shape[-1]))
        self.tick(len(values))
        in_globals, in_locals = split.separate(gradients.reshape(x.shape))
        return values.reshape(x.shape[:-1]), in_globals, in_line(in_locals)

    def _expansion(self, theta: Rows, u: Rows, steps: Rows) -> _Expansion:
        colours, length = self._colours, u.shape[1]
        # The steps are those that the model's floats can take.
        index, dtype = np.arange(length), jnp.result_type(float)
        u = u.astype(dtype).astype(float)
        steps = (np.abs(u) + steps).astype(dtype) - np.abs(u)
        masks = (index % colours == np.arange(colours)[:, None]).astype(float)
        points = u[:, None] + steps[:, None] * np.r_[0 * masks[:1], masks, -masks]
        values, in_globals, in_locals = self._gradients(theta[:, None], points)
        changes = (in_locals[:, 1 + colours :] - in_locals[:, 1 : 1 + colours]) / 2
        bands = np.zeros((len(u), self.bandwidth + 1, length))
        for offset in self.diagonals:
            first, second = index[: length - offset], index[offset:]
            for moved, felt in ((first, second), (second, first)):
                bands[:, offset, first] += changes[:, moved % colours, felt] / steps[:, moved] / 2
        return _Expansion(values[:, 0], in_globals[:, 0], in_locals[:, 0], bands)


def _factors(bands: np.ndarray, steps: Rows) -> np.ndarray:
    """Cholesky factors, with as much added to each diagonal as makes it positive definite."""
    factors = np.full_like(bands, np.nan)
    for factor, band, step in zip(factors, bands, steps, strict=True):
        for damping in (0, *10.0 ** np.arange(-6, 8)):
            result, failed = lapack.dpbtrf(np.r_[band[:1] + damping / step**2, band[1:]], lower=1)
            if not failed:
                factor[:] = result
                break
    return factors


def _solved(factors: np.ndarray, rows: Rows) -> Rows:
    pairs = zip(factors, rows, strict=True)
    return np.stack([lapack.dpbtrs(factor, row, lower=1)[0] for factor, row in pairs])
