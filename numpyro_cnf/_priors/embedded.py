"""Set up a user's embedding for a fit, and confine the field to the vectors that it gives."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from numpyro_cnf._data.rows import Rows
from numpyro_cnf._data.table import Table
from numpyro_cnf._distributions.base import as_float
from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.embedding import Embedding
from numpyro_cnf._distributions.split import SplitField
from numpyro_cnf._distributions.transform import CNFTransform, map_blocks
from numpyro_cnf._ode.region import Region

_MOST_OUTPUTS = 4096
# The rows on which the first outputs are checked and standardised.
_FIRST_ROWS = 2000


def embedding_for(network: Callable, condition: Table | None) -> Embedding:
    """Check that `network` turns a row of `condition` into a vector."""
    if condition is None:
        raise ValueError("`embedding` needs the data that it embeds. Pass them as `condition`.")
    if not callable(network) or isinstance(network, type):
        raise TypeError(
            "`embedding` must be an instance of an Equinox module, which takes one row of "
            f"`condition`, but got {network!r:.80}."
        )
    integers = tuple(block.dtype.kind in "iu" for block in condition.blocks)
    split = SplitField(eqx.nn.inference_mode(network))
    plain = Embedding(split, 0.0, 1.0, condition.layout, integers)
    rows = rows_of(plain, condition, np.arange(min(len(condition), _FIRST_ROWS)))
    argument = plain.argument(as_float(rows[0]))
    try:
        output = jax.eval_shape(lambda row: plain.network(row), argument)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise ValueError(
            f"`embedding` fails on one row of `condition`, of shape "
            f"{jax.tree.map(np.shape, argument)}: {error}. It must take one row, not a batch."
        ) from error
    shape: Any = getattr(output, "shape", ())
    if len(shape) != 1 or not 0 < shape[0] <= _MOST_OUTPUTS:
        raise ValueError(
            f"`embedding` must give a vector of 1 to {_MOST_OUTPUTS:,} numbers for one row of "
            f"`condition`, but gives the shape {jax.tree.map(np.shape, output)}. Pool its output."
        )
    vectors = np.asarray(plain(rows), float)
    for row in np.flatnonzero(~np.isfinite(vectors).all(1))[:1]:
        raise ValueError(f"`embedding` is not finite on row {row} of `condition`. Correct either.")
    low, middle, high = np.quantile(vectors, [0.02, 0.5, 0.98], 0)
    scale = np.where(high > low, (high - low) / 4, 1)
    if plain.split.weights:  # Each update would move a magnified output by many units.
        scale = np.maximum(scale, 1)
    return eqx.tree_at(lambda e: (e.loc, e.scale), plain, (as_float(middle), as_float(scale)))


def rows_of(embedding: Embedding, condition: Table, index: np.ndarray) -> np.ndarray:
    """The chosen rows of `condition`, as the embedding takes them."""
    rows = condition.take(index, jax.dtypes.canonicalize_dtype(float))
    if rows.shape[1] != embedding.layout.size:
        raise ValueError(
            f"The flow's embedding takes rows of shape {embedding.row_shape}, but those of "
            f"`condition` have {rows.shape[1]:,} numbers. Pass data of the same shape."
        )
    return rows.reshape(-1, *embedding.row_shape)


def with_raw_condition(embedding: Embedding, condition: Table, rows: Rows) -> Rows:
    """`rows`, with their own rows of `condition`."""
    return rows._replace(condition=rows_of(embedding, condition, rows.source))


def confined(flow: CNFDistribution, low: Any, high: Any) -> CNFDistribution:
    """An embedded flow whose field acts for the vectors between `low` and `high`."""
    assert flow.embedding
    count = len(flow.embedding.loc)

    def change(block: CNFTransform) -> CNFTransform:
        if not isinstance(region := block.region, Region):
            return block
        ends = region.low.at[-count:].set(low), region.high.at[-count:].set(high)
        return block.with_fields(region=Region(*ends, region.periods, region.angles))

    return flow.with_fields(transforms=map_blocks(change, flow.transforms))
