"""Find which terms of a log density belong to which group, by moving groups and watching."""

import dataclasses
import itertools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from numpyro_cnf._model.program import Program
from numpyro_cnf._model.split import Globals, Locals, Split
from numpyro_cnf._model.target import Rows, Target, Values, measure_change
from numpyro_cnf._model.terms import terms_of

# The spreads of the points around which groups are moved. A term may be flat at some of them.
_SPREADS = (0.3, 1.0, 3.0)
_SHARED, _INDEXED = -1, -2


class NotSeparable(Exception):
    """A term that seemed to belong to one group depends on another."""


class Groups(eqx.Module):
    """A log density as one term for each group, and a rest that depends on the globals alone.

    Probes cannot prove that. Whatever relies on it checks it again at the points that it uses.
    """

    terms: Program
    params: dict[str, Any]
    owners: list[Any]
    """The group of each entry of the indexed terms. One past the last stands for none."""
    kinds: tuple[int, ...] = eqx.field(static=True)
    """For each term, the axis along which its groups lie, or else `_SHARED` or `_INDEXED`."""
    split: Split = eqx.field(static=True)
    cost: float = eqx.field(static=True)

    @classmethod
    def find(cls, target: Target, split: Split) -> "Groups | None":
        """The terms by group, or `None` if some term depends on two groups."""
        terms, count = _terms(target), split.num_groups
        owners = _owners(terms, target.params, split)
        if owners is None:
            return None
        kinds = tuple(_kind(owner, count) for owner in owners)
        indexed = [o.ravel() for o, kind in zip(owners, kinds, strict=True) if kind == _INDEXED]
        cost, terms = target.cost + 3 * sum(map(len, indexed)), terms.with_rule_signature()
        return cls(terms, target.params, list(map(jax.device_put, indexed)), kinds, split, cost)

    def for_target(self, target: Target) -> "Groups | None":
        """The same groups for traced data, which cannot be probed, if the terms' shapes agree."""
        new = dataclasses.replace(self, terms=_terms(target), params=target.params)
        return new if new.terms.shapes == self.terms.shapes else None

    def sum_terms(self, target: Target, x: Rows) -> Values:
        """Return the log density at each row, with its terms summed in float64 on the host.

        The correction within each group sums them so, and so loses nothing to a large total.
        """
        target.tally.spend(len(x))
        rows = np.asarray(x, jnp.result_type(float))
        terms = (jax.device_get(_evaluate(self.terms, row, self.params)) for row in rows)
        return np.array([sum(array.sum(dtype=float) for array in arrays) for arrays in terms])

    def __call__(self, theta: Globals, u: Locals) -> tuple[Float[Array, " groups"], Array]:
        """Each group's term and the rest, at one point."""
        count, owners = self.split.num_groups, iter(self.owners)
        each, rest = jnp.zeros(count), jnp.zeros(())
        arrays = self.terms(self.split.join(theta, u), self.params)
        for array, kind in zip(arrays, self.kinds, strict=True):
            if kind == _SHARED:
                rest += array.sum()
            elif kind == _INDEXED:
                sums = jax.ops.segment_sum(array.ravel(), next(owners), count + 1)
                each, rest = each + sums[:-1], rest + sums[-1]
            else:
                each += jnp.moveaxis(array, kind, 0).reshape(count, -1).sum(1)
        return each, rest


def agree(first: Array, second: Array) -> Array:
    """Whether two evaluations of the same terms differ by rounding alone."""
    failed = ~jnp.isfinite(first) & ~jnp.isfinite(second)
    return failed | (jnp.abs(first - second) <= 1e-3 + 2e-5 * jnp.minimum(abs(first), abs(second)))


def _terms(target: Target) -> Program:
    x = jax.ShapeDtypeStruct((target.dim,), jnp.result_type(float))
    return terms_of(target.value, x, target.params)


@jax.jit
def _evaluate(terms: Program, x: Array, params: dict) -> list[Array]:
    return terms(x, params)


def _owners(terms: Program, params: dict, split: Split) -> list[np.ndarray] | None:
    """Move the groups whose number has one bit set, and then the others, for every bit.

    An entry of one group answers to exactly one move of each pair, which spells that number.
    """
    rng, count = np.random.default_rng(0), split.num_groups
    bits = 2 ** np.arange(max(count - 1, 1).bit_length(), dtype=np.int32)
    sizes = [int(np.prod(shape)) for shape in terms.shapes]
    numbers, responds = np.zeros(sum(sizes), np.int32), np.zeros(sum(sizes), bool)

    def compute_entries(theta: np.ndarray, u: np.ndarray) -> np.ndarray:
        arrays = _evaluate(terms, split.join(theta, u).astype(jnp.result_type(float)), params)
        return np.nan_to_num(np.concatenate([np.ravel(a) for a in jax.device_get(arrays)]))

    probes = []
    for spread in _SPREADS:
        theta = spread * rng.uniform(-1, 1, split.num_globals)
        u, moved = spread * rng.uniform(-1, 1, (2, split.width, count))
        probes.append((theta, u, moved, compute_entries(theta, u)))
    for bit in bits:
        changes = np.zeros((2, sum(sizes)))
        for (theta, u, moved, before), side in itertools.product(probes, (0, 1)):
            chosen = (np.arange(count) & bit > 0) == side
            after = compute_entries(theta, np.where(chosen, moved, u))
            changes[side] = np.maximum(changes[side], measure_change(before, after))
        if (changes.min(0) > 1).any():
            return None
        numbers |= bit * (changes[1] > changes[0])
        responds |= changes.max(0) > 1
    if numbers[responds].max(initial=0) >= count:
        return None
    owners = np.split(np.where(responds, numbers, count), np.cumsum(sizes)[:-1])
    return [owner.reshape(shape) for owner, shape in zip(owners, terms.shapes, strict=True)]


def _kind(owner: np.ndarray, count: int) -> int:
    if (owner == count).all():
        return _SHARED
    for axis in (axis for axis, length in enumerate(owner.shape) if length == count):
        along = np.moveaxis(owner, axis, -1)
        if ((along == np.arange(count)) | (along == count)).all():
            return axis
    return _INDEXED
