"""Compute in float64 while the user's program stays in JAX's default of float32."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import batching, mlir

from numpyro_cnf._model.arguments import map_arguments
from numpyro_cnf._model.jaxprs import (
    Interpreter,
    expand_primitives,
    get_dtype,
    is_callback,
    iterate_nested,
)
from numpyro_cnf._x64 import set_x64

_WIDER_FLOATS = {np.dtype("float32"): np.dtype("float64"), np.dtype("c8"): np.dtype("c16")}
_WIDER_DTYPES = _WIDER_FLOATS | {np.dtype("int32"): np.dtype("int64")}
# The meaning of these primitives depends on the bits of their operands.
_DTYPE_SPECIFIC = ("bitcast_convert_type", "ffi_call", "nextafter")


def widen_arrays[T](tree: T) -> T:
    """Return `tree` with its 32-bit arrays in 64 bits, as JAX would create them under x64."""

    def widen_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or leaf.dtype not in _WIDER_DTYPES:
            return leaf
        if isinstance(leaf, jax.core.Tracer):
            return leaf.astype(_WIDER_DTYPES[leaf.dtype])
        with jax.core.eval_context():  # `astype` would compile a program for each shape.
            return jax.device_put(np.asarray(leaf, _WIDER_DTYPES[leaf.dtype]))

    return map_arguments(widen_leaf, tree)


def promote_to_float64(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` with its float32 operations in float64. It must run under x64.

    Arrays that a model closes over stay in 32 bits under x64, and so does arithmetic among them.
    """
    if not any(map(_uses_float32, jaxpr.eqns)):
        return jaxpr

    def evaluate(*inputs: Any) -> list[Any]:
        return _Promoter().evaluate(jaxpr, list(map(_widen_float, inputs)))

    return jax.make_jaxpr(evaluate)(*jaxpr.in_avals)


def _uses_float32(equation: JaxprEqn) -> bool:
    atoms = (atom for nested in iterate_nested(equation) for atom in nested.invars + nested.outvars)
    return any(get_dtype(atom) in _WIDER_FLOATS for atom in atoms)


def _widen_float(value: Any) -> Any:
    dtype = getattr(jax.typeof(value), "dtype", None)
    return jnp.asarray(value, _WIDER_FLOATS[dtype]) if dtype in _WIDER_FLOATS else value


class _Promoter(Interpreter):
    """Holds every float in 64 bits. An opaque equation still runs in its original dtypes."""

    def read_constant(self, value: Any) -> Any:
        return _widen_float(value)

    def should_enter(self, equation: JaxprEqn) -> bool:
        return super().should_enter(equation) and _uses_float32(equation)

    def apply_primitive(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        params = dict(equation.params)
        is_opaque = (
            equation.primitive.name in _DTYPE_SPECIFIC
            or any(map(callable, params.values()))
            or any(True for _ in jaxprs_in_params(params))
        )
        if not is_opaque:
            dtypes = {name: v for name, v in params.items() if isinstance(v, np.dtype)}
            params |= {name: _WIDER_FLOATS.get(dtype, dtype) for name, dtype in dtypes.items()}
            return super().apply_primitive(equation.replace(params=params), operands)
        if is_callback(equation) and _uses_float32(equation):
            result_dtypes = tuple(map(get_dtype, equation.outvars))
            params["callback"] = _CastingCallback(params["callback"], result_dtypes)
        operands = [
            jnp.asarray(operand, get_dtype(atom)) if get_dtype(atom) in _WIDER_FLOATS else operand
            for operand, atom in zip(operands, equation.invars, strict=True)
        ]
        results = super().apply_primitive(equation.replace(params=params), operands)
        return list(map(_widen_float, results))


@dataclasses.dataclass(frozen=True)
class _CastingCallback:
    """Without x64, JAX itself casts the float64 results of a callback that declares float32."""

    callback: Callable
    dtypes: tuple

    def __call__(self, *operands: Any) -> list[np.ndarray]:
        return list(map(np.asarray, self.callback(*operands), self.dtypes))


def call_in_float64(function: Callable, *args: Any) -> Any:
    """Call `function` under x64 from a trace without it. Arguments and results have 32 bits.

    `jax.enable_x64` alone is not enough there: JAX lowers the operations after the context has
    ended, and then truncates their dtypes. `function` must close over no tracer. The call supports
    `jit` and `vmap`, and has no derivative.
    """
    leaves, structure = jax.tree.flatten(args)
    output_structures = []

    def call_flat(*leaves: Any) -> list[Any]:
        outputs, output_structure = jax.tree.flatten(
            function(*widen_arrays(jax.tree.unflatten(structure, leaves)))
        )
        output_structures.append(output_structure)
        narrower = {wide: narrow for narrow, wide in _WIDER_DTYPES.items()}
        return [a.astype(narrower[a.dtype]) if a.dtype in narrower else a for a in outputs]

    outputs = _bind_float64_call(call_flat, list(map(jnp.asarray, leaves)))
    return jax.tree.unflatten(output_structures[0], outputs)


def _bind_float64_call(function: Callable, operands: Sequence[Any]) -> list[Any]:
    with set_x64():
        jaxpr = expand_primitives(jax.make_jaxpr(function)(*operands))
    return _float64_call.bind(*jaxpr.consts, *operands, jaxpr=jaxpr.with_consts([]))


def _evaluate_in_float64(*operands: Any, jaxpr: Jaxpr) -> list[Any]:
    with set_x64():
        return jax.core.eval_jaxpr(jaxpr, [], *operands)


def _lower_float64_call(context: Any, *operands: Any, jaxpr: Jaxpr) -> Any:
    with set_x64():
        return mlir.lower_fun(_evaluate_in_float64)(context, *operands, jaxpr=jaxpr)


def _batch_float64_call(operands: Sequence[Any], axes: Sequence[Any], jaxpr: Jaxpr) -> tuple:
    mapped = jax.vmap(lambda *inputs: _evaluate_in_float64(*inputs, jaxpr=jaxpr), tuple(axes))
    return _bind_float64_call(mapped, operands), [0] * len(jaxpr.outvars)


_float64_call = Primitive("float64_call")
_float64_call.multiple_results = True
_float64_call.def_impl(_evaluate_in_float64)
_float64_call.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_float64_call, _lower_float64_call)
batching.primitive_batchers[_float64_call] = _batch_float64_call
