"""Fit the fixed maps that take data to about a standard normal."""

from typing import Any, NamedTuple

import numpy as np
from numpyro.distributions.transforms import Transform

from numpyro_cnf._data.rows import Rows
from numpyro_cnf._distributions.maps import ConditionalShift, Marginals, Radial, Whitening
from numpyro_cnf._distributions.spline import Splines
from numpyro_cnf._distributions.torus import AngleShift, WrappedNormal
from numpyro_cnf._priors import marginals
from numpyro_cnf._priors.angles import about_centre, fit_angles

_SEARCH_ROWS = 4000
# A spline needs many temporaries, which this keeps small.
_CHUNK_CELLS = 2**16
# With fewer columns the network learns a common scale by itself.
_RADIAL_COLUMNS = 16, 400
# Nats per column that a radial map must gain on the validation rows.
_RADIAL_MARGIN = 0.05


class Columns(NamedTuple):
    """The maps of single columns, and what they need to know of the columns."""

    marginals: Marginals
    splines: Splines | None
    encoder: Marginals | None
    """The map from standardised conditions to the data's."""
    angles: np.ndarray
    """Whether each column is an angle, in radians."""

    def standardise(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """The rows at unit scale, and the log derivative of the map back at each entry."""
        values, log_slopes = self.marginals.inv(rows.values), self.marginals.log_slopes(rows.values)
        if self.splines is not None:
            step = max(1, _CHUNK_CELLS // values.shape[1])
            for part in (slice(start, start + step) for start in range(0, len(values), step)):
                values[part], more = self.splines.inverse_and_log_slopes(values[part])
                log_slopes[part] += more
        condition = None if self.encoder is None else self.encoder.inv(rows.condition)
        return rows._replace(values=values, condition=condition), log_slopes


class Maps(NamedTuple):
    """The maps from the base to the data, with float64 arrays on the host."""

    columns: Columns
    shift: ConditionalShift | None
    whitening: Whitening
    angles: AngleShift | None = None
    radial: Radial | None = None
    base: WrappedNormal | None = None
    """`None` for a standard normal."""

    def standardise(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """The rows at unit scale, and the log-determinant of the map back for each."""
        rows, log_slopes = self.columns.standardise(rows)
        values, log_det = rows.values, log_slopes.sum(1)
        if self.shift is not None:
            values = values - rows.condition @ self.shift.slopes
        for part in (self.whitening, self.angles, self.radial):
            if part is not None:
                log_det = log_det + part.log_abs_det_jacobian(values, values)
                values = part.inv(values)
        return rows._replace(values=values), log_det

    def loss(self, rows: Rows) -> float:
        """The negative log-likelihood of `rows` under these maps alone."""
        standard, log_det = self.standardise(rows)
        if self.base is not None:
            return float(rows.mean(log_det - self.base.log_prob(standard.values)))
        return float(rows.mean(log_det + 0.5 * np.sum(standard.values**2 + np.log(2 * np.pi), 1)))

    def transforms(self) -> list[Transform]:
        """The maps in the order that they are applied."""
        parts = self.radial, self.angles, self.whitening, self.shift
        return [p for p in (*parts, self.columns.splines, self.columns.marginals) if p is not None]

    def refitted(self, rows: Rows) -> "Maps":
        """The same maps of single columns, with the linear ones fitted to `rows`."""
        return self if self.radial is not None else _complete(rows, self.columns)


def fit_maps(
    rng: np.random.Generator, train: Rows, validation: Rows, bounded: np.ndarray, angles: np.ndarray
) -> tuple[list[Maps], float]:
    """Fit maps on `train`, with stiff splines, and also with free ones if those help a Gaussian.

    Also return the validation loss of a plain Gaussian.
    """
    encoder, sample = None, train.thinned(rng, _SEARCH_ROWS)
    if train.condition is not None and sample.condition is not None:
        every = range(train.condition.shape[1])
        curves = marginals.find_curves(sample._replace(values=sample.condition), every)
        encoder = marginals.marginals_of(train._replace(values=train.condition), curves)

    def with_curves(curves: marginals.Curves) -> Columns:
        return Columns(
            marginals.marginals_of(train, curves, bounded, angles), None, encoder, angles
        )

    # After a logarithm, a curve would make a tail grow as the exponential of an exponential.
    plain, curves = with_curves({}), marginals.find_curves(sample, np.flatnonzero(~bounded))
    curves = _pruned(sample, plain, with_curves(curves), curves)
    straight, curved = _complete(train, plain), _complete(train, with_curves(curves))
    best = min(straight, curved, key=lambda maps: maps.loss(validation))
    rows, few = (best.columns.standardise(rows)[0] for rows in (train, sample))
    warped = bounded | (best.columns.marginals.knee == 0)
    stiff, free = (
        _with_splines(train, sample, best, knots)
        for knots in marginals.find_knots(rows, few, np.flatnonzero(~angles), warped)
    )
    dim = len(angles)
    if (
        _RADIAL_COLUMNS[0] <= dim <= _RADIAL_COLUMNS[1]
        and sample.effective_size > 10 * dim
        and not angles.any()
    ):
        options = [_with_radial(sample, maps) for maps in (straight, curved, stiff)]
        radial = min(options, key=lambda maps: maps.loss(validation))
        if radial.loss(validation) < stiff.loss(validation) - _RADIAL_MARGIN * dim:
            stiff = radial
    options = [stiff, free] if free.loss(validation) < stiff.loss(validation) else [stiff]
    return options, straight.loss(validation)


def _with_splines(train: Rows, sample: Rows, maps: Maps, knots: dict[int, marginals.Knots]) -> Maps:
    """The maps with those of the splines that help jointly."""
    dim = train.values.shape[1]

    def with_knots(knots: dict[int, marginals.Knots]) -> Columns:
        return maps.columns._replace(splines=marginals.splines_of(knots, dim))

    costs = np.array([knots[i].cost if i in knots else 0 for i in range(dim)])
    knots = knots and _pruned(sample, maps.columns, with_knots(knots), knots, costs)
    return _complete(train, with_knots(knots)) if knots else maps


def _with_radial(rows: Rows, maps: Maps) -> Maps:
    """The maps with a radial one, and a whitening that rows far out do not dominate."""
    values = maps.whitening(maps.standardise(rows)[0].values)
    whitening, dim = maps.whitening, values.shape[1]
    for _ in range(15):  # Tyler's (1987) estimate of the shape.
        weights = rows.weights / (np.mean(whitening.inv(values) ** 2, 1) + 1e-6)
        mean = weights @ values / weights.sum()
        scatter = (values - mean).T * weights @ (values - mean) / rows.weights.sum()
        whitening = Whitening.from_moments(mean, scatter)
    radii = np.linalg.norm(whitening.inv(values), axis=1)

    def candidate(scale: float) -> Maps:
        gain = np.sqrt(dim / rows.mean(np.arcsinh(radii / scale) ** 2))
        return maps._replace(radial=Radial(scale, gain), whitening=whitening)

    scales = np.median(radii) * np.exp([1.0, 0, -1, -2, -4, -6, -9])
    return min(map(candidate, scales), key=lambda maps: maps.loss(rows))


def _regression(rows: Rows, angles: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Standardised rows less their regression on the condition, and its slopes."""
    if rows.condition is None:
        return rows.values, None
    outputs = rows.values.copy()
    outputs[:, angles] = about_centre(rows, outputs[:, angles])
    slopes = rows.slopes(rows.condition, outputs)
    return rows.values - rows.condition @ slopes, slopes


def _complete(rows: Rows, columns: Columns) -> Maps:
    """Add the linear maps to those of single columns."""
    angles = columns.angles
    values, slopes = _regression(columns.standardise(rows)[0], angles)
    shift = None if slopes is None else ConditionalShift(slopes, columns.encoder)
    # A linear mix of angles would not be periodic, so they have a map of their own.
    covariance = np.where(angles | angles[:, None], np.eye(len(angles)), rows.covariance(values))
    whitening = Whitening.from_moments(np.where(angles, 0, rows.mean(values)), covariance)
    if not angles.any():
        return Maps(columns, shift, whitening)
    white = rows._replace(values=whitening.inv(values))
    turn, base = fit_angles(white, tuple(np.flatnonzero(angles).tolist()))
    return Maps(columns, shift, whitening, turn, base=base)


def _pruned(rows: Rows, without: Columns, within: Columns, chosen: dict, costs: Any = 0) -> dict:
    """Those of the `chosen` maps, by which two sets of maps differ, that help jointly."""
    (first, before), (second, after) = without.standardise(rows), within.standardise(rows)
    values = np.hstack([_regression(part, without.angles)[0] for part in (first, second)])
    log_slopes = np.concatenate([rows.mean(before), rows.mean(after) + costs])
    return marginals.worth_keeping(rows, values, log_slopes, chosen)
