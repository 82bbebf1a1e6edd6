"""A Gaussian over a series, whose precision is banded: each value depends on a few before it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from numpyro_cnf._model.split import Locals
from numpyro_cnf._structure.mixtures import Table


def in_line(u: Locals) -> Float[Any, "*batch length"]:
    """The coordinates in the order of the band, step by step."""
    return u.swapaxes(-1, -2).reshape(*u.shape[:-2], u.shape[-2] * u.shape[-1])


def by_step(line: Float[Any, "*batch length"], width: int) -> Locals:
    """The inverse of `in_line`."""
    return line.reshape(*line.shape[:-1], line.shape[-1] // width, width).swapaxes(-1, -2)


class Band(NamedTuple):
    """`u = loc + e`, where `e[t] = scale[t] * noise[t] - sum(ratios[j, t] * e[t + 1 + j])`.

    It has the methods of `Mixtures`, with one component.
    """

    locs: Float[Any, "1 width steps"]
    log_scales: Float[Any, "1 width steps"]
    ratios: Float[Any, "bandwidth length"]

    @classmethod
    def from_table(cls, table: Table, width: int) -> "Band":
        """The inverse of `table`."""
        rows = table[0, :-1].reshape(-1, width, table.shape[-1])
        return cls(rows[:1], rows[1:2], in_line(rows[2:]))

    @staticmethod
    def table(loc: np.ndarray, factor: np.ndarray, width: int) -> Table:
        """The parameters, from a mean in line and LAPACK's lower factor of the precision."""
        rows = by_step(np.r_[loc[None], -np.log(factor[:1]), factor[1:] / factor[0]], width)
        return np.pad(rows.reshape(1, -1, rows.shape[-1]), ((0, 0), (0, 1), (0, 0)))

    @property
    def logits(self) -> Float[Array, "1 steps"]:
        return 0 * self.locs[:, 0]

    @property
    def scales(self) -> Float[Array, "1 width steps"]:
        return jnp.exp(self.log_scales)

    @property
    def log_dets(self) -> Float[Array, "1 steps"]:
        return self.log_scales.sum(1)

    def log_shares(self, u: Locals) -> Float[Array, "1 steps"]:
        return self.logits

    def place(self, noise: Locals) -> Float[Array, "1 width steps"]:
        offsets = in_line((self.scales * noise)[0])

        def step(later: Array, row: Array) -> tuple[Array, Array]:
            offset = row[0] - jnp.sum(row[1:] * later)
            return jnp.concatenate([offset[None], later[:-1]]), offset

        if len(self.ratios):
            rows = jnp.concatenate([offsets[None], self.ratios]).T
            offsets = jax.lax.scan(step, jnp.zeros(len(self.ratios)), rows, reverse=True)[1]
        return self.locs + by_step(offsets, self.locs.shape[1])

    def standardise(self, u: Locals) -> Float[Array, "1 width steps"]:
        offsets = in_line((u - self.locs)[0])
        padded, length = jnp.pad(offsets, (0, len(self.ratios))), len(offsets)
        offsets += sum(r * padded[j + 1 : j + 1 + length] for j, r in enumerate(self.ratios))
        return by_step(offsets, self.locs.shape[1]) * jnp.exp(-self.log_scales)
