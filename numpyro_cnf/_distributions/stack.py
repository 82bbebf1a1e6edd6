"""Stacks of flows, as `jax.vmap` and NumPyro's `scan` leave them.

Both add leading axes to every array in a pytree and leave its static shapes alone. A flow
therefore carries one scalar marker array, and the marker's shape is the stack's shape.
The stack's axes come before the flow's own batch axes.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def marker() -> np.ndarray:
    """The marker of a single flow."""
    return np.zeros((), np.float32)


def map_values(function: Callable, stack: Any, shape: tuple, value: Array, own_ndim: int) -> Any:
    """Call `function(member, value)` on each member, with the part of `value` that faces it.

    `own_ndim` counts a member's batch and event axes, and `shape` is the stack's shape.
    """
    if not shape:
        return function(stack, value)

    def inner(member: Any, value: Array) -> Any:
        return map_values(function, member, shape[1:], value, own_ndim)

    value = value.reshape((1,) * (len(shape) + own_ndim - value.ndim) + value.shape)
    if shape[0] == 1:
        return inner(jax.tree.map(lambda leaf: leaf[0], stack), value)
    facing = shape[:1] + (1,) * (len(shape) - 1 + own_ndim)
    value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, facing))
    axis = value.ndim - len(facing)
    return jax.vmap(inner, (0, axis), axis)(stack, value)


def map_members(function: Callable, stack: Any, shape: tuple, *arrays: Array, axis: int = 0) -> Any:
    """Call `function` on each member and its entry of `arrays`; the results stack at `axis`."""
    for _ in shape:
        function = jax.vmap(function, out_axes=axis)
    return function(stack, *arrays)
