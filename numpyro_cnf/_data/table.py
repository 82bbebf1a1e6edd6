"""Read arrays, DataFrames, dicts of draws and ArviZ posteriors as one table of numbers."""

import dataclasses
import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from numpyro_cnf._distributions.layout import Layout, name_columns

MAX_COLUMNS = 4096
MAX_RAW_CELLS = 2**30

# A number as pandas shows it in a header, where a repeat gets a suffix: "0.27.1".
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?(\.\d+)?\s*")
_REREAD = "Check the `sep`, `decimal` and `header` that the file was read with."


@dataclasses.dataclass(frozen=True)
class Table:
    """Finite numbers in rows. The blocks are views of the user's arrays where possible."""

    blocks: tuple[np.ndarray, ...]
    layout: Layout
    chains: int = 1
    """The number of equally long chains that lie end to end, if the data said so."""

    def __len__(self) -> int:
        return len(self.blocks[0])

    def take(self, rows: np.ndarray | slice, dtype: Any = np.float64) -> np.ndarray:
        """The chosen rows as one matrix."""
        return np.concatenate([block[rows] for block in self.blocks], 1, dtype=dtype)

    def fingerprints(self) -> "Table":
        """One number for each row, which tells unequal rows apart."""
        sums = [
            sum(zlib.crc32(np.ascontiguousarray(row)) for row in rows)
            for rows in zip(*self.blocks, strict=True)
        ]
        return Table((np.array(sums, float)[:, None],), Layout(None, ((1,),)))

    def labels(self) -> list[str]:
        """What error messages call each column."""
        if self.layout.names is None:
            return [f"column {i}" for i in range(self.layout.size)]
        return [f"column {label!r}" for label in self.layout.labels()]

    def arranged_as(self, layout: Layout | None, what: str) -> "Table":
        """The table with its variables in the order of `layout`, if both have names."""
        if layout is None or layout.names is None or self.layout.names is None:
            return self
        have, need = self.layout.described(), layout.described()
        if have != need:
            raise ValueError(f"The flow has the variables {need}, but `{what}` has {have}.")
        blocks = tuple(self.blocks[self.layout.names.index(name)] for name in layout.names)
        return Table(blocks, dataclasses.replace(layout, augment=0), self.chains)


def read_table(data: Any, what: str = "data", *, raw: bool = False) -> Table:
    """Read `data`, with draws on the first axis. `what` names the argument in errors.

    The rows of `raw` data, which an embedding takes, may have any shape and size.
    """
    variables = read_variables(data, what)
    if variables is None:
        array = _numbers(data, f"`{what}`")
        if array.ndim == 0 or (array.ndim > 2 and not raw):
            hint = " To condition on raw data, give an `embedding`." * (what == "condition")
            raise ValueError(
                f"`{what}` must have shape (rows, columns), but has {array.shape}. Reshape it to "
                "one row per draw, or pass a dict of arrays to keep each variable's shape." + hint
            )
        arrays, names = [array[:, None] if array.ndim == 1 else array], None
    else:
        names = tuple(variables)
        arrays = [_numbers(value, f"{name!r} in `{what}`") for name, value in variables.items()]
        lengths = {name: array.shape[:1] for name, array in zip(names, arrays, strict=True)}
        if len(set(lengths.values())) > 1 or () in lengths.values():
            raise ValueError(
                f"Each variable in `{what}` needs the same number of draws on its first axis, "
                f"but the lengths are {lengths}."
            )
    layout = Layout(names, tuple(array.shape[1:] for array in arrays))
    if not layout.size or not len(arrays[0]):
        raise ValueError(f"`{what}` is empty. Pass one row for each draw.")
    if raw and layout.size * len(arrays[0]) > MAX_RAW_CELLS:
        raise ValueError(
            f"`{what}` has {len(arrays[0]):,} rows of {layout.size:,} numbers, past the limit of "
            f"{MAX_RAW_CELLS:,} in all. Use fewer rows, or compress each first."
        )
    if layout.size > MAX_COLUMNS and not raw:
        raise ValueError(
            f"`{what}` has {layout.size:,} columns and {len(arrays[0]):,} rows, past the limit of "
            f"{MAX_COLUMNS:,} columns. If it is transposed, or grouped by chain, put one draw in "
            "each row."
        )
    blocks = tuple(a.reshape(len(a), math.prod(a.shape[1:])) for a in arrays)
    table = Table(blocks, layout, count_chains(data))
    _require_finite(table, what)
    return table


def read_variables(data: Any, what: str) -> dict[str, Any] | None:
    """Return the variables of `data` by name, with draws on the first axis, if it has names."""
    if hasattr(data, "get_samples"):
        raise TypeError(f"`{what}` is an MCMC object. Pass its `.get_samples()`.")
    if hasattr(data, "columns"):
        _require_well_read(data, what)
        items = _read_frame_columns(data)
    elif hasattr(data, "posterior") or hasattr(data, "data_vars"):
        items = _posterior_items(getattr(data, "posterior", data), what)
    elif {"draw", "sample"} & set(getattr(data, "dims", ())):  # One of xarray's arrays.
        items = _posterior_items(data.to_dataset(name=data.name or "x"), what)
    elif isinstance(data, Mapping):
        items = list(data.items())
    elif getattr(getattr(data, "dtype", None), "names", None):
        items = [(name, data[name]) for name in data.dtype.names]
    elif hasattr(data, "iloc") and data.name is not None:
        items = [(data.name, data)]
    else:
        return None
    variables = {str(name): value for name, value in items}
    if len(variables) < len(items):
        names = [str(name) for name, _ in items]
        repeated = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"`{what}` has two columns named {repeated!r}. Rename or drop one.")
    return variables


def _read_frame_columns(frame: Any) -> list[tuple[Any, Any]]:
    names, columns = name_columns(frame.columns), [frame[name] for name in frame.columns]
    # Cobaya's header starts with "# ", which pandas takes for the name of the first column.
    if names[:1] == ["#"] and np.isnan(np.asarray(columns[-1], float)).all():
        names, columns = names[1:], columns[:-1]
    return list(zip(names, columns, strict=True))


def count_chains(data: Any) -> int:
    """Return the number of chains that `data` declares."""
    posterior: Any = None if hasattr(data, "columns") else getattr(data, "posterior", data)
    return posterior.sizes.get("chain", 1) if hasattr(posterior, "sizes") else 1


def _posterior_items(posterior: Any, what: str) -> list[tuple[Any, np.ndarray]]:
    draw_dims = [dim for dim in ("chain", "draw", "sample") if dim in posterior.dims]
    if not draw_dims:
        raise ValueError(
            f"`{what}` has no `chain` and `draw` dimensions. Pass an ArviZ object with a "
            "posterior group, or a dict of arrays."
        )
    items = []
    for name, variable in posterior.data_vars.items():
        values = variable.transpose(*draw_dims, ...).values
        items.append((name, values.reshape(-1, *values.shape[len(draw_dims) :])))
    return items


def _require_well_read(frame: Any, what: str) -> None:
    """Refuse the frames that a wrong separator, decimal mark or header leaves all numeric."""
    names = [name for name in frame.columns if isinstance(name, str)]
    for name in names:
        if name.startswith("Unnamed: "):
            raise ValueError(
                f"Column {name!r} of `{what}` had no header, so it may be a saved index or an "
                f"empty column. Drop or rename it, or read with `index_col=0`. {_REREAD}"
            )
        if len(frame.columns) == 1 and re.search(r"[;\t|]", name) or name.count(";") > 1:
            raise ValueError(f"Column {name!r} of `{what}` looks like several names. {_REREAD}")
    counters = [[str(i + start) for i in range(len(names))] for start in (0, 1)]
    if names and all(_NUMBER.fullmatch(name) for name in names) and names not in counters:
        raise ValueError(
            f"The column names of `{what}` are numbers, such as {names[0]!r}, so its first row was "
            "probably read as a header. Read it with `header=None`, or, if these are the names, "
            "use `.add_prefix('x')`."
        )
    # When rows have more fields than the header, pandas turns the first ones into the index.
    index = getattr(frame, "index", None)
    if index is not None and not any(index.names) and len(frame):
        split_decimals = not index.is_unique and all(dtype.kind == "i" for dtype in frame.dtypes)
        if index.nlevels > 1 or index.dtype.kind == "f" or split_decimals:
            raise ValueError(
                f"The index of `{what}` looks like data, as happens when rows have more fields "
                f"than the header. {_REREAD} If the index is right, use `.reset_index(drop=True)`."
            )


def _numbers(value: Any, subject: str) -> np.ndarray:
    if isinstance(value, str | bytes) or hasattr(value, "__fspath__"):
        raise TypeError(f"{subject} is text. To fit a file, read it first, as with pandas.")
    if np.ma.isMaskedArray(value):
        value = np.ma.filled(value.astype(float), np.nan)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{subject} has rows of different lengths. Make them equal.") from error
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.kind in "mMc":
        raise TypeError(
            f"{subject} holds {'complex numbers' if array.dtype.kind == 'c' else 'dates or times'}"
            f" ({array.dtype}). Convert it to real numbers, or drop it."
        )
    if hasattr(value, "isna"):  # pandas' own missing value has no float.
        array = np.where(np.asarray(value.isna()), np.nan, array)
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        index, cell = next(c for c in np.ndenumerate(array.astype(object)) if not _is_number(c[1]))
        place = "".join(
            f" in {axis} {i}" for axis, i in zip(("row", "column"), index, strict=False)
        )
        raise TypeError(
            f"{subject} holds {cell!r:.60}{place}, which is not a number. Drop that column or "
            f"convert it. {_REREAD}"
        ) from error


def _is_number(cell: Any) -> bool:
    try:
        float(np.nan if cell is None else cell)
    except (TypeError, ValueError):
        return False
    return True


def _require_finite(table: Table, what: str) -> None:
    start = 0
    for block in table.blocks:
        # The extremes reveal any NaN or infinity without a copy of the data.
        for index in np.flatnonzero(~np.isfinite(block.min(0)) | ~np.isfinite(block.max(0)))[:1]:
            column, label = block[:, index], table.labels()[start + index]
            rows = np.flatnonzero(~np.isfinite(column))
            kind = "a missing value (NaN)" if np.isnan(column[rows[0]]) else "an infinite value"
            raise ValueError(
                f"`{what}` has {kind} in row {rows[0]} of {label}, where {len(rows):,} of "
                f"{len(column):,} rows are not finite. Drop or fill those rows first."
            )
        start += block.shape[1]


def require_same_order(data: Any, other: Any, what: str) -> None:
    """Rows pair up by position, so refuse two pandas indexes that pair them otherwise."""
    if not (hasattr(data, "iloc") and hasattr(other, "iloc")) or data.index.equals(other.index):
        return
    if len(data) == len(other) and data.index.isin(other.index).all():
        raise ValueError(
            f"`{what}` has the index of `data` in another order. Pass `{what}.loc[data.index]` to "
            f"pair rows by label, or `{what}.set_axis(data.index)` to pair them by position."
        )


def read_column(column: Any, table: Table, what: str) -> np.ndarray:
    """One number per row of `table`. They may be laid out by chain and draw, if its rows were."""
    rows = len(table)
    if table.chains > 1 and np.shape(column) == (table.chains, rows // table.chains):
        if set(getattr(column, "dims", ())) == {"chain", "draw"}:
            column = column.transpose("chain", "draw")
        column = np.ravel(column)
    if np.shape(column) not in ((rows,), (rows, 1)):
        raise ValueError(f"`{what}` must have shape {(rows,)}, but has {np.shape(column)}.")
    return read_table(column, what).take(slice(None))[:, 0]


def read_weights(weights: Any, table: Table) -> np.ndarray:
    """One non-negative weight per row of `table`, scaled so that the largest is 1."""
    values = read_column(weights, table, "weights")
    if values.min() < 0:
        raise ValueError(
            f"`weights` is negative in row {values.argmin()}. If these are log weights, pass "
            "`np.exp(log_weights - log_weights.max())`."
        )
    if not values.any():
        raise ValueError(
            "`weights` are all zero. If they underflowed, subtract the largest log weight before "
            "taking the exponential."
        )
    return values / values.max()
