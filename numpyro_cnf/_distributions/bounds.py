"""A separate constraint for each variable in a vector."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform, biject_to

from numpyro_cnf._distributions.base import VectorTransform
from numpyro_cnf._distributions.domains import Box, StickBreaking, ZeroSum
from numpyro_cnf._distributions.layout import join, pieces
from numpyro_cnf._distributions.periodic import Periodic, Wrap, centred
from numpyro_cnf._distributions.support import core, with_event_dim

Shapes = tuple[tuple[int, ...], ...]


class Blocks(Constraint):
    """Vectors whose consecutive pieces, of the given shapes, each meet their own constraint."""

    event_dim = 1

    def __init__(self, parts: Sequence[Constraint], shapes: Shapes):
        self.parts, self.shapes = tuple(parts), shapes

    def __call__(self, x: Any) -> Array:
        checks = [
            with_event_dim(part, len(shape))(piece)
            for part, shape, piece in zip(
                self.parts, self.shapes, pieces(x, self.shapes), strict=True
            )
        ]
        return jnp.stack(jnp.broadcast_arrays(*checks)).all(0)

    def feasible_like(self, prototype: Any) -> Array:
        parts = zip(self.parts, pieces(prototype, self.shapes), strict=True)
        return join([part.feasible_like(piece) for part, piece in parts], self.shapes)

    def tree_flatten(self) -> tuple:
        return (self.parts,), (("parts",), {"shapes": self.shapes})

    def __repr__(self) -> str:
        return f"Blocks({', '.join(map(repr, self.parts))})"


class Bounds(VectorTransform):
    """NumPyro's bijection onto each variable's constraint, applied piece by piece."""

    data_fields: ClassVar[tuple[str, ...]] = ("parts",)
    static_fields = ("shapes",)

    def __init__(self, parts: Sequence[Constraint], shapes: Shapes):
        self.parts, self.shapes = tuple(map(core, parts)), tuple(map(tuple, shapes))

    @property
    def codomain(self) -> Constraint:  # type: ignore[override]
        parts = [
            ZeroSum(p.event_dim) if isinstance(p, constraints.zero_sum) else p for p in self.parts
        ]
        # A scalar's box has no axis for the vector, which matters if it has one for a batch.
        if self.shapes == ((),) and isinstance(parts[0], Box):
            return Blocks(parts, self.shapes)
        if len(self.shapes) == 1 and len(self.shapes[0]) <= 1:
            return with_event_dim(parts[0], 1)
        return Blocks(parts, self.shapes)

    @property
    def _maps(self) -> list[Transform]:
        return [biject_to(part) for part in self.parts]

    @property
    def free_shapes(self) -> list[tuple[int, ...]]:
        return [m.inverse_shape(s) for m, s in zip(self._maps, self.shapes, strict=True)]

    def __call__(self, x: Any) -> Array:
        each = zip(self.parts, self._maps, pieces(x, self.free_shapes), strict=True)
        return join([_off_the_bounds(part, m(piece)) for part, m, piece in each], self.shapes)

    def _inverse(self, y: Any) -> Array:
        each = zip(self._maps, pieces(y, self.shapes), strict=True)
        return join([m.inv(piece) for m, piece in each], self.free_shapes)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        each = zip(self._maps, pieces(x, self.free_shapes), pieces(y, self.shapes), strict=True)
        terms = [m.log_abs_det_jacobian(free, piece) for m, free, piece in each]
        return jnp.stack([jnp.sum(t, range(x.ndim - 1, jnp.ndim(t))) for t in terms]).sum(0)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], sum(map(math.prod, self.shapes)))

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], sum(map(math.prod, self.free_shapes)))


class DataBounds(Bounds):
    """The last map of a fitted flow. Angles come from radians, and a bound has a density.

    A bound is the image of infinity, so a value exactly on one is scored at a stand-in just
    inside it. `stand_ins` has the lower bounds' and the upper ones' on its first axis.
    """

    data_fields = ("parts", "stand_ins")

    def __init__(self, parts: Sequence[Constraint], shapes: Shapes, stand_ins: Any):
        super().__init__(parts, shapes)
        self.stand_ins = stand_ins

    @property
    def _maps(self) -> list[Transform]:
        return list(map(data_bijection, self.parts))

    def scored_at(self, y: Array) -> Array:
        """The point whose density `y` has: itself, unless it is on a bound or a period away."""
        moved = []
        for part, piece, stand_ins in zip(
            self.parts, pieces(y, self.shapes), pieces(self.stand_ins, self.shapes), strict=True
        ):
            if isinstance(part, Periodic):
                piece = part.wrap(piece)
            else:
                for end, stand_in in zip(ends_of(part), stand_ins, strict=True):
                    piece = piece if end is None else jnp.where(piece == end, stand_in, piece)
            moved.append(piece)
        return join(moved, self.shapes)

    def difference(self, a: Array, b: Array) -> Array:
        """`a - b`, the short way round for angles."""
        each = zip(self.parts, pieces(a - b, self.shapes), strict=True)
        return join(
            [centred(d, p.period) if isinstance(p, Periodic) else d for p, d in each], self.shapes
        )


def data_bijection(constraint: Constraint) -> Transform:
    """The map onto `constraint` that a fitted flow ends with."""
    if isinstance(constraint, Periodic):
        return Wrap(constraint)
    return StickBreaking() if constraint is constraints.simplex else biject_to(constraint)


def ends_of(constraint: Constraint) -> tuple[Any, Any]:
    """The lower and the upper bound of each entry, or `None` for one that the constraint lacks."""
    return getattr(constraint, "lower_bound", None), getattr(constraint, "upper_bound", None)


@biject_to.register(Blocks)
def _biject_to_blocks(blocks: Blocks) -> Transform:
    return Bounds(blocks.parts, blocks.shapes)


def _off_the_bounds(constraint: Constraint, value: Array) -> Array:
    """Move a value that rounded onto a bound to the nearest point with a finite density."""
    if isinstance(constraint, Periodic):
        return value
    info, (lower, upper) = jnp.finfo(value.dtype), ends_of(constraint)
    ends = [jnp.asarray(end, value.dtype) for end in (lower, upper) if end is not None]
    ends = jax.lax.stop_gradient(ends)
    sizes = [jnp.where(jnp.isfinite(end), abs(end), 0) for end in ends]
    if lower is not None:
        value = jnp.clip(value, ends[0] + info.eps * sizes[0] + 1e8 * info.tiny, info.max)
    if upper is not None:
        # The inverse of an interval's map divides by its width, so that sets the resolution.
        value = jnp.minimum(value, ends[-1] - info.eps * sum(sizes) - 1e8 * info.tiny)
    return value
