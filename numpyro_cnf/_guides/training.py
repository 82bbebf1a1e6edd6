"""Train a flow on a posterior in rounds, for as long as that pays."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from scipy.special import logsumexp, softmax

from numpyro_cnf._device import widening
from numpyro_cnf._distributions import accuracy
from numpyro_cnf._guides.flow import BLOCK, Flow, Weights
from numpyro_cnf._guides.objective import PathObjective
from numpyro_cnf._guides.regression import STEPS, Regression
from numpyro_cnf._guides.store import Draws, Store
from numpyro_cnf._model.target import Target, on_device
from numpyro_cnf._ode.steps import FixedSteps, VariableSteps
from numpyro_cnf._search.ascent import Evaluate
from numpyro_cnf._search.gaussian import LARGE
from numpyro_cnf._stats.weights import shift_of_quantiles
from numpyro_cnf._training import devices, hosts
from numpyro_cnf._training.loop import History, Objective, Plan, train


@dataclasses.dataclass(frozen=True)
class _Settings:
    rounds: tuple[tuple[int, int, float], ...] = (
        (300, 50, 0.02),
        (1000, 100, 0.015),
        (3000, 100, 0.01),
    )
    """The updates of each round, those between new evaluations, and the peak learning rate."""
    path_rounds: tuple[tuple[int, int, float], ...] = (
        (500, 100, 0.03),
        (1500, 250, 0.03),
        (4000, 500, 0.03),
    )
    """The same along the path gradient. The rate falls as the flow comes close."""
    far: float = 0.3
    """From this gap on, old points teach less than new ones, and a cheap model takes that path."""
    budget: float = 30e9
    """The nanoseconds of counted work, beyond what a better flow may save in the correction."""
    corrected: int = 20_000
    """The effective draws that such a correction is taken to need."""
    batch_size: int = 64
    """On one CPU. The further rows of an accelerator or a mesh are not counted as work."""
    fresh: tuple[int, int] = (64, 512)
    """The new evaluations between updates. Within these, they cost as much as the updates do."""
    scored: int = 4
    """The factor on those at the end of a round, where they decide whether to go on."""
    early: int = 100
    """Under a cap, early rounds take up to this many, since they may be the only ones."""
    wide: float = 0.8
    """The share of wide draws. A flow grows only where it has points."""
    gap: float = 0.01
    """The gap from the ELBO to the log evidence at which training is done, per ten coordinates."""
    shift: float = 0.015
    """And the most by which the correction may then move a coordinate's distribution function."""
    most_final_steps: int = 128
    stage_passes: int = 48
    """Passes of the network per solver step: four stages with their gradients, three times."""
    path_passes: int = 22
    """The same along the path gradient: there and back, with gradients."""
    path_steps: tuple[int, int] = (6, 10)
    """The fewest and the most solver steps there."""


_SETTINGS = _Settings()


def weigh(target: Target, x: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    """Log importance weights, with `-inf` where the model or the solve fails."""
    log_weights = target.log_densities(x) - log_q
    return np.where(np.isnan(log_weights), -np.inf, log_weights)


def calibrated(rng: np.random.Generator, flow: Flow) -> Flow:
    """The flow with the fewest steps whose draws have the density that comes with them.

    If no count does, its weights would be wrong, and the correction gets the Gaussians alone.
    """
    if flow.weights is None:
        return flow.replace(steps=VariableSteps(1))
    seed = rng.integers(2**32)

    def suffices(n: int) -> bool:
        x, log_q = flow.replace(steps=VariableSteps(n)).draw(np.random.default_rng(seed), BLOCK)
        return accuracy.meets(log_q, flow.replace(steps=VariableSteps(4 * n + 3)).pull(x)[1])

    steps = accuracy.fewest(suffices, _SETTINGS.most_final_steps)
    return flow.replace(steps=VariableSteps(steps or 1), weights=flow.weights if steps else None)


class Problem(NamedTuple):
    """What a flow is trained on."""

    evaluate: Evaluate
    cost: float
    """The rough nanoseconds of one evaluation."""
    allowance: float = math.inf
    """The most evaluations to spend."""
    block: int = 1
    """Evaluations come in multiples of this."""
    target: Target | None = None
    """The density, if compiled updates may evaluate it themselves."""
    truncated: bool = False
    """Whether it rules out some of the Gaussians' draws."""


class Trained(NamedTuple):
    """A flow on the host, and the evaluations that it has learned from."""

    flow: Flow
    store: Store


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Trains flows on the host, and writes what happened into `history`."""

    key: Array
    history: History
    max_steps: float
    effort: float
    mesh: Mesh | None
    progress_bar: bool

    def run(
        self, rng: np.random.Generator, problem: Problem, start: Trained, *, skip: bool = False
    ) -> Trained:
        """The best flow of all rounds, or of those before Ctrl-C or a failure."""
        training = _Training(self, rng, problem, *start)
        try:
            with np.errstate(all="ignore"):
                training.run(skip)
        except KeyboardInterrupt:
            self.history.interrupted = True
        except FloatingPointError:  # The correction gives an answer from any flow.
            pass
        return Trained(training.best, training.store)


class _Score(NamedTuple):
    elbo: float
    gap: float
    efficiency: float
    is_close: bool


class _Training:
    def __init__(
        self, trainer: Trainer, rng: np.random.Generator, problem: Problem, flow: Flow, store: Store
    ):
        self.trainer, self.rng, self.problem = trainer, rng, problem
        self.best, self.flow, self.store, self.left = flow, flow, store, problem.allowance
        pairs = _SETTINGS.batch_size // 2 * widening(_SETTINGS.batch_size * flow.mixture.dim, 4)
        self.batch_size = 2 * devices.whole_share(pairs, trainer.mesh)
        self.batches: list[tuple[np.ndarray, np.ndarray]] = []
        self.score = _Score(-math.inf, math.inf, 0.0, False)
        self.path_steps = 0
        """The solver's steps along the path gradient, or 0 in a regression on the store."""

    def run(self, skip: bool) -> None:
        trainer, history, dim = self.trainer, self.trainer.history, self.flow.mixture.dim
        first = min(BLOCK, max(4 * _SETTINGS.early, _SETTINGS.budget / 30 / self.problem.cost))
        count = self._whole(min(first, self.left / 5))
        if count < 2 or (history.interrupted and math.isfinite(self.left)):
            return
        best = self._gather(self.flow, count)
        history.record(-best.elbo)
        # Within the usual budget, a network gains less on a large model than tempering does.
        if skip or best.is_close or (dim > LARGE and trainer.effort <= 1) or not len(self.store.x):
            return
        if self.flow.weights is None:
            weights = Weights.identity(trainer.key, self.flow.mixture)
            self.flow = self.flow.replace(weights=weights).on_host()
        self._rounds(best)

    def _rounds(self, best: _Score) -> None:
        trainer, history, dim = self.trainer, self.trainer.history, self.flow.mixture.dim
        solves = _SETTINGS.stage_passes * STEPS * self.flow.stage_cost
        is_cheap = self.problem.target is not None and self.problem.cost < solves
        along_path = is_cheap and best.gap > _SETTINGS.far and dim <= LARGE
        schedule = _SETTINGS.path_rounds if along_path else _SETTINGS.rounds
        rounds = [(int(n * max(1, trainer.effort)), size, rate) for n, size, rate in schedule]
        budget, update = trainer.effort * _SETTINGS.budget, _SETTINGS.batch_size * solves
        for index, (planned, chunk, rate) in enumerate(rounds):
            if along_path:
                self.path_steps = hosts.agreed(self._needed_steps(), trainer.mesh)
                solves = _SETTINGS.path_passes * self.path_steps * self.flow.stage_cost
                update = _SETTINGS.batch_size * (self.problem.cost + solves)
                rate *= np.clip(3 * math.sqrt(self.score.gap), 0.3, 1)
            later = sum(n / size + _SETTINGS.scored for n, size, _ in rounds[index:])
            early = min(_SETTINGS.early, 0.6 * self.left / (planned / chunk + _SETTINGS.scored))
            balanced = np.clip(chunk * update / self.problem.cost, *_SETTINGS.fresh)
            count = self._whole(min(balanced, max(self.left / later, early)))
            cost = update + count * self.problem.cost / chunk
            saving = _SETTINGS.corrected * self.problem.cost * (1 / best.efficiency - 1)
            # Whoever caps the evaluations values them above any solve.
            funds = math.inf if math.isfinite(self.left) and dim <= LARGE else budget + saving
            affordable = min(planned, funds / cost)
            length = int(min(affordable, trainer.max_steps - history.num_steps))
            # A round much shorter than the last cannot win back what its restart loses.
            if history.interrupted or length < 1 or affordable < planned / 4 or not count:
                break
            budget = max(budget - length * cost, 0)
            rate /= 4 if dim > LARGE else 1
            self._round(Plan(f"round {index + 1}", length, chunk, math.inf, rate), count)
            if self.score.gap < best.gap or self.score.elbo > best.elbo:
                best, self.best = self.score, self.flow
            if best.is_close:
                break

    def _round(self, plan: Plan, count: int) -> None:
        trainer, history = self.trainer, self.trainer.history
        first = history.num_steps
        end = first + plan.num_steps

        def validate(weights: Weights) -> float:
            wanted = count * (_SETTINGS.scored if history.num_steps == end else 1)
            flow = self.flow.replace(weights=weights).on_host()
            return -self._gather(flow, self._whole(min(wanted, self.left))).elbo

        weights, _ = train(
            jax.random.fold_in(trainer.key, 2**20 + len(history.stages)),
            on_device(self.flow.weights),
            -self.score.elbo,
            self._objective(),
            validate,
            plan,
            history,
            trainer.mesh,
            trainer.progress_bar,
            self._objective,
        )
        self.flow = self.flow.replace(weights=weights).on_host()
        if self.path_steps and self.problem.target:
            each = self.batch_size * (1 + self.problem.truncated)
            self.problem.target.tally.spend((history.num_steps - first) * each)

    def _needed_steps(self) -> int:
        """Enough steps that solver error is small beside what is left to gain."""
        least, most = _SETTINGS.path_steps
        seed = self.rng.integers(2**32)

        def log_q(steps: int) -> np.ndarray:
            flow = self.flow.replace(steps=VariableSteps(steps))
            return flow.draw(np.random.default_rng(seed), _SETTINGS.fresh[1])[1]

        reference = log_q(4 * most)
        steps = accuracy.fewest(
            lambda n: bool(np.nanmean(np.abs(log_q(n) - reference)) < self.score.gap / 2), most
        )
        return max(steps or most, least, self.path_steps)

    def _whole(self, count: float) -> int:
        return int(count // self.problem.block * self.problem.block)

    def _gather(self, flow: Flow, count: int) -> _Score:
        """Evaluate the model at new draws of `flow`, which no update has seen, and score it."""
        if count < 2:
            return self.score
        draws = Draws.of(self.rng, flow, count, _SETTINGS.wide)
        new = Store(draws.x, *self.problem.evaluate(np.nan_to_num(draws.x)), draws.log_proposal)
        draws, new = hosts.agreed((draws, new), self.trainer.mesh)
        self.store, self.left = self.store.joined(new), self.left - count
        self.batches.append((new.log_weights, draws.shares))
        self.score = hosts.agreed(_score(draws, new), self.trainer.mesh)
        return self.score

    def _objective(self) -> Objective:
        """The loss, with the evidence and the modes' weights that the later batches give."""
        recent = self.batches[len(self.batches) // 2 :]
        log_weights, shares = map(np.concatenate, zip(*recent, strict=True))
        valid = np.sort(log_weights[np.isfinite(log_weights)])
        log_evidence = np.median(self.store.log_weights)
        if len(valid):
            log_weights = np.minimum(log_weights, valid[-1 - int(np.sqrt(len(valid)) / 3)])
            log_evidence = logsumexp(log_weights) - np.log(len(log_weights))
            # A mode that these draws happened to miss keeps some of its weight.
            old = self.flow.mixture
            masses = softmax(log_weights) @ shares + 1e-3 * np.exp(old.log_weights)
            self.flow = self.flow.replace(mixture=old.weighted(np.log(masses)))
        if self.path_steps and (target := self.problem.target):
            parts = on_device(self.flow.mixture), target, FixedSteps(self.path_steps)
            return PathObjective(*parts, self.batch_size, self.problem.truncated)
        return Regression.of(self.rng, self.flow.mixture, self.store, log_evidence, self.batch_size)


def _score(draws: Draws, new: Store) -> _Score:
    elbo, log_weights, dim = draws.elbo(new.log_p), new.log_weights, new.x.shape[1]
    if not math.isfinite(elbo):
        return _Score(elbo, math.inf, 1 / len(new.x), False)
    valid = np.isfinite(log_weights)
    plain, weights = draws.plain[valid] / draws.plain[valid].sum(), softmax(log_weights[valid])
    gap = float(plain @ np.log((plain + 1e-300) / (weights + 1e-300)))
    efficiency = 1 / np.sum(weights**2 / (plain + 1e-300))
    is_close = gap < _SETTINGS.gap * max(1, dim / 10) and (
        shift_of_quantiles(new.x[valid], plain, weights) < _SETTINGS.shift
    )
    return _Score(elbo, gap, max(efficiency, 1 / len(new.x)), is_close)
