"""The support of a chain of transforms.

NumPyro reports the last transform's codomain, which is wrong whenever an earlier stage
has bounds: `Exp` followed by `Affine` is not the whole real line.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    Transform,
    biject_to,
)

from numpyro_cnf._distributions.torus import Circles


class Image(Constraint):
    """The image of the constraint `source` under `transform`."""

    def __init__(self, source: Constraint, transform: Transform):
        self.source, self.transform = source, transform

    @property
    def event_dim(self) -> int:  # type: ignore[override]
        change = self.transform.codomain.event_dim - self.transform.domain.event_dim
        return self.source.event_dim + change

    def __call__(self, y: Any) -> Array:
        y = jnp.asarray(y)
        valid = self.source(self.transform.inv(y))
        if isinstance(self.transform, AffineTransform):
            return jnp.asarray(valid)
        return valid & with_event_dim(self.transform.codomain, self.event_dim)(y)

    def feasible_like(self, prototype: Any) -> Array:
        shape = self.transform.inverse_shape(jnp.shape(prototype))
        return self.transform(self.source.feasible_like(jnp.zeros(shape)))

    def tree_flatten(self) -> tuple:
        return (self.source, self.transform), (("source", "transform"), {})

    def __repr__(self) -> str:
        return f"Image({self.source!r}, {type(self.transform).__name__})"


@biject_to.register(Image)
def _biject_to_image(image: Image) -> Transform:
    return ComposeTransform([biject_to(image.source), image.transform])


def support_after(support: Constraint, transforms: Iterable[Transform]) -> Constraint:
    """The image of `support` under the transforms: a stock constraint wherever one fits."""
    if is_real(support):
        support = with_event_dim(constraints.real, support.event_dim)
    for part in flatten(transforms):
        event_dim = support.event_dim + part.codomain.event_dim - part.domain.event_dim
        if isinstance(part, AffineTransform):
            image = _affine_image(core(support), part)
        else:
            image = part.codomain if _same(core(support), core(part.domain)) else None
        support = Image(support, part) if image is None else with_event_dim(image, event_dim)
    return support


def _same(first: Constraint, second: Constraint) -> bool:
    traced = any(isinstance(v, jax.core.Tracer) for v in jax.tree.leaves((first, second)))
    return not traced and type(first) is type(second) and first == second


def _affine_image(source: Constraint, affine: AffineTransform) -> Constraint | None:
    if source is constraints.real:
        return source
    if isinstance(source, constraints.interval):
        ends = affine(source.lower_bound), affine(source.upper_bound)
        return constraints.interval(jnp.minimum(*ends), jnp.maximum(*ends))
    rising = not isinstance(affine.scale, jax.core.Tracer) and np.all(np.asarray(affine.scale) > 0)
    if isinstance(source, constraints.greater_than) and rising:
        return constraints.greater_than(affine(source.lower_bound))
    return None


def flatten(transforms: Iterable[Transform]) -> list[Transform]:
    """The transforms, with each composition replaced by its parts."""
    nested = (flatten(t.parts) if isinstance(t, ComposeTransform) else [t] for t in transforms)
    return [part for parts in nested for part in parts]


def core(constraint: Constraint) -> Constraint:
    """The constraint without any `independent` wrapper."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def is_real(constraint: Constraint) -> bool:
    """Whether the constraint allows every finite value."""
    return core(constraint) is constraints.real or isinstance(core(constraint), Circles)


def with_event_dim(constraint: Constraint, event_dim: int) -> Constraint:
    """The same constraint over `event_dim` event axes."""
    constraint = core(constraint)
    if constraint is constraints.real and event_dim == 1:
        return constraints.real_vector
    extra = event_dim - constraint.event_dim
    return constraints.independent(constraint, extra) if extra else constraint
