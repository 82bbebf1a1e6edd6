"""Check the reach of learned priors on draws from any sampler."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from numpyro_cnf._distributions.distribution import CNFDistribution, require_flow
from numpyro_cnf._posterior.earlier import unconstrained
from numpyro_cnf._posterior.fit import guide_for
from numpyro_cnf._posterior.reach import DRAWS, Reach, check

_UNFITTED = (
    "no record of the rows that it was learned from. Only a flow from `fit`, `fit_many` or "
    "`marginal` has one, unless it was made with a `flow` of your own, trained further with "
    "`trainable`, or loaded from a file of format 1. Fit it again."
)


def reach(
    source: Callable | CNFDistribution,
    draws: Any,
    *,
    model_args: tuple = (),
    model_kwargs: Mapping[str, Any] | None = None,
) -> Reach:
    """Check whether posterior draws lie where a learned prior had few rows.

    A flow's density is a guess there, and so is the posterior. `fit_posterior` makes this check
    itself. Run it on draws from NUTS, `FlowHMC` or a guide.

    Args:
        source: A model that uses learned priors, or one such flow.
        draws: For a model, its draws by site, as from `mcmc.get_samples()`. For a flow, its
            values, as `log_prob` takes them.
        model_args: The model's positional arguments.
        model_kwargs: The model's keyword arguments.

    Examples:
        >>> rows = np.random.default_rng(0).normal(size=(2000, 2))
        >>> prior = cnf.fit(jax.random.key(0), rows, num_steps=1, progress_bar=False).distribution
        >>> cnf.reach(prior, 0.3 * rows + 1).within, cnf.reach(prior, 0.3 * rows + 4).within
        (True, False)
    """
    rng = np.random.default_rng(0)
    if isinstance(source, CNFDistribution) or not callable(source):
        flow, subject = require_flow("source", source), "The flow has"
        x = _values(flow, draws)
        x = x[rng.permutation(len(x))]
        found = check(
            rng, lambda v: flow.log_prob(v.reshape(flow.shape())).sum(), x.shape[1], lambda: x
        )
    else:
        model = guide_for(source, model_args, model_kwargs).model_for().exact
        subject, params = "The model uses no flow, or each has", model.initial_params
        x = unconstrained(rng, model, draws, DRAWS)
        found = check(rng, lambda v: model.log_density(v, params), model.dim, lambda: x)
    if found is None:
        raise ValueError(f"{subject} {_UNFITTED}")
    return found


def _values(flow: CNFDistribution, draws: Any) -> np.ndarray:
    """One row for each draw, which holds the whole of the flow's batch."""
    x, shape = np.asarray(flow.layout.pack(draws) if flow.layout else draws, float), flow.shape()
    if x.shape[-len(shape) :] != shape or not x.size or np.isnan(x).any():
        raise ValueError(
            f"`draws` must be values of the flow, of shape (draws, {', '.join(map(str, shape))}) "
            f"and with no NaN, but has shape {x.shape}. For draws by site, pass the model."
        )
    return x.reshape(-1, np.prod(shape))
