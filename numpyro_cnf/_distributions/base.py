"""What this package's transforms have in common."""

import copy
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from numpyro_cnf._device import full_precision


class VectorTransform(Transform):
    """An immutable transform of vectors. Subclasses list their attributes to be a pytree."""

    domain = constraints.real_vector
    codomain = constraints.real_vector
    data_fields: ClassVar[tuple[str, ...]] = ()
    static_fields: ClassVar[tuple[str, ...]] = ()

    def tree_flatten(self) -> tuple:
        data = tuple(getattr(self, name) for name in self.data_fields)
        return data, tuple(getattr(self, name) for name in self.static_fields)

    @classmethod
    def tree_unflatten(cls, aux_data: Any, params: Any) -> Self:
        self = cls.__new__(cls)
        self.__dict__.update(zip(cls.data_fields, params, strict=True))
        self.__dict__.update(zip(cls.static_fields, aux_data, strict=True))
        return self

    def eq(self, other: object, static: bool = False) -> Any:
        same = eqx.tree_equal(self, other)
        return bool(same) if static else same

    def with_fields(self, **changes: Any) -> Self:
        """Return a copy with other values of some attributes, which are not checked."""
        new = copy.copy(self)
        new.__dict__.update(changes)
        return new


class ConditionedTransform(VectorTransform):
    """A transform that may depend on a condition, of shape `(*batch, length)`."""

    condition: Array | None
    encoder: Transform | None
    """The map from standardised conditions to the user's units, if `fit` made one."""

    @property
    def condition_dim(self) -> int | None:
        """The length of the condition: 0 if it takes none, and `None` if that is unknown."""
        raise NotImplementedError

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of the condition."""
        return () if self.condition is None else self.condition.shape[:-1]

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not shape:
            raise ValueError("A flow moves vectors, but got a scalar. Use shape (1,) in 1-D.")
        return (*jnp.broadcast_shapes(tuple(shape[:-1]), self.batch_shape), shape[-1])

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.forward_shape(shape)

    def given(self, condition: Any) -> Self:
        """The same transform under another condition."""
        if condition is None:
            return self.with_fields(condition=None)
        condition, length = jnp.asarray(condition), self.condition_dim
        if length == 0:
            raise ValueError("This field takes no condition. Build it with `condition_dim`.")
        if condition.ndim == 0 or (length == 1 and condition.shape[-1] != 1):
            condition = condition[..., None]
        if length is not None and condition.shape[-1] != length:
            raise ValueError(
                f"The condition must have shape (..., {length}), but got {condition.shape}."
            )
        return self.with_fields(condition=condition)

    def encoded_condition(self) -> Array | None:
        """The condition in the standardised units that the network sees."""
        if self.condition is None or self.encoder is None:
            return self.condition
        return self.encoder.inv(self.condition)


def as_float(value: Any) -> Array:
    """`value` in JAX's default floating-point type."""
    return jnp.asarray(value, dtype=jnp.result_type(float))


def namespace(*arrays: Any) -> Any:
    """NumPy for host arrays, so that fitting keeps float64, and else `jax.numpy`."""
    return jnp if any(isinstance(a, Array) for a in arrays) else np


def matmul(a: Any, b: Any) -> Any:
    """`a @ b` at full precision."""
    return a @ b if namespace(a, b) is np else jnp.matmul(a, b, precision=full_precision())


def split_at(x: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """The part of `x` between the bounds, and the part beyond them."""
    core = namespace(x, low).clip(x, low, high)
    return core, x - core


def with_entries(x: Any, index: np.ndarray, values: Any) -> Any:
    """A copy of `x` with `values` at `index` of its last axis."""
    if namespace(x, values) is jnp:
        return jnp.asarray(x).at[..., index].set(values)
    x = x.copy()
    x[..., index] = values
    return x
