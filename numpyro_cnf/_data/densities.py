"""Read the log densities and the gradients that come with a table's rows."""

from typing import Any, NamedTuple

import numpy as np

from numpyro_cnf._data.table import Table, read_column, read_table, require_same_order


class Densities(NamedTuple):
    """What is known of the density at each row of a table, in the table's own units."""

    table: Table
    condition: Table | None
    values: np.ndarray | None
    scores: Table | None


def read_densities(
    data: Any, table: Table, condition: Table | None, log_density: Any, score: Any
) -> Densities | None:
    """Read `fit`'s arguments of these names. `table` is `data`, as it was read."""
    if log_density is None and score is None:
        return None
    require_same_order(data, log_density, "log_density")
    require_same_order(data, score, "score")
    values = None if log_density is None else read_column(log_density, table, "log_density")
    return Densities(table, condition, values, None if score is None else _scores(score, table))


def _scores(score: Any, table: Table) -> Table:
    scores = read_table(score, "score")
    have, need = scores.layout.described(), table.layout.described()
    matches = have == need if scores.layout.names else have == table.layout.size
    if not matches or len(scores) != len(table):
        raise ValueError(
            f"`score` must have the form of `data`, with {len(table):,} rows of {need}, but has "
            f"{len(scores):,} rows of {have}. Give the gradient of the log density in each entry."
        )
    if scores.layout.names:
        return scores.arranged_as(table.layout, "score")
    edges = np.cumsum([block.shape[1] for block in table.blocks[:-1]], dtype=int)
    return Table(tuple(np.split(scores.blocks[0], edges, 1)), table.layout)
