"""A flow over some variables of another flow, or of a posterior."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from numpyro_cnf import _checks
from numpyro_cnf._data.supports import is_structured
from numpyro_cnf._distributions.bounds import DataBounds
from numpyro_cnf._distributions.coordinates import get_plain_support
from numpyro_cnf._distributions.distribution import CNFDistribution, require_flow
from numpyro_cnf._distributions.domains import Sphere
from numpyro_cnf._posterior.posterior import Posterior
from numpyro_cnf._priors.fit import fit
from numpyro_cnf._priors.reach import coverage_of, with_coverage

_DRAWS, _BATCH = 200_000, 10_000
# The most numbers that are drawn in all, and at once.
_CELLS, _BATCH_CELLS = 2**29, 2**24
# The draws at which a site's support is compared, to tell whether it depends on other sites.
_COMPARED = 3


def marginal(
    key: Array,
    source: CNFDistribution | Posterior,
    names: str | Iterable[str],
    *,
    given: str | Iterable[str] = (),
    num_steps: int | None = None,
    progress_bar: bool = True,
) -> CNFDistribution:
    """A flow over some of the variables of `source`, with the others integrated out.

    It is fitted to many draws of `source`, and keeps the variables' names and supports.

    Args:
        key: A random key.
        source: A flow that was fitted to named data, or a reliable result of `fit_posterior`.
        names: The variables to keep.
        given: Variables to condition on. The result is then used through `.given({...})`.
        num_steps: The total number of batches, as in `fit`.
        progress_bar: Whether to show progress.

    Examples:
        >>> a, noise = np.random.default_rng(0).normal(size=(2, 500))
        >>> key, options = jax.random.key(0), {"num_steps": 1, "progress_bar": False}
        >>> joint = cnf.fit(key, {"a": a, "b": a + noise}, **options).distribution
        >>> cnf.marginal(key, joint, "b", given="a", **options).given({"a": 1.0}).event_shape
        (1,)
    """
    draw_key, fit_key = jax.random.split(_checks.random_key(key))
    names, given = (list(_checks.name_tuple(each)) for each in (names, given))
    if not names or len({*names, *given}) < len(names) + len(given):
        raise ValueError(
            f"`names` needs at least one variable, and none may come twice in it and `given`, "
            f"but they are {names} and {given}."
        )
    read = _from_posterior if isinstance(source, Posterior) else _from_flow
    draws, supports = read(draw_key, source, names + given)
    flow = fit(
        fit_key,
        {name: draws[name] for name in names},
        condition={name: draws[name] for name in given} or None,
        support={name: supports[name] for name in names if name in supports},
        num_steps=num_steps,
        progress_bar=progress_bar,
    ).distribution
    if isinstance(source, Posterior):
        return flow
    # Its many draws know no more than the source's rows did, if there is a record of those.
    own, earlier = coverage_of(flow), coverage_of(source)
    return with_coverage(flow, own and earlier and replace(own, rows=earlier.rows))


def _require_among(names: list[str], known: Iterable[str]) -> None:
    if missing := [name for name in names if name not in known]:
        raise ValueError(f"`source` has no variable {missing[0]!r}. Choose from {list(known)}.")


def _drawn(key: Array, draw: Any, names: list[str], dim: int) -> dict[str, np.ndarray]:
    """The named parts of `draw(key, shape)`, in batches that suit the memory."""
    size = int(np.clip(_BATCH_CELLS // dim, 1, _BATCH))
    keys = jax.random.split(key, max(min(_DRAWS, _CELLS // dim) // size, 1))
    parts = [[np.asarray(d[name]) for name in names] for d in (draw(k, (size,)) for k in keys)]
    return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))


def _from_flow(key: Array, source: Any, names: list[str]) -> tuple[dict, dict]:
    flow = require_flow("source", source)
    if (layout := flow.layout) is None or layout.names is None:
        raise ValueError("`source` has no variable names. Fit it to a dict or a DataFrame.")
    if flow.batch_shape:
        raise ValueError(f"`source` has batch shape {flow.batch_shape}. Pass a single flow.")
    _require_among(names, layout.names)
    draws = _drawn(key, lambda *a: layout.unpack(flow.sample(*a)), names, layout.size)
    if not isinstance(bounds := flow.transforms[-1], DataBounds):
        return draws, {}
    parts = [
        constraints.sphere if isinstance(part, Sphere) else jax.tree.map(np.asarray, part)
        for part in bounds.parts
    ]
    if bounds.shapes[: len(layout.shapes)] == layout.shapes:
        return draws, dict(zip(layout.names, parts, strict=False))
    if parts[0] is constraints.simplex:  # It ties all the variables, and leaves each a range.
        return draws, dict.fromkeys(names, constraints.unit_interval)
    if is_structured(parts[0]):
        return draws, {}
    columns = layout.unpack(np.arange(layout.size))
    return draws, {
        name: jax.tree.map(lambda a, i=columns[name]: a[i] if a.size > 1 else a.squeeze(), parts[0])
        for name in names
    }


def _from_posterior(key: Array, posterior: Any, names: list[str]) -> tuple[dict, dict]:
    if not posterior.reliable:
        raise ValueError(f"`source` is not reliable, so its marginal is not: {posterior.doubt}")
    model = posterior.model
    functions, params = model.site_functions, posterior.guide.model_params(posterior.params)
    _require_among(names, functions.value_names)
    latents = [name for name in names if name in model.shapes]
    x = posterior.latents(key, _COMPARED, corrected=True)
    with model.enter_precision():
        bounds = jax.device_get(functions.compute("bounds", latents, x, params))
    supports = {n: _find_constant_support(model.trace[n]["fn"].support, bounds[n]) for n in latents}
    return _drawn(key, partial(posterior.resample, sites=names), names, model.dim), supports


def _find_constant_support(support: Constraint, bounds: tuple) -> Constraint:
    """Return `support` without those of its `bounds`, given by draw, that depend on other sites."""
    low, high = (None if ends is None or np.ptp(ends, axis=0).any() else ends[0] for ends in bounds)
    if [low is None, high is None] == [ends is None for ends in bounds]:
        return get_plain_support(support)
    if low is None:
        return constraints.real if high is None else constraints.less_than(high)
    return constraints.greater_than(low)
