"""Fit a monotone map to each column that makes it about normal."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr, ndtri

from numpyro_cnf._data.rows import Rows
from numpyro_cnf._distributions.maps import Marginals
from numpyro_cnf._distributions.spline import NO_KNEE, Splines


@dataclasses.dataclass(frozen=True)
class _Settings:
    knee: float = 6.0
    """A column without a curve is linear to this many standard deviations, then logarithmic."""
    spline_knee: float = 6.0
    """The same for a spline, whose sharp ends would else give an outlier an absurd density."""
    centres: tuple = (0, 0.01, 0.05, 0.12, 0.22, 0.35, 0.5, 0.65, 0.78, 0.88, 0.95, 0.99, 1)
    """The quantiles at which a curve may bend."""
    scales: tuple = tuple(np.logspace(-4, 0.5, 16))
    """The scales of that bend, as shares of the column's central range."""
    least_gain: float = 0.002
    """Nats per row that a map must gain beyond its BIC penalty."""
    least_size: int = 200
    """BIC is lenient with fewer rows than this, so their penalty per parameter stays as here."""
    knots: int = 33
    stiffness: tuple = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0, 1e4)
    """Penalties per row on the curvature of a spline's log slope, of which BIC picks one."""
    least_stiff: float = 1.0
    """From here on a spline has about three degrees of freedom: enough for skew and tails."""
    most_columns_to_prune: int = 200
    """Pruning costs the fourth power of the columns."""


_SETTINGS = _Settings()

Curves = dict[int, tuple[float, float]]
"""The centre and the scale of an `asinh`, by column."""


class Knots(NamedTuple):
    """One column's spline, and the penalty for it in nats per row."""

    inputs: np.ndarray
    outputs: np.ndarray
    slopes: np.ndarray
    cost: float


def marginals_of(
    rows: Rows, curves: Curves, bounded: Any = False, angles: Any = False
) -> Marginals:
    """Standardise each column, through its curve if it has one, and leave the `angles` alone.

    A `bounded` column has been through a logarithm already, so it gets no other for its tails.
    """
    loc, scale = rows.mean(rows.values), rows.deviation(rows.values)
    knee = np.where(bounded | angles, NO_KNEE, np.full(len(loc), _SETTINGS.knee))
    for column, curve in curves.items():
        (loc[column], scale[column]), knee[column] = curve, 0
    # The offset is stored at working precision, so everything else is fitted around that value.
    loc = np.where(angles, 0, loc).astype(jnp.result_type(float)).astype(np.float64)
    scale = np.where(angles, 1, scale)
    squashed = Marginals(loc, scale, knee, 0.0, 1.0).inv(rows.values)
    centre, spread = rows.mean(squashed), rows.deviation(squashed)
    return Marginals(loc, scale, knee, np.where(angles, 0, centre), np.where(angles, 1, spread))


def _penalty(parameters: Any, size: float) -> Any:
    return 0.5 * parameters * np.log(max(size, _SETTINGS.least_size)) / size + _SETTINGS.least_gain


def find_curves(rows: Rows, columns: Any) -> Curves:
    """The `asinh` curve that makes each of `columns` most normal, where one clearly helps."""
    curves = {}
    for index in columns:
        column = rows.values[:, index]
        centres = np.quantile(
            column, _SETTINGS.centres, weights=rows.weights, method="inverted_cdf"
        )
        best = np.log(rows.deviation(column)) - _penalty(3, rows.effective_size)
        for centre in np.unique(centres):
            # A curve must bend over many points, or it would make a spike out of a few.
            nearest = np.sort(np.abs(column - centre))[
                min(max(8, len(column) // 200), len(column) - 1)
            ]
            scales = np.array(_SETTINGS.scales) * (centres[-4] - centres[3])
            scales = scales[(scales >= nearest) & (scales > 0)]
            u = (column[:, None] - centre) / scales
            losses = np.log(rows.deviation(np.arcsinh(u)) * scales) + rows.mean(
                0.5 * np.log1p(u * u)
            )
            if losses.size and losses.min() < best:
                best, curves[index] = losses.min(), (centre, scales[losses.argmin()])
    return curves


def find_knots(
    rows: Rows, sample: Rows, columns: Any, warped: np.ndarray
) -> tuple[dict[int, Knots], ...]:
    """The stiff spline and the free one that make each of `columns` most normal, if they help.

    The knots are quantiles of `rows` at equal steps of a normal score, and the log slopes
    between them are smoothed (Whittaker 1923). `sample` is a few of the rows, to score on.

    The tails of a `warped` column are those of its curve or its logarithm, which the data
    never spoke for. So a stiff spline needs only to pass AIC there, and not BIC.
    """
    size, count = rows.effective_size, _SETTINGS.knots
    scores = np.linspace(-1, 1, count) * ndtri(1 - 1 / max(size, 8))
    shares = np.diff(ndtr(scores))
    bends = np.diff(np.eye(count - 1), 2, axis=0)
    smoothers = np.linalg.solve(
        np.diag(shares) + np.multiply.outer(_SETTINGS.stiffness, bends.T @ bends), np.diag(shares)
    )
    freedom = np.trace(smoothers, axis1=1, axis2=2) - 1
    found: tuple[dict[int, Knots], ...] = {}, {}
    stiff = np.array(_SETTINGS.stiffness) >= _SETTINGS.least_stiff
    for index in columns:
        order = np.argsort(rows.values[:, index])
        weights = rows.weights[order] / rows.weights.sum()
        outputs = np.interp(
            ndtr(scores), np.cumsum(weights) - weights / 2, rows.values[order, index]
        )
        # Knots must stay apart in float32.
        gaps = np.maximum(np.diff(outputs), 2e-6 * (1 + np.abs(outputs[1:])))
        outputs = outputs[0] + np.r_[0, np.cumsum(gaps)]
        # The log of a gap that holds few rows is too small on average, by about this much.
        bias = 0.5 / np.maximum(shares * size, 1)
        secants = np.exp(smoothers @ (np.log(gaps / np.diff(scores)) + bias))
        inputs = np.pad(np.cumsum(gaps / secants, 1), ((0, 0), (1, 0)))
        padded = np.pad(secants, ((0, 0), (1, 1)), "edge")
        slopes = np.sqrt(padded[:, 1:] * padded[:, :-1])
        options = Splines(inputs, np.tile(outputs, (len(inputs), 1)), slopes, np.array(NO_KNEE))
        column = sample.values[:, index]
        z, log_slopes = options.inverse_and_log_slopes(np.tile(column[:, None], len(inputs)))
        mean, deviation = sample.mean(z), sample.deviation(z)
        costs = np.where(stiff & warped[index], freedom / size, _penalty(freedom, size))
        losses = np.log(deviation) + sample.mean(log_slopes) + costs
        inputs, slopes = (inputs - mean[:, None]) / deviation[:, None], slopes * deviation[:, None]
        for kind, allowed in zip(found, (stiff, np.ones_like(stiff)), strict=True):
            best = np.where(allowed, losses, np.inf).argmin()
            if losses[best] < np.log(sample.deviation(column)):
                kind[index] = Knots(inputs[best], outputs, slopes[best], costs[best])
    return found


def splines_of(knots: dict[int, Knots], dim: int) -> Splines:
    """Splines that are the identity for the columns without knots."""
    splines = Splines.identity(dim, _SETTINGS.knots)
    for i, own in knots.items():
        splines.inputs[i], splines.outputs[i], splines.slopes[i] = own[:3]
        splines.knee[i] = _SETTINGS.spline_knee
    return splines


def worth_keeping(
    rows: Rows, values: np.ndarray, log_slopes: np.ndarray, chosen: dict[int, Any]
) -> dict[int, Any]:
    """Drop the maps that bend a linear relation by more than they gain.

    `values` has every column without its map and then with it, less any regression on the
    condition. `log_slopes` has the mean of each one's log derivative, with any penalty.
    """
    dim = values.shape[1] // 2
    if dim > _SETTINGS.most_columns_to_prune:
        return chosen
    joint = rows.covariance(values)

    def loss(kept: set[int]) -> float:
        index = [column + dim * (column in kept) for column in range(dim)]
        return 0.5 * np.linalg.slogdet(joint[np.ix_(index, index)])[1] + log_slopes[index].sum()

    kept = set(chosen)
    for column in chosen:
        kept = min(kept, kept - {column}, key=loss)
    return {column: chosen[column] for column in min(set(), kept, key=loss)}
