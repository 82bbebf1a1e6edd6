"""The values, bounds and log densities of a model's sites, traced once from the vector."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpyro import handlers
from numpyro.infer.util import constrain_fn

from numpyro_cnf._distributions.bounds import ends_of
from numpyro_cnf._distributions.coordinates import get_plain_support
from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._model.program import Program, over_rows
from numpyro_cnf._model.sites import Trace, compute_mask, is_latent, is_masked
from numpyro_cnf._x64 import set_x64

type Fingerprint = dict[str, np.ndarray]
"""The total log density of each site at a few points."""

# Two machines may differ by this much in a site's log density: relatively, and in nats.
_RELATIVE_TOLERANCE, _TOLERANCE = 1e-5, 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class SiteFunctions:
    """Each method compiles only the outputs that it returns, so a costly site is not run."""

    program: Program
    """From the vector, the parameters, a key and `discrete_values`, to dicts of sites by kind."""
    discrete_values: dict[str, Any]
    """Arbitrary values of the enumerated sites. Nothing that depends on them is reported."""
    initial_params: dict[str, Any]
    dim: int
    is_float64: bool
    _selections: dict[tuple, Program] = dataclasses.field(default_factory=dict)

    @classmethod
    def trace(
        cls, bind: Callable, run: Callable, trace: Trace, layout: Layout, initial_params: dict
    ) -> "SiteFunctions":
        """Trace a model. `bind` and `run` are the methods `Model.bound` and `Model.run`."""
        discrete_values = {
            name: site["value"]
            for name, site in trace.items()
            if is_latent(site) and site["fn"].has_enumerate_support
        }

        def compute_outputs(x: Array, params: dict, key: Array, discrete: dict) -> dict[str, dict]:
            traced = handlers.trace(handlers.substitute(bind(params, key), discrete))
            values = run(traced, constrain_fn, layout.unpack(x), True)
            sites = {name: s for name, s in traced.trace.items() if s["type"] == "sample"}
            supports = {n: get_plain_support(sites[n]["fn"].support) for n in layout.names or ()}
            log_probs = {name: site["fn"].log_prob(site["value"]) for name, site in sites.items()}
            scales = {name: 1 if s["scale"] is None else s["scale"] for name, s in sites.items()}
            return {
                "values": values,
                "bounds": {name: ends_of(support) for name, support in supports.items()},
                "log_probs": log_probs,
                "totals": {name: jnp.sum(scales[name] * log_probs[name]) for name in sites},
                "masks": {n: compute_mask(s["fn"]) for n, s in sites.items() if is_masked(s["fn"])},
            }

        x = jax.ShapeDtypeStruct((layout.size,), jnp.result_type(float))
        key = jax.eval_shape(jax.random.key, 0)
        program = Program.trace(compute_outputs, x, initial_params, key, discrete_values)
        is_float64 = x.dtype == np.float64
        return cls(program, discrete_values, initial_params, layout.size, is_float64)

    def _find_dependent(self, *, on_continuous: bool) -> dict[str, dict]:
        param_flags = [False] * len(jax.tree.leaves(self.initial_params))
        flags = [on_continuous, *param_flags, False] + [True] * len(self.discrete_values)
        return self.program.find_dependent_outputs(flags)

    @functools.cached_property
    def value_names(self) -> tuple[str, ...]:
        """The latent and deterministic sites that do not depend on an enumerated site."""
        dependent = self._find_dependent(on_continuous=False)["values"]
        return tuple(name for name, flags in dependent.items() if not any(jax.tree.leaves(flags)))

    @functools.cached_property
    def constant_masks(self) -> tuple[str, ...]:
        """The masked sites whose mask depends on no latent site."""
        dependent = self._find_dependent(on_continuous=True)["masks"]
        return tuple(name for name, is_dependent in dependent.items() if not is_dependent)

    def find_callback_free(self, kind: str) -> tuple[str, ...]:
        """Return the sites whose output of this `kind` needs no callback."""
        dependent = self.program.find_callback_outputs()[kind]
        return tuple(name for name, flags in dependent.items() if not any(jax.tree.leaves(flags)))

    def compute_values(
        self,
        x: Float[Any, "*batch dim"],
        params: Mapping[str, Any],
        key: Array | None = None,
        names: Sequence[str] | None = None,
    ) -> dict[str, Array]:
        """Return the values of the sites in `names`, or of all `value_names`."""
        if unknown := [name for name in names or () if name not in self.value_names]:
            raise ValueError(
                f"The posterior has no sites {unknown}. It has {list(self.value_names)}."
            )
        return self.compute("values", names or self.value_names, x, params, key)

    def compute(
        self,
        kind: str,
        names: Sequence[str],
        x: Float[Any, "*batch dim"],
        params: Mapping[str, Any],
        key: Array | None = None,
    ) -> dict[str, Any]:
        """Return the output of this `kind` for each site in `names`, at each vector of `x`."""
        if (selection := (kind, *names)) not in self._selections:
            self._selections[selection] = self.program.select_outputs(
                lambda outputs: {name: outputs[kind][name] for name in names}
            )
        key = jax.random.key(0) if key is None else key
        return _map_vectors(self._selections[selection], x, dict(params), key, self.discrete_values)

    def compute_fingerprint(
        self, x: np.ndarray | None = None, params: Mapping[str, Any] | None = None
    ) -> Fingerprint:
        """Return the fingerprint at the rows of `x`, or at fixed points. It runs no callback.

        A change to one site shows whatever the size of the others.
        """
        x = np.random.default_rng(0).uniform(-1, 1, (2, self.dim)) if x is None else x
        params = self.initial_params if params is None else params
        names = self.find_callback_free("totals")
        # The enumerated sites are at zero, since their arbitrary values may change between runs.
        zeros = jax.tree.map(np.zeros_like, self.discrete_values)
        functions = dataclasses.replace(self, discrete_values=zeros)
        with set_x64(self.is_float64):
            return jax.device_get(functions.compute("totals", names, x, params))

    def has_fingerprint(
        self,
        expected: Fingerprint,
        x: np.ndarray | None = None,
        params: Mapping[str, Any] | None = None,
        extra_tolerance: float = 0.0,
    ) -> bool:
        """Return whether `compute_fingerprint(x, params)` gives `expected`, up to rounding."""
        actual, tolerance = self.compute_fingerprint(x, params), _TOLERANCE + extra_tolerance
        return actual.keys() == expected.keys() and all(
            np.allclose(
                actual[name], expected[name], _RELATIVE_TOLERANCE, tolerance, equal_nan=True
            )
            for name in expected
        )


@jax.jit
def _map_vectors(program: Program, x: Array, params: dict, key: Array, discrete: dict) -> Any:
    rows = jnp.asarray(x, float).reshape(-1, x.shape[-1])
    params = jax.tree.map(lambda a: jnp.asarray(a, float), params)
    keys = jax.random.split(key, len(rows))
    outputs = over_rows(program, lambda row, key: program(row, params, key, discrete), rows, keys)
    return jax.tree.map(lambda a: a.reshape(x.shape[:-1] + a.shape[1:]), outputs)
