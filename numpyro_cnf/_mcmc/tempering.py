"""Tempered sequential Monte Carlo from a flow to the posterior (Del Moral et al. 2006).

A pilot run chooses the temperatures and tunes the moves. Later runs follow its plan, so they
are independent and their estimates of the evidence are unbiased.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from numpyro_cnf._device import full_products
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._mcmc.metric import estimate_metric
from numpyro_cnf._mcmc.moves import LocalMove, Particles, blackjax, jump, tempered_hmc_step
from numpyro_cnf._mcmc.proposal import SOLVER, propose, steps_for_jumps
from numpyro_cnf._mcmc.work import leapfrog_cost, noise_cost, solve_cost
from numpyro_cnf._model.target import Rows, Target, on_device
from numpyro_cnf._ode.steps import VariableSteps
from numpyro_cnf._stats.mixing import Summaries, correlation, memory
from numpyro_cnf._stats.weights import bridge


@dataclasses.dataclass(frozen=True)
class _Settings:
    effective_share: float = 0.8
    """What each temperature keeps of the effective sample."""
    acceptance: float = 0.75
    duration: float = 1.5
    """A quarter of an orbit in a unit Gaussian, which makes a draw independent."""
    leapfrog: tuple[int, int] = (3, 64)
    """The fewest and the most steps of a trajectory."""
    memory: tuple[float, float] = (0.6, 0.15)
    """The correlation at which moves stop: on the way, and at the posterior. There a run moves
    twice as long, and keeps its particles both times."""
    noise: float = 0.12
    """The chance correlation that those limits allow for."""
    reach: float = 0.999
    """The quantile of the flow's log weights at twice which it proposes too seldom to help."""
    shortfall: float = 3.5
    """The mass that slow moves leave missing there, over the mass that they bring. It was up to 4
    on centred hierarchies and heavy tails with known answers."""
    unreached: float = 0.025
    """Local moves go on while this much mass may be missing there."""
    local_sweeps: int = 12
    """Local moves that need more sweeps than this count as slow, however long they run."""
    least_sweeps: tuple[int, int] = (2, 4)
    most_sweeps: tuple[int, int] = (12, 32)
    solves: int = 5
    """Those of a sweep: two for its jump, and three for its local move."""


_SETTINGS = _Settings()


class Stage(NamedTuple):
    """One temperature, and how to move there. A sweep is one jump and one local move."""

    beta: float
    move: LocalMove
    sweeps: int
    summaries: Summaries
    local_memory: float = 0.0
    """The correlation that local moves leave without jumps. Only the last stage measures it."""


class Run(NamedTuple):
    """Particles from the posterior, and how the last stage's moves changed their summaries."""

    x: Rows
    log_evidence: float
    variance: float
    """The variance that `log_evidence` would have if every stage mixed perfectly."""
    bridge: float
    """The log evidence by a bridge between draws from the flow and `x`."""
    overlap: float
    """How much the flow and the posterior overlap, from 0 to 1."""
    unreached: float
    """The mass that may be missing beyond the flow's draws."""
    memory: np.ndarray
    """The correlation that they left."""
    drift: np.ndarray
    """The change in the mean, in standard deviations."""


class OutOfBudget(Exception):
    """A run would need more work than it may have."""


class Path:
    """Runs from a flow on the host to `target`. `spent` counts their work, in nanoseconds."""

    def __init__(
        self,
        rng: np.random.Generator,
        target: Target,
        flow: Flow,
        size: int,
        *,
        several_modes: bool,
        on_sweep: Callable[[float], object],
    ):
        self.spent, self.size, self._several_modes = 0.0, size, several_modes
        self._rng, self._target, self._flow, self._on_sweep = rng, target, flow, on_sweep
        self._reach = np.inf  # The log weight beyond the current run's draws from the flow.
        compiled = on_device(flow)
        steps = steps_for_jumps(compiled)
        self._proposal = compiled.replace(steps=VariableSteps(steps, SOLVER))
        self._solve_cost = _SETTINGS.solves * solve_cost(flow, steps)

    def cost(self, stages: Sequence[Stage]) -> float:
        """The work of one run through `stages`."""
        return sum(stage.sweeps * self._sweep_cost(stage.move) for stage in stages)

    def pilot(self, budget: float) -> tuple[list[Stage], Run]:
        """Choose the stages on the way. Past a tenth of `budget`, take the fewest moves."""
        stages: list[Stage] = []

        def next_stage(index: int, log_weights: np.ndarray) -> float:
            if self.spent > budget / 2:
                raise OutOfBudget
            beta = stages[-1].beta if stages else 0.0
            share = _SETTINGS.effective_share * np.isfinite(log_weights).mean()
            step = float(_increment(_rounded(log_weights), share, 1 - beta))
            return 1.0 if step > (1 - beta) * (1 - 1e-6) else beta + step

        def moves(index: int, beta: float, particles: Particles) -> tuple[Stage, list]:
            step_size = stages[-1].move.step_size if stages else self._target.dim**-0.25
            stage, states = self._tuned(beta, particles, step_size, budget / 10)
            stages.append(stage)
            return stage, states

        return stages, self._run(next_stage, moves)

    def follow(self, stages: Sequence[Stage]) -> Run:
        """One more run through the pilot's stages."""

        def moves(index: int, beta: float, particles: Particles) -> tuple[Stage, list]:
            stage, states = stages[index], [particles]
            for sweeps in (stage.sweeps // 2, stage.sweeps - stage.sweeps // 2):
                states.append(self._sweeps(states[-1], beta, stage.move, sweeps)[0])
            return stage, states

        return self._run(lambda index, _: stages[index].beta, moves)

    def _run(self, next_beta: Callable, moves: Callable) -> Run:
        # Draws from the flow cost little beside moves, and more of them sharpen a bridge.
        particles, *others = (self._draw() for _ in range(4))
        first = np.concatenate(
            [np.where(p.trusted, _log_weights(p), -np.inf) for p in (particles, *others)]
        )
        self._reach = np.quantile(first, _SETTINGS.reach, method="lower") + np.log(2)
        beta, index, log_evidence, variance = 0.0, 0, 0.0, 0.0
        while beta < 1:
            log_weights = _log_weights(particles)
            if np.isinf(log_weights).all():
                raise OutOfBudget
            previous, beta = beta, next_beta(index, log_weights)
            log_weights = np.where(np.isinf(log_weights), -np.inf, (beta - previous) * log_weights)
            total = logsumexp(log_weights)
            weights = np.exp(log_weights - total)
            log_evidence += total - np.log(self.size)
            variance += np.sum(weights**2) - 1 / self.size
            ancestors = np.asarray(_ancestors(self._seed(), _rounded(weights)))
            # Rounding in the running sum of the weights could pick one that is zero.
            ancestors = np.where(weights[ancestors] > 0, ancestors, weights.argmax())
            stage, states = moves(index, beta, Particles(*(a[ancestors] for a in particles)))
            particles, index = states[-1], index + 1
        start, halfway, end = (stage.summaries(_columns(state)) for state in states)
        drift = (end.mean(0) - start.mean(0)) / np.maximum(end.std(0), 1e-6)
        kept = memory(start, halfway, end, within_modes=self._several_modes)
        # A particle's two states are neighbors, so that an autocorrelation shows their dependence.
        x = np.stack([state.x for state in states[1:]], 1).reshape(-1, self._target.dim)
        bridged = bridge(first, np.concatenate([_excess(state) for state in states[1:]]))
        unreached = self._unreached(states[1:], stage.local_memory)
        return Run(x, log_evidence, variance, *bridged, unreached, kept, drift)

    def _unreached(self, states: list[Particles], local_memory: float) -> float:
        """Jumps make particles look mixed, but only local moves fill what the flow misses."""
        arrived = np.mean([_excess(state) > self._reach for state in states])
        return float(_SETTINGS.shortfall * arrived * local_memory**2)

    def _draw(self) -> Particles:
        x, log_q, trusted = map(np.asarray, _draw(self._seed(), self._proposal, self.size))
        return Particles(x, self._target.log_densities(x), log_q, trusted)

    def _tuned(
        self, beta: float, particles: Particles, step_size: float, patience: float
    ) -> tuple[Stage, list[Particles]]:
        """Move until the particles forget where they were, and adapt the step size meanwhile."""
        last = beta == 1
        metric = estimate_metric(self._flow.mixture, particles.x)
        summaries = Summaries.of(self._rng, _columns(particles))
        # The largest of many correlations is high by chance alone.
        noise = max(np.sqrt(2 * np.log(self._target.dim) / self.size) - _SETTINGS.noise, 0)

        # Steps that cost little beside the solves are nearly free, and short ones get further
        # into thin tails and necks.
        step_cost = leapfrog_cost(self._target, metric)
        least = np.clip(self._solve_cost / 2 / step_cost, *_SETTINGS.leapfrog)
        longest = min(1.0, 2 * _SETTINGS.duration / least)
        step_size = min(step_size, longest)

        def move() -> LocalMove:
            steps = np.clip(np.ceil(_SETTINGS.duration / step_size), least, _SETTINGS.leapfrog[1])
            return LocalMove(metric, np.float32(step_size), np.int32(steps))

        def moved(start: Particles, jumps: bool, suffices: Callable) -> tuple[list, int, float]:
            nonlocal step_size
            most = _SETTINGS.most_sweeps[last] if jumps else _SETTINGS.local_sweeps
            states = [start]
            for sweeps in itertools.count(1):
                particles, accepted = self._sweeps(states[-1], beta, move(), 1, jumps)
                change = np.exp(1.5 * (accepted - _SETTINGS.acceptance))
                step_size = min(longest, step_size * change)
                states.append(particles)
                if sweeps % 2 or sweeps < _SETTINGS.least_sweeps[last]:
                    continue
                marks = (summaries(_columns(state)) for state in states[:: sweeps // 2])
                kept = max(memory(*marks, within_modes=self._several_modes).max() - noise, 0.0)
                if not jumps:  # Particles that are stuck out there would pass for another mode.
                    beyond = (1.0 * (_excess(s)[:, None] > self._reach) for s in (start, particles))
                    kept = max(kept, correlation(*beyond)[0])
                if suffices(kept, states) or sweeps >= most or (jumps and self.spent > patience):
                    break
            return states[:: sweeps // 2], sweeps, kept

        def is_filled(kept: float, states: list[Particles]) -> bool:
            return self._unreached(states, kept) < _SETTINGS.unreached

        states, sweeps, _ = moved(particles, True, lambda kept, _: kept < _SETTINGS.memory[last])
        if not last:
            return Stage(beta, move(), sweeps, summaries), states
        _, local_sweeps, local_memory = moved(states[-1], False, is_filled)
        return Stage(beta, move(), max(2 * sweeps, local_sweeps), summaries, local_memory), states

    def _sweep_cost(self, move: LocalMove) -> float:
        gradients = (int(move.num_leapfrog) + 2) * leapfrog_cost(self._target, move.metric)
        return self.size * (gradients + self._solve_cost + noise_cost(self._target.dim))

    def _sweeps(
        self, particles: Particles, beta: float, move: LocalMove, count: int, jumps: bool = True
    ) -> tuple[Particles, float]:
        """The particles after `count` sweeps on the device, and the last one's acceptance rate."""
        target, flow, moved = self._target, self._proposal, on_device(particles)
        for _ in range(count):
            moved, accepted = _sweep(self._seed(), moved, target, flow, move, _rounded(beta), jumps)
            target.tally.count += self.size * (int(move.num_leapfrog) + 2 + (flow.weights is None))
            self.spent += self._sweep_cost(move)
            self._on_sweep(beta)
        x, log_p, log_q, trusted = map(np.asarray, moved)
        return Particles(x, log_p.astype(float), log_q, trusted), float(accepted)

    def _seed(self) -> np.ndarray:
        return self._rng.integers(2**32, size=2, dtype=np.uint32)


def _log_weights(particles: Particles) -> np.ndarray:
    log_weights = particles.log_p - particles.log_q
    return np.where(np.abs(log_weights) < 1e30, log_weights, -np.inf)


def _excess(particles: Particles) -> np.ndarray:
    """Log weights at the posterior's draws. The flow counts only where its solve is accurate."""
    return np.where(particles.trusted, particles.log_p - particles.log_q, np.inf)


def _columns(particles: Particles) -> np.ndarray:
    return np.c_[particles.x, particles.log_p, particles.log_p - particles.log_q].astype(float)


def _rounded(values: object) -> np.ndarray:
    return np.asarray(values, jnp.result_type(float))


_key = functools.partial(jax.random.wrap_key_data, impl="threefry2x32")


@jax.jit(static_argnums=2)
def _draw(seed: Array, flow: Flow, size: int) -> tuple[Array, Array, Array]:
    return propose(flow, jax.random.split(_key(seed), size))


@jax.jit
@full_products()
def _sweep(
    seed: Array,
    particles: Particles,
    target: Target,
    flow: Flow,
    move: LocalMove,
    beta: Array,
    jumps: Array,
) -> tuple[Particles, Array]:
    jump_keys, move_keys = jax.random.split(_key(seed), (2, len(particles.x)))
    jumped, _ = jump(jump_keys, particles, target, flow, beta)
    particles = jax.tree.map(lambda new, old: jnp.where(jumps, new, old), jumped, particles)
    particles, accepted, _ = tempered_hmc_step(move_keys, particles, target, flow, move, beta)
    return particles, accepted.mean()


@jax.jit
def _increment(log_weights: Array, share: Array, most: Array) -> Array:
    centred = log_weights - log_weights.max()
    smc = blackjax().smc
    return smc.ess.ess_solver(lambda w: w, centred, share, most, smc.solver.dichotomy)


@jax.jit
def _ancestors(seed: Array, weights: Array) -> Array:
    return blackjax().smc.resampling.systematic(_key(seed), weights, len(weights))
