"""From checked tables to smooth rows, strictly inside their support, in two independent parts."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from numpyro_cnf import _checks
from numpyro_cnf._data import checks
from numpyro_cnf._data.rows import Rows, gather, merge_repeats
from numpyro_cnf._data.split import Split, split
from numpyro_cnf._data.supports import Support, is_structured
from numpyro_cnf._data.table import Table
from numpyro_cnf._stats.chains import dependence


class Prepared(NamedTuple):
    """Rows in the data's units, with what was learned of their support."""

    rows: Split
    support: Support
    stand_ins: np.ndarray
    """For each bound of each column, the point inside that a value on the bound stands for."""


def prepare(
    rng: np.random.Generator,
    table: Table,
    condition: Table | None,
    weights: np.ndarray | None,
    declared: Support,
    most_held: int,
    *,
    raw: bool = False,
) -> Prepared:
    """Check the rows, smooth their ties, and hold out at most `most_held` of them.

    A `raw` condition only tells which rows are repeats, and is left out of the result.
    """
    marks = condition.fingerprints() if condition and raw else condition
    rows, chain, ties = merge_repeats(*gather(rng, table, marks, weights))
    rows = rows._replace(condition=None) if raw else rows
    checks.require_enough(rows, len(table))
    labels, support = table.labels(), declared.adapted(rows, ties.piles)
    # A structured variable may have entries that are constant up to rounding.
    loose = np.flatnonzero(~support.columns_where(is_structured))
    if loose.size:
        own = rows._replace(values=rows.values[:, loose])
        checks.require_resolved(own, [labels[i] for i in loose], "data")
    if condition is not None and rows.condition is not None:
        conditions = rows._replace(values=rows.condition)
        checks.require_resolved(conditions, condition.labels(), "condition")
    typical = np.stack([rows.mean(rows.values), rows.mean(np.abs(rows.values))])
    declared.adapted(rows, np.zeros_like(ties.piles)).check(table, typical, ties.widths.min(0))
    ends = support.ends
    widths, stand_ins = _cells_at_bounds(rows.values, ties.widths, ends)

    # Smoothing would hide a constant column or an exact relation.
    exact = np.where(rows.values <= ends[0], stand_ins[0], rows.values)
    exact = support.settled(np.where(rows.values >= ends[1], stand_ins[1], exact), typical)[0]
    _require_density(rows._replace(values=exact), support, labels)

    moved = np.clip(rows.values, *ends) + widths * (rng.random(widths.shape) - 0.5)
    moved, settled = support.settled(_reflected(moved, ends), typical)
    smooth = rows._replace(values=np.where(settled.all(1, keepdims=True), moved, exact))
    parts = split(rng, smooth, chain, dependence(rows.values), most_held)
    if (size := parts.everything.effective_size) < checks.rows_needed(rows):
        _checks.warn(
            f"The rows of `data` depend so strongly on their neighbours that they are worth only "
            f"{size:.0f} independent ones, too few to learn a distribution from. Run the chain for "
            "longer. If the rows are independent and only ordered, shuffle them."
        )
    return Prepared(parts, support, stand_ins)


def _cells_at_bounds(
    values: np.ndarray, widths: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Widths in which no value on a bound is exact, and the middle of each bound's cell."""
    widths, stand_ins = widths.copy(), np.zeros_like(ends)
    resolution = 4 * _eps() * np.abs(np.where(np.isfinite(ends), ends, 0)).sum(0)
    for side, column in np.argwhere(np.isfinite(ends)):
        inward, end = 1 - 2 * side, ends[side, column]
        depths = inward * (values[:, column] - end)
        on_bound = depths <= resolution[column]
        # With nothing else to go by, the cell reaches the nearest value.
        nearest = depths[~on_bound].min() if not on_bound.all() else 1.0
        width = widths[on_bound, column].max(initial=0) or 2 * nearest
        widths[on_bound, column] = width
        stand_ins[side, column] = end + inward * max(width / 4, resolution[column])
    return widths, stand_ins


def _reflected(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Fold what passed a bound back inside it."""
    values = np.where(values < ends[0], 2 * ends[0] - values, values)
    return np.where(values > ends[1], 2 * ends[1] - values, values)


def _require_density(rows: Rows, support: Support, labels: list[str]) -> None:
    """Raise if the rows lie on a thinner set than their support, truly or to working precision."""
    free = rows._replace(values=support.free(rows.values)[0])
    labels = support.free_labels(labels)
    checks.require_varied(free, labels)
    signs = np.random.default_rng(0).choice([-1, 1], rows.values.shape)
    steps = np.abs(support.free(rows.values * (1 + _eps() * signs))[0] - free.values)
    checks.require_resolved_together(free, np.median(np.nan_to_num(steps), 0), labels)


def _eps() -> float:
    return float(jnp.finfo(jnp.result_type(float)).eps)
