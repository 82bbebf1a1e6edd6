"""Find out whether a flow has modes that a sampler could not travel between."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_cnf._distributions import chain
from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.periodic import centred
from numpyro_cnf._distributions.support import is_real
from numpyro_cnf._distributions.torus import Circles
from numpyro_cnf._priors.tails import split_after_blocks


@dataclasses.dataclass(frozen=True)
class _Settings:
    draws: int = 250
    """Enough to show a mode with a few percent of the mass."""
    hubs: int = 8
    """The draws to which every draw tries a path."""
    stops: int = 7
    """Evenly spaced points on each path."""
    halvings: int = 6
    """Further points, which close in on where the flow stretches the path most."""
    depth: float = 2.5
    """NUTS crosses a valley this many nats deep in only a few percent of its draws."""
    least_open: float = 0.3
    """A draw with a smaller share of open paths is cut off. A flow leaves a few thin bridges."""
    least_strays: int = 5


_SETTINGS = _Settings()


def has_several_modes(key: Array, flow: CNFDistribution, size: int) -> bool:
    """Whether deep valleys cut some draws off from the largest group of them.

    `flow` is evaluated `size` points at a time, and may be a batch of that size.
    """
    blocks, fixed = split_after_blocks(flow)
    flow, base = CNFDistribution(flow.base_dist, blocks) if fixed else flow, flow.base_dist
    if not is_real(base.support) or base.shape() != flow.event_shape:
        return False  # Paths need a base that fills the flow's own space.
    z, hubs = np.asarray(_base_draws(flow, key), float), _SETTINGS.hubs
    depths = _depths(flow, np.repeat(z, hubs, 0), np.tile(z[:hubs], (len(z), 1)), size)
    is_open = depths.reshape(len(z), hubs) < _SETTINGS.depth
    # The hubs of the largest group are open to most of the draws that the best hub is open to.
    main = is_open[is_open[:, is_open.sum(0).argmax()]].mean(0) > 0.5
    strays = is_open[:, main].mean(1) < _SETTINGS.least_open
    return bool(strays.sum() >= _SETTINGS.least_strays)


def _depths(flow: CNFDistribution, starts: np.ndarray, ends: np.ndarray, size: int) -> np.ndarray:
    """The depth of the deepest valley on the path between each pair of base points."""
    path, each = _paths(flow, starts, ends), np.arange(len(starts))

    def visit(times: np.ndarray) -> np.ndarray:
        """For each time: the time, the log density, its gain over the base's, and the shift."""
        z = path(times).reshape(-1, starts.shape[1])
        blocks = np.resize(z, (-(-len(z) // size), size, z.shape[1]))
        found = np.concatenate([_pushed(flow, jnp.asarray(b, float)) for b in blocks])[: len(z)]
        return np.concatenate([times[..., None], found.reshape(*times.shape, -1)], -1)

    def jump(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.abs(a - b)[..., 3:].max(-1)

    stops = visit(np.outer(np.linspace(0, 1, _SETTINGS.stops), np.ones(len(starts))))
    # A flow leaps across a valley, which is then a sliver of the path.
    widest = jump(stops[1:], stops[:-1]).argmax(0)
    left, right, seen = stops[widest, each], stops[widest + 1, each], [stops[..., :3]]
    for _ in range(_SETTINGS.halvings):
        middle = visit((left[:, 0] + right[:, 0]) / 2)
        first = (jump(left, middle) > jump(middle, right))[:, None]
        left, right = np.where(first, left, middle), np.where(first, middle, right)
        seen.append(middle[None, :, :3])
    points = np.concatenate(seen)
    heights = np.take_along_axis(points[..., 1:], points[..., :1].argsort(0), 0)
    rims = np.minimum(np.fmax.accumulate(heights), np.fmax.accumulate(heights[::-1])[::-1])
    # The base's density also dips along a path, and so does the gain across a flat top.
    return (rims - heights).max(0).min(-1)


def _paths(flow: CNFDistribution, starts: np.ndarray, ends: np.ndarray) -> Callable:
    """Arcs in the base, which follow the flow's bends and stay among typical points."""
    circles = flow.base_dist.support

    def at(times: np.ndarray) -> np.ndarray:
        times = times[..., None]
        z = np.cos(np.pi / 2 * times) * starts + np.sin(np.pi / 2 * times) * ends
        if isinstance(circles, Circles):
            index = list(circles.angles)
            way = centred((ends - starts)[:, index], np.asarray(circles.periods))
            z[..., index] = starts[:, index] + times * way
        return z

    return at


@jax.jit
def _base_draws(flow: CNFDistribution, key: Array) -> Array:
    return flow.base_dist.sample(key, (_SETTINGS.draws,))


@jax.jit
def _pushed(flow: CNFDistribution, z: Array) -> Array:
    x, log_det = chain.push(flow.transforms, z, 1)
    return jnp.column_stack([flow.base_dist.log_prob(z) - log_det, -log_det, x - z])
