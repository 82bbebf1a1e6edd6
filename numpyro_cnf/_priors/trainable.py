"""Flows whose weights SVI trains."""

import traceback
from collections.abc import Mapping
from typing import Any

import numpyro
from jax import Array
from numpyro.infer.autoguide import AutoNormal

from numpyro_cnf._distributions.accuracy import error_controlled
from numpyro_cnf._distributions.distribution import CNFDistribution, require_flow
from numpyro_cnf._distributions.transform import CNFTransform, map_blocks
from numpyro_cnf._distributions.weights import require_weights, weights_of, with_weights


class _Untrained(CNFTransform):
    """A block that a predictive run reached without its trained weights."""

    def __call__(self, x: Any) -> Array:
        raise ValueError(
            "A reparameterised trainable flow is being evaluated with its untrained weights, as "
            "`AutoNormal.sample_posterior` would do. Draw with "
            "`Predictive(model, guide=guide, params=params, num_samples=...)`."
        )


def trainable(
    name: str, distribution: CNFDistribution, *, params: Mapping[str, Any] | None = None
) -> CNFDistribution:
    """Register a flow's network weights, and nothing else, as the NumPyro parameter `name`.

    Call it inside a model or a guide. Blocks with fixed steps become adaptive, so that the
    flow stays normalised however long it is trained. Afterwards, pass SVI's `params` to get
    the trained flow outside any model.

    Examples:
        >>> field = cnf.MLPField(2, key=jax.random.key(0))
        >>> flow = cnf.CNFDistribution(dist.Normal(jnp.zeros(2), 1.0), cnf.CNFTransform(field))
        >>> def model(x):
        ...     with numpyro.plate("rows", len(x)):
        ...         numpyro.sample("x", cnf.trainable("flow", flow), obs=x)
    """
    flow = error_controlled(require_weights(require_flow("distribution", distribution)))
    if params is not None:
        if name not in params:
            raise ValueError(f"`params` has no entry {name!r}. It has {list(params)}.")
        return with_weights(flow, params[name])
    initial = weights_of(flow)
    weights = numpyro.param(name, initial)
    # Guides fix a site's coordinates at the start, so those cannot go through moving weights.
    flow = with_weights(flow, weights).with_fields(several_modes=False)
    if (weights is initial and numpyro.get_mask() is False) or _in_summary_of_auto_normal():
        return flow.with_fields(transforms=map_blocks(_as_untrained, flow.transforms))
    return flow


def _in_summary_of_auto_normal() -> bool:
    """Whether `AutoNormal` is rerunning the model, which it does with the initial parameters.

    It sets no handler that says so, which leaves the call stack as the only sign.
    """
    return any(
        frame.f_code.co_name in ("sample_posterior", "median", "quantiles")
        and isinstance(frame.f_locals.get("self"), AutoNormal)
        for frame, _ in traceback.walk_stack(None)
    )


def _as_untrained(block: CNFTransform) -> CNFTransform:
    data, static = block.tree_flatten()
    return _Untrained.tree_unflatten(static, data)
