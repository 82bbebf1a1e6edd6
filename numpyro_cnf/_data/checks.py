"""Refuse rows that have no density, or none that the working precision can hold."""

import jax.numpy as jnp
import numpy as np

from numpyro_cnf import _checks
from numpyro_cnf._data.rows import Rows
from numpyro_cnf._stats.weights import kish_size

_MIN_ROWS = 10


def rows_needed(rows: Rows) -> int:
    """The fewest rows that fix a covariance matrix and leave some for validation."""
    columns = rows.values.shape[1] + (0 if rows.condition is None else rows.condition.shape[1])
    return max(_MIN_ROWS, int(np.ceil(1.25 * (columns + 2))))


def require_enough(rows: Rows, given: int) -> None:
    """Raise unless there are `rows_needed`, both as `given` and after weights and repeats."""
    need, size = rows_needed(rows), kish_size(rows.weights)
    if given < need:
        hint = " If it is transposed, or grouped by chain, put one draw in each row."
        raise ValueError(
            f"`data` has {given} rows and {rows.values.shape[1]} columns, but at least {need} rows "
            f"are needed.{hint if given <= rows.values.shape[1] else ' Collect more rows.'}"
        )
    if size < need - 1e-6:
        raise ValueError(
            f"After weights and repeated rows, `data` is worth only {size:.1f} "
            f"rows, but at least {need} are needed. Collect more distinct draws."
        )


def _thinnest(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The variances and axes of the standardised columns given the condition, thinnest first."""
    values = (rows.values - rows.mean(rows.values)) / rows.deviation(rows.values)
    if rows.condition is not None:
        condition = (rows.condition - rows.mean(rows.condition)) / rows.deviation(rows.condition)
        values = values - condition @ rows.slopes(condition, values)
    variances, axes = np.linalg.eigh(rows.covariance(values))
    return variances, axes


def _involved(axis: np.ndarray, labels: list[str], rows: Rows, least: float) -> str:
    names = [labels[i] for i in np.flatnonzero(np.abs(axis) > least * np.abs(axis).max())[:8]]
    return " and ".join(names + ["the condition"] * (rows.condition is not None))


def require_varied(rows: Rows, labels: list[str]) -> None:
    """Raise if a column is constant, or a linear function of other columns or the condition."""
    if constant := [labels[index] for index in np.flatnonzero(np.ptp(rows.values, axis=0) == 0)]:
        verb, pronoun = ("is", "it") if len(constant) == 1 else ("are", "them")
        raise ValueError(
            f"In `data`, {' and '.join(constant)} {verb} constant, with no density. Drop {pronoun}."
        )
    variances, axes = _thinnest(rows)
    if variances[0] < 1e-10:
        raise ValueError(
            f"In `data`, {_involved(axes[:, 0], labels, rows, 1e-3)} are collinear, so they have "
            "no joint density. Drop one, such as a deterministic site, or declare the tie in "
            "`support`, as with `constraints.simplex` for proportions that sum to 1."
        )


def require_resolved(rows: Rows, labels: list[str], what: str) -> None:
    """Raise if the working precision cannot tell a column's values apart."""
    info = jnp.finfo(jnp.result_type(float))
    low, middle, high = np.quantile(rows.values, [0.02, 0.5, 0.98], axis=0)
    spread = np.where(high > low, (high - low) / 4, np.inf)
    coarseness = (
        np.maximum(np.abs(middle) * float(info.eps), 1e-8 * float(info.tiny) ** 0.5) / spread
    )
    coarseness[np.abs(rows.values).max(0) > float(info.max) ** 0.8] = np.inf
    worst = coarseness.argmax()
    subject = f"In `{what}`, {labels[worst]} lies near {middle[worst]:.6g}"
    _judge(coarseness[worst], f"{subject} with a spread of {spread[worst]:.2g}")


def require_resolved_together(rows: Rows, steps: np.ndarray, labels: list[str]) -> None:
    """Raise if rounding each column by `steps` would blur a combination of the columns."""
    variances, axes = _thinnest(rows)
    blur = axes * (steps / rows.deviation(rows.values))[:, None]
    coarseness = np.linalg.norm(blur, axis=0) / np.sqrt(np.maximum(variances, 1e-300))
    worst = coarseness.argmax()
    involved = _involved(axes[:, worst], labels, rows, 0.1)
    _judge(
        coarseness[worst], f"In `data`, a combination of {involved} is far tighter than its offset"
    )


def _judge(coarseness: float, subject: str) -> None:
    """`coarseness` is the rounding step as a share of the spread."""
    message = (
        f"{subject}, which {jnp.result_type(float)} resolves poorly. Shift or rescale it, or call "
        "`numpyro.enable_x64()` at the start of the program."
    )
    if coarseness > 0.25:
        raise ValueError(message)
    if coarseness > 0.02:
        _checks.warn(message)
