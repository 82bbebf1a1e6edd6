"""Fit the fixed map and the base for the columns that are angles."""

import numpy as np

from numpyro_cnf._data.rows import Rows
from numpyro_cnf._distributions.periodic import centred
from numpyro_cnf._distributions.torus import WIDEST, AngleShift, Circles, WrappedNormal

_WINDINGS = np.array([1, -1, 2, -2, 3, -3])
_SEARCH_ROWS = 4000
# A winding must gain this many nats, and more than chance could, or it would only distort.
_WINDING_GAIN = 0.2
# An angle's standard unit is its scale, but at most a radian: a whole circle stays 2 pi long.
_LARGEST_UNIT = 1.0
# A wider base than this, in radians, has mass opposite its centre.
_WIDEST_CUT = 0.5


def centre_of(rows: Rows, radians: np.ndarray) -> np.ndarray:
    """The circular mean of each column."""
    return np.angle(rows.mean(np.exp(1j * radians)))


def about_centre(rows: Rows, radians: np.ndarray) -> np.ndarray:
    """Each column's signed distance from its circular mean."""
    return centred(radians - centre_of(rows, radians))


def _scale(rows: Rows, radians: np.ndarray) -> np.ndarray:
    """The scale of the wrapped normal with the same mean cosine about the centre."""
    versine = rows.mean(2 * np.sin(about_centre(rows, radians) / 2) ** 2)
    return np.minimum(np.sqrt(-2 * np.log1p(-np.minimum(versine, 1 - 1e-9))), WIDEST)


def _loss(rows: Rows, radians: np.ndarray) -> np.ndarray:
    """About the negative log-likelihood of each column under its wrapped normal."""
    return np.log(np.minimum(_scale(rows, radians), np.sqrt(2 * np.pi / np.e)))


def _windings(rows: Rows, radians: np.ndarray) -> np.ndarray:
    """Whole multiples of the earlier columns that bring the last one together, found greedily."""
    rest, found = radians[:, -1], np.zeros(radians.shape[1] - 1)
    turns = (radians[:, :-1, None] * _WINDINGS).reshape(len(rest), -1)
    arrows = np.exp(-1j * turns)
    while found.size:
        best = np.abs((rows.weights * np.exp(1j * rest)) @ arrows).argmax()
        gain = _loss(rows, rest) - _loss(rows, rest - turns[:, best])
        if not gain > _WINDING_GAIN + 5 / rows.effective_size:
            break
        column, winding = divmod(best, len(_WINDINGS))
        found[column] += _WINDINGS[winding]
        rest = rest - turns[:, best]
    return found


def fit_angles(rows: Rows, angles: tuple[int, ...]) -> tuple[AngleShift, WrappedNormal]:
    """Regress each angle on the other columns and the earlier angles, and scale what is left."""
    index, (count, dim) = np.array(angles), (len(angles), rows.values.shape[1])
    radians = rows.values[:, index]
    loc, scale = np.zeros((2, count))
    slopes, windings = np.zeros((dim, count)), np.zeros((count, count))
    shift = AngleShift(None, loc, centre_of(rows, radians), slopes, windings, angles)
    features = shift.features(rows.values)
    size, few = rows.effective_size, rows.take(slice(None, None, 1 + len(radians) // _SEARCH_ROWS))
    for j, rest in enumerate(radians.T):
        windings[:j, j] = _windings(few, few.values[:, index[: j + 1]])
        rest = rest - radians @ windings[:, j]
        used = np.setdiff1d(np.arange(dim), index[j:])
        if used.size:
            inputs = features[:, used] / rows.deviation(features[:, used])
            fitted = rows.slopes(inputs, about_centre(rows, rest)[:, None])[:, 0]
            if _loss(rows, rest - inputs @ fitted) < _loss(rows, rest) - len(used) / size:
                slopes[used, j] = fitted / rows.deviation(features[:, used])
                rest = rest - inputs @ fitted
        loc[j], scale[j] = centre_of(rows, rest), _scale(rows, rest)
    unit = np.minimum(scale, _LARGEST_UNIT)
    shift = shift.with_fields(unit=unit)
    farthest = np.abs(shift.inv(rows.values)[:, index] * unit).max(0)
    whole = tuple(index[(scale > _WIDEST_CUT) | (farthest > 0.8 * np.pi)].tolist())
    scales = np.ones(dim)
    scales[index] = scale / unit
    return shift, WrappedNormal(scales, Circles(2 * np.pi / unit, angles, whole))
