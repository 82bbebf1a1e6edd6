"""From a model to the starting Gaussians of its flow, for the guide and `fit_posterior` alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._guides.structured import StructuredFlow
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.split import Split, candidates
from numpyro_cnf._model.target import Rows, Target
from numpyro_cnf._search.gaussian import Gaussian
from numpyro_cnf._search.mixture import Mixture, mode_weights
from numpyro_cnf._search.modes import Draw, Modes, find_modes
from numpyro_cnf._structure.conditional import Conditional
from numpyro_cnf._structure.group_search import GroupSearcher
from numpyro_cnf._structure.search import find_structure
from numpyro_cnf._structure.searcher import Structure

TRUNCATED = 0.002
"""The share of the Gaussians' draws without a density from which draws must be checked."""


class Start(NamedTuple):
    """The Gaussians that a flow starts from."""

    mixture: Mixture
    truncated: bool
    """Whether the model rules out some of their draws."""
    probe: np.ndarray | None
    """The model's log density at two points, by which to tell that the data have changed."""
    conditional: Conditional | None = None
    """The locals' Gaussians, if `mixture` is over the globals alone."""
    floor: Any = -np.inf
    """The `floor` of the target."""

    @property
    def dim(self) -> int:
        """The length of the model's vector."""
        return self.conditional.split.layout.size if self.conditional else self.mixture.dim


def search_structure(
    rng: np.random.Generator,
    model: Model,
    target: Target,
    draw_prior: Draw,
    chosen: Rows,
    effort: float,
    progress: Callable,
    plate: str | None,
) -> Structure | None:
    """The groups or the series of `target`, if it has any. A subsampled `plate` must be that."""
    problem = rng, target, draw_prior, chosen, effort, progress
    if plate is not None:
        return GroupSearcher(*problem)(Split.along(model.layout, model.trace, plate))
    return find_structure(candidates(model.layout, model.trace), *problem)


def structured_start(rng: np.random.Generator, model: Model, structure: Structure) -> Start:
    """Weigh the modes of the globals."""
    modes, marginal = structure.modes.gaussians, structure.marginal
    mixture = Mixture.of([mode.map for mode in modes], softmax([mode.elbo for mode in modes]))
    flow = StructuredFlow(Flow(mixture), marginal.conditional).on_host()
    x = flow.draw(rng, int(np.clip(2**19 // model.dim, 8, 1024)))[0]
    truncated = np.isinf(marginal.target.evaluate(x)[0]).mean() > TRUNCATED
    return Start(mixture, bool(truncated), probe_of(model.target), marginal.conditional)


def search(
    rng: np.random.Generator,
    model: Model,
    target: Target,
    draw_prior: Draw,
    chosen: Rows,
    effort: float,
    progress: Callable,
    **options: Any,
) -> Modes:
    """The modes of `target`, which is the density of `model`. `options` are for `find_modes`."""
    problem = rng, target, draw_prior, chosen, model.layout.labels()
    return find_modes(*problem, effort=effort, progress=progress, **options)


def start_from(
    rng: np.random.Generator, model: Model, target: Target, modes: list[Gaussian], part: Layout
) -> Start:
    """Weigh the modes of `target`, and keep the coordinates of the sites in `part`."""
    weights = mode_weights(rng, target, modes)
    index = model.layout.unpack(np.arange(model.dim))
    own = np.concatenate([index[name].ravel() for name in part.names or ()])
    mixture = Mixture.of([_marginal(mode.map, own) for mode in modes], weights)
    counts = np.ceil(1024 * weights).astype(int)
    noise = (rng.standard_normal((count, model.dim)) for count in counts)
    x = np.concatenate([mode.map(z) for mode, z in zip(modes, noise, strict=True)])
    truncated = part == model.layout and np.isinf(target.evaluate(x)[0]).mean() > TRUNCATED
    return Start(mixture, bool(truncated), probe_of(model.target), floor=float(target.floor))


def probe_of(target: Target) -> np.ndarray:
    """The log density at two fixed points."""
    points = np.random.default_rng(0).uniform(-1, 1, (2, target.dim))
    return np.nan_to_num(target.evaluate(points)[0], neginf=0)


def _marginal(gaussian: Whitening, index: np.ndarray) -> Whitening:
    if len(index) == len(gaussian.loc):
        return gaussian
    axes, factor = np.linalg.qr(gaussian.axes[index])
    excess, rotation = np.linalg.eigh(factor * (gaussian.stretch**2 - 1) @ factor.T)
    stretch = np.sqrt(np.maximum(1 + excess, 1e-14))
    return Whitening(gaussian.loc[index], gaussian.scale[index], axes @ rotation, stretch)
