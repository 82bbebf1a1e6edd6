"""Divide a model's vector into globals, and locals that lie along one long axis."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxtyping import Float

from numpyro_cnf._distributions.base import namespace
from numpyro_cnf._distributions.layout import Layout, pieces
from numpyro_cnf._model.sites import Trace

Globals = Float[Any, "*batch globals"]
Locals = Float[Any, "*batch width groups"]


@dataclasses.dataclass(frozen=True)
class Split:
    """Which sites are local. Each index of their common axis is a group, or a step of a series."""

    layout: Layout
    axes: tuple[int | None, ...]
    """For each site, the axis of its unconstrained shape, or `None` if it is global."""

    @classmethod
    def of(cls, layout: Layout, axes: Mapping[str, int]) -> "Split":
        """The split in which the sites in `axes` are local."""
        return cls(layout, tuple(axes.get(name) for name in layout.names or ()))

    @classmethod
    def along(cls, layout: Layout, trace: Trace, plate: str) -> "Split":
        """The split in which the sites inside a plate are local."""
        axes = {
            name: len(trace[name]["fn"].batch_shape) + frame.dim
            for name in layout.names or ()
            for frame in trace[name]["cond_indep_stack"]
            if frame.name == plate
        }
        return cls.of(layout, axes)

    @property
    def local_axes(self) -> dict[str, int]:
        """The axis of each local site."""
        pairs = zip(self.layout.names or (), self.axes, strict=True)
        return {name: axis for name, axis in pairs if axis is not None}

    @property
    def _sites(self) -> list[tuple[tuple[int, ...], int | None]]:
        return list(zip(self.layout.shapes, self.axes, strict=True))

    @property
    def num_groups(self) -> int:
        """The length of the common axis."""
        return next(shape[axis] for shape, axis in self._sites if axis is not None)

    @property
    def num_globals(self) -> int:
        """The coordinates outside it."""
        return sum(math.prod(shape) for shape, axis in self._sites if axis is None)

    @property
    def width(self) -> int:
        """The coordinates of one group."""
        return (self.layout.size - self.num_globals) // self.num_groups

    def separate(self, x: Float[Any, "*batch dim"]) -> tuple[Globals, Locals]:
        """The globals and the locals of each vector."""
        xp, batch, shared, own = namespace(x), x.shape[:-1], [x[..., :0]], []
        for value, (shape, axis) in zip(pieces(x, self.layout.shapes), self._sites, strict=True):
            if axis is None:
                shared.append(value.reshape(*batch, math.prod(shape)))
            else:
                value = xp.moveaxis(value, len(batch) + axis, -1)
                own.append(value.reshape(*batch, math.prod(shape) // shape[axis], shape[axis]))
        return xp.concatenate(shared, -1), xp.concatenate(own, -2)

    def join(self, theta: Globals, u: Locals) -> Float[Any, "*batch dim"]:
        """The inverse of `separate`. The globals broadcast."""
        xp, batch, parts, column, row = namespace(theta, u), u.shape[:-2], [], 0, 0
        theta = xp.broadcast_to(theta, (*batch, theta.shape[-1]))
        for shape, axis in self._sites:
            size = math.prod(shape)
            if axis is None:
                parts.append(theta[..., column : column + size])
                column += size
            else:
                rows, others = size // shape[axis], shape[:axis] + shape[axis + 1 :]
                value = u[..., row : row + rows, :].reshape(*batch, *others, shape[axis])
                parts.append(xp.moveaxis(value, -1, len(batch) + axis).reshape(*batch, size))
                row += rows
        return xp.concatenate(parts, -1)

    def name(self, trace: Trace) -> str:
        """What the model calls the axis: its plate, or else the first local site."""
        site, axis = next(iter(self.local_axes.items()))
        dim = axis - len(trace[site]["fn"].batch_shape)
        return next((f.name for f in trace[site]["cond_indep_stack"] if f.dim == dim), site)


def candidates(layout: Layout, trace: Trace) -> list[Split]:
    """A split for each plate and for each length of an axis, with the fewest globals first."""
    shapes = dict(zip(layout.names or (), layout.shapes, strict=True))
    plates = {f.name: f.size for name in shapes for f in trace[name]["cond_indep_stack"]}
    splits = [Split.along(layout, trace, plate) for plate, size in plates.items() if size > 1]
    for length in sorted({length for shape in shapes.values() for length in shape if length > 1}):
        axes = {name: shape.index(length) for name, shape in shapes.items() if length in shape}
        splits.append(Split.of(layout, axes))
    return sorted(dict.fromkeys(splits), key=lambda split: (split.num_globals, split.width))
