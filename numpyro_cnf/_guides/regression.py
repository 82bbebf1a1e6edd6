"""The loss that sees stored evaluations, and never the model."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_cnf._guides.flow import Flow, Weights
from numpyro_cnf._guides.store import Store
from numpyro_cnf._model.target import on_device
from numpyro_cnf._search.mixture import Mixture
from numpyro_cnf._training.loop import Objective
from numpyro_cnf._training.regression import Pulls, jittered, regress, robust_slope

STEPS = 4
"""The solver's steps in training."""
_POOL, _POOL_CELLS = 8192, 2**21
# The log of the most weight that one point has.
_HEAVIEST = 1.5
_FAR_BELOW = -1e4


class _Points(NamedTuple):
    """Stored points before the whitening, with densities that are normalised there."""

    u: Array
    labels: Array
    log_p: Array
    score: Array
    """The gradient in the units of the labelled mode, or NaN."""
    log_proposal: Array


class Regression(Objective):
    """Fit the flow's log density, and its gradient, to the model's at stored points.

    The values are compared at the estimated evidence, with no free constant. Mass that leaked to
    where there are no points would lower them all, and so cannot hide. Both terms are robust, and
    a point counts only while the flow or the posterior has mass near it.
    """

    mixture: Mixture
    points: _Points
    log_evidence: Array
    batch_size: int = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        rng: np.random.Generator,
        mixture: Mixture,
        store: Store,
        log_evidence: float,
        batch_size: int,
    ) -> "Regression":
        """The loss on a fixed number of the store's points, so that it compiles once."""
        size = int(np.clip(_POOL_CELLS // mixture.dim, 256, _POOL))
        index = np.resize(rng.permutation(len(store.x)), size)
        x, log_p, gradients, log_proposal = (a[index] for a in store)
        whitening = mixture.whitening
        u, score = whitening.inv(x), whitening.spread(gradients * whitening.scale)
        labels = mixture.log_parts(u).argmax(1)
        for label, root in enumerate(mixture.roots):
            own = labels == label
            score[own] = score[own] @ root if root.ndim == 2 else score[own] * root
        log_p = np.maximum(log_p - log_evidence + whitening.log_det(), _FAR_BELOW)
        points = _Points(
            u, labels, log_p, np.clip(score, -1e8, 1e8), log_proposal + whitening.log_det()
        )
        mixture, points, level = on_device((mixture, points, np.float64(log_evidence)))
        return cls(mixture, points, level, batch_size)

    def draw(self, key: Array) -> tuple[_Points, Array]:
        uniform = jax.random.uniform(key, (self.batch_size, STEPS))
        index = (uniform[:, 0] * len(self.points.u)).astype(jnp.int32)
        return jax.tree.map(lambda a: a[index], self.points), uniform[:, 1:]

    def loss(self, params: Weights, batch: tuple[_Points, Array]) -> tuple[Array, Array]:
        """A stand-in with the loss's gradient, and the negative ELBO."""
        points, jitter = batch
        steps = jittered(jitter[0])

        def log_q(weights: Weights, offset: Array) -> Array:
            flow = Flow(self.mixture, weights, steps)
            shift, scale = flow.affine()
            u = points.u + self.mixture.stretch(points.labels, offset)
            z, log_det = flow.carry((u - shift) / scale, 1)
            return self.mixture.log_density(z) + log_det - jnp.log(scale).sum()

        loss, gap = regress(log_q, params, functools.partial(_pulls, points), points.u)
        return loss, gap - self.log_evidence


def _pulls(points: _Points, log_q: Array, score: Array) -> Pulls:
    solved = jnp.isfinite(log_q)
    log_q = jnp.where(solved, log_q, _FAR_BELOW)
    mass = jnp.minimum(jnp.maximum(points.log_p, log_q) - points.log_proposal, _HEAVIEST)
    weights, error = jax.nn.softmax(mass) * solved, log_q - points.log_p
    gap = jnp.sum(jax.nn.softmax(log_q - points.log_proposal) * error)
    return Pulls.of(weights, robust_slope(error), score, points.score, gap)
