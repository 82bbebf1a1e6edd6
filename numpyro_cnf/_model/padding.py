"""A density for latents that NumPyro adds to a model or masks, and leaves without one.

Each term integrates to one, so the evidence and the posterior of the user's sites stay as they are.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from numpyro_cnf._model.sites import Site, Trace, innermost, is_latent, is_masked

# How far, in radians, an unwrapped angle's window takes to close. Saved files depend on it.
_EDGE = 0.25


class Subsample(NamedTuple):
    """The indices that a subsampled plate has drawn."""

    plate: str
    indices: Array


def is_unwrapped_angle(trace: Trace, name: str) -> bool:
    """Return whether `CircularReparam` added the site `name`."""
    return _has_twin(trace, name, "_unwrapped", "_factor")


def is_placeholder(trace: Trace, name: str) -> bool:
    """Return whether `obs_mask` added the site `name`."""
    return _has_twin(trace, name, "_unobserved", "_observed")


def find_padded_masks(trace: Trace) -> list[str]:
    """Return the latent sites whose masked entries need a density.

    A user's own masked continuous site is left flat, since `mask(False)` writes a flat prior.
    """
    return [
        name
        for name, site in trace.items()
        if is_latent(site)
        and is_masked(site["fn"])
        and (is_placeholder(trace, name) or site["fn"].support.is_discrete)
    ]


def log_padding(
    trace: Trace,
    masks: Mapping[str, Array],
    free: Mapping[str, Array],
    subsample: Subsample | None = None,
) -> Array:
    """The log density to add at the unconstrained values `free`.

    `trace` and `masks` cover every row. With a `subsample`, `free` covers its indices only.
    """
    total = jnp.zeros(())
    for name, site in trace.items():
        scale, mask = 1.0, masks.get(name)
        for frame in site["cond_indep_stack"] if is_latent(site) else ():
            if subsample and frame.name == subsample.plate:
                scale = frame.size / len(subsample.indices)
                mask = None if mask is None else jnp.take(mask, subsample.indices, frame.dim)
        if mask is not None:
            total += scale * _log_placeholders(site, ~mask, free.get(name))
        elif name in free and is_unwrapped_angle(trace, name):
            total += scale * _log_window(free[name]).sum()
    return total


def _has_twin(trace: Trace, name: str, suffix: str, twin: str) -> bool:
    return name.endswith(suffix) and name.removesuffix(suffix) + twin in trace


def _log_window(angle: Array) -> Array:
    """`CircularReparam` repeats an angle's density along the line, so each turn gets a share.

    The window `sigmoid((u + pi) / s) - sigmoid((u - pi) / s)` sums to one over the turns.
    """
    rising, falling = (jax.nn.log_sigmoid((math.pi + u) / _EDGE) for u in (angle, -angle))
    return rising + falling + math.log1p(-math.exp(-2 * math.pi / _EDGE))


def _log_placeholders(site: Site, is_unused: Array, value: Array | None) -> Array:
    """A masked entry is still sampled or enumerated. Give it a standard normal or uniform prior."""
    if value is not None:
        log_prob = dist.Normal().log_prob(value).reshape(*is_unused.shape, -1).sum(-1)
        return jnp.where(is_unused, log_prob, 0).sum()
    if site["fn"].has_enumerate_support:
        return -is_unused.sum() * math.log(len(innermost(site["fn"]).enumerate_support(False)))
    return jnp.zeros(())
