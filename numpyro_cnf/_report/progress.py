"""Pictures of change: draws through a flow's time, and losses through training."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_cnf import _checks
from numpyro_cnf._posterior.posterior import Posterior
from numpyro_cnf._priors.result import FitResult
from numpyro_cnf._report import canvas

_FRAMES_PER_PANEL = 4
_ARROWS = 80


def plot_trajectories(
    distribution: Any,
    *,
    key: Array | None = None,
    num_samples: int = 5000,
    num_times: int = 8,
    variables: Sequence[str | int] | str | None = None,
    paths: int = 0,
    velocity: bool = False,
    ax: Any = None,
) -> np.ndarray:
    """Plot histograms of draws as they flow from the base to the data, one panel per time.

    Args:
        distribution: A `CNFDistribution`, or the result of `fit`.
        key: A random key for the draws.
        num_samples: The number of draws.
        num_times: The number of panels.
        variables: The one or two coordinates to show. By default, the first two.
        paths: How many draws to trace from the base to each panel's time.
        velocity: Whether to show the velocity, as arrows at some of the draws.
        ax: `num_times` axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Examples:
        >>> spin = cnf.CNFTransform(lambda t, x, c: jnp.sin(x[::-1]))
        >>> flow = cnf.CNFDistribution(dist.Normal(jnp.zeros(2), 1.0), spin)
        >>> len(cnf.plot_trajectories(flow, num_samples=200, num_times=3))
        3
    """
    flow, layout = canvas.single_flow(distribution)
    num_times = _checks.count("num_times", num_times, least=2, most=50)
    columns = canvas.chosen_columns(layout.labels(), variables)
    if variables is not None and len(columns) > 2:
        raise ValueError(f"A panel shows one or two coordinates, but got {len(columns)}.")
    if len(columns) == 1 and (paths or velocity):
        raise ValueError("`paths` and `velocity` need two coordinates. Leave them out for one.")
    columns, stride = columns[:2], _FRAMES_PER_PANEL if paths or velocity else 1
    key = jax.random.key(0) if key is None else key
    frames = np.asarray(flow.trajectory(key, num_samples, stride * (num_times - 1) + 1))[
        ..., columns
    ]
    ranges = canvas.limits(frames.reshape(-1, len(columns)))
    speeds = np.gradient(frames[:, :_ARROWS], 1 / (len(frames) - 1), axis=0)
    axes = canvas.grid(ax, 1, num_times, (1.9 * num_times + 0.4, 2.4))[0]
    for panel, index in zip(axes, range(0, len(frames), stride), strict=True):
        if len(columns) == 1:
            panel.hist(frames[index, :, 0], 60, tuple(ranges[0]), density=True)
        else:
            canvas.histogram(panel, frames[index], ranges, 60)
            panel.plot(*np.moveaxis(frames[: index + 1, :paths], -1, 0), color="C1", linewidth=0.6)
        if velocity:
            arrows = *frames[index, :_ARROWS].T, *speeds[index].T
            panel.quiver(*arrows, angles="xy", scale_units="xy", scale=4, width=0.006)
        panel.set_title(f"{index / (len(frames) - 1):.0%} of the way", fontsize="medium")
        panel.tick_params(labelleft=index == 0 and len(columns) == 2)
        canvas.label(panel, *[layout.labels()[i] for i in columns[: 2 if index == 0 else 1]])
    return axes


def plot_losses(result: Any, *, ax: Any = None) -> Any:
    """Plot the training and validation losses of `fit`, `fit_posterior` or `svi.run`.

    Flow matching's training loss is not a likelihood, so it is left out.

    Args:
        result: Anything with `.losses`, or an array of losses.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Examples:
        >>> cnf.plot_losses(np.geomspace(5, 1, 100)).get_xlabel()
        'batch'
    """
    losses = np.array(getattr(result, "losses", result), float)
    if losses.ndim != 1:
        raise ValueError(f"Expected one loss per batch, but got shape {losses.shape}.")
    axes, name = canvas.grid(ax, 1, 1, (5.5, 3.6))[0, 0], "loss"
    if isinstance(result, FitResult):
        name = "negative log-likelihood (nats)"
        losses[: dict(result.stages).get("likelihood", len(losses))] = np.nan
    shown, checked = losses[np.isfinite(losses)], np.zeros(0)
    if shown.size:
        axes.plot(losses, linewidth=0.5, alpha=0.6, label="training")
    if isinstance(result, FitResult | Posterior):
        name = "negative ELBO (nats)" if isinstance(result, Posterior) else name
        axes.plot(result.validation_steps, result.validation_losses, "C1.-", label="validation")
        axes.legend()
        checked = result.validation_losses[np.isfinite(result.validation_losses)]
    if shown.size > 20 and np.ptp(shown):  # A few extreme batches would flatten the rest.
        ends = np.r_[np.quantile(shown, [0.002, 0.95]), checked]
        axes.set_ylim(ends.min() - 0.1 * np.ptp(ends), ends.max() + 0.3 * np.ptp(ends))
    canvas.label(axes, "batch", name)
    return axes
