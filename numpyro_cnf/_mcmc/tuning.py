"""Warm-up for `FlowHMC`: the plan that gives the most effective draws for its work.

A move's gain for a summary `f` is `E (f' - f)**2 / (2 var f)`, which is one minus the correlation
that it leaves (Pasarica and Gelman 2010). If correlations fall geometrically, an effective draw
takes `2 / gain - 1` iterations. A plan is judged by that of its slowest summary, times its work.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from numpyro_cnf._mcmc.moves import Particles, blackjax
from numpyro_cnf._mcmc.work import Work


@dataclasses.dataclass(frozen=True)
class _Settings:
    acceptance: float = 0.85
    """Above the optimum for a Gaussian, since shorter steps diverge less often in funnels."""
    largest_step: float = 2.0
    """Leapfrog steps are unstable beyond this in a unit Gaussian."""
    lengths: tuple[int, ...] = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
    periods: tuple[int, ...] = (2, 3, 4, 6, 8, 12, 20)
    """The iterations from one use of the rarer move to the next."""
    long_periods: tuple[int, ...] = (40, 100)
    """Jumps may be rarer still, since one can cost as much as dozens of local moves."""
    settling: float = 0.2
    """The share of warm-up that tunes only the step size."""
    duration: float = 1.5
    """That of a trajectory meanwhile: a quarter of an orbit in a unit Gaussian."""
    longest_untried: int = 32
    least_moves: int = 16
    """A gain from fewer moves than this is not used."""
    slow: float = 5.0
    """A chain that needs more iterations per effective draw is on a random walk, which crosses
    long tails more slowly than its first correlation shows. At this many, they count double."""
    most_missed: float = 0.25
    """Jumps stick in tails that warm-up seldom meets, and only local moves leave them. Their mass
    is about the square of the share of jumps refused, up to this."""


_SETTINGS = _Settings()


class Plan(NamedTuple):
    """What an iteration does."""

    step_size: Any
    num_leapfrog: Any
    global_share: Any
    local_share: Any


class Tuning(NamedTuple):
    """What warm-up has measured, over all the chains."""

    averaging: Any
    """The dual averaging of the step size."""
    best: Int[Array, ""]
    """The index of the best length so far. Iterations take it and its neighbours in turn."""
    centres: Float[Array, " summaries"]
    variances: Float[Array, " summaries"]
    changes: Float[Array, "moves summaries"]
    """The mean squared changes: under each length, and last under jumps."""
    counts: Int[Array, " moves"]
    """The iterations that have measured each."""


@dataclasses.dataclass(frozen=True)
class Tuner:
    """The rules of warm-up, in which every iteration has both moves."""

    work: Work
    num_leapfrog: int | None
    """A length that the user has fixed."""
    always_jump: bool
    """With several modes, a small one that warm-up hardly met still needs the jumps."""

    @property
    def _lengths(self) -> Array:
        return jnp.array([self.num_leapfrog] if self.num_leapfrog else _SETTINGS.lengths)

    @property
    def _mixes(self) -> Float[np.ndarray, "mixes 2"]:
        """The shares of iterations that may have a jump, and a local move."""
        rare = 1 / np.array(_SETTINGS.periods)
        periods = () if self.always_jump else _SETTINGS.periods + _SETTINGS.long_periods
        few_jumps = [(1 / period, 1) for period in periods]
        return np.array([(1, 1), *((1, share) for share in rare), *few_jumps])

    def start(self, dim: int) -> tuple[Tuning, Plan]:
        """Nothing measured, and the plan of the first iteration."""
        step_size, moves = jnp.asarray(0.5 * dim**-0.25, float), len(self._lengths) + 1
        # Dual averaging explores around ten times its start, but our metric is already fitted.
        averaging = _dual_averaging()[0](step_size)._replace(mu=jnp.log(2 * step_size))
        averaging = jax.tree.map(lambda a: jnp.asarray(a, jnp.result_type(a)), averaging)
        best, zeros, one = self._untried(step_size), jnp.zeros(2 * dim + 1), jnp.ones(())
        changes, counts = jnp.zeros((moves, len(zeros))), jnp.zeros(moves, int)
        tuning = Tuning(averaging, best, zeros, zeros, changes, counts)
        return tuning, Plan(step_size, self._lengths[best], one, one)

    def update(
        self,
        tuning: Tuning,
        i: Array,
        num_warmup: Array,
        path: tuple[Particles, Particles, Particles],
        local_accept_prob: Array,
        global_accept_prob: Array,
    ) -> tuple[Tuning, Plan]:
        """Learn from iteration `i`, and plan the next.

        `path` has the chains at its start, after its local move, and after its jump.
        """
        averaging = _dual_averaging()[1](tuning.averaging, local_accept_prob)
        settled = jnp.minimum(jnp.exp(averaging.log_step_size_avg), _SETTINGS.largest_step)
        trial = jnp.minimum(jnp.exp(averaging.log_step_size), _SETTINGS.largest_step)
        is_settling, is_last = i < _SETTINGS.settling * num_warmup, i + 1 == num_warmup

        near = self._neighbours(tuning.best)
        tuning = _measured(tuning, i, jnp.stack([near[i % 3], -1]), path)
        tuning = tuning._replace(counts=jnp.where(is_settling, 0, tuning.counts))
        known = tuning.counts[near] * len(path[0].x) >= _SETTINGS.least_moves
        costs = self._costs(_gains(tuning), near, 1 - global_accept_prob)
        mix, choice = jnp.divmod(jnp.argmin(jnp.where(known, costs, jnp.inf)), len(near))
        best = jnp.where(known.all(), near[choice], tuning.best)
        best = jnp.where(is_settling, self._untried(settled), best)
        length = self._lengths[jnp.where(is_last, best, self._neighbours(best)[(i + 1) % 3])]
        shares = jnp.where(is_last & known[0], jnp.asarray(self._mixes)[mix], 1)
        plan = Plan(jnp.where(is_last, settled, trial), length, *shares)
        return tuning._replace(averaging=averaging, best=best), plan

    def _untried(self, step_size: Array) -> Array:
        steps = jnp.minimum(_SETTINGS.duration / step_size, _SETTINGS.longest_untried)
        return jnp.minimum(jnp.sum(self._lengths < steps), len(self._lengths) - 1)

    def _neighbours(self, index: Array) -> Array:
        return jnp.clip(index + jnp.array([0, 1, -1]), 0, len(self._lengths) - 1)

    def _costs(self, gains: Array, near: Array, refused: Array) -> Float[Array, "mixes near"]:
        """The work of an effective draw, under each mix and each of the lengths in `near`."""
        jumps, moves = self._mixes.T[..., None]
        leaping = jumps[..., None] * gains[-1]
        walking = moves[..., None] * gains[near]
        usual = _iterations((leaping + walking - leaping * walking).min(-1))
        # To leave a tail or a neck, a chain must change its log density.
        stuck = jnp.minimum(refused**2, _SETTINGS.most_missed) * _iterations(walking[..., -1])
        work = self.work.of_iteration(self._lengths[near], jumps, moves)
        return (usual * (1 + usual / _SETTINGS.slow) + stuck) * work


def _dual_averaging() -> tuple:
    return blackjax().adaptation.step_size.dual_averaging_adaptation(_SETTINGS.acceptance)


def _measured(tuning: Tuning, i: Array, rows: Array, path: tuple[Particles, ...]) -> Tuning:
    """Add an iteration to the running means. `rows` are those of its two moves.

    The summaries are each coordinate, its distance from its mean, and the log density. A
    trajectory that mirrors the point would look perfect by the first kind alone.
    """
    x, log_p = jnp.stack([p.x for p in path]), jnp.stack([p.log_p for p in path])
    means = _running(tuning.centres[: x.shape[-1]], x[-1].mean(0), i)
    values = jnp.concatenate([x, jnp.abs(x - means), log_p[..., None]], -1)
    centres = _running(tuning.centres, values[-1].mean(0), i)
    squares = ((values - centres) ** 2).mean((0, 1))
    changes = (jnp.diff(values, axis=0) ** 2).mean(1)
    changes = _running(tuning.changes[rows], changes, tuning.counts[rows, None])
    return tuning._replace(
        centres=centres,
        variances=_running(tuning.variances, squares, tuning.counts[-1]),
        changes=tuning.changes.at[rows].set(changes),
        counts=tuning.counts.at[rows].add(1),
    )


def _running(mean: Array, value: Array, count: Array) -> Array:
    """Later values count for more, so the mean forgets where the chains started."""
    return mean + (value - mean) * 2 / (count + 2)


def _gains(tuning: Tuning) -> Float[Array, "moves summaries"]:
    """A negative correlation earns nothing, and a summary that never varied holds nothing up."""
    gains = tuning.changes / (2 * tuning.variances)
    return jnp.where(jnp.isfinite(gains), jnp.clip(gains, 1e-6, 1), 1)


def _iterations(gain: Array) -> Array:
    return 2 / gain - 1
