"""Find where a posterior's mass lies: one Gaussian for each separate mode."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._model.target import Exhausted, Rows
from numpyro_cnf._search.ascent import Density, Optima, ascend
from numpyro_cnf._search.catalogue import Catalogue
from numpyro_cnf._search.defects import NoFiniteDensity, impropriety, require_gradient
from numpyro_cnf._search.gaussian import FULL_CARE, LARGE, Care, Gaussian, fixed_noise
from numpyro_cnf._search.penalties import find_density_floor, mask_penalties
from numpyro_cnf._search.values import differenced, pairs_for_quadratic

Draw = Callable[[np.random.Generator, int], Rows]
"""A generator and a count to that many points."""


@dataclasses.dataclass(frozen=True)
class _Settings:
    starts: int = 8192
    """With this many, a basin that holds a thousandth of the prior is missed once in 1,000."""
    size: tuple[int, int] = (64, 16)
    """The fewest starts, and the pairs of draws in a Gaussian's fit: usually, and in a marginal."""
    budget: float = 10e9
    """The nanoseconds of counted work for one round of starts, which limits a costly model's."""
    ascent: tuple[int, float] = (100, 1e-3)
    """The most steps of one ascent, and its tolerance. A Gaussian's fit carries on from its end."""
    typical_steps: int = 40
    host_cost: float = 100.0
    """The nanoseconds per coordinate of one step's own arithmetic."""
    large_slowdown: float = 10.0
    """The factor on that for a large model: its frame's products, and longer ascents."""
    slowdown: float = 15.0
    """The factor on a marginal's cost far from its modes, where its own fits take most steps."""
    screened: int = 8
    """Prior draws scored per start. The best of them reach peaks with too small a basin."""
    rounds: int = 4
    unseen: float = 0.01
    """Another round follows while unlisted modes may hold this share of the mass."""
    hits: int = 300
    """Or while fewer starts reached a mode with that share. Basins differ by powers of ten, so one
    small basin makes a far smaller one likely."""
    chunk: tuple[int, int] = (1024, 2**17)
    """The starts that climb together: at least so many, or those that hold so many numbers."""
    ample: int = 40_000
    """With a smaller allowance of evaluations, fits and checks take fewer draws."""
    overdraft: float = 1.5
    """The factor on an allowance, for the rounds after the first."""
    thrifty_care: tuple[Care, Care] = (Care(25, 0.03, 16), Care(12, 0.03, 16))
    """Under such an allowance, for the first fit and for those that start at an optimum."""
    thrifty_ascent: tuple[int, float] = (60, 1e-2)
    fewest: int = 16
    """The starts of a round, whatever the allowance."""


_SETTINGS = _Settings()


class Modes(NamedTuple):
    """What a search found."""

    gaussians: list[Gaussian]
    """At least one for each mode, best first."""
    num_starts: int
    unseen: float
    """The mass expected in other modes, over that of these."""
    crowded: bool = False
    """Whether there are too many modes to list."""
    impropriety: str | None = None
    interrupted: bool = False
    exhausted: bool = False
    """Whether the cap on evaluations ended the search."""
    floor: float = -np.inf
    """The result of `find_density_floor`."""
    separate_count: int | None = None
    """The result of `count_modes` for `gaussians`, once a fit has measured it."""


def find_modes(
    rng: np.random.Generator,
    target: Density,
    draw_prior: Draw,
    chosen: Rows,
    labels: list[str],
    *,
    effort: float = 1.0,
    progress: Callable[..., tqdm],
    margin: float | None = None,
    allowance: int | None = None,
    known: Sequence[Whitening] = (),
) -> Modes:
    """Climb from `chosen` and from many draws of the prior, and fit a Gaussian to each mode.

    Ctrl-C ends the search early, once it has a mode. So does a cap on the evaluations.

    Args:
        margin: For a marginal density, which runs a fit of its own at each point: the nats by
            which it may misjudge a mode.
        allowance: The evaluations to aim for. Several modes may take more.
        known: The modes of an earlier search of the same density.
    """
    bar = progress(total=0, desc="search", unit="start", miniters=0)
    search = _Search(rng, target, _Plan.of(target, effort, margin, allowance), bar)
    catalogue, plan, ending = search.catalogue, search.plan, dict[str, Any]()
    try:
        with bar, np.errstate(all="ignore"):
            search.begin(chosen, draw_prior(rng, plan.size), known)
            # A first fit may have stopped early, or on a plateau, so its defect is not final.
            first, is_suspect = catalogue.modes[0], bool(search.defect(labels))
            for _ in range(_SETTINGS.rounds):
                if not search.widen(draw_prior) or (is_suspect and search.defect(labels)):
                    break
                well_known = catalogue.rarest(_SETTINGS.unseen) >= _SETTINGS.hits
                if catalogue.is_full or (well_known and catalogue.unseen < _SETTINGS.unseen):
                    break
            if is_suspect or catalogue.modes[0] is not first:
                ending["impropriety"] = search.confirm_defect(labels)
            if margin is None and not catalogue.is_full:
                ending["floor"] = find_density_floor(search.evaluate, catalogue.modes, plan.size)
    except KeyboardInterrupt:
        if not catalogue.modes:
            raise
        ending = {"interrupted": True}
    except Exhausted:
        if not catalogue.modes:
            unit = Whitening.from_moments(search.highest[0], np.eye(target.dim))
            return Modes([Gaussian(unit, 0.0)], 0, 0.0, exhausted=True)
        ending = {"exhausted": True}
    crowded = catalogue.is_full or catalogue.unseen >= _SETTINGS.unseen
    return Modes(catalogue.modes, search.num_starts, catalogue.unseen, crowded, **ending)


class _Plan(NamedTuple):
    """How much a search spends on each part."""

    size: int
    """The fewest starts, and the draws in a check."""
    pairs: int
    """The pairs of draws in a Gaussian's fit are a multiple of this."""
    starts: int
    """The most in one round."""
    screened: int
    first_fits: int
    vain_fits: int
    """The fits in one round that may find no new mode."""
    margin: float | None
    allowance: float = np.inf
    care: tuple[Care, Care] = (FULL_CARE, FULL_CARE)
    ascent: tuple[int, float] = _SETTINGS.ascent

    @classmethod
    def of(
        cls, target: Density, effort: float, margin: float | None, allowance: int | None
    ) -> "_Plan":
        marginal, dim = margin is not None, target.dim
        host = _SETTINGS.host_cost * dim * _SETTINGS.large_slowdown ** (dim > LARGE)
        cost = _SETTINGS.typical_steps * (target.cost + host) * _SETTINGS.slowdown**marginal
        size = _SETTINGS.size[marginal]
        starts = max(int(effort * np.clip(_SETTINGS.budget / cost, size, _SETTINGS.starts)), size)
        # A fit's cost grows with the square of the dimension.
        vain = 12 if dim <= 100 else 6 if dim <= 300 else 1
        if allowance is None:
            first = 2 if vain > 1 and not marginal else 1
            return cls(size, size, starts, _SETTINGS.screened, first, vain, margin)
        share = min(allowance / _SETTINGS.ample, 1)
        size = 8 * int(np.clip(share * size / 8, 1, size))
        pairs = size if target.has_gradient else max(size, pairs_for_quadratic(dim))
        vain = min(vain, max(3, int(share * vain)))
        thrift = (_SETTINGS.thrifty_care, _SETTINGS.thrifty_ascent) if share < 1 else ()
        return cls(size, pairs, _SETTINGS.starts, 2, 1, vain, 0.0, allowance, *thrift)


class _Search:
    def __init__(self, rng: np.random.Generator, target: Density, plan: _Plan, bar: tqdm):
        self.rng, self.target, self.plan, self.bar = rng, target, plan, bar
        self.num_starts, self.spent, self.highest = 0, 0, (np.zeros(target.dim), -np.inf)
        self.waiting = np.zeros((0, target.dim))
        noise = fixed_noise(rng, target.dim, plan.pairs)
        self.catalogue = Catalogue(
            mask_penalties(self.evaluate), target.rounding, noise, plan.margin
        )

    def evaluate(self, x: Rows) -> tuple[np.ndarray, Rows]:
        """Keep the bar alive, since one Gaussian's fit may take long."""
        self.bar.update(0)
        values, gradients = self.target.evaluate(x)
        self.spent += len(x)
        if values.max() > self.highest[1]:
            self.highest = x[values.argmax()], values.max()
        return values, gradients

    def begin(self, chosen: Rows, drawn: Rows, known: Sequence[Whitening]) -> None:
        """Fit from plain starts, since an optimum may be the tip of a funnel, and then climb."""
        near_origin = self.rng.uniform(-2, 2, (len(drawn) // 4, self.target.dim))
        starts = np.r_[chosen, drawn[: -len(near_origin) - 1], near_origin]
        failed = np.isinf(self.evaluate(starts)[0])
        for radius in (2, 2, 0.1, 10, 50, *[2] * 60) if failed.all() else ():
            starts = self.rng.uniform(-radius, radius, (4 * max(self.plan.size, 64), len(starts.T)))
            if not (failed := np.isinf(self.evaluate(starts)[0])).all():
                break
        if failed.all():
            raise NoFiniteDensity(
                "The model's log density is not finite at any starting point. Check the data for "
                "NaN and for values outside the likelihood's support, or give a valid point with "
                "`init_loc_fn=init_to_value(values=...)`."
            )
        starts = starts[~failed]
        for mode in known:
            self.catalogue.add_known(mode)
        for start in starts[[0, -1][: 0 if known else self.plan.first_fits]]:
            self.catalogue.add_from(start, self.plan.care[0])
        if np.isfinite(self.plan.allowance):  # Each climb may be followed by fits in vain.
            self.waiting = starts
        else:
            self._climb(starts)

    def defect(self, labels: list[str]) -> str | None:
        """Check the best mode's gradient, and say if the posterior looks improper."""
        best = self.target, self.catalogue.modes[0].map, labels, self.plan.size
        if self.target.has_gradient:
            require_gradient(*best)
        return impropriety(*best)

    def confirm_defect(self, labels: list[str]) -> str | None:
        """Return a defect that remains after a fit to convergence from the highest point."""
        if not self.defect(labels):
            return None
        self.catalogue.add_from(self.highest[0], FULL_CARE)
        return self.defect(labels)

    def widen(self, draw_prior: Draw) -> bool:
        """Climb from one round of new starts, unless the allowance is spent."""
        plan, dim = self.plan, self.target.dim
        each = plan.ascent[0] * (1 if self.target.has_gradient else 1 + dim)
        left = plan.allowance * (_SETTINGS.overdraft if self.num_starts else 1) - self.spent
        count = int(min(plan.starts, left / each - len(self.waiting)))
        if self.num_starts and count < plan.size:
            return False
        count = max(count, _SETTINGS.fewest)
        extra, best = count // 16, self.catalogue.modes[0].map
        pool = draw_prior(self.rng, plan.screened * count)
        highest = np.argsort(-self.evaluate(pool)[0])[:extra]
        # A flat prior has no draws, so some starts are spread around the best mode.
        noise = self.rng.standard_normal((extra, dim))
        around = best(np.geomspace(3, 100, extra)[:, None] * noise)
        plain = np.setdiff1d(np.arange(count), highest)[: count - 2 * extra]
        self._climb(np.r_[self.waiting, pool[highest], around, pool[plain]])
        self.waiting = self.waiting[:0]
        return True

    def _climb(self, starts: Rows) -> None:
        frame = self.catalogue.modes[0].map

        def framed(z: Rows) -> tuple[np.ndarray, Rows]:
            value, gradient = self.evaluate(frame(z))
            return value, frame.spread(gradient * frame.scale)

        self.bar.total += len(starts)
        parts, evaluate = [], framed if self.target.has_gradient else differenced(framed)
        size = max(_SETTINGS.chunk[0], _SETTINGS.chunk[1] // self.target.dim)
        for chunk in np.array_split(starts, -(-len(starts) // size)):
            parts.append(ascend(evaluate, frame.inv(chunk), *self.plan.ascent))
            self.bar.update(len(chunk))
        z, *rest = map(np.concatenate, zip(*parts, strict=True))
        self.catalogue.add_optima(
            self.rng, Optima(frame(z), *rest), self.plan.vain_fits, self.plan.care[1]
        )
        self.num_starts += len(starts)
        self.bar.set_postfix_str(f"modes: {len(self.catalogue.modes)}", refresh=False)
