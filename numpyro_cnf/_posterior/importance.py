"""The cheapest correction: importance sampling from the flow."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from numpyro_cnf._guides.flow import BLOCK, Flow
from numpyro_cnf._guides.training import weigh
from numpyro_cnf._model.target import Target
from numpyro_cnf._stats.pareto import smooth
from numpyro_cnf._stats.weights import elbo_and_gap


@dataclasses.dataclass(frozen=True)
class _Settings:
    draws: int = 16 * BLOCK
    cells: int = 2**24
    """The most numbers in one batch of draws."""
    batches: int = 4
    work: float = 2e9
    """The same in counted nanoseconds."""
    error: float = 0.015
    pareto_k: float = 0.6
    """Estimates are useless from 0.7 (Vehtari et al. 2024), and k itself is uncertain by 0.1."""
    harmless: float = 0.001
    """No tail matters while the largest weight has less than this share of the total."""


_SETTINGS = _Settings()
GOAL = 0.007
"""More draws follow while the evidence's standard error is above this."""


class Importance(NamedTuple):
    """What a set of importance weights estimates. `Posterior` explains the fields."""

    elbo: float
    log_evidence: float
    log_evidence_error: float
    pareto_k: float
    efficiency: float
    rejected: float
    largest: float
    """The share of the largest weight."""

    @classmethod
    def of(cls, log_weights: np.ndarray) -> "Importance":
        """Summarise log weights, in which `-inf` marks a draw that the model rules out."""
        elbo = elbo_and_gap(log_weights)[0]
        if not np.isfinite(elbo):
            return cls(elbo, np.nan, np.inf, np.inf, 0.0, 1.0, np.inf)
        weights = softmax(log_weights) * len(log_weights)
        error, efficiency = weights.std() / np.sqrt(len(weights)), 1 / np.mean(weights**2)
        rest = (
            error,
            smooth(log_weights)[1],
            efficiency,
            np.isinf(log_weights).mean(),
            weights.max() / len(weights),
        )
        return cls(elbo, float(logsumexp(log_weights) - np.log(len(weights))), *map(float, rest))

    @property
    def passes(self) -> bool:
        """Whether importance sampling is all that the posterior needs."""
        light = self.pareto_k <= _SETTINGS.pareto_k or self.largest < _SETTINGS.harmless
        return light and self.log_evidence_error <= _SETTINGS.error


def importance_sample(
    rng: np.random.Generator, target: Target, flow: Flow, *, hurry: bool
) -> Importance:
    """Weigh draws from a flow on the host, with more of them if that can help."""
    count = int(np.clip(_SETTINGS.cells // target.dim, 2 * BLOCK, _SETTINGS.draws))
    if hurry:
        return Importance.of(weigh(target, *flow.draw(rng, 2 * BLOCK)))
    log_weights, most = np.zeros(0), count * _SETTINGS.batches
    size = BLOCK * int(np.clip(_SETTINGS.work / target.cost, 2 * BLOCK, count) // BLOCK)
    while len(log_weights) < most:
        log_weights = np.r_[log_weights, weigh(target, *flow.draw(rng, size))]
        result = Importance.of(log_weights)
        at_best = result.log_evidence_error * np.sqrt(len(log_weights) / most)
        is_settled = result.passes or len(log_weights) >= count
        if (result.log_evidence_error < GOAL and is_settled) or at_best > _SETTINGS.error:
            break
    return result
