"""Pictures of a density."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_cnf._data.samplers import split_sampler_columns
from numpyro_cnf._data.table import read_table, read_weights
from numpyro_cnf._distributions.accuracy import log_prob_at
from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._posterior.posterior import Posterior
from numpyro_cnf._report import canvas
from numpyro_cnf._stats.weights import choose

_MOST_POINTS = 1500
_DATA_COLOUR = "C1"


def plot_density(
    distribution: Any,
    data: Any = None,
    *,
    key: Array | None = None,
    variables: Sequence[str | int] | str | None = None,
    num_samples: int = 20_000,
    ax: Any = None,
) -> Any:
    """Plot a flow or a posterior, with data or reference draws over it.

    A flow of one or two coordinates is drawn from `log_prob`, on one axes. Anything else is a
    corner plot of draws, on a square array of axes.

    Args:
        distribution: A `CNFDistribution`, or the result of `fit` or `fit_posterior`.
        data: Rows to compare with, in any form that `fit` takes.
        key: A random key for the draws.
        variables: Names, labels such as `"beta[0]"`, or indices of up to 12 coordinates.
        num_samples: The number of draws.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Examples:
        >>> spin = cnf.CNFTransform(lambda t, x, c: jnp.sin(x[::-1]))
        >>> cnf.plot_density(cnf.CNFDistribution(dist.Normal(jnp.zeros(2), 1.0), spin)).get_xlabel()
        'x[0]'
    """
    key, flow = jax.random.key(0) if key is None else key, None
    if isinstance(distribution, Posterior):
        table = read_table(distribution.sample(key, (num_samples,)), "distribution")
        draws, layout = table.take(slice(None)), table.layout
    else:
        flow, layout = canvas.single_flow(distribution)
        draws = np.asarray(flow.sample(key, (num_samples,)))
    labels, rows = layout.labels(), None if data is None else _columns_of(data, layout)
    columns = canvas.chosen_columns(labels, variables)
    if variables is None and rows is not None:
        columns = [i for i in columns if labels[i] in rows]
    labels = [labels[i] for i in columns]
    if rows is not None and (not labels or any(name not in rows for name in labels)):
        raise ValueError(
            f"`data` has {list(rows)[:20]}, but the plot needs {labels or layout.labels()[:20]}."
        )
    points = None if rows is None else np.stack([rows[name] for name in labels], 1)
    if flow is None or columns != list(range(draws.shape[1])) or len(columns) > 2:
        return _corner(draws[:, columns], points, labels, ax)
    axes = canvas.grid(ax, 1, 1, (5.5, 4.2))[0, 0]
    (_curve if len(columns) == 1 else _contours)(axes, flow, canvas.limits(draws), points)
    canvas.label(axes, *[*labels, "density"][:2])
    return axes


def _columns_of(data: Any, layout: Layout) -> dict[str, np.ndarray]:
    variables, weights, _ = split_sampler_columns(data, "data")
    if layout.names and variables:
        variables = {name: value for name, value in variables.items() if name in layout.names}
    table, rng = read_table(data if variables is None else variables), np.random.default_rng(0)
    by_name = table.layout.names and layout.names
    if not by_name and table.layout.size != layout.size:
        raise ValueError(f"`data` has {table.layout.size} columns, but the flow has {layout.size}.")
    weights = np.ones(len(table)) if weights is None else read_weights(weights, table)
    values = table.take(choose(rng, np.arange(len(table)), weights, min(len(table), 100_000)))
    return dict(zip((table.layout if by_name else layout).labels(), values.T, strict=True))


def _curve(ax: Any, flow: CNFDistribution, ranges: np.ndarray, points: np.ndarray | None) -> None:
    x = np.linspace(ranges[0, 0], ranges[0, 1], 400)
    ax.plot(x, np.exp(log_prob_at(flow, x[:, None])), label="flow")
    if points is not None:
        canvas.outline(ax, points[:, 0], ranges[0], color=_DATA_COLOUR, label="data")
        ax.legend()


def _contours(
    ax: Any, flow: CNFDistribution, ranges: np.ndarray, points: np.ndarray | None
) -> None:
    xs, ys = np.meshgrid(*(np.linspace(low, high, 150) for low, high in ranges))
    ax.contourf(xs, ys, np.exp(log_prob_at(flow, np.stack([xs, ys], -1))), 20, cmap="Blues")
    _scatter(ax, points)
    ax.set(xlim=ranges[0], ylim=ranges[1])


def _scatter(ax: Any, points: np.ndarray | None) -> None:
    if points is not None:
        ax.scatter(*points[:_MOST_POINTS].T, s=3, c=_DATA_COLOUR, alpha=0.5, linewidths=0)


def _corner(draws: np.ndarray, points: np.ndarray | None, labels: list[str], axes: Any) -> Any:
    ranges = canvas.limits(draws)
    axes = canvas.corner(axes, labels, ranges)
    for (row, column), ax in np.ndenumerate(axes):
        pair = [column, row]
        if column < row:
            canvas.histogram(ax, draws[:, pair], ranges[pair], 45)
            _scatter(ax, None if points is None else points[:, pair])
        elif column == row:
            canvas.outline(ax, draws[:, row], ranges[row], fill=True, alpha=0.6, label="flow")
            if points is not None:
                canvas.outline(ax, points[:, row], ranges[row], color=_DATA_COLOUR, label="data")
    if points is not None:
        axes[0, -1].legend(*axes[0, 0].get_legend_handles_labels(), frameon=False)
    return axes[0, 0] if len(labels) == 1 else axes
