"""Any field as a pytree whose leaves are all arrays."""

import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero


@dataclasses.dataclass(frozen=True)
class _Skeleton:
    structure: Any
    leaves: tuple
    """The leaves that are not arrays, with `None` in the place of each array."""

    def __reduce__(self) -> tuple:
        # Equinox modules survive pickling, but their tree structures do not.
        return _unpickle, (self.structure.unflatten(map(_pickled, self.leaves)),)


@dataclasses.dataclass(frozen=True)
class _Pickled:
    value: Any
    path: str | None = None


def _pickled(leaf: Any) -> _Pickled:
    """Refer to JAX's own activations by name: pickle cannot see through their decorators."""
    if leaf is inspect.signature(eqx.nn.MLP.__init__).parameters["final_activation"].default:
        leaf = jax.nn.identity  # Equinox's own is a lambda.
    name = getattr(leaf, "__name__", "")
    for module in (jax.nn, jax.numpy):
        if callable(leaf) and getattr(module, name, None) is leaf:
            return _Pickled(None, f"{module.__name__}:{name}")
    return _Pickled(leaf)


def _unpickle(tree: Any) -> _Skeleton:
    leaves, structure = jax.tree.flatten(tree)
    found = (pkgutil.resolve_name(leaf.path) if leaf.path else leaf.value for leaf in leaves)
    return _Skeleton(structure, tuple(found))


class SplitField(eqx.Module):
    """A field's floating-point arrays, its other arrays, and a static remainder."""

    weights: dict[int, Array]
    buffers: dict[int, Array]
    skeleton: _Skeleton = eqx.field(static=True)

    def __init__(self, field: Callable):
        leaves, structure = jax.tree.flatten(field)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if eqx.is_array(leaf)}
        self.weights = {i: a for i, a in arrays.items() if eqx.is_inexact_array(a)}
        self.buffers = {i: a for i, a in arrays.items() if i not in self.weights}
        rest = tuple(None if i in arrays else leaf for i, leaf in enumerate(leaves))
        self.skeleton = _Skeleton(structure, rest)

    def join(self) -> Callable:
        """The field itself."""
        arrays = {**self.weights, **self.buffers}
        leaves = [arrays.get(i, leaf) for i, leaf in enumerate(self.skeleton.leaves)]
        return self.skeleton.structure.unflatten(leaves)

    def frozen(self) -> "SplitField":
        """The same field, which raises an error if it is differentiated in its weights."""
        return eqx.tree_at(lambda split: split.weights, self, _frozen(self.weights))


@jax.custom_jvp
def _frozen(weights: dict[int, Array]) -> dict[int, Array]:
    return weights


@functools.partial(_frozen.defjvp, symbolic_zeros=True)
def _refuse_derivative(primals: tuple, tangents: tuple) -> tuple:
    if not all(isinstance(t, SymbolicZero) for t in tangents[0].values()):
        raise ValueError(
            "This flow came from `fit`, whose fixed steps are accurate only for the fitted "
            "weights, so training would learn to exploit their error. Train "
            "`flow.with_steps(cnf.AdaptiveSteps())`, or use `trainable` or `fit(flow=...)`."
        )
    return primals[0], tangents[0]
