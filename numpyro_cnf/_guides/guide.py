"""The autoguide."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions.transforms import Transform, UnpackTransform, biject_to
from numpyro.infer import init_to_uniform
from numpyro.infer.autoguide import AutoContinuous
from numpyro.infer.util import constrain_fn

from numpyro_cnf import _checks
from numpyro_cnf._distributions.base import namespace
from numpyro_cnf._guides import params as stored
from numpyro_cnf._guides.distributions import PathGradient, Possible, base_of, distribution_of
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._guides.neutra import FittedModel, GuideTransform, Ledger, unpack_for_neutra
from numpyro_cnf._guides.setup import guide_start, not_separable, require_suitable, with_all_groups
from numpyro_cnf._guides.start import Start, probe_of
from numpyro_cnf._guides.structured import StructuredFlow
from numpyro_cnf._guides.structured_distributions import (
    StructuredBase,
    StructuredPath,
    StructuredTransform,
)
from numpyro_cnf._model.arguments import copy_arguments, is_copy_of
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.padding import Subsample, log_padding
from numpyro_cnf._model.sites import is_traced, subsampled_plate
from numpyro_cnf._model.split import Split
from numpyro_cnf._ode.network import MAX_WIDTH
from numpyro_cnf._ode.steps import FixedSteps


@dataclasses.dataclass(frozen=True)
class _Settings:
    training_steps: int = 6
    gradient_limit: float = 5.0
    """A draw's gradient is clipped at this many times that of a draw one deviation off."""
    search_rows: int = 50_000
    """A subsample this large places the posterior to within a few standard deviations."""
    quantile_draws: int = 20_000


_SETTINGS = _Settings()


class AutoCNFNormal(AutoContinuous):
    """An autoguide that pushes a Gaussian through a continuous flow.

    At set-up it searches the posterior from many starts, and fits a Gaussian to each mode
    that it finds. The flow then learns what that misses, by the path gradient. Draws and
    densities that you ask for afterwards are error-controlled.

    Args:
        model: A NumPyro model whose latent sites are continuous.
        prefix: The prefix of the guide's own site and parameter names.
        init_loc_fn: One of NumPyro's `init_to_*` strategies, which gives the first start.
        width: Hidden units in the network. By default it grows with the dimension.
        forward_mode_differentiation: For a model with no reverse-mode derivative. Pass it to
            `svi.run` too.

    Examples:
        >>> def model():
        ...     numpyro.sample("rate", dist.Gamma(3.0, 1.0))
        >>> guide = cnf.AutoCNFNormal(model)
        >>> svi = SVI(model, guide, optax.adam(3e-3), Trace_ELBO(num_particles=32))
        >>> params = svi.run(jax.random.key(0), 10, progress_bar=False).params
        >>> guide.sample_posterior(jax.random.key(1), params, sample_shape=(4,))["rate"].shape
        (4,)
    """

    def __init__(
        self,
        model: Callable,
        *,
        prefix: str = "auto",
        init_loc_fn: Callable = init_to_uniform,
        width: int | None = None,
        forward_mode_differentiation: bool = False,
    ):
        if not callable(model):
            raise TypeError(f"`model` must be a NumPyro model function, but got {model!r}.")
        super().__init__(model, prefix=prefix, init_loc_fn=init_loc_fn)
        self.width = None if width is None else _checks.count("width", width, most=MAX_WIDTH)
        self.forward_mode_differentiation = bool(forward_mode_differentiation)
        self._weights_name = f"{prefix}_cnf_weights"
        self._start_name = f"{prefix}_cnf_preconditioner"
        self._ledger = Ledger()
        # The last concrete start seen, for `get_base_dist`, which gets no parameters.
        self._start: Mapping[str, Any] | None = None
        self._impropriety: str | None = None
        self._other: Model | None = None
        self._plate: str | None = None
        self._fitted: FittedModel | None = None

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        # NumPyro's own set-up orders the latent vector by whether its first try was finite,
        # so parameters would not carry over to a new guide.
        model = self._trace_model(args, kwargs)
        self._plate, self._batch = subsampled_plate(model.trace), model
        if self._plate is not None:
            model = with_all_groups(model, self._plate)
        require_suitable(model)
        self._model, self.prototype_trace, self.latent_dim = model, model.trace, model.dim
        fitted = self._fitted
        is_same = fitted and is_copy_of((fitted.model.args, fitted.model.kwargs), (args, kwargs))
        self.set_fitted_model(fitted if is_same else None)

    def _trace_model(self, args: tuple, kwargs: Mapping[str, Any]) -> Model:
        args, kwargs = copy_arguments((args, dict(kwargs)))
        return Model.of(
            self.model, args, kwargs, self.forward_mode_differentiation, self.init_loc_fn
        )

    def set_fitted_model(self, fitted: FittedModel | None) -> None:
        """Compute sites as a `fit_posterior` result does, until set-up sees other arguments."""
        self._fitted = fitted
        unpack = functools.partial(
            unpack_for_neutra, self._model, fitted, self._ledger, self.prefix
        )
        self._unpack_latent = UnpackTransform(unpack, self._model.layout.pack)

    def _searched_model(self, args: tuple, kwargs: Mapping[str, Any]) -> Model:
        """Set the guide up for these arguments, and give the model as the search sees it."""
        self._setup_prototype(*args, **kwargs)
        return self._model.whole.enlarged(_SETTINGS.search_rows) or self._model.whole

    @property
    def subsampled_plate(self) -> str | None:
        """The subsampled plate that holds latent sites, if the model has one."""
        return self._plate

    def _search(self, model: Model, key: Array | None = None) -> dict[str, Any]:
        seeded = key is not None and not is_traced(key)
        rng = _checks.host_generator(key) if seeded else np.random.default_rng(0)
        start, found = guide_start(rng, model, self._model.layout, self.init_loc_fn, self._plate)
        self._impropriety = found.impropriety
        if found.impropriety:
            warnings.warn(f"{found.impropriety} The guide will give no draws.", stacklevel=2)
        return stored.from_start(start)

    def _registered_params(self, args: tuple, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        def first(key: Array) -> dict[str, Any]:
            if is_traced((args, kwargs)):
                raise ValueError(
                    "AutoCNFNormal searches the posterior when it is first called, so it needs "
                    "real data then. Call `svi.init` outside `jit` and `vmap`."
                )
            with jax.core.eval_context():
                return self._search(self._searched_model(args, kwargs), key)

        def renewed(start: dict[str, Any]) -> dict[str, Any]:
            """Search again if `init_params` were fitted to other data."""
            if is_traced((args, kwargs, start)) or "probe" not in start:
                return start
            with jax.core.eval_context():
                model = self._searched_model(args, kwargs)
                if model.subsampling > 1 or np.allclose(
                    probe_of(model.target), start["probe"], 1e-6, 1e-3
                ):
                    return start
                new = self._search(model)
            if _form(stored.to_start(new)) != _form(stored.to_start(start)):
                raise ValueError(
                    "`init_params` were fitted to other data, whose posterior had another number "
                    "of modes, or other groups. Leave them out."
                )
            return new

        def identity(key: Array) -> dict[str, Any]:
            return stored.initial_weights(key, stored.to_start(start), self.width)

        start = stored.constant_param(self._start_name, first, renewed)
        weights = numpyro.param(self._weights_name, identity)
        return {self._start_name: start, self._weights_name: weights}

    def _get_posterior(self) -> dist.Distribution:
        return self.get_posterior(self._registered_params(self._model.args, self._model.kwargs))

    def _sample_latent(self, *args: Any, **kwargs: Any) -> Array:
        return self._latent(self._registered_params(args, kwargs), None)

    def _latent(self, params: dict[str, Any], index: Array | None) -> Array:
        """A draw of the vector, or with `index` of the globals and those groups."""
        flow, model = self.flow_of(params), self._batch
        whole, subsample = flow, None
        if index is not None:
            split = Split.along(model.layout, model.trace, self._plate or "")
            if (
                not isinstance(flow, StructuredFlow)
                or flow.conditional.banded
                or flow.conditional.split.axes != split.axes
            ):
                raise not_separable(self._plate)
            flow, subsample = flow.of_groups(index, split), Subsample(self._plate or "", index)
        if "truncated" in params[self._start_name]:
            for name, site in model.sites_of("param").items():
                options = {k: v for k, v in site["kwargs"].items() if k != "rng_key"}
                params[name] = numpyro.param(name, site["value"], **options)
        if numpyro.get_mask() is False:  # Anything but a predictive run is training.
            posterior = self._final(params) if index is None else distribution_of(flow)
        else:
            # Noise from subsampling must not be clipped, or the gradient would be biased.
            limit = (
                None if model.forward_mode else _SETTINGS.gradient_limit * model.subsampling**0.5
            )
            flow = flow.replace(steps=FixedSteps(_SETTINGS.training_steps))

            def compute_padding(x: Array) -> Array:
                trace, masks = self._model.trace, self._model.padded_masks
                return log_padding(trace, masks, model.layout.unpack(x), subsample)

            if isinstance(flow, StructuredFlow):
                assert isinstance(whole, StructuredFlow)
                posterior = StructuredPath(flow, whole, limit, compute_padding)
            else:
                posterior = PathGradient(flow, limit, self._possible(params), compute_padding)
        return numpyro.sample(f"_{self.prefix}_latent", posterior, infer={"is_auxiliary": True})

    def _possible(self, params: Mapping[str, Any]) -> Callable | None:
        if "truncated" not in params[self._start_name]:
            return None
        own = jax.lax.stop_gradient(self.model_params(params))
        return jax.tree_util.Partial(self._model.whole.is_possible, own, self.get_floor(params))

    def _final(self, params: Mapping[str, Any]) -> dist.Distribution:
        """The distribution of the draws that users get."""
        if self._impropriety:
            raise ValueError(self._impropriety)
        flow, possible = self.get_posterior(params), self._possible(params)
        return flow if possible is None else Possible(flow, possible)

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Array]:
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        params, plate, index = self._registered_params(args, kwargs), None, None
        if self._plate is not None:
            frames = (
                f for site in self._batch.trace.values() for f in site.get("cond_indep_stack", ())
            )
            frame = next(f for f in frames if f.name == self._plate)
            size = self._batch.trace[self._plate]["args"][0]
            with (plate := numpyro.plate(self._plate, size, frame.size, frame.dim)) as index:
                pass
        free = self._batch.layout.unpack(self._latent(params, index))
        trace, result = self._current_trace(free, index, args, kwargs), {}
        for name, x in free.items():
            fn = trace[name]["fn"]
            bijection = biject_to(fn.support)
            value, log_det = bijection(x), jnp.zeros(())
            if numpyro.get_mask() is not False:
                log_det = bijection.log_abs_det_jacobian(x, value)
                log_det = jnp.sum(
                    log_det, tuple(range(value.ndim - fn.event_dim, jnp.ndim(log_det)))
                )
            is_local = any(f.name == self._plate for f in trace[name]["cond_indep_stack"])
            with plate if is_local and plate else contextlib.nullcontext():
                result[name] = numpyro.sample(name, dist.Delta(value, -log_det, fn.event_dim))
        return result

    def _current_trace(
        self, free: dict[str, Array], index: Array | None, args: tuple, kwargs: dict
    ) -> Mapping:
        """A trace whose supports are right at this draw: bounds may depend on other sites."""
        if not jax.tree.leaves([self._batch.trace[name]["fn"].support for name in free]):
            return self._batch.trace
        model = handlers.substitute(handlers.seed(self.model, 0), {self._plate: index})
        with handlers.block(hide_fn=lambda site: site["type"] != "param"):
            values = constrain_fn(model, args, kwargs, free)
            return handlers.trace(handlers.substitute(model, values)).get_trace(*args, **kwargs)

    def _unpack_and_constrain(self, latent_sample: Array, params: Mapping) -> dict[str, Array]:
        model = self._fitted.model if self._fitted else self._model
        return model.constrain(latent_sample, self.model_params(params))

    def model_for(
        self, args: tuple = (), kwargs: Mapping[str, Any] | None = None, *, retrace: bool = False
    ) -> Model:
        """The guide's sites under these arguments, or under those of its set-up if there are none.

        Other sites that these arguments leave latent, such as a response, stay out of the vector.
        With `retrace`, equal arguments do not reuse an earlier trace, whose globals may be stale.
        """
        kwargs = dict(kwargs or {})
        if self.prototype_trace is None:
            try:
                self._setup_prototype(*args, **kwargs)
            except TypeError as error:
                if args or kwargs:
                    raise
                raise TypeError(
                    "This guide has not seen the model yet, and could not run it. Pass the "
                    "model's arguments, as in `guide.sample_posterior(key, params, *args)`."
                ) from error
        known = self._model
        if not (args or kwargs):
            return known
        for seen in () if retrace else (self._other, known):  # Tracing again would take time.
            if seen and is_copy_of((seen.args, seen.kwargs), (args, kwargs)):
                return seen
        model = self._trace_model(args, kwargs)
        if plate := subsampled_plate(model.trace) if self._plate else None:
            model = with_all_groups(model, plate)
        if not known.shapes.items() <= model.shapes.items():
            raise ValueError(
                f"With these arguments the model's latent sites are {model.shapes}, but the "
                f"guide was fitted to {known.shapes}. Pass the same arguments, or fit again."
            )
        model = dataclasses.replace(model, layout=known.layout)
        if not is_traced((args, kwargs)):
            self._other = model
        return model

    def model_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """The part of `params` that belongs to the model."""
        names = list(self._model.sites_of("param"))
        stored.require(params, names)
        return {name: params[name] for name in names}

    def get_floor(self, params: Mapping[str, Any]) -> Any:
        """Return the log density up to which the search found the model's to be a penalty."""
        return params[self._start_name].get("floor", -np.inf)

    def flow_of(self, params: Mapping[str, Any]) -> Flow | StructuredFlow:
        """The flow that `params` define, with adaptive steps."""
        stored.require(params, [self._weights_name, self._start_name])
        start = stored.to_start(params[self._start_name])
        if self.prototype_trace is not None and start.dim != self.latent_dim:
            raise ValueError(
                f"`params` describe {start.dim} latent coordinates, but the model has "
                f"{self.latent_dim}. Use the model and arguments that they were fitted with."
            )
        if not is_traced(params[self._start_name]):
            self._start = params[self._start_name]
        return stored.to_flow(start, params[self._weights_name])

    def params_of(self, key: Array, start: Start, flow: Flow | StructuredFlow) -> dict[str, Any]:
        """The guide's own parameters for a flow. `key` draws the networks that it lacks."""
        conditional = flow.conditional if isinstance(flow, StructuredFlow) else None
        start = start._replace(mixture=flow.mixture, conditional=conditional)
        self._start = stored.from_start(start)
        weights = stored.initial_weights(key, start, self.width, flow)
        return {self._weights_name: weights, self._start_name: self._start}

    def get_posterior(self, params: Mapping[str, Any]) -> dist.Distribution:
        """The flow over the unconstrained latent vector, with adaptive steps."""
        return distribution_of(self.flow_of(params))

    def get_transform(self, params: Mapping[str, Any]) -> Transform:
        """The map from `get_base_dist()` to the unconstrained latent vector."""
        flow = self.flow_of(params)
        if isinstance(flow, StructuredFlow):
            return GuideTransform([StructuredTransform(flow)], self._ledger)
        return GuideTransform(distribution_of(flow).transforms, self._ledger)

    def get_base_dist(self) -> dist.Distribution:
        """A standard normal, or a Gaussian mixture if the posterior has separate modes."""
        if self._start is None:
            raise ValueError("The guide has no base yet. Run SVI, or call `get_transform` first.")
        start = stored.to_start(self._start)
        if start.conditional is not None:
            return StructuredBase(start.mixture, start.dim)
        return base_of(start.mixture)

    def sample_posterior(
        self, rng_key: Array, params: Mapping, *args: Any, sample_shape: Any = (), **kwargs: Any
    ) -> dict[str, Array]:
        """Draws of the latent and deterministic sites. A new guide needs the model's arguments."""
        stored.require(params, [self._weights_name, self._start_name])
        model, key = self.model_for(args, kwargs), _checks.random_key(rng_key)
        if self._fitted and model is self._model:
            model = self._fitted.model
        with model.enter_precision():
            latent = self._final(params).sample(key, _checks.shape_tuple(sample_shape))
        return model.constrain(latent, self.model_params(params), jax.random.fold_in(key, 2**20))

    def median(self, params: Mapping[str, Any]) -> dict[str, Array]:
        """The marginal median of each site, from draws."""
        return self.quantiles(params, 0.5)

    def quantiles(self, params: Mapping[str, Any], quantiles: Any) -> dict[str, Array]:
        """Marginal quantiles of each site, on a new first axis, from a fixed set of draws."""
        count = max(2000, min(_SETTINGS.quantile_draws, 2**25 // self.model_for().dim))
        draws = self.sample_posterior(jax.random.key(0), params, sample_shape=(count,))
        xp = namespace(*draws.values())
        return {name: xp.quantile(v, xp.asarray(quantiles), axis=0) for name, v in draws.items()}

    def __repr__(self) -> str:
        state = "not set up" if self.prototype_trace is None else f"sites={self._model.shapes}"
        return f"AutoCNFNormal({getattr(self.model, '__name__', 'model')}, {state})"


def _form(start: Start) -> tuple:
    """What the shapes of the weights depend on."""
    conditional = start.conditional
    return len(start.mixture), conditional and (conditional.split, conditional.num_components)
