"""Read, from a traced log density, every use of a learned prior, however deeply it is nested.

While a model is traced for this, each use leaves a marker in the jaxpr, so uses inside the model's
own `jit`, `vmap`, `scan` and `cond` are found too.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from numpyro_cnf._model.jaxprs import (
    CALLS,
    CUSTOM_DERIVATIVES,
    Interpreter,
    get_shape,
    iterate_nested,
    split_scan_operands,
)
from numpyro_cnf._priors.reach import Places, coverage_of, places

_USE_PREFIX, _SEED_MARKER = "numpyro_cnf.use:", "numpyro_cnf.seed"
_KEY_IMPLEMENTATION = "threefry2x32"


class Use(NamedTuple):
    """One place where a model uses a fitted flow."""

    names: list[str] | None
    dim: int
    is_scored: bool
    shape: tuple[int, ...]
    """The lengths of the enclosing scans, then the axes of any `vmap` and of the flow's batch."""


def mark_use(flow: Any, value: Array, log_prob: Array | None) -> Array | None:
    """Return `log_prob`, after a marker that holds it and the `Places` of `value`."""
    if (coverage := coverage_of(flow)) is None:
        return log_prob
    seed = checkpoint_name(jnp.zeros(2, np.uint32), _SEED_MARKER)
    key = jax.random.wrap_key_data(seed, impl=_KEY_IMPLEMENTATION)
    found = places(key, *jax.lax.stop_gradient((flow, value)))
    columns = jnp.broadcast_arrays(0.0 if log_prob is None else log_prob, *found)
    description = json.dumps([coverage.names, coverage.scale.shape[-1], log_prob is not None])
    # Under `vmap`, a stack moves the mapped axis to the front, so the columns stay last.
    marked = checkpoint_name(jnp.stack(columns, -1), _USE_PREFIX + description)
    return None if log_prob is None else marked[..., 0]


def _get_marker(equation: JaxprEqn) -> str:
    return equation.params["name"] if equation.primitive.name == "name" else ""


def _is_use(equation: JaxprEqn) -> bool:
    return _get_marker(equation).startswith(_USE_PREFIX)


def count_markers(jaxpr: Jaxpr) -> int:
    """Return the number of uses, with those that `find_uses` cannot read."""
    return sum(_is_use(nested) for equation in jaxpr.eqns for nested in iterate_nested(equation))


def find_uses(jaxpr: Jaxpr) -> list[Use]:
    """Return the uses that `UseReader` reads, in its order. A `while` has no fixed number."""
    uses = []
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if _is_use(equation):
            description = json.loads(_get_marker(equation).removeprefix(_USE_PREFIX))
            uses.append(Use._make([*description, get_shape(equation.outvars[0])[:-1]]))
        elif name in (*CALLS, *CUSTOM_DERIVATIVES, "cond", "scan"):
            length = (equation.params["length"],) if name == "scan" else ()
            nested = itertools.chain(*map(find_uses, jaxprs_in_params(equation.params)))
            uses += [use._replace(shape=length + use.shape) for use in nested]
    return uses


class UseReader(Interpreter):
    """Adds one of `offsets` to the log density of each use, and collects its columns.

    The derivative in an offset is the weight of that use in the model's density.
    """

    def __init__(self, offsets: Sequence[Array], seed: Array):
        self.offsets, self.seed = iter(offsets), seed
        self.records: list[Array] = []
        """The `Places` of each use, on a last axis. They are NaN in a branch that was not taken."""

    def get_places(self) -> list[Places]:
        """Return the records by field."""
        return [Places(*jnp.unstack(record, axis=-1)) for record in self.records]

    def should_enter(self, equation: JaxprEqn) -> bool:
        return any(map(find_uses, jaxprs_in_params(equation.params)))

    def apply_primitive(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if _get_marker(equation) == _SEED_MARKER:
            key = jax.random.wrap_key_data(self.seed, impl=_KEY_IMPLEMENTATION)
            return [jax.random.key_data(jax.random.fold_in(key, len(self.records)))]
        if not _is_use(equation):
            return super().apply_primitive(equation, operands)
        self.records.append(operands[0][..., 1:])
        return [operands[0].at[..., 0].add(next(self.offsets))]

    def apply_while(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        return super().apply_primitive(equation, operands)

    def _take_offsets(self, body: Jaxpr) -> list[Array]:
        return [next(self.offsets) for _ in find_uses(body)]

    def apply_scan(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        body, (constants, initial, scanned) = (
            equation.params["jaxpr"],
            split_scan_operands(equation, operands),
        )

        def run_step(carry: list[Any], slices: tuple[list, list]) -> tuple[list, tuple[list, list]]:
            reader = UseReader(slices[1], self.seed)
            outputs = reader.evaluate(body, constants + carry + slices[0])
            return outputs[: len(carry)], (outputs[len(carry) :], reader.records)

        slices: tuple[list, list] = scanned, self._take_offsets(body)
        results: Any = jax.lax.scan(run_step, initial, slices, reverse=equation.params["reverse"])
        final, (stacked, records) = results
        self.records += records
        return final + stacked

    def apply_cond(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        branches = equation.params["branches"]
        offsets = list(map(self._take_offsets, branches))

        def run_branch(index: int) -> tuple[list[Any], list[list[Array]]]:
            reader = UseReader(offsets[index], self.seed)
            outputs = reader.evaluate(branches[index], operands[1:])
            size = len(Places._fields)
            records = [[jnp.full((*a.shape, size), jnp.nan) for a in own] for own in offsets]
            records[index] = [record.astype(float) for record in reader.records]
            return outputs, records

        functions = [lambda index=index: run_branch(index) for index in range(len(branches))]
        outputs, records = jax.lax.switch(operands[0], functions)
        self.records += itertools.chain(*records)
        return outputs
