"""Where a site's constrained value is too near a bound for its floats to resolve.

NumPyro clips its sigmoid, and `exp` underflows, so beyond some unconstrained value the model sees
the bound itself. A `Beta(0.1, 0.1)` has 1% of its mass there even in float64.
"""

from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from numpyro_cnf._distributions.bounds import ends_of
from numpyro_cnf._distributions.coordinates import get_plain_support
from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._model.sites import Trace

type Limits = tuple[np.ndarray, np.ndarray]
"""The least and the greatest resolved value of each unconstrained coordinate."""

# The log density is extrapolated from this relative distance to a bound, or this absolute one to
# a bound of zero. Float64 still gives the distance seven digits there.
_EXTRAPOLATION_DISTANCES = 1e-9, 1e-100
# NumPyro maps onto these through `tanh`, which nears its bounds as `exp(-2 * abs(u))`.
_TANH_SUPPORTS = constraints.corr_cholesky, constraints.corr_matrix, constraints.l1_ball
# The slope is a difference over this fraction of the extrapolated interval.
_DIFFERENCE_FRACTION = 1e-4
MAX_EXTRAPOLATION = 1e5
"""The longest such interval. Beyond it the density is zero."""


def find_resolved_limits(trace: Trace, layout: Layout, dtype: type, step_count: int) -> Limits:
    """Return where a value of `dtype` comes within `step_count` rounding steps of a bound."""
    info = np.finfo(dtype)
    distances = step_count * float(info.eps), float(info.tiny) ** 0.5
    return _find_limits(trace, layout, layout.names or (), *distances)


def find_extrapolation_limits(trace: Trace, layout: Layout, names: Iterable[str]) -> Limits:
    """Return the limits beyond which the density is extrapolated, for the sites in `names`."""
    return _find_limits(trace, layout, names, *_EXTRAPOLATION_DISTANCES)


def _find_limits(
    trace: Trace, layout: Layout, names: Iterable[str], relative: float, absolute: float
) -> Limits:
    low, high = np.full(layout.size, -np.inf), np.full(layout.size, np.inf)
    indices = layout.unpack(np.arange(layout.size))
    for name in names:
        support, index = get_plain_support(trace[name]["fn"].support), indices[name]
        ends = [np.asarray(end, float) for end in ends_of(support) if end is not None]
        if support is constraints.simplex:
            offsets = np.log(np.arange(index.shape[-1], 0, -1))
            low[index], high[index] = offsets + np.log(absolute), offsets - np.log(relative)
        elif any(support is each for each in _TANH_SUPPORTS):
            low[index], high[index] = np.log(relative) / 2, -np.log(relative) / 2
        elif ends:
            with np.errstate(all="ignore"):
                width = ends[1] - ends[0] if len(ends) == 2 else 1.0
                low[index] = np.log(np.fmax(relative * np.abs(ends[0]) / width, absolute))
                if len(ends) == 2:
                    high[index] = -np.log(relative * np.fmax(np.abs(ends[1]) / width, 1))
    return low, high


def extrapolate_density(log_density: Callable[[Array], Array], limits: Limits, x: Array) -> Array:
    """Return `log_density(x)`, continued linearly in each coordinate beyond its `limits`.

    A power law of the distance to a bound is linear in the unconstrained coordinate.
    """
    clipped = jnp.clip(x, *limits)
    step = _DIFFERENCE_FRACTION * jnp.clip(x - clipped, -MAX_EXTRAPOLATION, MAX_EXTRAPOLATION)
    edge, inner = log_density(clipped), log_density(clipped - step)
    cutoff = jnp.where(jnp.abs(x - clipped) > MAX_EXTRAPOLATION, -jnp.inf, 0).sum()
    return edge + (edge - inner) / _DIFFERENCE_FRACTION + cutoff
