"""The starting Gaussians of a flow: a mixture with one component for each mode."""

import math
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int
from scipy.special import logsumexp, softmax

from numpyro_cnf._distributions.base import matmul, namespace
from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._search.ascent import Density
from numpyro_cnf._search.gaussian import DENSE_LIMIT, Gaussian
from numpyro_cnf._stats.weights import kish_size

Points = Float[Any, "*batch dim"]
Labels = Int[Any, " *batch"]


class Mixture(eqx.Module):
    """Gaussians `loc + root @ noise`, then one `whitening` that gives them the posterior's scale.

    Methods work before the whitening, on NumPy's arrays or on JAX's.
    """

    whitening: Whitening
    locs: Float[Any, "modes dim"]
    roots: Float[Any, "modes dim *dim"]
    """Lower triangular matrices, or their diagonals alone."""
    inverses: Float[Any, "modes dim *dim"]
    log_weights: Float[Any, " modes"]

    def __init__(self, whitening: Whitening, locs: Any = None, roots: Any = None, logits: Any = 0):
        if locs is None:
            locs = np.zeros((1, *whitening.loc.shape), whitening.loc.dtype)
            roots, logits = locs + 1, np.zeros(1, locs.dtype)
        xp = namespace(roots, logits)
        self.whitening, self.locs, self.roots = whitening, locs, roots
        self.inverses = xp.linalg.inv(roots) if roots.ndim == 3 else 1 / roots
        self.log_weights = logits - _logsumexp(logits)

    @classmethod
    def of(cls, modes: list[Whitening], weights: np.ndarray) -> "Mixture":
        """The mixture of these Gaussians, whitened by its own mean and covariance."""
        if len(modes) == 1:
            return cls(modes[0])
        locs = np.stack([mode.loc for mode in modes])
        mean, dim = weights @ locs, locs.shape[1]
        if dim <= DENSE_LIMIT:
            roots = np.stack([mode.scale * mode.spread(np.eye(dim)) for mode in modes])
            spread = np.concatenate([roots, (locs - mean)[:, None]], 1)
            covariance = np.einsum("k,kni,knj->ij", weights, spread, spread, optimize=True)
            overall = Whitening.from_moments(mean, covariance)
            upper = np.linalg.qr(overall.spread(roots / overall.scale, -1)).R
            roots = upper.swapaxes(1, 2) * np.sign(np.diagonal(upper, axis1=1, axis2=2))[:, None]
        else:
            scales = np.stack([mode.scale for mode in modes])
            scale = np.sqrt(weights @ (scales**2 + (locs - mean) ** 2))
            overall, roots = Whitening(mean, scale, np.eye(dim, 1), np.ones(1)), scales / scale
        return cls(overall, overall.inv(locs), roots, np.log(weights))

    def __len__(self) -> int:
        return len(self.locs)

    @property
    def dim(self) -> int:
        """The number of coordinates."""
        return self.locs.shape[1]

    @property
    def scales(self) -> Float[Any, "modes dim"]:
        """Each coordinate's deviation given those before it."""
        dense = self.roots.ndim == 3
        return self.roots.diagonal(axis1=1, axis2=2) if dense else self.roots

    def component(self, index: int) -> Whitening:
        """One Gaussian in the posterior's own coordinates. It needs NumPy arrays."""
        outer, root = self.whitening, self.roots[index]
        if root.ndim == 1:
            return outer.with_fields(loc=outer(self.locs[index]), scale=outer.scale * root)
        spread = outer.scale * outer.spread(root.T)
        return Whitening.from_moments(outer(self.locs[index]), spread.T @ spread)

    def matched(self, x: np.ndarray, weights: np.ndarray) -> "Mixture":
        """Each Gaussian moved towards the moments of its weighted rows, the more as more count."""
        shares = weights * softmax(self.log_parts(self.whitening.inv(x)), 1).T + 1e-300
        modes = []
        for index, own in enumerate(shares):
            old, size = self.component(index), kish_size(own / own.sum())
            root, trust = old.scale * old.spread(np.eye(self.dim)), size / (size + 2 * self.dim)
            offsets, own = x - old.loc, own / own.sum()
            move, second = trust * own @ offsets, trust * (own * offsets.T) @ offsets
            second += (1 - trust) * root.T @ root
            modes.append(Whitening.from_moments(old.loc + move, second - np.outer(move, move)))
        masses = shares.sum(1) / shares.sum()
        return Mixture.of(modes, 0.9 * masses + 0.1 * np.exp(self.log_weights))

    def stretch(self, labels: Labels, offsets: Points, power: int = 1) -> Points:
        """Take `offsets` from the units of the labelled modes to common ones, or back."""
        each = _apply(self.roots if power == 1 else self.inverses, offsets)
        chosen = labels[..., None] == np.arange(len(self))
        return namespace(each).where(chosen[..., None], each, 0).sum(-2)

    def place(self, labels: Labels, noise: Points) -> Points:
        """Draws from the labelled modes, given standard normal `noise`."""
        return namespace(labels, noise).asarray(self.locs)[labels] + self.stretch(labels, noise)

    def noises(self, z: Points) -> Float[Any, "*batch modes dim"]:
        """The standard normal draw that each mode would place at `z`."""
        dense = self.roots.ndim == 3
        centres = (self.inverses * self.locs[:, None]).sum(-1) if dense else self.locs / self.roots
        return _apply(self.inverses, z) - centres

    def weighted(self, logits: Any) -> "Mixture":
        """The same Gaussians, with other weights."""
        return Mixture(self.whitening, self.locs, self.roots, logits)

    def _heights_and_squares(self, z: Points) -> tuple[Any, Float[Any, "*batch modes"]]:
        heights = self.log_weights - namespace(self.roots).log(self.scales).sum(-1)
        return heights, (self.noises(z) ** 2).sum(-1)

    def log_parts(self, z: Points) -> Float[Any, "*batch modes"]:
        """The log of each mode's term in the density."""
        heights, squares = self._heights_and_squares(z)
        return heights - (squares + self.dim * math.log(2 * math.pi)) / 2

    def log_affinities(self, z: Points) -> Float[Any, "*batch modes"]:
        """The log share of each mode if all had Cauchy's tails, which changes slowly with `z`."""
        heights, squares = self._heights_and_squares(z)
        parts = heights - (1 + self.dim) / 2 * namespace(squares).log1p(squares)
        return parts - _logsumexp(parts)[..., None]

    def log_density(self, z: Points) -> Float[Any, " *batch"]:
        """The log density before the whitening."""
        return _logsumexp(self.log_parts(z))


def _apply(matrices: Any, points: Points) -> Float[Any, "*batch modes dim"]:
    if matrices.ndim == 2:
        return matrices * points[..., None, :]
    flat = matmul(points, matrices.reshape(-1, matrices.shape[-1]).T)
    return flat.reshape(*points.shape[:-1], *matrices.shape[:2])


def _logsumexp(values: Any) -> Any:
    if values.shape[-1] == 1:
        return values[..., 0]
    xp, top = namespace(values), values.max(-1)
    return top + xp.log(xp.exp(values - top[..., None]).sum(-1))


def mode_weights(rng: np.random.Generator, target: Density, modes: list[Gaussian]) -> np.ndarray:
    """The posterior mass of each mode, by importance sampling from all of them."""
    weights = softmax([mode.elbo for mode in modes])
    if len(modes) == 1:
        return weights
    noise = rng.standard_normal((np.clip(2**14 // len(modes), 128, 2048), target.dim))
    x = np.concatenate([mode.map(noise) for mode in modes])
    parts = np.stack([mode.log_density(x) for mode in modes])
    importance = softmax(target.evaluate(x)[0] - logsumexp(parts, 0))
    importance = np.minimum(importance, len(x) ** -0.5)
    for _ in range(10):  # Overlapping modes share their draws.
        weights = softmax(parts + np.log(weights)[:, None], 0) @ importance + 1e-12
    return weights / weights.sum()


def draw_from_modes(rng: np.random.Generator, modes: list[Gaussian], count: int) -> np.ndarray:
    """Return `count` draws in random order, from Gaussians that are weighted by their ELBOs."""
    counts = rng.multinomial(count, softmax(np.nan_to_num([mode.elbo for mode in modes])))
    noise = (rng.standard_normal((size, len(modes[0].map.loc))) for size in counts)
    return rng.permutation(np.concatenate([m.map(z) for m, z in zip(modes, noise, strict=True)]))
