"""Find the modes of the globals over independent groups, and each group's Gaussians."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._model.groups import Groups, NotSeparable
from numpyro_cnf._model.split import Split
from numpyro_cnf._search.gaussian import Gaussian, fixed_noise, refit_gaussian
from numpyro_cnf._stats.weights import elbo_and_gap
from numpyro_cnf._structure.averages import Rule
from numpyro_cnf._structure.components import find_components, padded
from numpyro_cnf._structure.conditional import Conditional
from numpyro_cnf._structure.grouped import Grouped, new_seeds
from numpyro_cnf._structure.mixtures import Mixtures, Table
from numpyro_cnf._structure.searcher import FIRST_SCALE, Searcher, Structure


@dataclasses.dataclass(frozen=True)
class _Settings:
    most_modes: int = 8
    """Each mode of the globals has a regression of all the locals."""
    gain: float = 1.0
    """A stage runs again after it has gained this many nats."""
    recentrings: int = 4
    negligible: float = 12.0
    """A mode whose ELBO is this far below the best is dropped."""
    measured: int = 16
    """The fits from which the cost of one is taken."""
    near: float = 0.05
    """Before their scales are known, those are about this far from the globals' optimum."""


_SETTINGS = _Settings()


class _Mode(NamedTuple):
    gaussian: Gaussian
    conditional: Conditional
    tilt: Conditional
    rule: Rule
    variances: np.ndarray


class GroupSearcher(Searcher):
    """A call gives `None` if the general path should take over."""

    def __call__(self, split: Split) -> Structure | None:
        """The structure, if the groups of `split` are independent given the globals."""
        if (groups := Groups.find(self.target, split)) is None:
            return None

        def start(u: np.ndarray) -> Table:
            roots = FIRST_SCALE * np.eye(len(u))[..., None] + 0 * u[:, None]
            return Mixtures(u[None], roots[None], 0 * u[:1]).table(0.0)

        blank = Conditional.constant(start(np.zeros((split.width, split.num_groups))), split)
        with self.bar("groups") as bar, np.errstate(all="ignore"):
            try:
                return self._grouped(Grouped(self.target, blank, bar.update, groups=groups), start)
            except NotSeparable:
                return None

    def _grouped(self, marginal: Grouped, start: Callable) -> Structure | None:
        split = marginal.conditional.split
        if (first := self.first(marginal, start)) is None:
            return None

        def components(theta: np.ndarray, table: Table) -> tuple[Table, np.ndarray, float]:
            """A table with every mode at `theta`, the mass it may lack, and the nats gained."""
            (table,), (before,), _ = marginal.starting(table).fit(theta[None], table[None])
            table, unseen = find_components(self.rng, marginal, theta, table, draw_locals)
            (table,), (after,), _ = marginal.starting(table).fit(theta[None], table[None])
            return table, unseen, after - before

        def draw_locals(rng: np.random.Generator, count: int) -> np.ndarray:
            return split.separate(self.draw_prior(rng, count))[1]

        marginal.starting(first[1]).verify(self.rng, first[0])
        theta, table = first[0], components(*first)[0]
        for _ in range(3):  # The modes of the globals and those of the groups move each other.
            theta, table, _ = marginal.starting(table).climbed(theta)
            near = theta + _SETTINGS.near * self.rng.standard_normal((2, marginal.dim))
            modes = self.modes(marginal.starting(table).measured(near), theta)
            if modes.impropriety:
                return Structure(marginal.starting(table), modes)
            if modes.crowded or len(modes.gaussians) > _SETTINGS.most_modes:
                return None
            tables, unseen, gains = zip(
                *(components(g.map.loc, table) for g in modes.gaussians), strict=True
            )
            if gains[0] < _SETTINGS.gain:
                break
            theta, table = modes.gaussians[0].map.loc, tables[0]

        count = max(map(len, tables))
        parts = [
            self._recentred(marginal.starting(padded(table, count)), mode.map)
            for table, mode in zip(tables, modes.gaussians, strict=True)
        ]
        parts.sort(key=lambda part: -part.gaussian.elbo)
        parts = [
            part
            for part in parts
            if part.gaussian.elbo >= parts[0].gaussian.elbo - _SETTINGS.negligible
        ]
        gaussians, conditionals, tilts, rules, variances = zip(*parts, strict=True)
        noise = self.rng.standard_normal((_SETTINGS.measured, marginal.dim))
        hardest = np.argmax([rule.size for rule in rules])
        return Structure(
            marginal.starting(_joined(conditionals)).measured(gaussians[0].map(noise)),
            modes._replace(gaussians=list(gaussians)),
            _joined(tilts),
            rules[hardest],
            variances[hardest],
            np.asarray(np.max(unseen, 0)),
        )

    def _recentred(self, marginal: Grouped, gaussian: Whitening) -> _Mode:
        """Move a mode from the ELBO's optimum to the density's. Small errors add up over groups."""
        rng, dim = self.rng, marginal.dim
        marginal, theta, elbos = self.regressed(marginal, gaussian)
        rule, variances = marginal.best_rule(rng, gaussian)
        noise, seeds = fixed_noise(rng, max(dim, 1), 32)[:, :dim], new_seeds(rng, 2**12)

        def weighed(gaussian: Whitening) -> Gaussian:
            theta = gaussian(noise)
            log_p = marginal.log_estimates(theta, seeds[: len(theta)], rule)
            return Gaussian(
                gaussian, elbo_and_gap(log_p - Gaussian(gaussian, 0).log_density(theta))[0]
            )

        best = weighed(gaussian)
        for _ in range(_SETTINGS.recentrings):
            gaps = marginal.log_estimates(theta, new_seeds(rng, len(theta)), rule) - elbos
            tilt = marginal.conditional.linear(
                best.map, theta[np.isfinite(gaps)], gaps[np.isfinite(gaps)]
            )
            if not dim:
                break
            new = weighed(refit_gaussian(functools.partial(marginal.tilted, tilt), best.map, noise))
            if not new.elbo > best.elbo:
                break
            gain, best = new.elbo - best.elbo, new
            if gain < _SETTINGS.gain:
                break
            marginal, theta, elbos = self.regressed(marginal, best.map)
        return _Mode(best, marginal.conditional, tilt, rule, variances)


def _joined(parts: Sequence[Conditional]) -> Conditional:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
