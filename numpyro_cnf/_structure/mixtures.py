"""A small Gaussian mixture for each group, and the algebra of many small matrices at once.

Groups lie along the last axis, and loops over the others unroll, so XLA vectorises over groups.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from numpyro_cnf._distributions.base import namespace
from numpyro_cnf._model.split import Locals

Matrices = Float[Any, "*batch width width groups"]
Table = Float[Any, "components rows groups"]
"""Parameters with no constraints. The last row is each group's term in the marginal ELBO."""
Labels = Int[Array, " groups"]

UNUSED = -1e4
"""The logit of a component that a group does not need."""
LEAST_LOGIT = -30.0


def resolution(locs: Any, scales: Any) -> Any:
    """Each deviation over the least that the model's floats can resolve at its mean.

    Under one, as deep in the neck of a centred funnel, the density only shows their rounding.
    """
    return scales / (2 * jnp.finfo(jnp.result_type(float)).eps * abs(locs) + 1e-36)


def times(matrices: Matrices, vectors: Locals) -> Locals:
    """The product of each matrix and vector."""
    return sum(matrices[..., j, :] * vectors[..., j, None, :] for j in range(vectors.shape[-2]))


def transposed(matrices: Matrices) -> Matrices:
    """Each matrix transposed."""
    return matrices.swapaxes(-2, -3)


def substitute(matrices: Matrices, vectors: Locals, order: Iterable[int]) -> Locals:
    """Solve triangular systems, whose unknowns come free in this `order`."""
    solved = {}
    for j in order:
        solved[j] = vectors[..., j, :] / matrices[..., j, j, :]
        vectors = vectors - matrices[..., j, :] * solved[j][..., None, :]
    return namespace(vectors).stack([solved[j] for j in sorted(solved)], -2)


def cholesky(matrices: Matrices, least: float) -> Matrices:
    """Lower factors, from the lower triangles. A pivot under `least` is raised to it."""
    width, columns = matrices.shape[-2], []
    for j in range(width):
        pivot = matrices[..., j, j, None, :]
        root, rows = jnp.sqrt(jnp.maximum(pivot, least)), np.arange(width)[:, None]
        # Dividing by a raised pivot would pass its error on to the later ones, magnified.
        below = jnp.where((rows > j) & (pivot >= least), matrices[..., j, :] / root, 0)
        columns.append(jnp.where(rows == j, root, below))
        matrices = matrices - below[..., :, None, :] * below[..., None, :, :]
    return jnp.stack(columns, -2)


class Mixtures(NamedTuple):
    """The locals given the globals: `loc + root @ noise`, for one component of each group."""

    locs: Float[Any, "components width groups"]
    roots: Float[Any, "components width width groups"]
    """Upper triangular."""
    logits: Float[Any, "components groups"]

    @classmethod
    def from_table(cls, table: Table) -> "Mixtures":
        """The inverse of `table`."""
        xp, (count, rows, groups) = namespace(table), table.shape
        width = math.isqrt(rows - 2)
        square = table[:, width:-2].reshape(count, width, width, groups)
        scales = xp.exp(xp.stack([square[:, i, i] for i in range(width)], 1))
        above, diagonal = np.triu(np.ones((width, width), bool), 1), np.eye(width, dtype=bool)
        unit = xp.where(above[..., None], square, diagonal[..., None])
        return cls(table[:, :width], scales[:, :, None] * unit, table[:, -2]).tidied()

    def table(self, levels: Float[Any, " groups"]) -> Table:
        """The means, the roots over their diagonals' logs, the logits, and `levels`."""
        xp, (count, width, groups) = namespace(self.locs), self.locs.shape
        scales, diagonal = self.scales[:, :, None], np.eye(width, dtype=bool)[..., None]
        square = xp.where(diagonal, xp.log(scales), self.roots / scales).reshape(count, -1, groups)
        last = xp.stack([self.logits, xp.broadcast_to(levels, self.logits.shape)], 1)
        return xp.concatenate([self.locs, square, last], 1)

    def tidied(self) -> "Mixtures":
        """With weights that add up to one, and a copy of the first component in unused places."""
        xp = namespace(self.locs)
        if len(self.locs) == 1:
            return self._replace(logits=xp.zeros_like(self.logits))
        used = self.logits > UNUSED / 2
        logits = self.logits - self.logits.max(0)
        logits = xp.maximum(logits - xp.log(xp.exp(logits).sum(0)), LEAST_LOGIT)
        return Mixtures(
            xp.where(used[:, None], self.locs, self.locs[0]),
            xp.where(used[:, None, None], self.roots, self.roots[0]),
            xp.where(used, logits, UNUSED),
        )

    @property
    def scales(self) -> Float[Any, "components width groups"]:
        """The roots' diagonals."""
        diagonal = [self.roots[:, i, i] for i in range(self.locs.shape[1])]
        return namespace(self.roots).stack(diagonal, 1)

    @property
    def log_dets(self) -> Float[Any, "components groups"]:
        """The log volume of each component."""
        return namespace(self.roots).log(self.scales).sum(1)

    def place(self, noise: Locals) -> Float[Any, "*batch components width groups"]:
        """A point of each component."""
        return self.locs + times(self.roots, noise)

    def standardise(self, u: Locals) -> Float[Any, "*batch components width groups"]:
        """The inverse of `place`."""
        return substitute(self.roots, u - self.locs, reversed(range(self.locs.shape[1])))

    def log_shares(self, u: Locals) -> Float[Array, "*batch components groups"]:
        """The log probability of each component, given the point."""
        if len(self.locs) == 1:
            return jnp.zeros((*u.shape[:-2], *self.logits.shape))
        squares = jnp.sum(self.standardise(u[..., None, :, :]) ** 2, -2)
        return jax.nn.log_softmax(self.logits - self.log_dets - squares / 2, -2)


def pick(labels: Labels, array: Float[Any, "components ... groups"]) -> Float[Any, "... groups"]:
    """Each group's entry for its label."""
    chosen = array[0]
    for label in range(1, len(array)):
        chosen = jnp.where(labels == label, array[label], chosen)
    return chosen
