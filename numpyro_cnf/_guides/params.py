"""A flow as NumPyro's parameters: plain dicts of arrays, which alone define the posterior."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import Flow, Weights
from numpyro_cnf._guides.start import Start
from numpyro_cnf._guides.structured import LocalWeights, StructuredFlow, globals_of
from numpyro_cnf._model.sites import is_traced
from numpyro_cnf._model.split import Split
from numpyro_cnf._model.target import on_device
from numpyro_cnf._ode.mlp import MLPField
from numpyro_cnf._search.mixture import Mixture
from numpyro_cnf._structure.conditional import ARRAYS, Conditional

# Adam moves every entry of a matrix alike, so its steps grow with a layer's inputs. The
# parameters hold the wide layers magnified, which calms Adam at its usual rates.
_MAGNIFICATION = (1, 4, 4)
_MODES = ("mode_locs", "mode_scales", "mode_logits")


def initial_weights(
    key: Array, start: Start, width: int | None, trained: Flow | StructuredFlow | None = None
) -> dict[str, Any]:
    """The parameter that trains: the weights of `trained`, and the identity where it has none."""
    local = trained.local if isinstance(trained, StructuredFlow) else None
    weights = trained and globals_of(trained).weights
    param: dict[str, Any] = {}
    if start.mixture.dim:
        weights = weights or _on_host(Weights.identity(key, start.mixture, width))
        param = {
            "network": _magnified(weights.field),
            "shift": weights.shift,
            "log_scale": weights.log_scale,
        }
    if start.conditional is not None:
        local = local or LocalWeights.identity(jax.random.fold_in(key, 1), start.conditional)
        param |= {"shared_network": _magnified(local.field), "groups": local.own}
    return on_device(param)


def _on_host(tree: Any) -> Any:
    """Arithmetic on JAX's arrays would compile a program for each shape."""
    return tree if is_traced(tree) else jax.device_get(tree)


def to_flow(start: Start, param: Mapping[str, Any]) -> Flow | StructuredFlow:
    """The flow of a start and of the parameter that trains."""
    flow = Flow(start.mixture)
    if start.mixture.dim:
        flow = flow.replace(
            weights=Weights(_field(param["network"]), param["shift"], param["log_scale"])
        )
    if start.conditional is None:
        return flow
    local = LocalWeights(_field(param["shared_network"]), param["groups"])
    return StructuredFlow(flow, start.conditional, local)


def _factors(count: int) -> tuple[int, ...]:
    return _MAGNIFICATION + (1,) * (count - len(_MAGNIFICATION))


def _magnified(field: MLPField) -> list[Array]:
    layers = jax.tree.leaves(field)
    return [array * factor for array, factor in zip(layers, _factors(len(layers)), strict=True)]


def _field(network: list[Array]) -> MLPField:
    layers = [array / f for array, f in zip(network, _factors(len(network)), strict=True)]
    condition_dim = layers[3].shape[1] if len(layers) > 4 else 0
    harmonics = layers[-1].shape[1] // 2 - 1
    return _skeleton(*layers[2].shape, condition_dim, harmonics).unflatten(layers)


@functools.cache
def _skeleton(dim: int, width: int, condition_dim: int, harmonics: int) -> Any:
    sizes = {"width": width, "condition_dim": condition_dim, "harmonics": harmonics}
    return jax.tree.structure(jax.eval_shape(lambda: MLPField(dim, key=jax.random.key(0), **sizes)))


def from_start(start: Start) -> dict[str, Any]:
    """The parameter that stays constant."""
    mixture = start.mixture
    arrays = {name: getattr(mixture.whitening, name) for name in Whitening.data_fields}
    if len(mixture) > 1:
        arrays |= zip(_MODES, (mixture.locs, mixture.roots, mixture.log_weights), strict=True)
    if start.truncated:
        arrays["truncated"] = np.zeros(0)
    if np.isfinite(start.floor):
        arrays["floor"] = np.float64(start.floor)
    if start.probe is not None:
        arrays["probe"] = start.probe
    if (conditional := start.conditional) is not None:
        arrays["locals"] = {name: getattr(conditional, name) for name in ARRAYS}
        # Under `jit` only shapes are known, so an empty array holds each site's axis and shape.
        sites = zip(
            *dataclasses.astuple(conditional.split.layout)[:2], conditional.split.axes, strict=True
        )
        arrays["series" if conditional.banded else "groups"] = {
            name: np.zeros((0, 0 if axis is None else 1 + axis, *shape))
            for name, shape, axis in sites
        }
    return on_device(arrays)


def to_start(param: Mapping[str, Any]) -> Start:
    """The inverse of `from_start`."""
    whitening = Whitening(*(param[name] for name in Whitening.data_fields))
    mixture = Mixture(whitening, *(param[name] for name in _MODES if name in param))
    conditional = None
    if "locals" in param:
        names, empties = zip(*sorted(param.get("series", param.get("groups")).items()), strict=True)
        layout = Layout(names, tuple(empty.shape[2:] for empty in empties))
        split = Split(layout, tuple(e.shape[1] - 1 if e.shape[1] else None for e in empties))
        conditional = Conditional(**param["locals"], split=split, banded="series" in param)
    return Start(
        mixture, "truncated" in param, param.get("probe"), conditional, param.get("floor", -np.inf)
    )


def require(params: Mapping[str, Any], names: list[str]) -> None:
    """Raise unless `params` is a dict with these names."""
    if not isinstance(params, Mapping):
        raise TypeError(
            f"`params` must be a dict, such as `svi_result.params`, got {type(params).__name__}."
        )
    if missing := [name for name in names if name not in params]:
        raise ValueError(f"`params` lacks {missing}. Pass the `.params` of this guide's SVI run.")


class _Constant(constraints.Constraint):
    """The set of one value. An optimiser sees an empty array, so it cannot even decay it."""

    value: Any = None
    renew: Callable | None = None

    def __call__(self, x: Any) -> bool:
        return True

    def tree_flatten(self) -> tuple:
        return (self.value,), (("value",), {})


class _ToConstant(Transform):
    def __init__(self, value: Any):
        self.value = value

    def __call__(self, x: Any) -> Any:
        return self.value

    def _inverse(self, y: Any) -> Any:
        return jnp.zeros(0)

    def tree_flatten(self) -> tuple:
        return (self.value,), (("value",), {})


@biject_to.register(_Constant)
def _to_constant(constant: _Constant) -> Transform:
    return _ToConstant(constant.renew(constant.value) if constant.renew else constant.value)


def constant_param(name: str, compute: Callable[[Array], Any], renew: Callable[[Any], Any]) -> Any:
    """A `numpyro.param` that no optimiser changes.

    `compute(key)` runs only if no value is supplied. When SVI starts from a supplied value, it
    keeps `renew(value)`.
    """
    constraint = _Constant()
    constraint.renew = renew

    def initial(key: Array) -> Any:
        constraint.renew = None
        return compute(key)

    constraint.value = numpyro.param(name, initial, constraint=constraint)
    return constraint.value
