"""Turn `fit`'s arguments into a flow to train and the rows to train it on."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from numpyro_cnf._data.prepare import Prepared, prepare
from numpyro_cnf._data.rows import Rows, round_length
from numpyro_cnf._data.supports import read_support, support_of
from numpyro_cnf._data.table import Table
from numpyro_cnf._distributions.base import as_float
from numpyro_cnf._distributions.bounds import DataBounds
from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.domains import Box
from numpyro_cnf._distributions.embedding import Embedding
from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._distributions.periodic import Periodic
from numpyro_cnf._distributions.support import is_real
from numpyro_cnf._distributions.transform import CNFTransform, map_blocks
from numpyro_cnf._distributions.weights import require_weights
from numpyro_cnf._ode.mlp import MLPField
from numpyro_cnf._ode.network import NetworkField
from numpyro_cnf._ode.region import Region
from numpyro_cnf._priors.embedded import confined, with_raw_condition
from numpyro_cnf._priors.gaussianise import Maps, fit_maps

# The field also carries the base's draws, so its region reaches at least this far.
_LEAST_EXTENT = 3.5
_LEAST_HELD = 128
_WIDTHS = (32, 48, 64, 96, 128, 192, 256)
# A row with a known density teaches as much as this many without.
_WORTH_OF_DENSITIES = 10
_FEW_COLUMNS = 16


@dataclasses.dataclass(frozen=True)
class Problem:
    """A flow and rows in the same coordinates, with the way back to the data's units."""

    flow: CNFDistribution
    train: Rows
    validation: Rows
    check_rows: Rows
    """Training rows, drawn by weight, on which to choose step counts."""
    train_offset: float
    """What takes the mean loss on the training rows to the data's units."""
    validation_offsets: np.ndarray
    """The same for each validation row."""
    gaussian_loss: float | None
    effective_rows: float
    to_data_units: Callable[[CNFDistribution], CNFDistribution]
    with_all_rows: "Callable[[], Problem] | None" = None
    """The problem with its linear maps fitted to the validation rows too."""

    def padded(self) -> "Problem":
        """The problem with rows of round lengths, so that other tables reuse its compiled code."""
        train, held = self.train, len(self.validation.weights)
        cells = sum(part[0].size for part in train[:2] if part is not None)
        # Each validation row costs a solve.
        held = min(max(2 ** (held - 1).bit_length(), _LEAST_HELD), len(self.check_rows.weights))
        return dataclasses.replace(
            self,
            train=train.padded(round_length(len(train.weights), cells)),
            validation=self.validation.padded(held),
            validation_offsets=np.resize(self.validation_offsets, held),
        )


def num_check_points(field: Any, dim: int) -> int:
    """How many points to validate on: fewer where the divergence costs a pass per dimension."""
    closed_form = field is None or (isinstance(field, MLPField) and field.depth == 2)
    return 2000 if closed_form else int(np.clip(20_000 // dim, 250, 2000))


def default_problems(
    key: Array,
    rng: np.random.Generator,
    prepared: Prepared,
    layout: Layout,
    condition: Table | None = None,
    *,
    embedding: Embedding | None = None,
    field: Callable | None = None,
    size: "Size | None" = None,
    densities: bool = False,
) -> list[Problem]:
    """One block between a base and fixed maps, for each set of maps that is worth a trial."""
    most, augment = num_check_points(field, layout.size), layout.augment
    support, bounds = prepared.support, _bounds(prepared, augment)

    def unconstrained(part: Rows) -> tuple[Rows, np.ndarray]:
        values, log_det = support.free(part.values)
        return _augmented(rng, part._replace(values=values), augment), log_det

    (train, train_log_det), (validation, log_det) = map(unconstrained, prepared.rows[:2])
    linear, angles = (
        support.columns_where(test, free=True)
        for test in (_has_linear_tails, lambda part: isinstance(part, Periodic))
    )
    bounded, angles = (np.pad(kind, (0, augment)) for kind in (~linear, angles))
    options, gaussian_loss = fit_maps(rng, train, validation, bounded, angles)
    length = 0 if condition is None else len(embedding.loc) if embedding else condition.layout.size
    if field is None:
        size = size or Size.of(train, length, densities)
        field = MLPField(
            len(angles), key=key, condition_dim=length, width=size.width, harmonics=size.harmonics
        )
    if angles.any() and isinstance(field, NetworkField):
        field = field.with_extra_inputs(jax.random.fold_in(key, 1), int(angles.sum()))

    def problem_of(maps: Maps) -> Problem:
        (rows, offsets), (held, held_offsets) = map(maps.standardise, (train, validation))
        base, tail = jax.tree.map(as_float, (maps.base, maps.transforms()))
        base = base or dist.Normal(np.zeros(len(angles), jnp.result_type(float)), 1.0).to_event(1)
        encoder = jax.tree.map(as_float, maps.columns.encoder)

        def to_data_units(flow: CNFDistribution) -> CNFDistribution:
            blocks = map_blocks(lambda block: block.with_fields(encoder=encoder), flow.transforms)
            return CNFDistribution(base, blocks + tail + bounds).with_fields(
                layout=layout,
                condition_layout=condition and condition.layout,
                embedding=flow.embedding,
            )

        block = CNFTransform(field).with_fields(
            region=_region(rows, maps, length if embedding else 0)
        )
        if embedding and condition:
            rows, held = (with_raw_condition(embedding, condition, part) for part in (rows, held))
        return Problem(
            require_weights(CNFDistribution(base, block).with_fields(embedding=embedding)),
            rows,
            held,
            _check_rows(rng, rows, most),
            float(rows.mean(train_log_det + offsets)),
            log_det + held_offsets,
            gaussian_loss + float(held.mean(log_det)),
            prepared.rows.everything.effective_size,
            to_data_units,
            lambda: problem_of(maps.refitted(unconstrained(prepared.rows.everything)[0])),
        ).padded()

    return [problem_of(maps) for maps in options]


def _has_linear_tails(part: constraints.Constraint) -> bool:
    return is_real(part) or isinstance(part, Box | constraints.zero_sum)


def _bounds(prepared: Prepared, augment: int) -> list[Transform]:
    parts, shapes = prepared.support.parts, prepared.support.shapes
    if all(map(is_real, parts)):
        return []
    if augment:
        parts, shapes = (*parts, constraints.real), (*shapes, (augment,))
    stand_ins = jnp.asarray(np.pad(prepared.stand_ins, ((0, 0), (0, augment))), float)
    return [DataBounds(parts, shapes, stand_ins)]


def _region(rows: Rows, maps: Maps, embedded: int) -> Region:
    """The box that holds the standardised rows and nearly all of the base.

    It is open along an embedding's outputs, which move in training.
    """
    inputs = rows.values if rows.condition is None else np.hstack([rows.values, rows.condition])
    low, high = np.minimum(inputs.min(0), -_LEAST_EXTENT), np.maximum(inputs.max(0), _LEAST_EXTENT)
    low, high = np.r_[low, np.full(embedded, -np.inf)], np.r_[high, np.full(embedded, np.inf)]
    angles: tuple[int, ...] = ()
    periods = np.zeros(0)
    if maps.base is not None:
        angles, periods = maps.base.circles.angles, maps.base.circles.periods
        index = list(angles)
        high[index] = np.maximum(high, -low)[index]
        low[index] = -high[index]
    return Region(as_float(low), as_float(high), as_float(periods), angles)


def given_problem(
    rng: np.random.Generator,
    table: Table,
    condition: Table | None,
    weights: np.ndarray | None,
    flow: CNFDistribution,
) -> Problem:
    """Train a user's flow as it is, on the data as it is."""
    table = table.arranged_as(flow.layout, "data")
    condition = condition and condition.arranged_as(flow.condition_layout, "condition")
    layout = flow.layout or Layout(table.layout.names, table.layout.shapes)
    if flow.event_shape != (table.layout.size + layout.augment,):
        raise ValueError(
            f"`flow` has event shape {flow.event_shape}, "
            f"but `data` has {table.layout.size} columns."
        )
    if flow.batch_shape and condition is None:
        raise ValueError(f"`flow` has batch shape {flow.batch_shape}. Pass a single flow.")
    support = support_of(flow.with_fields(coordinates="plain").support, layout)

    def inside(values: np.ndarray) -> np.ndarray:
        return np.asarray(flow.support(jnp.asarray(np.pad(values, ((0, 0), (0, layout.augment))))))

    if support is None:
        for row in np.flatnonzero(~inside(table.take(slice(None))))[:1]:
            raise ValueError(
                f"Row {row} of `data` is outside the support {flow.support!r} of `flow`."
            )
    most = num_check_points(flow, table.layout.size)
    declared, embedding = support or read_support(None, layout), flow.embedding
    rows = prepare(rng, table, condition, weights, declared, most, raw=bool(embedding)).rows
    # Smoothing a tie can carry a row out of a support that has no parts to go by.
    parts = rows[:2] if support else [p.take(np.flatnonzero(inside(p.values))) for p in rows[:2]]
    train, validation = (_augmented(rng, part, layout.augment) for part in parts)
    if embedding and condition:
        train, validation = (
            with_raw_condition(embedding, condition, p) for p in (train, validation)
        )
        flow = confined(flow, -np.inf, np.inf)
    condition_layout = flow.condition_layout or (condition.layout if condition else None)

    def to_data_units(trained: CNFDistribution) -> CNFDistribution:
        return trained.with_fields(layout=layout, condition_layout=condition_layout)

    blocks = map_blocks(lambda block: block.with_steps(block.steps), flow.transforms)
    flow = require_weights(flow.with_fields(transforms=blocks))
    size = rows.everything.effective_size
    checks, offsets = _check_rows(rng, train, most), np.zeros(len(validation.weights))
    return Problem(
        flow, train, validation, checks, 0.0, offsets, None, size, to_data_units
    ).padded()


def _check_rows(rng: np.random.Generator, rows: Rows, size: int) -> Rows:
    return rows.take(rng.choice(len(rows.weights), size, p=rows.weights / rows.weights.sum()))


def _augmented(rng: np.random.Generator, part: Rows, augment: int) -> Rows:
    noise = rng.standard_normal((len(part.values), augment))
    return part._replace(values=np.hstack([part.values, noise])) if augment else part


class Size(NamedTuple):
    """That of the default network."""

    width: int
    harmonics: int

    @classmethod
    def of(cls, train: Rows, condition_dim: int, densities: bool) -> "Size":
        """A larger one costs more in every solve, and memorises rows before it learns their shape.

        With many columns, rows alone show no detail that needs a field to change quickly.
        """
        dim, rows = train.values.shape[1], train.effective_size * _WORTH_OF_DENSITIES**densities
        most = max(2 * (dim + condition_dim) ** 0.5 * rows**0.25, _WIDTHS[0])
        is_smooth = dim > _FEW_COLUMNS and not densities
        return cls(max(width for width in _WIDTHS if width <= most), 1 if is_smooth else 3)
