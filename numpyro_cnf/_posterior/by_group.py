"""The correction for independent groups: importance sampling, averaged within each group."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._model.target import Rows
from numpyro_cnf._posterior.importance import Importance
from numpyro_cnf._search.mixture import Mixture
from numpyro_cnf._stats.pareto import smooth
from numpyro_cnf._stats.weights import choose
from numpyro_cnf._structure.averages import Rule
from numpyro_cnf._structure.grouped import Grouped, enlarged, new_seeds
from numpyro_cnf._training.loop import History


@dataclasses.dataclass(frozen=True)
class _Settings:
    batch: int = 512
    effective: tuple[int, int] = (2000, 30_000)
    """The effective draws to reach: at the least, and while the work stays under `cheap`."""
    cheap: float = 2e9
    budget: float = 160e9
    evaluations: int = 2_000_000
    """What may be spent even beyond the budget, so that a larger model is no less reliable."""
    most_draws: int = 2**18
    rechecked: int = 4
    spike: float = 1.5
    """A group is to blame if its log estimate behind one of the largest weights is this far off."""
    enlargements: int = 2
    widths: tuple[float, ...] = (0.0, 1.0, 3.0)
    shares: tuple[float, ...] = (0.6, 0.3, 0.1)
    """These shares of the globals' draws have their radius raised by `widths`. The weights then
    have light tails, even where the flow's own are too light."""


_SETTINGS = _Settings()


class ByGroup(NamedTuple):
    """Weighted draws of the globals. The lattices behind each weight follow from its seed."""

    theta: Rows
    weights: np.ndarray
    seeds: np.ndarray
    rule: tuple

    def draw(
        self, rng: np.random.Generator, marginal: Grouped, count: int, *, shuffle: bool = True
    ) -> Rows:
        """Whole vectors. A value of the globals that repeats gets new locals."""
        weights = np.asarray(self.weights)
        index = choose(rng, np.arange(len(weights)), weights, count, shuffle=shuffle)
        theta, seeds = np.asarray(self.theta, float)[index], np.asarray(self.seeds)[index]
        seeds[:, -1] = new_seeds(rng, count)[:, -1]
        x = np.empty((count, marginal.target.dim), jnp.result_type(float))
        parts = marginal.estimates(theta, seeds, Rule(*self.rule))
        for rows, part in zip(marginal.parts(count), parts, strict=True):
            x[rows] = marginal.groups.split.join(theta[rows], part.u)
        return x


class Sampled(NamedTuple):
    """An importance sample, and why it may fall short."""

    importance: Importance
    draws: ByGroup
    spikes: np.ndarray | None
    """If lattices gave the largest weights by chance, how far each group's estimate was off."""


@dataclasses.dataclass(frozen=True)
class GroupSampler:
    """The settings of one fit's correction. Ctrl-C sets `history.interrupted`."""

    rng: np.random.Generator
    marginal: Grouped
    effort: float
    history: History
    progress: Callable

    def __call__(self, flow: Flow, rule: Rule, least_efficiency: float) -> Sampled:
        """Sample from the globals' flow. If a lattice proves too coarse, take a finer one."""
        sampled = self._sample(flow, rule, least_efficiency)
        for _ in range(_SETTINGS.enlargements):
            if sampled.spikes is None or self.history.interrupted or not (finer := enlarged(rule)):
                break
            sampled = self._sample(flow, rule := finer, least_efficiency)
        return sampled

    def _sample(self, flow: Flow, rule: Rule, least_efficiency: float) -> Sampled:
        points = rule.size * self.marginal.conditional.num_components
        cost = self.marginal.cost + points * self.marginal.point_cost
        most = max(_SETTINGS.budget / cost, _SETTINGS.evaluations / points)
        most = self.effort * min(most, _SETTINGS.most_draws)
        bar = self.progress(desc="correction", unit=" draws", total=0, miniters=0)
        marginal = dataclasses.replace(self.marginal, tick=lambda _: bar.update(0))
        theta, log_weights, seeds = np.zeros((0, marginal.dim)), np.zeros(0), new_seeds(self.rng, 0)
        try:
            with bar:
                while True:
                    size = max(_SETTINGS.batch, len(theta) // 4)
                    bar.total += size
                    (new, log_q), new_seed = (
                        _wide_draws(self.rng, flow, size),
                        new_seeds(self.rng, size),
                    )
                    weights = np.nan_to_num(
                        marginal.log_estimates(new, new_seed, rule) - log_q,
                        nan=-np.inf,
                        neginf=-np.inf,
                    )
                    theta, log_weights, seeds = (
                        np.r_[theta, new],
                        np.r_[log_weights, weights],
                        np.r_[seeds, new_seed],
                    )
                    bar.update(size)
                    result, count = Importance.of(log_weights), len(theta)
                    goal = self.effort * _SETTINGS.effective[count * cost < _SETTINGS.cheap]
                    is_done = result.passes and result.efficiency * count >= goal
                    is_poor = result.efficiency < least_efficiency or count >= most
                    if is_done or is_poor or self.history.interrupted:
                        break
        except KeyboardInterrupt:
            if not len(theta):
                raise
            self.history.interrupted = True
        result, spikes = Importance.of(log_weights), None
        if not result.passes and not self.history.interrupted:
            top = np.argsort(log_weights)[-_SETTINGS.rechecked :]
            falls = marginal.rechecked(self.rng, theta[top], seeds[top], rule)
            spikes = falls if falls.max() > _SETTINGS.spike else None
        weights = smooth(log_weights)[0] if np.isfinite(log_weights).any() else np.ones(len(theta))
        return Sampled(result, ByGroup(theta, weights, seeds, tuple(rule)), spikes)


def _wide_draws(rng: np.random.Generator, flow: Flow, count: int) -> tuple[Rows, np.ndarray]:
    """Draws of the flow from a base with heavier tails, and their log densities."""
    base = flow.mixture
    factors = 1 + np.array(_SETTINGS.widths) / np.sqrt(max(base.dim, 1))
    wide = Mixture(
        base.whitening,
        np.tile(base.locs, (len(factors), 1)),
        np.concatenate([factor * base.roots for factor in factors]),
        np.ravel(np.log(_SETTINGS.shares)[:, None] + base.log_weights),
    )
    labels = rng.choice(len(wide), count, p=np.exp(wide.log_weights))
    z = wide.place(labels, rng.standard_normal((count, base.dim)))
    theta, log_q = flow.push(z)
    return theta, log_q - base.log_density(z) + wide.log_density(z)
