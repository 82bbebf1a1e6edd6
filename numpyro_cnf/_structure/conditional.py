"""The Gaussians of the locals as functions of the globals, by regression on fits at some points."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from numpyro_cnf._distributions.base import matmul, namespace
from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._model.split import Globals, Locals, Split
from numpyro_cnf._model.target import Rows
from numpyro_cnf._structure.bands import Band
from numpyro_cnf._structure.mixtures import Labels, Mixtures, Table, pick

# Where the slope in each global may change, in its standard deviations. Saved files depend on it.
_BENDS = (-2.0, 0.0, 2.0)
# Bends matter while the globals are uncertain, which takes few groups. This limits their cost.
_BENT_CELLS = 2**22
_FAR = (4.0, 6.0, 9.0, 13.0)
_RIDGE = 1e-3
_WIDENING = 1.6
_LEAST_POINTS, _POINTS_PER_FEATURE = 64, 4


ARRAYS = ("centres", "scales", "coefficients", "shifts")


class Conditional(eqx.Module):
    """A table of parameters for the locals, at any value of the globals.

    Each mode of the globals has its own regression, which holds where that mode is nearest.
    """

    centres: Float[Any, "modes globals"]
    scales: Float[Any, "modes globals"]
    coefficients: Float[Any, "modes features components rows groups"]
    shifts: Float[Any, "modes features components width groups"]
    """A further part of the means, in the locals' own deviations. It may be empty. In a funnel's
    neck a mean must be right to within a deviation that vanishes, and only this form can be."""
    split: Split = eqx.field(static=True)
    banded: bool = eqx.field(static=True, default=False)
    """Whether the locals are a series, and not independent groups."""

    @classmethod
    def constant(cls, table: Table, split: Split, banded: bool = False) -> "Conditional":
        """The same table everywhere."""
        origin = np.zeros((1, split.num_globals))
        return cls(origin, origin + 1, table[None, None], table[None, None][:, :0], split, banded)

    def design(self, rng: np.random.Generator, mode: Whitening) -> Rows:
        """Values of the globals that span a mode, from its centre on. Some may be far too far."""
        dim, count = len(mode.loc), self._num_features()
        half = rng.standard_normal((max(_POINTS_PER_FEATURE * count, _LEAST_POINTS) // 2, dim))
        points = mode(_WIDENING * np.r_[0 * half[:1], half, -half])
        if count == 1 + dim:
            return points
        # The neck of a funnel lies far along one coordinate.
        steps = np.concatenate([sign * r * np.eye(dim) for r in _FAR for sign in (1, 1, -1, -1)])
        return np.r_[points, mode(rng.standard_normal(steps.shape)) + mode.scale * steps]

    def fitted(self, mode: Whitening, theta: Rows, tables: np.ndarray) -> "Conditional":
        """The regression of `tables` on the points `theta`, which come from `design`."""
        plain = self._regression(mode, theta, tables, self._num_features())
        if plain.coefficients.shape[1] == 1 + len(mode.loc):
            return plain
        width, linear, features = self.split.width, 1 + len(mode.loc), plain.features(theta)[:, 0]
        scales = np.exp(plain.table(theta)[:, :, self._scale_rows].astype(float))
        # One least-squares problem for each coordinate, with errors in its own deviations.
        inverse, means = (
            np.moveaxis(a, 0, -1)[..., None] for a in (1 / scales, tables[:, :, :width])
        )
        columns = (
            inverse * np.c_[features[:, :linear], 0 * features]
            + np.c_[0 * features[:, :linear], features]
        )
        gram, index = columns.swapaxes(-1, -2) @ columns, np.arange(columns.shape[-1])
        gram[..., index, index] += np.where(index < linear, 1e-12 * gram[..., index, index], _RIDGE)
        solved = np.linalg.solve(gram, columns.swapaxes(-1, -2) @ (inverse * means))
        solved, coefficients = np.moveaxis(solved[..., 0], -1, 0), plain.coefficients.copy()
        coefficients[0, :, :, :width] = np.pad(
            solved[:linear], [(0, len(features.T) - linear)] + [(0, 0)] * 3
        )
        shifts = solved[None, linear:].astype(coefficients.dtype)
        return dataclasses.replace(plain, coefficients=coefficients, shifts=shifts)

    def linear(self, mode: Whitening, theta: Rows, values: np.ndarray) -> "Conditional":
        """The linear regression of one number for each point, as a table with one entry."""
        return self._regression(mode, theta, values[:, None, None, None], 1 + len(mode.loc))

    def _regression(
        self, mode: Whitening, theta: Rows, tables: np.ndarray, count: int
    ) -> "Conditional":
        inverse = np.linalg.pinv(_features((theta - mode.loc) / mode.scale, count), 1e-7)
        # An offset would leak into the slopes by rounding.
        coefficients = np.tensordot(inverse.astype(tables.dtype), tables - tables[0], 1)
        coefficients[0] += tables[0]
        parts = mode.loc[None], mode.scale[None], coefficients[None], coefficients[None, :0]
        return Conditional(*parts, self.split, self.banded)

    def _num_features(self) -> int:
        count = self.split.num_globals
        bent = 1 + count * (1 + len(_BENDS))
        is_affordable = bent**2 * self.coefficients[0, 0].size <= _BENT_CELLS
        return bent if is_affordable else 1 + count

    @property
    def _scale_rows(self) -> np.ndarray:
        width = self.split.width
        return width + np.arange(width) * (1 if self.banded else width + 1)

    @property
    def num_components(self) -> int:
        """The most Gaussians of any group."""
        return self.coefficients.shape[2]

    def nearest(self, theta: Globals) -> Any:
        """The mode whose regression holds at each point."""
        xp, offsets = namespace(theta, self.centres), theta[..., None, :] - self.centres
        return ((offsets / self.scales) ** 2 / 2 + xp.log(self.scales)).sum(-1).argmin(-1)

    def features(self, theta: Globals) -> Float[Any, "*batch modes features"]:
        """What the coefficients multiply."""
        offsets = (theta[..., None, :] - self.centres) / self.scales
        features = _features(offsets, self.coefficients.shape[1])
        if len(self.centres) == 1:
            return features
        own = self.nearest(theta)[..., None] == np.arange(len(self.centres))
        return namespace(features).where(own[..., None], features, 0)

    def table(self, theta: Globals) -> Float[Any, "*batch components rows groups"]:
        """The parameters at each point."""
        features = self.features(theta).astype(self.coefficients.dtype)
        table, width = _combined(features, self.coefficients), self.split.width
        if not self.shifts.size:
            return table
        xp = namespace(table)
        offsets = xp.exp(table[..., self._scale_rows, :]) * _combined(features, self.shifts)
        return xp.concatenate([table[..., :width, :] + offsets, table[..., width:, :]], -2)

    def at(self, theta: Globals) -> Mixtures | Band:
        """The Gaussians at one point."""
        table = self.table(theta)
        return (
            Band.from_table(table, self.split.width) if self.banded else Mixtures.from_table(table)
        )

    def place(self, theta: Globals, labels: Labels, noise: Locals) -> tuple[Locals, Array]:
        """The locals of this `noise`, and what to add to the log density of each group's noise.

        With several components, that is the density of the point and its label, over the
        probability of the label given the point. Weights that use it are exact.
        """
        gaussians = self.at(theta)
        u = pick(labels, gaussians.place(noise))
        return u, pick(labels, gaussians.logits - gaussians.log_dets - gaussians.log_shares(u))

    def locate(self, y: Array, labels: Labels) -> tuple[Array, Array]:
        """The model's vector for `y`, which is the globals and then the locals' noise.

        Also give what to add to its log density, for that of `y` together with the labels. That
        density has no funnel, and its noise is close to a standard normal.
        """
        theta, noise = jnp.split(y, [self.split.num_globals])
        u, log_factors = self.place(theta, labels, noise.reshape(self.split.width, -1))
        return self.split.join(theta, u), jnp.sum(pick(labels, self.at(theta).logits) - log_factors)

    @property
    def levels(self) -> Float[Any, "modes features groups"]:
        """The coefficients of each group's term in the marginal ELBO."""
        return self.coefficients[:, :, 0, -1]

    def of_groups(self, index: Array, split: Split) -> "Conditional":
        """The part for a subsample of the groups, which lie in a vector as `split` says."""
        coefficients, shifts = (
            jnp.asarray(a)[..., index] for a in (self.coefficients, self.shifts)
        )
        return Conditional(self.centres, self.scales, coefficients, shifts, split)


def _combined(features: Any, coefficients: Any) -> Any:
    modes, count, *shape = coefficients.shape
    batch = features.shape[:-2]
    flat = matmul(features.reshape(*batch, modes * count), coefficients.reshape(modes * count, -1))
    return flat.reshape(*batch, *shape)


def _features(offsets: Globals, count: int) -> Any:
    xp = namespace(offsets)
    bends = [xp.logaddexp(0, 2 * (offsets - bend)) / 2 for bend in _BENDS]
    ones = xp.ones((*offsets.shape[:-1], 1), offsets.dtype)
    return xp.concatenate([ones, offsets, *bends], -1)[..., :count]
