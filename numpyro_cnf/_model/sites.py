"""A model's sites: one trace of them, and which cannot be inferred."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions.transforms import Transform, biject_to
from numpyro.infer import init_to_median, init_to_uniform
from numpyro.primitives import Messenger

Site = Mapping[str, Any]
Trace = Mapping[str, Site]
_WRAPPERS = dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution


class Enlarge(Messenger):
    """Raise the size of every subsample to `most` rows, or to the whole plate."""

    def __init__(self, fn: Callable, most: float):
        super().__init__(fn)
        self.most = most

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "plate" and msg["value"] is None:
            size, subsample = msg["args"]
            if size <= self.most:
                msg["args"], msg["value"] = (size, None), jnp.arange(size)
            else:
                msg["args"] = size, max(subsample, int(self.most))


class DefaultKey(Messenger):
    """Answer `numpyro.prng_key()` with key 0, as NumPyro does inside a potential energy."""

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)


def is_traced(tree: Any) -> bool:
    """Whether any array in `tree` is one of JAX's tracers."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_latent(site: Site) -> bool:
    """Whether a site is sampled and not observed."""
    return site["type"] == "sample" and not site["is_observed"]


def is_observed(site: Site) -> bool:
    """Return whether a site is an observation or a factor."""
    return site["type"] == "sample" and bool(site["is_observed"])


def innermost(fn: dist.Distribution) -> dist.Distribution:
    """A distribution without its `expand`, `to_event` and `mask`."""
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    return fn


def compute_mask(fn: dist.Distribution) -> Array:
    """Return, in `fn.batch_shape`, where some part of the event is unmasked."""
    shape, event_dim, mask = fn.shape(), fn.event_dim, jnp.ones((), bool)
    while isinstance(fn, _WRAPPERS):
        if isinstance(fn, dist.MaskedDistribution):
            # A mask has no public attribute, but it zeroes the density of any base.
            probe = copy.copy(fn)
            probe.base_dist = dist.Normal().expand(fn.shape()).to_event(fn.event_dim)
            is_unmasked = probe.log_prob(jnp.zeros(fn.shape())) != 0
            mask &= is_unmasked.reshape(fn.batch_shape + (1,) * fn.event_dim)
        fn = fn.base_dist
    return jnp.broadcast_to(mask, shape).any(tuple(range(-event_dim, 0)))


def is_masked(fn: dist.Distribution) -> bool:
    """Return whether `fn` lies under any mask, whatever its values."""
    while isinstance(fn, _WRAPPERS) and not isinstance(fn, dist.MaskedDistribution):
        fn = fn.base_dist
    return isinstance(fn, dist.MaskedDistribution)


def is_flat(fn: dist.Distribution) -> bool:
    """Return whether `fn` is an `ImproperUniform`, or a transform of one."""
    fn = innermost(fn)
    if isinstance(fn, dist.TransformedDistribution):
        return is_flat(fn.base_dist)
    return isinstance(fn, dist.ImproperUniform)


def prototype(
    model: Callable, args: tuple, kwargs: Mapping[str, Any], init_loc_fn: Callable
) -> Trace:
    """A trace of the model at the first of a few points where its distributions are valid."""
    rng = np.random.default_rng(0)

    def init_near_origin(site: Site) -> Array:
        bijection = _bijection(site)
        shape = bijection.inverse_shape(site["fn"].shape(site["kwargs"].get("sample_shape", ())))
        # At the origin itself a ratio or a norm of latents would fail NumPyro's validation.
        return bijection(jnp.asarray(rng.uniform(0.05, 0.25, shape), float))

    strategies = [init_loc_fn] * (init_loc_fn is not init_to_uniform)
    errors = []
    # Under a trace of JAX's, the values would otherwise be tracers that outlive it.
    concrete = contextlib.nullcontext() if is_traced((args, kwargs)) else jax.core.eval_context()
    with concrete, handlers.block():
        for strategy in (*strategies, init_near_origin, init_to_median):
            try:
                initialized = initialize_latents(handlers.seed(model, 0), strategy)
                return handlers.trace(initialized).get_trace(*args, **kwargs)
            except ValueError as error:
                errors.append(error)
    raise errors[0]


def initialize_latents(model: Callable, strategy: Callable) -> Callable:
    """Return `model` with its continuous latent sites at the values that `strategy` gives."""

    def compute_value(site: Site) -> Array | None:
        if not is_latent(site) or site["fn"].support.is_discrete:
            return None
        _bijection(site)
        # A sampler overrides the value of an inner `substitute`, which NumPyro's strategies keep.
        return strategy({**site, "value": None})

    return handlers.substitute(model, substitute_fn=compute_value)


def _bijection(site: Site) -> Transform:
    name, fn = site["name"], innermost(site["fn"])
    if isinstance(fn, dist.Delta):
        raise ValueError(
            f"The latent site {name!r} has a delta distribution, and so no density. Use "
            "`numpyro.deterministic` for it."
        )
    try:
        return biject_to(site["fn"].support)
    except NotImplementedError as error:
        remedy = "ProjectedNormalReparam" if isinstance(fn, dist.ProjectedNormal) else "a reparam"
        raise ValueError(
            f"The latent site {name!r} has a support that NumPyro cannot map to real numbers. "
            f"Write it in terms of other sites, with `handlers.reparam` and {remedy}."
        ) from error


def subsampled_plate(trace: Trace) -> str | None:
    """The subsampled plate that holds latents, if any. Refuse a plate at odds with itself."""
    frames: dict[str, Any] = {}
    for name, site in trace.items():
        for frame in site["cond_indep_stack"] if is_latent(site) else ():
            if frames.setdefault(frame.name, frame) != frame:
                raise AssertionError(  # As NumPyro's own guides do.
                    f"The plate {frame.name!r} has inconsistent dim or size at the site {name!r}. "
                    "Give each plate a name of its own."
                )
    plates = [
        name for name, f in frames.items() if name in trace and f.size != trace[name]["args"][0]
    ]
    if len(plates) > 1:
        raise ValueError(
            f"The plates {plates} are all subsampled and all hold local latent variables, but this "
            "guide can subsample only one such plate. Drop `subsample_size` from the others."
        )
    return plates[0] if plates else None
