"""Measure how well each group is fitted, and train the flow that they share."""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_cnf import _checks
from numpyro_cnf._guides.structured import TRAINING_STEPS, LocalWeights, StructuredFlow
from numpyro_cnf._guides.training import Trainer
from numpyro_cnf._model.groups import Groups
from numpyro_cnf._model.target import on_device
from numpyro_cnf._structure.averages import Rule
from numpyro_cnf._structure.grouped import Grouped, new_seeds
from numpyro_cnf._training.loop import Objective, Plan, train


@dataclasses.dataclass(frozen=True)
class _Settings:
    visible: float = 0.015
    """The mean gap of a group, in nats, from which training pays: a skewness of about 0.4."""
    scored: int = 2**18
    """The groups, over all its draws, in a score."""
    batch: int = 1024
    """The same in an update."""
    updates: tuple[int, int] = (100, 600)
    budget: float = 30e9
    step_cost: float = 2500.0
    """The nanoseconds of one solver step of one group, there and back, with gradients."""
    learning_rate: float = 0.02
    gradient_limit: float = 20.0


_SETTINGS = _Settings()


class GroupScore(NamedTuple):
    """How far plain draws are from the posterior."""

    log_weights: np.ndarray
    """The importance weights of some whole draws."""
    gaps: np.ndarray
    """Each group's KL divergence, given the globals, where the model has a density."""


class Scorer:
    """Scores flows that differ only in their locals, on the same draws."""

    def __init__(
        self, rng: np.random.Generator, flow: StructuredFlow, marginal: Grouped, rule: Rule
    ):
        count = int(np.clip(_SETTINGS.scored // marginal.groups.split.num_groups, 32, 2048))
        self.marginal, self._seed = marginal, rng.integers(2**32)
        self.theta, self._log_q = flow.flow.draw(rng, count)
        parts = marginal.estimates(self.theta, new_seeds(rng, count), rule)
        self._log_means = np.concatenate([part.log_means for part in parts])

    def __call__(self, flow: StructuredFlow) -> GroupScore:
        x, log_q = flow.complete(np.random.default_rng(self._seed), self.theta)
        terms, rest = map(np.asarray, _terms(self.marginal.groups, on_device(x)))
        self.marginal.target.tally.count += len(x)
        with np.errstate(invalid="ignore"):
            gaps = np.ma.masked_invalid(self._log_means - (terms - log_q)).mean(0, float)
            log_weights = (terms - log_q).sum(1, float) + rest - self._log_q
        return GroupScore(
            np.where(np.isfinite(log_weights), log_weights, -np.inf), gaps.filled(np.inf)
        )


@jax.jit
def _terms(groups: Groups, x: Array) -> tuple[Array, Array]:
    return jax.lax.map(lambda x: groups(*groups.split.separate(x)), x)


class _LocalObjective(Objective):
    """The groups' mean negative ELBO, at draws of the globals."""

    flow: StructuredFlow
    groups: Groups
    theta: Array
    num_particles: int = eqx.field(static=True)

    def draw(self, key: Array) -> tuple[Array, Array]:
        keys = jax.random.split(key, 1 + self.num_particles)
        return keys[1:], jax.random.choice(keys[0], self.theta, (self.num_particles,))

    def loss(self, params: LocalWeights, batch: tuple[Array, Array]) -> tuple[Array, Array]:
        flow = dataclasses.replace(self.flow, local=params)

        def one(key: Array, theta: Array) -> tuple[Array, Array]:
            u, log_q = flow.path_locals(key, theta, _SETTINGS.gradient_limit)
            terms, rest = self.groups(theta, u)
            return jnp.where(jnp.isfinite(log_q - terms), log_q - terms, 0), rest

        losses, rest = jax.vmap(one)(*batch)
        return losses.mean(), jnp.mean(losses.sum(1) - rest + self.flow.flow.pull(batch[1])[1])


def with_shared_flow(
    trainer: Trainer, flow: StructuredFlow, scorer: Scorer
) -> tuple[StructuredFlow, GroupScore]:
    """Train the shared flow if the groups' Gaussians leave a visible error, and score it."""
    groups, history, score = scorer.marginal.groups, trainer.history, scorer(flow)
    count = groups.split.num_groups
    particles = -(-_SETTINGS.batch // count)
    cost = particles * (groups.cost + count * TRAINING_STEPS * _SETTINGS.step_cost)
    least, most = _SETTINGS.updates
    affordable = min(most * max(1, trainer.effort), trainer.effort * _SETTINGS.budget / cost)
    length = int(min(affordable, trainer.max_steps - history.num_steps))
    is_whole = np.isfinite(score.log_weights).all()  # Gradients do not see a hard edge.
    if not (
        score.gaps.mean() > _SETTINGS.visible and is_whole and affordable >= least and length > 0
    ):
        return flow, score

    def loss_of(local: LocalWeights | None) -> float:
        return -float(scorer(dataclasses.replace(flow, local=local)).log_weights.mean())

    key, first = jax.random.fold_in(_checks.random_key(trainer.key), 2**21), history.num_steps
    gaussians = StructuredFlow(on_device(flow.flow.replace(weights=None)), flow.conditional)
    local, _ = train(
        key,
        LocalWeights.identity(key, flow.conditional),
        -float(score.log_weights.mean()),
        _LocalObjective(gaussians, groups, on_device(scorer.theta), particles),
        loss_of,
        Plan("shared flow", length, max(length // 3, 1), math.inf, _SETTINGS.learning_rate),
        history,
        None,
        trainer.progress_bar,
    )
    scorer.marginal.target.tally.count += (history.num_steps - first) * particles
    flow = dataclasses.replace(flow, local=local)
    return flow, scorer(flow)
