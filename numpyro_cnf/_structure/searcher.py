"""The steps that the searches for groups and for a series share, and their result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._model.groups import Groups
from numpyro_cnf._model.target import Rows, Target
from numpyro_cnf._search.gaussian import Gaussian
from numpyro_cnf._search.modes import Draw, Modes, find_modes
from numpyro_cnf._structure.averages import Rule
from numpyro_cnf._structure.conditional import Conditional
from numpyro_cnf._structure.marginal import Marginal
from numpyro_cnf._structure.mixtures import Table

FIRST_SCALE = 0.1
"""The deviation from which each local's first fit starts."""


@dataclasses.dataclass(frozen=True)
class _Settings:
    widest: float = 1e12
    """A local that is wider than this has run away, and the general search will say why."""
    depth: tuple[float, float] = (12.0, 2.0)
    """The regression leaves out points this many nats below the highest, and these per global."""
    margin: float = 0.02
    """The nats per group by which the ELBO may misjudge a mode of the globals."""


_SETTINGS = _Settings()


class Structure(NamedTuple):
    """A posterior as its globals' modes, and the locals' Gaussians given the globals."""

    marginal: Marginal
    modes: Modes
    tilt: Conditional | None = None
    """For groups, what the marginal ELBO lacks of the log density. It is linear in each mode."""
    rule: Rule | None = None
    variances: np.ndarray | None = None
    """The variance of each group's log estimate under `rule`."""
    unseen: np.ndarray | None = None
    """The mass that each group may have in modes that are not listed."""

    @property
    def groups(self) -> Groups | None:
        """The terms by group, or `None` for a series."""
        return getattr(self.marginal, "groups", None)


@dataclasses.dataclass(frozen=True)
class Searcher:
    """One search for structure."""

    rng: np.random.Generator
    target: Target
    draw_prior: Draw
    chosen: Rows
    effort: float
    progress: Callable[..., tqdm]

    def bar(self, name: str) -> tqdm:
        """A count of the model's evaluations."""
        return self.progress(desc=name, unit=" evaluations", miniters=0)

    def first(self, marginal: Marginal, start: Callable) -> tuple[np.ndarray, Table] | None:
        """An optimum of the globals with its table, from the first start that has a density."""
        split, target = marginal.conditional.split, self.target
        others = np.r_[self.rng.uniform(-2, 2, (4, target.dim)), self.draw_prior(self.rng, 4)]
        marginal.tick(0)  # The prior's draws and the first fit each take long to compile.
        for x in (self.chosen[0], *others):
            theta, u = split.separate(x)
            theta, table, value = marginal.starting(start(u)).climbed(theta)
            if np.isfinite(value):
                break
        else:
            return None
        gaussians = marginal.starting(table).conditional.at(theta)
        scales = np.exp(gaussians.log_dets / split.width)
        near = gaussians.locs + scales * self.rng.standard_normal((8, *gaussians.locs.shape[1:]))
        is_sound = scales.max() < _SETTINGS.widest
        lacking = target.lacks_gradient(split.join(theta, near)).mean(0).max() > 0.5
        return (theta, table) if is_sound and not lacking else None

    def modes(self, marginal: Marginal, theta: np.ndarray) -> Modes:
        """The modes of the globals, by a search that starts at `theta`."""
        split = marginal.conditional.split
        if not marginal.dim:
            nothing = Whitening(theta, theta, np.zeros((0, 0)), theta)
            return Modes([Gaussian(nothing, marginal.evaluate(theta[None])[0][0])], 0, 0.0)
        labels = np.array(split.layout.labels())[split.separate(np.arange(self.target.dim))[0]]
        modes = find_modes(
            self.rng,
            marginal,
            lambda rng, count: split.separate(self.draw_prior(rng, count))[0],
            np.r_[theta[None], split.separate(self.chosen[1:])[0]],
            list(labels),
            effort=self.effort,
            progress=functools.partial(tqdm, disable=True),
            margin=_SETTINGS.margin * split.num_groups,
        )
        if modes.interrupted:
            raise KeyboardInterrupt
        return modes

    def regressed[M: Marginal](self, marginal: M, mode: Whitening) -> tuple[M, Rows, np.ndarray]:
        """The marginal with a regression around `mode`, the points of that, and their values."""
        theta = marginal.conditional.design(self.rng, mode)
        tables, values, _ = map(np.concatenate, zip(*marginal.fits(theta), strict=True))
        depth = _SETTINGS.depth[0] + _SETTINGS.depth[1] * marginal.dim
        valid = (values >= values.max() - depth) & np.isfinite(tables).all((1, 2, 3))
        conditional = marginal.conditional.fitted(mode, theta[valid], tables[valid])
        return marginal.starting(conditional), theta[valid], values[valid]
