"""Points at which the model was evaluated, and the wider flow that draws them."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from numpyro_cnf._distributions import accuracy
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._model.target import Rows, Values
from numpyro_cnf._ode.steps import VariableSteps
from numpyro_cnf._stats.weights import resample

# A wide draw stretches one coordinate of its noise by the first factor, or all of them by what
# adds about the second to its radius.
_ONE, _ALL = 2.5, 1.2
_MOST_CELLS = 2**23


class Store(NamedTuple):
    """Evaluations of the model, oldest first."""

    x: Rows
    log_p: Values
    gradients: Rows
    """NaN where only the value was computed."""
    log_proposal: Values
    """The density that each point was drawn from."""

    @classmethod
    def empty(cls, dim: int) -> "Store":
        """A store with no points."""
        return cls(np.zeros((0, dim)), np.zeros(0), np.zeros((0, dim)), np.zeros(0))

    def joined(self, new: "Store") -> "Store":
        """With the points of `new` that have a density, and as many old ones as suit the memory."""
        valid, most = np.isfinite(new.log_weights), max(_MOST_CELLS // self.x.shape[1], 1024)
        return Store(*(np.r_[a, b[valid]][-most:] for a, b in zip(self, new, strict=True)))

    @property
    def log_weights(self) -> Values:
        """Log importance weights, with `-inf` where the model or the solve failed."""
        return np.nan_to_num(self.log_p - self.log_proposal, nan=-np.inf, neginf=-np.inf)


class Draws(NamedTuple):
    """Draws from a flow, some of them from a wider base, which reach beyond its tails."""

    x: Rows
    log_proposal: Values
    log_q: Values
    """The density of the flow itself."""
    shares: np.ndarray
    """How much each point belongs to each mode."""

    @classmethod
    def of(cls, rng: np.random.Generator, flow: Flow, count: int, wide: float) -> "Draws":
        """Draw from a flow on the host by a converged solve, with a share `wide` of wide draws."""
        mixture, dim = flow.mixture, flow.mixture.dim
        broad = mixture.weighted(mixture.log_weights / 2)  # Light modes get more than their share.
        kinds, stretch = rng.random(count) / wide, 1 + _ALL / np.sqrt(dim)
        labels = np.zeros(count, int)
        for source, rows in ((broad, kinds < 1), (mixture, kinds >= 1)):
            size = int(rows.sum())
            labels[rows] = resample(rng, np.exp(source.log_weights), max(size, 1))[:size]
        noise = rng.standard_normal((count, dim))
        noise[kinds < 0.5] *= stretch
        single = np.flatnonzero((kinds >= 0.5) & (kinds < 1))
        noise[single, rng.integers(dim, size=len(single))] *= _ONE
        z = mixture.place(labels, noise)

        squares, parts = mixture.noises(z) ** 2 / 2, mixture.log_parts(z)
        widened = np.logaddexp(
            squares.sum(-1) * (1 - stretch**-2) - dim * np.log(stretch),
            logsumexp(squares * (1 - _ONE**-2), -1) - np.log(dim * _ONE),
        )
        gain = logsumexp(broad.log_parts(z) + widened, 1) - logsumexp(parts, 1)
        x, log_q = _pushed(flow, z)
        log_proposal = log_q + np.logaddexp(np.log1p(-wide), np.log(wide / 2) + gain)
        return cls(x, log_proposal, log_q, softmax(parts, 1))

    @property
    def plain(self) -> Values:
        """The weights under which these stand for draws of the flow itself. Their sum is one."""
        ratios = np.nan_to_num(np.exp(self.log_q - self.log_proposal), nan=1.0)
        return ratios / ratios.sum()

    def elbo(self, log_p: Values) -> float:
        """The ELBO of the flow, without the draws that the model rules out."""
        valid, plain = np.isfinite(log_p - self.log_q), self.plain
        if valid.sum() < 2:
            return -np.inf
        mean = np.average((log_p - self.log_q)[valid], weights=plain[valid])
        return float(mean + np.log(plain[valid].sum()))


def _pushed(flow: Flow, z: Rows) -> tuple[Rows, Values]:
    points: list[Rows] = []

    def log_q(steps: int) -> Values:
        x, log_q = flow.replace(steps=VariableSteps(steps)).push(z)
        points[:] = [x]
        return log_q

    settled = accuracy.converge(log_q, accuracy.TOLERANCE / 2, accuracy.MOST_VALIDATION_STEPS, 5)
    return points[0], settled
