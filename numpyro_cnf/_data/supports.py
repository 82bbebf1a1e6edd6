"""Read the declared supports of a table, and refuse rows that lie outside them."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import biject_to

from numpyro_cnf._data import structured
from numpyro_cnf._data.rows import Rows, round_length
from numpyro_cnf._data.table import Table
from numpyro_cnf._distributions.bounds import Blocks, DataBounds, Shapes, ends_of
from numpyro_cnf._distributions.domains import Box, Sphere
from numpyro_cnf._distributions.layout import Layout, pieces
from numpyro_cnf._distributions.periodic import Periodic, periodic
from numpyro_cnf._distributions.support import Image, core, is_real
from numpyro_cnf._x64 import set_x64

_CHUNK_CELLS = 2**20
# Files and float32 keep about seven digits, so a value may pass its bound by this share.
_DIGITS = 1e-6
# A bound that the data imply is rounded off over this share of the column's spread.
_SOFTNESS = 0.03


@dataclasses.dataclass(frozen=True)
class Support:
    """A table's constraints, one for each piece of its rows."""

    parts: tuple[Constraint, ...]
    shapes: Shapes

    def _columns(self) -> Iterator[tuple[Constraint, tuple[int, ...], np.ndarray]]:
        """Each part, with its shape and the indices of its columns in that shape."""
        index = np.arange(sum(map(math.prod, self.shapes)))
        return zip(self.parts, self.shapes, pieces(index, self.shapes), strict=True)

    def columns_where(self, test: Any, *, free: bool = False) -> np.ndarray:
        """Whether the part of each column, or of each unconstrained column, passes `test`."""
        shapes = self.map().free_shapes if free else self.shapes
        return np.repeat([test(part) for part in self.parts], list(map(math.prod, shapes)))

    @property
    def ends(self) -> np.ndarray:
        """The lower and the upper bound of each column, which are infinite where it has none."""
        ends = []
        for part, shape, _ in self._columns():
            low, high = (None, None) if isinstance(part, Periodic) else ends_of(part)
            low = 0.0 if part is constraints.simplex else low
            pair = -np.inf if low is None else low, np.inf if high is None else high
            ends.append([np.broadcast_to(end, shape).ravel() for end in pair])
        return np.hstack(ends).astype(float)

    def map(self, stand_ins: np.ndarray | None = None) -> DataBounds:
        """The map from unconstrained rows to the table's."""
        return DataBounds(self.parts, self.shapes, stand_ins)

    def free(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The unconstrained rows, and the log-determinant of the map back."""
        if all(map(is_real, self.parts)):
            return values, np.zeros(len(values))
        rows = np.resize(values, (round_length(*values.shape), values.shape[1]))
        with set_x64():
            return jax.tree.map(lambda a: np.asarray(a)[: len(values)], _free(self.map(), rows))

    def free_labels(self, labels: list[str]) -> list[str]:
        """Labels for the unconstrained columns, of which a structured part may have fewer."""
        kept = []
        for (_, _, columns), shape in zip(self._columns(), self.map().free_shapes, strict=True):
            kept += [labels[i] for i in columns.ravel()[: math.prod(shape)]]
        return kept

    def adapted(self, rows: Rows, piles: np.ndarray) -> "Support":
        """The support with a bound at each pile, and each sphere centred on its rows."""
        declared, parts = self.ends, []
        extremes = np.stack([rows.values.min(0), rows.values.max(0)])
        inward = np.array([[1], [-1]]) * (extremes - declared) > _DIGITS * np.abs(extremes)
        ends = np.where(piles & inward, extremes, declared)
        softness = _SOFTNESS * rows.deviation(rows.values)
        for part, _, columns in self._columns():
            if part is constraints.sphere:
                part = Sphere(structured.direction(rows.mean(rows.values)[columns]))
            elif has_ends(part) and ((piles & inward)[:, columns].any() or _needs_box(part)):
                part = Box(ends[0, columns], ends[1, columns], softness[columns])
            parts.append(part)
        return Support(tuple(parts), self.shapes)

    def boxed(self, chosen: np.ndarray) -> "Support":
        """The same support, in which `adapted` makes a `Box` of each chosen part."""
        low, high = self.ends
        parts = [
            Box(low[columns], high[columns], 1.0) if is_chosen else part
            for (part, _, columns), is_chosen in zip(self._columns(), chosen, strict=True)
        ]
        return Support(tuple(parts), self.shapes)

    def settled(self, values: np.ndarray, typical: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows whose structured parts hold exactly, and whether each part was near enough.

        `typical` is a row well inside the support, with a second row of each column's size.
        """
        values, near = values.copy(), np.ones((len(values), len(self.parts)), bool)
        for i, (part, _, columns) in enumerate(self._columns()):
            if is_structured(part):
                values[:, columns], near[:, i] = structured.settle(
                    part, values[:, columns], *typical[:, columns]
                )
        return values, near

    def check(self, table: Table, typical: np.ndarray, rounding: np.ndarray) -> None:
        """Raise unless every row of `table` is inside, up to each column's `rounding`."""
        ends = np.where(self.columns_where(has_ends), self.ends, [[-np.inf], [np.inf]])
        for part, shape, columns in self._columns():
            if isinstance(part, Periodic):  # Another convention is fine, but not other units.
                low, high = (np.broadcast_to(end, shape) for end in ends_of(part))
                ends[:, columns] = 2 * low - high, 2 * high - low
        slack = np.maximum(0.499 * rounding, _DIGITS * np.abs(np.where(np.isinf(ends), 0, ends)))
        if np.isinf(ends).all() and not any(map(is_structured, self.parts)):
            return
        step, labels = max(1, _CHUNK_CELLS // table.layout.size), table.labels()
        for start in range(0, len(table), step):
            values = table.take(slice(start, start + step))
            outside = (values < ends[0] - slack[0]) | (values > ends[1] + slack[1])
            near = self.settled(values, typical)[1]
            for (part, _, columns), part_near in zip(self._columns(), near.T, strict=True):
                for row, i in np.argwhere(outside[:, columns.ravel()])[:1]:
                    column = columns.ravel()[i]
                    raise _outside(start + int(row), labels[column], values[row, column], part)
                for row in np.flatnonzero(~part_near)[:1]:
                    where = f"the variable that starts at {labels[columns.min()]}"
                    raise _outside(start + int(row), where, values[row, columns], part)


def _outside(row: int, where: str, value: np.ndarray, part: Constraint) -> ValueError:
    remedy = "Widen the support, or correct that row."
    if isinstance(part, Periodic):
        remedy = "Check its units, or wrap it first. For degrees, use `cnf.periodic(0, 360)`."
    return ValueError(
        f"Row {row} of {where} is {np.array2string(np.asarray(value), threshold=12)}, which is "
        f"outside the support {part!r}. {remedy}"
    )


@jax.jit
def _free(bounds: DataBounds, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    free = bounds.inv(values)
    return free, bounds.log_abs_det_jacobian(free, values)


def has_ends(part: Constraint) -> bool:
    """Whether each entry lies between bounds of its own, which may be infinite."""
    bounded = any(end is not None for end in ends_of(part))
    return is_real(part) or (bounded and not isinstance(part, Periodic))


def is_structured(part: Constraint) -> bool:
    """Whether the constraint is more than a range for each entry, as for a simplex."""
    return not has_ends(part) and not isinstance(part, Periodic)


def read_support(support: Any, layout: Layout) -> Support:
    """Read `fit`'s `support` argument. `None` means that every value is allowed."""
    if isinstance(support, Mapping):
        by_name = {str(name): part for name, part in support.items()}
        for name in by_name.keys() - set(layout.names or ()):
            known = f"its variables are {list(layout.names)}" if layout.names else "it has no names"
            raise ValueError(f"`support` names {name!r}, which is not in the data: {known}.")
        if by_name:
            parts = [by_name.get(name, constraints.real) for name in layout.names or ()]
            return Support(tuple(map(_usable, parts, layout.shapes)), layout.shapes)
        support = None
    part = constraints.real if support is None else support
    # A matrix constraint applies to the only variable; any other, to the row as a vector.
    is_matrix = isinstance(part, Constraint) and core(part).event_dim > 1
    shapes = layout.shapes if is_matrix and len(layout.shapes) == 1 else ((layout.size,),)
    return Support((_usable(part, shapes[0]),), shapes)


def support_of(constraint: Constraint, layout: Layout) -> Support | None:
    """A flow's own support, less its augmented coordinates, if it can be told part by part."""
    if isinstance(constraint, Blocks):
        count = len(constraint.parts) - bool(layout.augment)
        parts = jax.tree.map(np.asarray, tuple(map(core, constraint.parts)))
        return Support(parts[:count], constraint.shapes[:count])
    if isinstance(constraint, Image):
        return None
    return Support((jax.tree.map(np.asarray, core(constraint)),), ((layout.size,),))


def _usable(part: Any, shape: tuple[int, ...]) -> Constraint:
    if not isinstance(part, Constraint) or part.is_discrete:
        raise TypeError(
            "`support` must be a continuous NumPyro constraint, such as `constraints.positive` or "
            f"`constraints.interval(0, 1)`, or a dict of them by name, but got {part!r}."
        )
    part = periodic(-np.pi, np.pi) if core(part) is constraints.circular else core(part)
    part = jax.tree.map(np.asarray, part)
    bounds = [np.asarray(end) for end in ends_of(part) if end is not None]
    try:
        fits = np.broadcast_shapes(shape, *(bound.shape for bound in bounds)) == shape
        fits &= part.event_dim <= len(shape)
        fits &= part.event_dim < 2 or isinstance(part, constraints.zero_sum) or _is_square(shape)
        if fits and part is not constraints.sphere:
            biject_to(part).inverse_shape(shape)
    except (NotImplementedError, ValueError):
        fits = False
    if not fits:
        raise ValueError(
            f"The support {part!r} cannot constrain a variable of shape {shape}. To keep each "
            "variable's shape, pass `data` and `support` as dicts by name."
        )
    if any(np.isnan(bound).any() for bound in bounds):
        raise ValueError(f"The support {part!r} has a bound that is NaN. Correct it.")
    return part


def _needs_box(part: Constraint) -> bool:
    """Whether it is one, or has an infinite bound, which NumPyro's own bijections cannot take."""
    return isinstance(part, Box) or any(
        end is not None and np.isinf(end).any() for end in ends_of(part)
    )


def _is_square(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[-1] == shape[-2]
