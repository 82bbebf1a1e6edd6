"""A NumPyro model with its arguments, as functions of one unconstrained vector."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_sample, init_to_uniform, init_to_value
from numpyro.infer.util import initialize_model, potential_energy

from numpyro_cnf._device import full_products
from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._model import padding, saturation
from numpyro_cnf._model.float64 import call_in_float64, widen_arrays
from numpyro_cnf._model.program import Program, over_rows
from numpyro_cnf._model.site_functions import SiteFunctions
from numpyro_cnf._model.sites import (
    DefaultKey,
    Enlarge,
    Trace,
    compute_mask,
    initialize_latents,
    is_flat,
    is_latent,
    is_masked,
    is_observed,
    is_traced,
    prototype,
)
from numpyro_cnf._model.target import Rows, Target
from numpyro_cnf._x64 import clear_conversion_cache, set_x64

Params = Mapping[str, Any]
"""The constrained values of a model's `numpyro.param` sites."""


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A model with its arguments. Latent sites lie in the vector in alphabetical order."""

    fn: Callable
    args: tuple
    kwargs: Mapping[str, Any]
    forward_mode: bool
    init_loc_fn: Callable
    trace: Trace
    layout: Layout
    is_float64: bool
    """Whether its functions are traced under x64, whatever the setting where they are used."""
    extrapolated_sites: tuple[str, ...] = ()
    """The sites with mass nearer to a bound than float64 resolves. See `extrapolate_density`."""

    @classmethod
    def of(
        cls,
        fn: Callable,
        args: tuple,
        kwargs: Mapping[str, Any],
        forward_mode: bool = False,
        init_loc_fn: Callable = init_to_uniform,
    ) -> "Model":
        """Run `fn` once, to find its sites."""
        clear_conversion_cache()
        trace = prototype(fn, args, kwargs, init_loc_fn)
        shapes = {
            name: tuple(biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"])))
            for name, site in sorted(trace.items())
            if is_latent(site) and not site["fn"].support.is_discrete
        }
        layout = Layout(tuple(shapes), tuple(shapes.values()))
        is_float64 = bool(jax.config.jax_enable_x64)
        return cls(fn, args, dict(kwargs), forward_mode, init_loc_fn, trace, layout, is_float64)

    def __getstate__(self) -> dict[str, Any]:
        # Traced programs cannot be pickled. They are traced again on demand, and then compared.
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        functions = vars(self).get("site_functions")
        expected = functions.compute_fingerprint() if functions else None
        return state | {"_expected_fingerprint": expected or self._expected_fingerprint}

    _expected_fingerprint = None

    @property
    def needs_x64(self) -> bool:
        """Whether it is in float64 while the caller has not enabled x64."""
        return self.is_float64 and not jax.config.jax_enable_x64

    def enter_precision(self) -> contextlib.AbstractContextManager:
        """Return a context in which JAX's default dtypes are those of this model."""
        return set_x64(self.is_float64)

    def with_float64(self, extrapolated_sites: tuple[str, ...] = ()) -> "Model":
        """Return the same model in float64, from the original arguments."""
        if self.is_float64 and extrapolated_sites == self.extrapolated_sites:
            return self
        return dataclasses.replace(self, is_float64=True, extrapolated_sites=extrapolated_sites)

    def with_float32(self) -> "Model":
        """Return the same model as NumPyro evaluates it without x64."""
        return dataclasses.replace(self, is_float64=False, extrapolated_sites=())

    def capture(self) -> "Model":
        """Trace every function now, so that later changes to globals have no effect."""
        _ = self.site_functions, self.target
        return self

    @property
    def dim(self) -> int:
        """The length of the vector."""
        return self.layout.size

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The unconstrained shape of each site in the vector."""
        return dict(zip(self.layout.names or (), self.layout.shapes, strict=True))

    @property
    def variables(self) -> list[str]:
        """The sites in the vector. One from `sample_sites` gives way to its named variables."""

        def named(name: str) -> tuple[str, ...]:
            layout = getattr(self.trace[name]["fn"], "layout", None)
            names = (layout.names if isinstance(layout, Layout) else None) or ()
            return names if names and set(names) <= set(self.sites_of("deterministic")) else (name,)

        return [variable for name in self.shapes for variable in named(name)]

    @property
    def discrete(self) -> list[str]:
        """The discrete latent sites, which the density sums over."""
        return [n for n, s in self.trace.items() if is_latent(s) and s["fn"].support.is_discrete]

    @property
    def improper_sites(self) -> list[str]:
        """The continuous latent sites whose prior is flat or masked, and so not normalized."""

        def is_improper(name: str) -> bool:
            fn = self.trace[name]["fn"]
            if is_flat(fn):
                return not padding.is_unwrapped_angle(self.trace, name)
            return is_masked(fn) and name not in self.padded_masks and not compute_mask(fn).all()

        return list(filter(is_improper, self.shapes))

    @property
    def subsampling(self) -> float:
        """The largest factor by which a plate is subsampled."""
        plates = self.sites_of("plate").values()
        return max((site["args"][0] / len(site["value"]) for site in plates), default=1.0)

    @property
    def initial_params(self) -> dict[str, Any]:
        """Where the model starts its own parameters."""
        values = {name: site["value"] for name, site in self.sites_of("param").items()}
        dtype = np.float64 if self.is_float64 else np.float32
        return jax.tree.map(lambda value: np.asarray(value, dtype), values)

    def sites_of(self, kind: str) -> Trace:
        """The sites of one type."""
        return {name: site for name, site in self.trace.items() if site["type"] == kind}

    def _under(self, fn: Callable) -> "Model":
        return Model.of(fn, self.args, self.kwargs, self.forward_mode, self.init_loc_fn)

    @functools.cached_property
    def whole(self) -> "Model":
        """The model with the latent sites that an outer `block` hides from a guide.

        Hidden observations stay hidden, unless none is visible, as under `block(expose=latents)`.
        """
        fn = outer = self.fn.fn if isinstance(self.fn, Enlarge) else self.fn
        while isinstance(fn, handlers.block | handlers.seed):
            fn = fn.fn
        if fn is outer:
            return self

        def rebuild(fn: Callable) -> Model:
            return self._under(Enlarge(fn, self.fn.most) if isinstance(self.fn, Enlarge) else fn)

        unblocked = rebuild(fn)
        hidden = {name: site for name, site in unblocked.trace.items() if name not in self.trace}
        if not any(map(is_latent, hidden.values())):
            return self
        held_out = [name for name, site in hidden.items() if is_observed(site)]
        if held_out and any(map(is_observed, self.trace.values())):
            return rebuild(handlers.block(fn, hide=held_out))
        return unblocked

    @functools.cached_property
    def exact(self) -> "Model":
        """The true posterior of these sites: all the data, and hidden classes summed out."""
        covered = {*self.shapes, *self.whole.discrete}
        if hidden := [n for n, s in self.whole.trace.items() if is_latent(s) and n not in covered]:
            raise ValueError(
                f"The continuous latent sites {hidden} are not in the guide, so they would stay "
                "at arbitrary values. Pass their data, or fit one guide to all of them."
            )
        full = self.whole.enlarged(math.inf)
        if full is None:
            raise ValueError(
                "The model is given one minibatch, but this needs all the data. Pass every row, "
                "and select the subsample inside the model with the plate's indices."
            )
        return full

    def enlarged(self, most: float) -> "Model | None":
        """The model with subsamples of up to `most` rows; `None` if it cannot do that."""
        if self.subsampling == 1:
            return self
        try:
            model = self._under(Enlarge(self.fn, most))
            jax.eval_shape(model.log_density, np.zeros(model.dim, np.float32), {})
        except (TypeError, ValueError):  # The minibatch came in as an argument.
            return None
        return model

    def bound(self, params: Params, key: Any = 0) -> Callable:
        """The model, seeded, with its parameters at `params`."""

        def value(site: Mapping[str, Any]) -> Any:
            return params.get(site["name"]) if site["type"] == "param" else None

        seeded = handlers.seed(DefaultKey(self.fn), key)
        return handlers.substitute(seeded, substitute_fn=value)

    def run(self, fn: Callable, runner: Callable, *rest: Any, **options: Any) -> Any:
        """Return `runner(fn, args, kwargs, *rest)`, hidden from any enclosing handlers."""
        args, kwargs = self.args, self.kwargs
        if jax.config.jax_enable_x64:
            args, kwargs = widen_arrays((args, kwargs))
        with handlers.block(), full_products():
            return runner(fn, args, kwargs, *rest, **options)

    def require_valid_enumeration(self) -> None:
        """Raise if NumPyro's samplers would refuse to enumerate the discrete latent sites."""
        if not self.discrete:
            return
        self._enumerated(self.fn)
        values = {name: self.trace[name]["value"] for name in self.shapes}

        def initialize(fn: Callable, args: tuple, kwargs: dict) -> None:
            options = {"init_strategy": init_to_value(values=values), "validate_grad": False}
            initialize_model(jax.random.key(0), fn, model_args=args, model_kwargs=kwargs, **options)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It announces that it enumerates, as we document.
            jax.eval_shape(lambda: self.run(self.fn, initialize))

    def _enumerated(self, fn: Callable) -> Callable:
        if not self.discrete:
            return fn
        for name in self.discrete:
            if not self.trace[name]["fn"].has_enumerate_support:
                raise ValueError(
                    f"The latent site {name!r} is discrete and has no finite list of values, so "
                    "it cannot be summed out. Give it a finite support, such as a `Categorical`."
                )
        try:
            from numpyro.contrib.funsor import config_enumerate, enum
        except ImportError as error:
            error.add_note(
                f"The discrete sites {self.discrete} are latent. Are their data missing?"
            )
            raise

        frames = [f for site in self.trace.values() for f in site.get("cond_indep_stack", ())]
        first = min((frame.dim for frame in frames if frame.dim is not None), default=0) - 1
        return enum(config_enumerate(fn), first)

    def log_density(self, x: Float[Array, " dim"], params: Params) -> Array:
        """The log joint density at one vector, with the Jacobian of its constraints."""
        fn, is_enumerated = self._enumerated(self.bound(params)), bool(self.discrete)

        def evaluate(x: Array) -> Array:
            energy = self.run(fn, potential_energy, self.layout.unpack(x), enum=is_enumerated)
            return self.log_padding(x) - energy

        if not self.extrapolated_sites:
            return evaluate(x)
        names = self.extrapolated_sites
        limits = saturation.find_extrapolation_limits(self.trace, self.layout, names)
        return saturation.extrapolate_density(evaluate, limits, x)

    @functools.cached_property
    def padded_masks(self) -> dict[str, Array]:
        """The mask of each latent site that gets a padding density.

        A mask that depends on latent sites gets none: that would change NumPyro's posterior.
        """
        if not (names := padding.find_padded_masks(self.trace)):
            return {}
        is_abstract = is_traced((self.args, self.kwargs))
        with contextlib.nullcontext() if is_abstract else jax.core.eval_context():
            constant = self.site_functions.constant_masks
            return {n: compute_mask(self.trace[n]["fn"]) for n in names if n in constant}

    def log_padding(self, x: Float[Array, " dim"]) -> Array:
        """The term of `log_density` that NumPyro's own lacks."""
        return padding.log_padding(self.trace, self.padded_masks, self.layout.unpack(x))

    def is_possible(self, params: Params, floor: Any, x: Float[Array, "*batch dim"]) -> Array:
        """Whether the model has a finite log density above `floor` at each vector."""
        density = functools.partial(self.log_density, params=params)
        values = jnp.vectorize(density, signature="(d)->()")(x)
        return jnp.isfinite(values) & (values > floor)

    @functools.cached_property
    def target(self) -> Target:
        """The density as a pure function, with the parameters at their initial values."""
        params = self.initial_params
        if self._expected_fingerprint:
            _ = self.site_functions
        with self.enter_precision():
            return Target.of(self.log_density, self.dim, params, forward_mode=self.forward_mode)

    @functools.cached_property
    def site_functions(self) -> SiteFunctions:
        """The values and the log densities of the sites, as pure functions."""
        with self.enter_precision():
            functions = SiteFunctions.trace(
                self.bound, self.run, self.trace, self.layout, self.initial_params
            )
        if (expected := self._expected_fingerprint) and not functions.has_fingerprint(expected):
            raise ValueError(
                "The model, or a global variable that it reads, has changed since this result was "
                "pickled, so its draws would be wrong. Restore it, or fit again."
            )
        return functions

    def constrain(
        self,
        x: Float[Any, "*batch dim"],
        params: Params,
        key: Array | None = None,
        names: tuple[str, ...] | None = None,
    ) -> dict[str, Array]:
        """The sites in the vector and the deterministic ones, or only `names`.

        `key` draws any other latents. In float64 without x64 enabled, the arrays are NumPy's.
        """
        compute = functools.partial(self.site_functions.compute_values, names=names)
        if self.needs_x64 and is_traced((x, params, key)):
            return call_in_float64(compute, x, dict(params), key)
        convert = jax.device_get if self.needs_x64 else lambda values: values
        with self.enter_precision():
            return convert(compute(x, params, key))

    def prior(self, target: Target) -> Callable[[np.random.Generator, int], Rows]:
        """A function from a generator and a count to vectors from the prior of `target`."""
        block = min(256 if self.dim < 4096 else 16, 256 if target.block > 8 else target.block)
        return self._starts(init_to_sample, target, block)

    def first_point(self, rng: np.random.Generator, init_loc_fn: Callable) -> Rows:
        """The start that one of NumPyro's `init_to_*` strategies gives, as one row."""
        if init_loc_fn is init_to_uniform:
            return np.zeros((1, self.dim))
        return self._starts(init_loc_fn, self.target, 1)(rng, 1)

    def _starts(self, strategy: Callable, target: Target, block: int) -> Callable[[Any, int], Rows]:
        def one(seed: Array) -> Array:
            fn = self.bound(target.params, jax.random.wrap_key_data(seed, impl="threefry2x32"))
            trace = self.run(initialize_latents(fn, strategy), _get_trace)
            free = {
                n: biject_to(trace[n]["fn"].support).inv(trace[n]["value"]) for n in self.shapes
            }
            return self.layout.pack(free)

        program = Program.trace(one, jax.ShapeDtypeStruct((2,), np.uint32))
        program = program.select_outputs(lambda vector: vector)
        # A draw skips the likelihood, but a site's prior may depend on a costly callback.
        is_costly = program.calls_back

        def draw(rng: np.random.Generator, count: int) -> Rows:
            seeds = rng.integers(2**32, size=(-(-count // block), block, 2), dtype=np.uint32)
            target.tally.spend(is_costly * len(seeds) * block)
            return np.concatenate([_each(program, rows) for rows in seeds], dtype=float)[:count]

        return draw


def _get_trace(fn: Callable, args: tuple, kwargs: dict) -> Trace:
    return handlers.trace(fn).get_trace(*args, **kwargs)


# Full optimisation doubles the compilation of samplers such as the gamma's, and gains nothing.
@jax.jit(
    compiler_options={
        "xla_backend_optimization_level": 1,
        "xla_llvm_disable_expensive_passes": True,
    }
)
def _each(program: Program, rows: Array) -> Array:
    return over_rows(program, program, rows)
