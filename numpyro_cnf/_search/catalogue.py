"""The list of a posterior's modes: which optima belong together, and how many may be missing."""

import dataclasses
from collections.abc import Callable

import numpy as np

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._search.ascent import Evaluate, Optima
from numpyro_cnf._search.defects import is_raised_by_rounding
from numpyro_cnf._search.gaussian import (
    DENSE_LIMIT,
    LARGE,
    Care,
    Gaussian,
    between,
    elbo,
    fit_gaussian,
)


@dataclasses.dataclass(frozen=True)
class _Settings:
    negligible: float = 9.0
    """A mode whose ELBO is this far below the best holds about a ten-thousandth of the mass."""
    reach: float = 8.0
    """A flow grows from one Gaussian to another within this KL divergence: four deviations."""
    valley: float = 0.2
    """It does so poorly across a dip of this many nats."""
    surplus: float = 3.0
    """A peak that stands this many nats above a Gaussian is not part of it."""
    slack: float = 0.1
    """What `negligible` and `reach` gain per coordinate, as a Gaussian's misfit adds up. So does
    `surplus` beyond `LARGE` coordinates."""
    lighter: float = 1.5
    """The neck of a funnel has an ELBO at least this far below that of its bulk."""
    straddling: float = 4.0
    """A plain fit this far below the best, which few ascents reach, lies across other modes."""
    widening: float = 4.0
    """The log of how much wider than the best a costly density's mode may be, per coordinate."""
    most_modes: int = 128
    """Every draw is compared with every mode, so beyond this tempering is cheaper."""
    most_cells: int = 2**24
    """The numbers in all the modes' covariances."""


_SETTINGS = _Settings()


@dataclasses.dataclass(eq=False)
class _Entry:
    gaussian: Gaussian
    hits: int
    """The ascents that led to it."""
    plain: bool
    """Whether a fit reached it from a start that took no luck."""


class Catalogue:
    """The modes that one search has found so far, best first."""

    def __init__(
        self, evaluate: Evaluate, rounding: Callable, noise: np.ndarray, margin: float | None
    ):
        self._evaluate, self._noise, self._dim = evaluate, noise, noise.shape[1]
        self._entries: list[_Entry] = []
        self._rounding, self._log_unlisted, self._margin = rounding, -np.inf, margin

    @property
    def modes(self) -> list[Gaussian]:
        """One Gaussian for each mode that holds mass."""
        few = 0.05 * sum(entry.hits for entry in self._entries)

        def straddles(entry: _Entry) -> bool:
            light = entry.gaussian.elbo < self._entries[0].gaussian.elbo - _SETTINGS.straddling
            return light and entry.plain and entry.hits <= few

        return [entry.gaussian for entry in self._entries if not straddles(entry)]

    @property
    def is_full(self) -> bool:
        """Whether there are too many modes to list."""
        cells = self._dim * (self._dim if self._dim <= DENSE_LIMIT else self._noise.shape[0])
        return len(self._entries) >= min(_SETTINGS.most_modes, max(4, _SETTINGS.most_cells / cells))

    @property
    def unseen(self) -> float:
        """The mass expected in modes that are not listed, over that of those that are.

        Modes that one start alone reached stand for as much again that none did (Good 1953).
        """
        total = np.logaddexp.reduce([mode.elbo for mode in self.modes])
        rare = [
            entry.gaussian.elbo for entry in self._entries if entry.hits == 1 and not entry.plain
        ]
        return float(np.exp(np.logaddexp.reduce([*rare, self._log_unlisted]) - total))

    def rarest(self, share: float) -> float:
        """The fewest ascents that reached a mode with `share` of the mass, if it took any luck."""
        least = np.logaddexp.reduce([mode.elbo for mode in self.modes]) + np.log(share)
        heavy = (e for e in self._entries if e.gaussian.elbo > least and not e.plain)
        return min((entry.hits for entry in heavy), default=np.inf)

    @property
    def _floor(self) -> float:
        margin = _SETTINGS.negligible + _SETTINGS.slack * self._dim + (self._margin or 0)
        return self._entries[0].gaussian.elbo - margin if self._entries else -np.inf

    def _fit(self, start: np.ndarray, care: Care) -> Gaussian:
        # The slack is for fits that have arrived. A large funnel's neck would lie within it.
        slack = _SETTINGS.slack * self._dim * (self._dim > LARGE)
        new = fit_gaussian(self._evaluate, start, self._noise, self._floor + slack, care)
        if not (self._entries and new.elbo > self._floor):
            return new
        values = self._evaluate(x := new.map(self._noise))[0]
        is_false = is_raised_by_rounding(
            self._rounding, self._entries[0].gaussian, x[values.argmax()], values.max()
        )
        return new._replace(elbo=-np.inf) if is_false else new

    def add_from(self, start: np.ndarray, care: Care) -> None:
        """Fit a Gaussian from a start that took no luck to find."""
        self._add(self._fit(start, care), 0)

    def add_known(self, mode: Whitening) -> None:
        """List a mode of an earlier search."""
        self._add(Gaussian(mode, elbo(self._evaluate, mode, self._noise)), 0)

    def add_optima(
        self, rng: np.random.Generator, optima: Optima, allowance: int, care: Care
    ) -> None:
        """Fit Gaussians at optima that no mode explains, until `allowance` fits were in vain."""
        pending = np.isfinite(optima.values)
        for entry in self._entries:
            entry.hits += int((explained := pending & self._explains(entry.gaussian, optima)).sum())
            pending &= ~explained
        if self._margin is not None:  # Evaluations are too dear for an optimum as low as this.
            best = self._entries[0].gaussian
            level = self._floor + best.log_density(best.map.loc) - _SETTINGS.widening * self._dim
            pending &= optima.values > level
        dismissed = []
        while pending.any() and allowance > 0 and not self.is_full:
            # A heavy mode is high or wide, and a wide one catches many starts. The highest
            # points of all may be in a funnel's neck, where an ascent does not end.
            turn = allowance % 3
            settled = pending & optima.converged
            options = np.flatnonzero(settled if turn != 2 and settled.any() else pending)
            index = rng.choice(options) if turn == 1 else options[optima.values[options].argmax()]
            if is_raised_by_rounding(
                self._rounding, self._entries[0].gaussian, optima.x[index], optima.values[index]
            ):
                pending[index] = False
                continue
            new = self._fit(optima.x[index], care)
            offsets = new.map.inv(optima.x[pending]) - new.map.inv(optima.x[index])
            cluster = pending & self._explains(new, optima)
            cluster[pending] |= np.linalg.norm(offsets, axis=1) < 1
            cluster[index] = True
            pending &= ~cluster
            if turn == 1 and new.elbo <= self._floor:
                dismissed.append(new.elbo - np.log(cluster.sum()))
            known = len(self._entries)
            self._add(new, int(cluster.sum()))
            allowance -= len(self._entries) <= known
        if dismissed and (left := (pending & optima.converged).sum()):
            # Modes that are each too light to list may be too many to ignore.
            estimate = np.logaddexp.reduce(dismissed) + np.log(left / len(dismissed))
            self._log_unlisted = max(self._log_unlisted, estimate)

    def _explains(self, mode: Gaussian, optima: Optima) -> np.ndarray:
        # Nearness is not enough: one wide fit may straddle two sharp modes.
        surplus = optima.values - mode.elbo - mode.log_density(optima.x)
        most = _SETTINGS.surplus + _SETTINGS.slack * max(self._dim - LARGE, 0)
        return (mode.distance(optima.x) < 1 + np.sqrt(self._dim)) & (surplus < most)

    def _add(self, new: Gaussian, hits: int) -> None:
        if self._entries and not new.elbo > self._floor:
            return
        # The tests that evaluate the model along a path are only for the nearest mode.
        nearest = min(self._entries, key=lambda e: _separation(e.gaussian, new), default=None)

        def stands_for(better: Gaussian, mode: Gaussian, entry: _Entry) -> bool:
            if self._reaches(better, mode) and not self._dip(better, mode) > _SETTINGS.valley:
                return True
            return entry is nearest and (self._is_neck(mode, better) or self._joins(mode, better))

        for entry in self._entries:
            if entry.gaussian.elbo >= new.elbo and stands_for(entry.gaussian, new, entry):
                entry.hits, entry.plain = entry.hits + hits, entry.plain or not hits
                return
        worse = [entry for entry in self._entries if entry.gaussian.elbo < new.elbo]
        covered = [entry for entry in worse if stands_for(new, entry.gaussian, entry)]
        entries = [e for e in self._entries if e not in covered]
        plain = not hits or any(entry.plain for entry in covered)
        entries.append(_Entry(new, hits + sum(entry.hits for entry in covered), plain))
        best, *rest = self._entries = sorted(entries, key=lambda entry: -entry.gaussian.elbo)
        self._entries = [best, *(entry for entry in rest if entry.gaussian.elbo > self._floor)]

    def _reaches(self, first: Gaussian, second: Gaussian) -> bool:
        """Whether `first` covers the mass of `second`. A narrow fit never covers a wide one."""
        reach = _SETTINGS.reach + _SETTINGS.slack * self._dim
        if first.distance(second.map.loc) ** 2 / 2 > reach:
            return False
        x = second.map(self._noise)
        return bool(np.mean(second.log_density(x) - first.log_density(x)) < reach)

    def _is_neck(self, part: Gaussian, bulk: Gaussian) -> bool:
        """Whether `part` is a light, narrow end of `bulk`, with no valley between the two.

        A flow from one Gaussian fits a funnel better than a flow from a mixture does.
        """
        light, narrow = (
            part.elbo < bulk.elbo - _SETTINGS.lighter,
            part.map.log_det() < bulk.map.log_det(),
        )
        return light and narrow and self._dip(bulk, part) < 1

    def _joins(self, worse: Gaussian, better: Gaussian) -> bool:
        """Whether `worse` stopped early: the ELBO has no valley from it to `better`."""
        if self._dim > DENSE_LIMIT:
            return self._dip(better, worse) < 1
        floor = worse.elbo - _SETTINGS.valley * max(1, self._dim / 10)
        steps = between(worse.map, better.map, np.linspace(0.1, 0.9, 5))
        return all(elbo(self._evaluate, step, self._noise) > floor for step in steps)

    def _dip(self, first: Gaussian, second: Gaussian) -> float:
        """How far the log density falls below both ends, on the line between the two."""
        path = self._evaluate(np.linspace(first.map.loc, second.map.loc, 64))[0]
        return min(path[0], path[-1]) - path.min()


def _separation(first: Gaussian, second: Gaussian) -> float:
    return float(min(first.distance(second.map.loc), second.distance(first.map.loc)))
