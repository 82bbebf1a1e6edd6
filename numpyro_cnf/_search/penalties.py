"""Recognize a finite penalty, such as a log likelihood of -1e30, as a region of zero density.

A penalty is a drop in the log density that is far too deep to hold mass, and that the gradient at
its bottom does not account for. Averaged like any other value, it would swamp every ELBO.
"""

import numpy as np

from numpyro_cnf._model.target import Rows, Values
from numpyro_cnf._search.ascent import Evaluate
from numpyro_cnf._search.gaussian import Gaussian

# The least depth of a penalty, in nats: in all, and per coordinate.
_MIN_DEPTH, _MIN_DEPTH_PER_COORDINATE = 50.0, 20.0
# Its depth is this many times what the gradient, or the spread of the other values, accounts for.
_MIN_RATIO = 10.0


def _find_penalized(
    x: Rows, values: Values, gradients: Rows, top: np.ndarray, level: float
) -> Values:
    """Return whether each row is penalized, relative to the point `top` and the value `level`."""
    depths = level - values
    explained = np.abs(np.nan_to_num(np.sum(gradients * (top - x), 1)))
    min_depth = max(_MIN_DEPTH, _MIN_DEPTH_PER_COORDINATE * x.shape[1])
    return np.isfinite(values) & (depths > np.maximum(min_depth, _MIN_RATIO * explained))


def mask_penalties(evaluate: Evaluate) -> Evaluate:
    """Return `evaluate` with `-inf` for penalized rows, for batches that lie around one point."""

    def evaluate_masked(x: Rows) -> tuple[Values, Rows]:
        values, gradients = evaluate(x)
        level = np.quantile(values, 0.7, method="higher")
        is_penalized = _find_penalized(x, values, gradients, x[values.argmax()], level)
        is_penalized &= level - values > _MIN_RATIO * (values.max() - level)
        return np.where(is_penalized, -np.inf, values), gradients

    return evaluate_masked


def find_density_floor(evaluate: Evaluate, modes: list[Gaussian], draw_count: int) -> float:
    """Return a log density between that of every mode and any penalty near the best, or `-inf`."""
    best = modes[0].map
    noise = np.random.default_rng(0).standard_normal((draw_count, len(best.loc)))
    x = best(np.geomspace(2, 20, draw_count)[:, None] * noise)
    values, gradients = evaluate(x)
    # This is the mean log density over a mode, up to half a nat per coordinate.
    level = min(mode.elbo + float(mode.log_density(mode.map.loc)) for mode in modes)
    is_penalized = _find_penalized(x, values, gradients, best.loc, level)
    return float(level + values[is_penalized].max(initial=-np.inf)) / 2
