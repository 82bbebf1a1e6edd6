"""Find each group's separate modes at one value of the globals, from many starts at once."""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from numpyro_cnf._structure.marginal import Marginal
from numpyro_cnf._structure.mixtures import UNUSED, Mixtures, Table

MOST_COMPONENTS = 8


@dataclasses.dataclass(frozen=True)
class _Settings:
    starts: int = 16
    """Of each kind in a round: draws of the prior, other groups' fits, and far from its own."""
    rounds: int = 16
    negligible: float = 9.0
    """A mode whose ELBO is this far below the best holds about a ten-thousandth of the mass."""
    reach: float = 2.0
    widening: tuple[float, float] = (0.7, 1.6)
    """A lattice reaches what is this many deviations off, and narrower or wider by these logs."""
    climbing: float = 0.01
    unseen: float = 0.01
    """Another round follows one whose new modes hold this much mass, over all the groups."""


_SETTINGS = _Settings()


def find_components(
    rng: np.random.Generator,
    marginal: Marginal,
    theta: np.ndarray,
    table: Table,
    draw_prior: Callable,
) -> tuple[Table, np.ndarray]:
    """A table with a component for each mode, and the mass that each group may lack.

    `table` is a fit at `theta`, and `draw_prior(rng, count)` gives locals.
    """
    single, known = marginal.starting(table[:1]), Mixtures.from_table(table.astype(float))
    found = _Found(single.fit(theta[None], table[None, :1]).tables[0].astype(float))
    unseen = np.zeros(table.shape[-1])
    for index in range(_SETTINGS.rounds):
        locs = np.r_[known.locs, _starts(rng, known, draw_prior)]
        found.fresh[:] = False
        for rows in single.parts(len(locs)):
            starts = [
                Mixtures(loc[None], 0.3 * known.roots[:1], known.logits[:1]) for loc in locs[rows]
            ]
            repeated = np.tile(theta, (len(starts), 1))
            first = single.fit(repeated, np.stack([start.table(0.0) for start in starts])).tables
            fits = single.fit(repeated, first).tables.astype(float)
            # A group that is still climbing has not found a mode.
            has_arrived = fits[:, :, -1] - first[:, :, -1] < _SETTINGS.climbing
            fits[:, :, -1] = np.where(has_arrived, fits[:, :, -1], -np.inf)
            for fit in fits:
                found.add(fit)
        unseen = (found.shares * found.fresh).sum(0)
        if (unseen.sum() < _SETTINGS.unseen) if index else (found.shares > 0).sum(0).max() == 1:
            unseen *= index > 0
            break
        known = Mixtures.from_table(found.table())
    return found.table(), unseen + found.dropped


def padded(table: Table, count: int) -> Table:
    """The table with unused components up to `count`."""
    unused = np.repeat(table[:1], count - len(table), 0)
    unused[:, -2] = UNUSED
    return np.r_[table, unused]


def _starts(rng: np.random.Generator, known: Mixtures, draw_prior: Callable) -> np.ndarray:
    count, first = _SETTINGS.starts, Mixtures(*(a[:1] for a in known))
    near, far = rng.standard_normal((2, count, *first.locs.shape))
    radii = np.exp(rng.uniform(np.log(2), np.log(300), (count, 1, 1, far.shape[-1])))
    others = [
        known.locs[i % len(known.locs)][:, rng.permutation(far.shape[-1])] for i in range(count)
    ]
    borrowed = others + (first.place(near) - first.locs)[:, 0]
    starts = np.r_[draw_prior(rng, count), borrowed, first.place(radii * far)[:, 0]]
    return np.where(np.isfinite(starts), starts, first.locs)


class _Found:
    """Single Gaussians for each group. An empty place has a level of `-inf`."""

    def __init__(self, first: Table):
        self.rows = first
        self.fresh = np.zeros((MOST_COMPONENTS, first.shape[-1]), bool)
        self.dropped = np.zeros(first.shape[-1])
        """The largest share of a mode that found no place."""

    @property
    def shares(self) -> np.ndarray:
        levels = self.rows[:, -1]
        shares = np.where(levels > levels.max(0) - _SETTINGS.negligible, softmax(levels, 0), 0)
        return np.pad(shares, ((0, MOST_COMPONENTS - len(shares)), (0, 0)))

    def add(self, fit: Table) -> None:
        level, levels, each = fit[0, -1], self.rows[:, -1], np.arange(fit.shape[-1])
        new, old = Mixtures.from_table(fit), Mixtures.from_table(self.rows)
        replaced = _covers(new, old) & (level > levels)
        is_kept = ~(_covers(old, new) & (levels >= level)).any(0)
        is_kept &= level > levels.max(0) - _SETTINGS.negligible
        is_new = ~(replaced & np.isfinite(levels)).any(0)
        levels[replaced & is_kept] = -np.inf
        is_full = is_kept & (
            levels.min(0) > np.maximum(level, levels.max(0)) - _SETTINGS.negligible
        )
        if is_full.any() and len(self.rows) < MOST_COMPONENTS:
            self.rows = np.r_[self.rows, self.rows[:1]]
            self.rows[-1, -1], levels = -np.inf, self.rows[:, -1]
        elif is_full.any():
            lost = np.exp(np.minimum(level, levels.min(0)) - np.logaddexp.reduce(levels))
            self.dropped = np.maximum(self.dropped, np.where(is_full, lost, 0))
        place = levels.argmin(0)
        chosen = is_kept & (level > levels[place, each])
        is_new |= (replaced & self.fresh[: len(replaced)]).any(0)
        self.rows[place[chosen], :, each[chosen]] = fit[0].T[chosen]
        self.fresh[place[chosen], each[chosen]] = is_new[chosen]

    def table(self) -> Table:
        shares = self.shares[: len(self.rows)]
        rows = self.rows.copy()
        rows[:, -2] = np.where(shares > 0, np.log(shares), UNUSED)
        ranked = np.take_along_axis(rows, np.argsort(-shares, 0)[:, None], 0)
        return ranked[: max((shares > 0).sum(0).max(), 1)]


def _covers(better: Mixtures, worse: Mixtures) -> np.ndarray:
    """Whether the worse fit is of the same mode, or only straddles that and a neighbour."""
    widening = (worse.log_dets - better.log_dets) / better.locs.shape[1]
    is_inside = np.abs(worse.standardise(better.locs)).max(1) < _SETTINGS.reach
    return is_inside & (widening > -_SETTINGS.widening[0]) & (widening < _SETTINGS.widening[1])
