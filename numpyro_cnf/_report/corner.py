"""Several results in one corner plot, with credible contours."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpyro.infer import MCMC
from scipy import ndimage

from numpyro_cnf import _checks
from numpyro_cnf._data.samplers import read_draws
from numpyro_cnf._data.table import read_table
from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._posterior.posterior import Names, Posterior
from numpyro_cnf._priors.result import FitResult
from numpyro_cnf._report import canvas

# A density is counted in this many bins along each axis, and blurred over one of these in turn.
_BINS, _BLURS = 160, (1, 1.5, 2, 3, 4.5, 7, 10)


class _Draws(NamedTuple):
    name: str
    columns: dict[str, np.ndarray]
    weights: np.ndarray


def plot_corner(
    results: Any,
    *,
    variables: Names = None,
    levels: Sequence[float] = (0.68, 0.95),
    weights: Mapping[str, Any] | None = None,
    key: Array | None = None,
    num_samples: int = 10_000,
    ax: Any = None,
) -> Any:
    """Overlay results in a corner plot, with contours that hold given shares of each one's mass.

    A posterior is drawn from `resample`, and the legend says if it is not reliable. Contours
    come from smoothed draws, so they may reach a little past a hard bound. On the diagonal, each
    density is scaled to its own peak.

    Args:
        results: One result, or a dict of them by their names in the legend. Each is a flow, the
            result of `fit` or `fit_posterior`, or an `MCMC` that has run. In a dict, draws in any
            form that `fit` takes will do too.
        variables: Names, or labels such as `"beta[0]"`, of up to 12 coordinates. By default, all
            that the results share. A result is left out of the panels whose variables it lacks.
        levels: The share of the mass inside each contour.
        weights: By a result's name, one weight for each of its draws.
        key: A random key for the draws.
        num_samples: The number of draws from each flow or posterior.
        ax: A square array of axes to draw on. By default a new figure is made.

    Returns:
        The square array of axes.

    Examples:
        >>> a, b = np.random.default_rng(0).normal(size=(2, 2000))
        >>> results = {"before": {"a": 2 * a, "b": b}, "after": {"a": a, "b": a + b / 3}}
        >>> cnf.plot_corner(results)[1, 0].get_ylabel()
        'b'
    """
    if isinstance(results, Posterior | FitResult | CNFDistribution | MCMC):
        results = {"MCMC" if isinstance(results, MCMC) else "flow": results}
    if not isinstance(results, Mapping) or not results:
        raise TypeError('`results` must be a dict by name, such as `{"flow": posterior}`.')
    if not np.size(levels) or not all(0 < level < 1 for level in np.ravel(levels)):
        raise ValueError(f"`levels` must be shares such as `(0.68, 0.95)`, but got {levels}.")
    if weights is not None and not (isinstance(weights, Mapping) and set(weights) <= set(results)):
        raise ValueError(f"`weights` must be a dict whose names are among {list(results)}.")
    key = jax.random.key(0) if key is None else key
    count, sets = _checks.count("num_samples", num_samples, least=2), []
    for name, source in results.items():
        with _checks.about(f"`results[{name!r}]`"):
            sets.append(_draws(str(name), source, (weights or {}).get(name), key, count, variables))
    labels = _labels(sets, variables)
    ranges = np.array([_span(sets, label) for label in labels])
    axes, lines = canvas.corner(ax, labels, ranges), {}
    for index, own in enumerate(sets):
        colour = f"C{index}"
        for row, column in zip(*np.tril_indices(len(labels)), strict=True):
            x, y = (own.columns.get(labels[i]) for i in (column, row))
            if x is not None and row == column:
                lines[own.name] = _profile(axes[row, row], x, own.weights, colour)
            elif x is not None and y is not None:
                _contours(axes[row, column], np.c_[x, y], own.weights, np.ravel(levels), colour)
    legend = axes[0, -1].legend(lines.values(), [""] * len(lines), frameon=False)
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set(text=name, parse_math=False, usetex=False)
    return axes


def _draws(
    name: str, source: Any, weights: Any, key: Array, count: int, variables: Names
) -> _Draws:
    is_flow = isinstance(getattr(source, "distribution", source), CNFDistribution)
    if weights is not None and (is_flow or isinstance(source, Posterior)):
        raise ValueError("Its draws are made here, and take no `weights`.")
    if is_flow:
        flow, layout = canvas.single_flow(source)
        values = np.asarray(flow.sample(key, (count,)), float)
    else:
        # A model's sites may hold more columns than `fit` takes.
        if isinstance(source, Posterior):
            name += "" if source.reliable else " (not reliable)"
            draws = source.resample(key, (count,), sites=_sites(source, variables))
            table = read_table(draws, "draws", raw=True)
        else:
            source = source.get_samples() if isinstance(source, MCMC) else source
            table, weights, _ = read_draws(
                source, weights, "draws", raw=isinstance(source, Mapping)
            )
        values, layout = table.take(slice(None)), table.layout
    columns = dict(zip(layout.labels(), values.T, strict=False))
    return _Draws(name, columns, np.ones(len(values)) if weights is None else weights)


def _sites(posterior: Posterior, variables: Names) -> list[str]:
    """Only the sites that are shown, since a deterministic one may be costly."""
    model, wanted = posterior.model, _checks.name_tuple(variables or ())
    names = [*model.shapes, *model.sites_of("deterministic")]
    shown = [n for n in names if any(canvas.belongs(label, n) for label in wanted)]
    return shown or model.variables


def _labels(sets: list[_Draws], variables: Names) -> list[str]:
    labels = list(dict.fromkeys(label for own in sets for label in own.columns))
    if variables is None:
        labels = [label for label in labels if all(label in own.columns for own in sets)]
    chosen = [labels[i] for i in canvas.chosen_columns(labels, variables)]
    if lacking := [own for own in sets if not own.columns.keys() & chosen]:
        raise ValueError(
            f"{lacking[-1].name!r} has {list(lacking[-1].columns)[:20]}, and none of the plot's "
            "variables. Give the results the same names, or choose with `variables`."
        )
    return chosen


def _span(sets: list[_Draws], label: str) -> tuple[float, float]:
    each = [canvas.limits(s.columns[label][:, None], s.weights) for s in sets if label in s.columns]
    return np.min(each), np.max(each)


def _profile(ax: Any, x: np.ndarray, weights: np.ndarray, colour: str) -> Any:
    """A density as a share of its peak, so that a wide one shows beside a narrow one."""
    steps = canvas.outline(ax, x, canvas.limits(x[:, None], weights)[0], weights, color=colour)
    steps.set_data(steps.get_data().values / steps.get_data().values.max())
    ax.set_ylim(0, 1.05)
    return steps


def _contours(
    ax: Any, points: np.ndarray, weights: np.ndarray, levels: np.ndarray, colour: str
) -> None:
    """The densest regions that hold each share of the draws."""
    covariance = np.cov(points.T, aweights=weights)
    if not np.diag(covariance).all():
        return
    # Without its correlation, a thin ridge is as well resolved as a round peak.
    frame = Whitening.from_moments(np.average(points, 0, weights), covariance)
    z = frame.inv(points)
    low, high = canvas.limits(z, weights).T
    cells = np.floor((z - low) / (high - low) * _BINS).astype(int)
    inside = ((cells >= 0) & (cells < _BINS)).all(1)
    density = _smoothed(cells[inside], weights[inside])
    heights = np.where(inside, density[*np.clip(cells, 0, _BINS - 1).T], 0)
    cuts = np.quantile(heights, 1 - levels, weights=weights, method="inverted_cdf")
    centres = low + (high - low) * (np.arange(_BINS)[:, None] + 0.5) / _BINS
    xs, ys = np.moveaxis(frame(np.stack(np.meshgrid(*centres.T, indexing="ij"), -1)), -1, 0)
    for cut in cuts[(cuts > 0) & (cuts < density.max())]:
        ax.contourf(xs, ys, density, [cut, density.max()], colors=colour, alpha=0.2)
        ax.contour(xs, ys, density, [cut], colors=colour, linewidths=1)


def _smoothed(cells: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weight in each bin, with the blur at which half of the draws best predict the rest."""
    first, second = np.zeros((2, _BINS, _BINS))
    for counts, part in zip((first, second), np.array_split(np.arange(len(cells)), 2), strict=True):
        np.add.at(counts, tuple(cells[part].T), weights[part] / weights.sum())

    def score(blur: float) -> float:
        return float(np.sum(second * np.log(ndimage.gaussian_filter(first, blur) + 1e-8)))

    return ndimage.gaussian_filter(first + second, max(_BLURS, key=score))
