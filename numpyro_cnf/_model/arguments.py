"""Copy and compare a model's arguments, which their owner can change in place."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution


def map_arguments[T](function: Callable[[Any], Any], arguments: T) -> T:
    """Return `arguments` in new containers, with `function` applied to each leaf.

    Unlike `jax.tree.map`, it keeps the order of a dict, and leaves a distribution as it is.
    """

    def map_node(node: Any) -> Any:
        if type(node) is dict:
            return {key: map_arguments(function, value) for key, value in node.items()}
        return function(node)

    return jax.tree.map(map_node, arguments, is_leaf=_is_opaque)


def _is_opaque(node: Any) -> bool:
    return type(node) is dict or isinstance(node, Distribution)


def _is_mutable_array(leaf: Any) -> bool:
    is_array = hasattr(leaf, "__array__") and hasattr(leaf, "__setitem__")
    return is_array and not isinstance(leaf, jax.Array)


def copy_arguments[T](arguments: T) -> T:
    """Return `arguments` with their own containers, NumPy arrays and pandas or xarray objects."""
    return map_arguments(lambda a: copy.deepcopy(a) if _is_mutable_array(a) else a, arguments)


def is_copy_of(copied: Any, arguments: Any) -> bool:
    """Return whether `copy_arguments(arguments)` would still give `copied`."""

    def is_equal(old: Any, new: Any) -> bool:
        if not (_is_mutable_array(old) and _is_mutable_array(new)):
            return old is new
        old, new = np.asarray(old), np.asarray(new)
        return np.array_equal(old, new, equal_nan=old.dtype.kind == new.dtype.kind == "f")

    old_leaves: list[Any] = []
    new_leaves: list[Any] = []
    # With every leaf replaced by `None`, the text shows the containers and their keys.
    old_structure = repr(map_arguments(old_leaves.append, copied))
    new_structure = repr(map_arguments(new_leaves.append, arguments))
    return old_structure == new_structure and all(map(is_equal, old_leaves, new_leaves))
