"""Find the mode of the globals over a series, and the series' Gaussian."""

from collections.abc import Callable

import numpy as np

from numpyro_cnf._model.split import Split
from numpyro_cnf._structure.bands import Band, in_line
from numpyro_cnf._structure.conditional import Conditional
from numpyro_cnf._structure.mixtures import Table
from numpyro_cnf._structure.searcher import FIRST_SCALE, Searcher, Structure
from numpyro_cnf._structure.series import MOST_BANDWIDTH, Series, diagonals_of

# The nanoseconds of one evaluation of the marginal density, beyond which a dense fit is sooner.
_MOST_COST = 1e8
# The draws of the prior, and the far points, from which a series must climb to the same mode.
_STARTS = 16


class SeriesSearcher(Searcher):
    """A call gives `None` if the general path should take over."""

    def __call__(self, split: Split) -> Structure | None:
        """The structure, if the Hessian in the locals is banded and they have one mode."""
        diagonals = diagonals_of(self.rng, self.target, split)
        if (bandwidth := diagonals[-1]) > min(MOST_BANDWIDTH, split.width * split.num_groups // 8):
            return None

        def start(u: np.ndarray) -> Table:
            factor = np.eye(bandwidth + 1, 1) / FIRST_SCALE + 0 * in_line(u)
            return Band.table(in_line(u), factor, split.width)

        blank = Conditional.constant(start(np.zeros((split.width, split.num_groups))), split, True)
        with self.bar("series") as bar, np.errstate(all="ignore"):
            marginal = Series(self.target, blank, bar.update, diagonals=diagonals)
            return self._banded(marginal, start) if marginal.cost < _MOST_COST else None

    def _banded(self, marginal: Series, start: Callable) -> Structure | None:
        if (first := self.first(marginal, start)) is None:
            return None
        marginal = marginal.starting(first[1])
        if not self._has_one_mode(marginal, *first, start):
            return None
        modes = self.modes(marginal, first[0])
        if modes.impropriety:
            return Structure(marginal, modes)
        if modes.crowded or len(modes.gaussians) > 1:
            return None
        return Structure(self.regressed(marginal, modes.gaussians[0].map)[0], modes)

    def _has_one_mode(
        self, marginal: Series, theta: np.ndarray, table: Table, start: Callable
    ) -> bool:
        split, count = marginal.conditional.split, _STARTS
        loc, scale = table[0, : split.width], np.exp(table[0, split.width : 2 * split.width])
        radii = np.geomspace(2, 100, count)[:, None, None]
        far = loc + radii * scale * self.rng.standard_normal((count, *loc.shape))
        for u in (*split.separate(self.draw_prior(self.rng, count))[1], *far):
            (end,), *_, (arrived,) = marginal.climb(theta[None], start(u)[None])
            if arrived and (np.abs(end - in_line(loc)) > 2 * in_line(scale)).any():
                return False
        return True
