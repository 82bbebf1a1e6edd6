"""Measure whether points lie where a fitted flow had rows enough."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, Normal
from numpyro.distributions.transforms import ComposeTransform, IdentityTransform
from scipy.special import ndtri

from numpyro_cnf._distributions import stack
from numpyro_cnf._distributions.bounds import DataBounds
from numpyro_cnf._distributions.coverage import Coverage
from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.support import flatten
from numpyro_cnf._distributions.torus import Circles, WrappedNormal
from numpyro_cnf._distributions.transform import CNFTransform, blocks_of
from numpyro_cnf._ode.region import Region


@dataclasses.dataclass(frozen=True)
class _Settings:
    rows_per_moment: int = 10
    """The outskirts hold this many rows for each mean and covariance of the columns."""
    shares: tuple[float, float] = (0.001, 0.05)
    """The least and the greatest share of the rows that count as the outskirts."""
    last_rows: int = 5
    """A coordinate is far out if fewer rows than this lie beyond it,"""
    last_share: float = 0.01
    """and at most this share of the prior's own draws have one so far out."""
    slack: float = 0.05
    """The share of its range by which a condition may pass those of the rows."""


_SETTINGS = _Settings()


class Places(NamedTuple):
    """Where some points lie under a flow. Each array has one entry for each point."""

    log_density: Array
    """In the standardised coordinates, so it does not depend on the data's units."""
    reference: Array
    """The same for a draw of the flow's own."""
    extreme: Array
    """The largest coordinate in the base, or infinity if the condition is new."""
    rows: Array


def coverage_of(flow: CNFDistribution | CNFTransform) -> Coverage | None:
    """The record of the rows that `fit` left on a flow, if it still starts with that block."""
    first = flatten(flow.transforms)[0] if isinstance(flow, CNFDistribution) else flow
    return first.coverage if isinstance(first, CNFTransform) and first.t0 < first.t1 else None


def with_coverage(flow: CNFDistribution, coverage: Coverage | None) -> CNFDistribution:
    """A fitted flow with another record of its rows."""
    (block,), fixed = blocks_of(flow.transforms[:1]), flow.transforms[1:]
    return flow.with_fields(transforms=[block.with_fields(coverage=coverage), *fixed])


@jax.jit
def places(key: Array, flow: CNFDistribution | CNFTransform, value: Array) -> Places:
    """Place the values of a flow, or those that a block gives."""
    if isinstance(flow, CNFTransform):
        return _of_block(key, flow, value)

    def one(member: CNFDistribution, value: Array) -> Places:
        block, *rest = flatten(member.transforms)
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, member.shape()))
        if rest and isinstance(rest[-1], DataBounds):
            value = rest[-1].scored_at(value)
        return _of_block(key, block, ComposeTransform([IdentityTransform(), *rest]).inv(value))

    own_ndim = len(flow.shape()) - len(flow.stack_shape)
    return stack.map_values(one, flow, flow.stack_shape, value, own_ndim)


def _of_block(key: Array, block: CNFTransform, u: Array) -> Places:
    coverage, region = block.coverage, block.region
    assert coverage and isinstance(region, Region)
    base: Distribution = Normal(0.0, coverage.scale).to_event(1)
    if region.angles:
        base = WrappedNormal(coverage.scale, Circles(region.periods, region.angles, ()))
    z, log_det = block.inv.solve(u)
    drawn = base.expand(z.shape[:-1]).sample(key)
    reference = base.log_prob(drawn) - block.solve(drawn)[1]
    extreme = jnp.abs(z.at[..., np.array(region.angles, int)].set(0)).max(-1)
    if coverage.conditions is not None:
        (low, high), condition = coverage.conditions, block.encoded_condition()
        is_new = jnp.abs(condition - (low + high) / 2) > (0.5 + _SETTINGS.slack) * (high - low)
        extreme = jnp.where(is_new.any(-1), jnp.inf, extreme)
    rows = jnp.broadcast_to(coverage.rows, extreme.shape)
    return Places(base.log_prob(z) + log_det, reference, extreme, rows)


def outskirts(dim: int, rows: np.ndarray) -> np.ndarray:
    """The share of a flow's mass, from the lowest density up, that too few rows pin down."""
    return np.clip(_SETTINGS.rows_per_moment * dim * (dim + 3) / 2 / rows, *_SETTINGS.shares)


def get_row_counts(found: Places) -> np.ndarray:
    """Return the effective rows behind each element, from draws on the first axis of `found`."""
    return np.fmax.reduce(found.rows, 0, initial=1)


def beyond(dim: int, found: Places) -> tuple[np.ndarray, np.ndarray]:
    """Whether each point is in the outskirts, and whether it is past nearly every row.

    The arrays of `found` have the shape `(draws, elements of the flow's batch)`.
    """
    elements, rows = found.reference.shape[1], get_row_counts(found)
    draws = np.sum(~np.isnan(np.asarray(found.rows)), 0)
    ranks = np.minimum(outskirts(dim, rows) * draws, draws - 1).astype(int)
    edges = np.sort(found.reference, 0)[ranks, np.arange(elements)]
    by_chance = _SETTINGS.last_share / (dim * elements)
    limits = -ndtri(np.minimum(_SETTINGS.last_rows / rows, by_chance / 2))
    # A point outside the support gives NaN, and counts as both.
    return ~(np.asarray(found.log_density) >= edges), ~(np.asarray(found.extreme) <= limits)
