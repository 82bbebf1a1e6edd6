"""Flows of one form, each fitted to a table of its own, as one batched flow."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import Transform

from numpyro_cnf._distributions.base import as_float
from numpyro_cnf._distributions.bounds import DataBounds
from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.domains import Box, Sphere
from numpyro_cnf._distributions.maps import Each, Marginals, Radial, Whitening
from numpyro_cnf._distributions.spline import Splines
from numpyro_cnf._distributions.torus import AngleShift, Circles, WrappedNormal

# A radial map with this scale and gain is the identity up to rounding.
_FLAT = 1e6


def batched(flows: Sequence[CNFDistribution]) -> CNFDistribution:
    """One flow with a batch axis, from default fits with like networks, steps and supports."""
    first, parts = flows[0], [_stacked([flow.transforms[0] for flow in flows])]
    by_kind = [{type(part): part for part in flow.transforms} for flow in flows]
    for kind in (Radial, AngleShift, Whitening, Splines, Marginals):
        if present := [maps[kind] for maps in by_kind if kind in maps]:
            filled = [maps.get(kind) or _identity_like(present[0]) for maps in by_kind]
            parts.append(Each(_stacked(filled)))
    if DataBounds in by_kind[0]:
        parts.append(_bounds([maps[DataBounds] for maps in by_kind]))
    return CNFDistribution(_base([flow.base_dist for flow in flows]), parts).with_fields(
        layout=first.layout, several_modes=any(flow.several_modes for flow in flows)
    )


def _stacked(trees: Sequence[Any], axis: int = 0) -> Any:
    return jax.tree.map(lambda *arrays: jnp.asarray(np.stack(arrays, axis)), *trees)


def _identity_like(part: Radial | Splines) -> Transform:
    if isinstance(part, Radial):
        return Radial(as_float(_FLAT), as_float(_FLAT))
    return jax.tree.map(as_float, Splines.identity(*part.inputs.shape))


def _bounds(bounds: list[DataBounds]) -> DataBounds:
    each = zip(*(own.parts for own in bounds), strict=True)
    parts = [_stacked(part) if isinstance(part[0], Box | Sphere) else part[0] for part in each]
    return DataBounds(parts, bounds[0].shapes, _stacked([own.stand_ins for own in bounds], 1))


def _base(bases: list[Any]) -> Distribution:
    if not isinstance(bases[0], WrappedNormal):
        return bases[0]
    scale, periods = _stacked([(base.scale, base.circles.periods) for base in bases])
    whole = tuple(sorted({angle for base in bases for angle in base.circles.whole}))
    return WrappedNormal(scale, Circles(periods, bases[0].circles.angles, whole))
