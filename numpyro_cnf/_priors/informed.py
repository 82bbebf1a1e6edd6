"""The loss for rows whose log densities, or their gradients, are known."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions.transforms import ComposeTransform, IdentityTransform

from numpyro_cnf._data.densities import Densities
from numpyro_cnf._data.rows import Rows
from numpyro_cnf._distributions import chain
from numpyro_cnf._distributions.base import as_float
from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.weights import with_weights
from numpyro_cnf._priors.objectives import Pool
from numpyro_cnf._priors.tails import split_after_blocks
from numpyro_cnf._training.loop import Objective
from numpyro_cnf._training.regression import Pulls, jittered, regress, robust_slope

# The values have a free constant, so only the likelihood keeps the flow's mass on the rows. With
# much more weight, it raises a bump at each row, which that constant hides.
_LIKELIHOOD_WEIGHT = 0.02
_STEPS = 6


class Known(NamedTuple):
    """Rows before a flow's fixed maps, with what is known there. The rest is NaN."""

    u: Any
    condition: Any
    log_det: Any
    """That of the fixed maps."""
    values: Any
    """The log densities as they were given, less their median."""
    scores: Any
    """Their gradients in `u`."""
    log_det_slopes: Any

    @classmethod
    def of(cls, flow: CNFDistribution, densities: Densities, rows: Rows) -> tuple["Known", Rows]:
        """Those of `rows` that lie strictly inside the support of a flow in the data's units."""
        index, layout = rows.source, flow.layout
        x = densities.table.arranged_as(layout, "data").take(index)
        condition = rows.condition
        if densities.condition and flow.embedding is None:
            table = densities.condition.arranged_as(flow.condition_layout, "condition")
            condition = table.take(index)
        values = np.full(len(x), np.nan) if densities.values is None else densities.values[index]
        scores = np.full(x.shape, np.nan)
        if densities.scores is not None:
            scores = densities.scores.arranged_as(layout, "score").take(index)
        arrays = jax.tree.map(as_float, (x, condition, scores))
        u, log_det, scores, slopes = jax.device_get(_pulled_back(flow, *arrays))
        scores = scores * np.nan if densities.scores is None else scores
        known = cls(u, condition, log_det, values - np.median(values), scores, slopes)
        inside = np.flatnonzero(np.isfinite(u).all(1) & np.isfinite(log_det))
        return jax.tree.map(lambda a: a[inside], known), rows.take(inside)


@jax.jit
def _pulled_back(flow: CNFDistribution, x: Array, condition: Array | None, scores: Array) -> tuple:
    given = flow if condition is None else flow.given(condition)
    fixed = [IdentityTransform(), *split_after_blocks(given)[1]]
    u = ComposeTransform(fixed).inv(x)
    (_, log_det), pullback = jax.vjp(lambda u: chain.push(fixed, u, 1), u)
    zeros = jnp.zeros_like(log_det)
    return u, log_det, *pullback((scores, zeros)), *pullback((jnp.zeros_like(x), zeros + 1))


def inner_flow(flow: CNFDistribution) -> CNFDistribution:
    """The flow without the fixed maps after its last block."""
    inner = CNFDistribution(flow.base_dist, split_after_blocks(flow)[0], validate_args=False)
    return inner.with_fields(embedding=flow.embedding)


class Informed(Objective):
    """Likelihood, with a regression on the known values, up to a constant, and gradients."""

    flow: CNFDistribution
    known: Known
    pool: Pool
    batch_size: int = eqx.field(static=True)
    has_scores: bool = eqx.field(static=True)

    def draw(self, key: Array) -> tuple[Known, Array]:
        row_key, step_key = jax.random.split(key)
        index = self.pool.indices(row_key, self.batch_size)
        jitter = jax.random.uniform(step_key, (self.batch_size, _STEPS - 1))
        return jax.tree.map(lambda a: a[index], self.known), jitter

    def loss(self, params: Any, batch: tuple[Known, Array]) -> tuple[Array, Array]:
        known, jitter = batch

        def log_q(params: Any, offset: Any) -> Array:
            flow = with_weights(self.flow, params).with_steps(jittered(jitter[0]))
            flow = flow if known.condition is None else flow.given(known.condition)
            return flow.log_prob(known.u + offset)

        def pulls_of(log_q: Array, score: Array) -> Pulls:
            in_units = log_q - known.log_det
            error = jnp.nan_to_num(in_units - known.values)
            slope = robust_slope(error - jnp.median(error))
            value = slope - slope.mean() - _LIKELIHOOD_WEIGHT
            weights = jnp.isfinite(log_q) / len(log_q)
            target = known.scores + known.log_det_slopes
            return Pulls.of(weights, value, score, target, -in_units.mean())

        if self.has_scores:
            return regress(log_q, params, pulls_of, known.u)
        values = log_q(params, 0.0)
        pulls = pulls_of(jax.lax.stop_gradient(values), known.scores)
        return 2 * jnp.sum(pulls.value * values), pulls.reported
