"""The base class of fields that bring their own divergence."""

import abc
from collections.abc import Callable

import equinox as eqx
from jax import Array

from numpyro_cnf._ode.dynamics import Dynamics, Pointwise


class VectorField(eqx.Module):
    """A field that computes its own divergence faster than autodiff would.

    Any callable `field(t, x, condition)` is already a field. Subclass this one only to
    supply the divergence, by writing both methods for a single point.

    Examples:
        >>> class Stretch(cnf.VectorField):
        ...     rate: jax.Array
        ...
        ...     def __call__(self, t, x, condition=None):
        ...         return self.rate * x
        ...
        ...     def with_divergence(self, t, x, condition=None):
        ...         return self(t, x), self.rate.sum()
        >>> cnf.CNFTransform(Stretch(jnp.ones(2)))(jnp.ones(2)).shape
        (2,)
    """

    @abc.abstractmethod
    def __call__(self, t: Array, x: Array, condition: Array | None = None) -> Array:
        """The velocity, of shape `(dim,)`, at scalar time `t` and the point `x`."""

    @abc.abstractmethod
    def with_divergence(
        self, t: Array, x: Array, condition: Array | None = None
    ) -> tuple[Array, Array]:
        """The velocity and the exact trace of its Jacobian in `x`, a scalar."""

    def prepared(self, x: Array, condition: Array | None) -> Dynamics:
        """The field in the form that the solver evaluates. Subclasses need not change it."""
        return Pointwise(self, self.with_divergence, x, condition)


def dynamics_of(field: Callable, x: Array, condition: Array | None) -> Dynamics:
    """Prepare `field` for one solve. `x` and `condition` are those of a single point."""
    if isinstance(field, VectorField):
        return field.prepared(x, condition)
    return Pointwise(field, None, x, condition)
