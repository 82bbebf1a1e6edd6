"""Hand a posterior to ArviZ."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.distributions import Unit

from numpyro_cnf import _checks
from numpyro_cnf._model.sites import Site, compute_mask, innermost, is_observed
from numpyro_cnf._posterior.posterior import Posterior

# The draws are cut into chains because ArviZ's R-hat needs several.
_CHAINS = 4
_DIAGNOSTICS = ("elbo", "log_evidence", "log_evidence_error", "pareto_k", "efficiency")


def to_arviz(
    posterior: Posterior,
    key: Array,
    *,
    num_samples: int = 4000,
    resample: bool = True,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
) -> Any:
    """Draw from a posterior, as ArviZ's `DataTree`.

    It has the groups `posterior`, `log_likelihood`, `observed_data` and `sample_stats`. The
    last holds each draw's log density `lp` and its `log_importance_ratio`, and has the ELBO,
    the log evidence, Pareto k and `reliable` as attributes. A model whose discrete sites were
    summed out has no `log_likelihood`. Masked observations are left out.

    Draws that repeat or depend on each other are neighbors, so that ArviZ's effective sample size
    and Monte Carlo error allow for them. A posterior that is not reliable gives a warning.

    Args:
        posterior: The result of `fit_posterior`.
        key: A random key.
        num_samples: The total number of draws, rounded up to fill four chains.
        resample: Whether the draws are corrected, as from `posterior.resample`.
        coords: Labels along each named dimension.
        dims: The dimension names of each site.

    Examples:
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal()), 1.0), obs=y)
        >>> key = jax.random.key(0)
        >>> posterior = cnf.fit_posterior(key, model, model_args=(2.0,), progress_bar=False)
        >>> cnf.to_arviz(posterior, key).posterior["mean"].shape
        (4, 1000)
    """
    import arviz

    if not isinstance(posterior, Posterior):
        raise TypeError(
            "`to_arviz(posterior, key)` takes the result of `fit_posterior` first, but got "
            f"{type(posterior).__name__}. For an MCMC run, use `arviz.from_numpyro(mcmc)`."
        )
    shape = _CHAINS, -(-_checks.count("num_samples", num_samples) // _CHAINS)
    posterior.warn_if_unreliable()
    x = posterior.latents(key, shape[0] * shape[1], corrected=resample, shuffle=False)
    model, target, functions = posterior.model, posterior.target, posterior.model.site_functions
    sites = {
        name: site
        for name, site in model.trace.items()
        if is_observed(site) and not isinstance(innermost(site["fn"]), Unit)
    }
    with model.enter_precision():
        log_density, log_q = target.log_densities(x), posterior.flow.pull(x)[1]
        stats = {"lp": log_density, "log_importance_ratio": log_density - log_q}
        x, scored = x.reshape(*shape, -1), [] if model.discrete else list(sites)
        groups = {
            "posterior": model.constrain(x, target.params),
            "log_likelihood": functions.compute("log_probs", scored, x, target.params),
            "observed_data": {name: np.atleast_1d(site["value"]) for name, site in sites.items()},
            "sample_stats": {name: value.reshape(shape) for name, value in stats.items()},
        }
    groups = jax.device_get({name: group for name, group in groups.items() if group})
    names = {site: list(axes) for site, axes in (dims or {}).items()}
    data = arviz.from_dict(groups, coords=coords, dims=names)
    for name in set(sites) & set(functions.constant_masks):
        _drop_masked(data, name, np.asarray(compute_mask(sites[name]["fn"])), sites[name])
    data.sample_stats.attrs.update({name: getattr(posterior, name) for name in _DIAGNOSTICS})
    data.sample_stats.attrs["reliable"] = int(posterior.reliable)  # NetCDF has no booleans.
    return data


def _drop_masked(data: Any, name: str, mask: np.ndarray, site: Site) -> None:
    """Keep the entries of `name` where `mask` holds, in the groups that have one per observation.

    The site's batch dimensions become one, `NAME_unmasked`, with their labels as coordinates.
    """
    import xarray

    value_shape = np.shape(site["value"])[: np.ndim(site["value"]) - site["fn"].event_dim]
    mask = np.broadcast_to(mask, np.broadcast_shapes(mask.shape, value_shape))
    for group in () if mask.all() else set(data.children) & {"log_likelihood", "observed_data"}:
        dataset = data[group].to_dataset()
        array, dataset = dataset[name], dataset.drop_vars(name)
        axes = [axis for axis in array.dims if axis not in ("chain", "draw")][: mask.ndim]
        if mask.any() and tuple(array.sizes[axis] for axis in axes) == mask.shape:
            indices = (xarray.DataArray(i, dims=f"{name}_unmasked") for i in np.nonzero(mask))
            selected = array.isel(dict(zip(axes, indices, strict=True)))
            dataset[name] = selected.rename({axis: f"{name}_unmasked_{axis}" for axis in axes})
        elif mask.any():  # One observed value stands for the whole batch.
            dataset[name] = array
        data[group] = dataset
