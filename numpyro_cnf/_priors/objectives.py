"""The two losses that learn a flow from rows of data."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_cnf._data.rows import Rows
from numpyro_cnf._distributions.accuracy import doubled
from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.periodic import centred
from numpyro_cnf._distributions.torus import WrappedNormal
from numpyro_cnf._distributions.transform import blocks_of
from numpyro_cnf._distributions.weights import with_weights
from numpyro_cnf._ode.region import dynamics_in
from numpyro_cnf._ode.steps import FixedSteps
from numpyro_cnf._priors.tails import widened
from numpyro_cnf._stats.weights import resample
from numpyro_cnf._training.loop import Objective

GUARD_WEIGHT = 3.0
_GUARDED_SHARE = 16
# The tails may have ten times the error, but there a smooth field costs the rows nothing.
_TAIL_SHARE = 0.6
_TICKETS = 2**20


class Pool(NamedTuple):
    """Training rows on the device."""

    values: Array
    condition: Array | None
    tickets: Array | None
    """Row indices, repeated in proportion to the weights."""
    population: Any
    """The number of tickets, or else of the rows before their padding."""

    @classmethod
    def of(cls, rng: np.random.Generator, rows: Rows) -> "Pool":
        """Move `rows` to the device."""
        even = rows.weights[: rows.num_real].min() == rows.weights.max()
        tickets = None if even else jnp.asarray(resample(rng, rows.weights, _TICKETS), jnp.int32)
        values, condition = jax.tree.map(lambda a: jnp.asarray(a, float), rows[:2])
        return cls(
            values, condition, tickets, np.array(rows.num_real if even else _TICKETS, np.int32)
        )

    def indices(self, key: Array, size: int) -> Array:
        """The positions of rows drawn in proportion to their weights."""
        # One uniform draw compiles much faster than `randint`, and resolves 2**23 rows.
        index = (jax.random.uniform(key, (size,)) * self.population).astype(jnp.int32)
        return index if self.tickets is None else self.tickets[index]

    def draw(self, key: Array, size: int) -> tuple[Array, Array | None]:
        """Such rows, with their conditions."""
        index = self.indices(key, size)
        return jax.tree.map(lambda a: a[index], (self.values, self.condition))


class FlowMatching(Objective):
    """Regress the field on the velocity of paths from noise to data (Lipman et al. 2023).

    No ODE is solved, so there is no solver error to exploit. The path is
    `cos(a) * noise + sin(a) * data`, on which standard normal data needs no velocity. The
    angle slows towards the data, where fine structure forms, so equal steps resolve it.
    A coordinate with mass all round a circle goes the short way (Chen and Lipman 2024).
    """

    flow: CNFDistribution
    pool: Pool
    batch_size: int = eqx.field(static=True)

    def draw(self, key: Array) -> tuple:
        row_key, noise_key = jax.random.split(key)
        x, condition = self.pool.draw(row_key, self.batch_size)
        noise = jax.random.normal(noise_key, (self.batch_size, x.shape[1] + 1))
        t = (jnp.arange(self.batch_size) + jax.scipy.special.ndtr(noise[:, 0])) / self.batch_size
        return x, condition, noise[:, 1:], t

    def loss(self, params: Any, batch: tuple) -> tuple[Array, Array]:
        flow, batch = _embedded(with_weights(self.flow, params), batch)
        x, condition, noise, t = jax.tree.map(jnp.transpose, batch)
        (block,) = blocks_of(flow.transforms)
        first = None if condition is None else condition[:, 0]
        dynamics = dynamics_in(block.region, block.field, x[:, 0], first)
        angle, speed = jnp.pi / 2 * (1 - (1 - t) ** 2), jnp.pi * (1 - t)
        point = jnp.cos(angle) * noise + jnp.sin(angle) * x
        target = speed * (jnp.cos(angle) * x - jnp.sin(angle) * noise)
        base = self.flow.base_dist
        if isinstance(base, WrappedNormal) and base.circles.whole:
            whole = np.array(base.circles.whole)
            periods = base.circles.periods[np.isin(base.circles.angles, whole), None]
            way = centred(x[whole] - base.scale[whole, None] * noise[whole], periods)
            point = point.at[whole].set(x[whole] - jnp.cos(angle) * way)
            target = target.at[whole].set(speed * jnp.sin(angle) * way)
        velocity = dynamics.velocity(dynamics.clock(t), point, dynamics.context(condition))
        loss = jnp.mean(((velocity - target) / (speed + 0.3)) ** 2)
        return loss, loss


class Likelihood(Objective):
    """Maximum likelihood, under a guard that makes solver error cost more than it gains.

    The guard is the gap between the log density with `n` and with `2 n + 1` steps. It also
    covers points in the tails, which then need no more steps than the rows do.
    """

    flow: CNFDistribution
    pool: Pool
    offset: ArrayLike
    guard_weight: ArrayLike
    batch_size: int = eqx.field(static=True)
    probes: int = eqx.field(static=True)
    """The number of Hutchinson probes, or 0 for the exact divergence."""

    def draw(self, key: Array) -> tuple:
        row_key, probe_key = jax.random.split(key)
        keys = jax.random.key_data(jax.random.split(probe_key, self.batch_size))
        return *self.pool.draw(row_key, self.batch_size), keys

    def loss(self, params: Any, batch: tuple) -> tuple[Array, Array]:
        flow, batch = _embedded(with_weights(self.flow, params), batch)
        if not any(isinstance(block.steps, FixedSteps) for block in blocks_of(flow.transforms)):
            loss = -self._log_prob(flow, batch).mean()
            return loss, loss + self.offset
        x, condition, keys = batch
        size = max(1, len(x) // _GUARDED_SHARE)
        far = widened(flow if condition is None else flow.given(condition), x)
        rows = jax.tree.map(lambda a, b: jnp.vstack([a[:size], b]), (far, condition, keys), batch)
        log_prob = self._log_prob(flow, rows)
        loss = -log_prob[size:].mean()
        part = jax.tree.map(lambda a: a[: 2 * size], rows)
        # The two solves must share their probes, or the gap would be mostly noise.
        coarse = self._log_prob(flow, part) if self.probes else log_prob[: 2 * size]
        fine = self._log_prob(doubled(flow, extra=1), part)
        in_tails, on_rows = jnp.split(jnp.abs(jnp.where(coarse == fine, 0, coarse - fine)), 2)
        guard = on_rows.mean() + _TAIL_SHARE * jnp.log1p(in_tails).mean()
        return loss + self.guard_weight * guard, loss + self.offset

    def _log_prob(self, flow: CNFDistribution, batch: tuple) -> Array:
        x, condition, keys = batch
        flow = flow if condition is None else flow.given(condition)
        if self.probes:
            return flow.estimate_log_prob(jax.random.wrap_key_data(keys[0]), x, self.probes)
        return flow.log_prob(x)


def _embedded(flow: CNFDistribution, batch: tuple) -> tuple[CNFDistribution, tuple]:
    """The flow after any embedding, and the batch with its vectors, which all solves share."""
    if flow.embedding is None:
        return flow, batch
    return flow.with_fields(embedding=None), (batch[0], flow.embedding(batch[1]), *batch[2:])
