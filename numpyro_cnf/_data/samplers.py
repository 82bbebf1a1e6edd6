"""Read the draws that samplers save: use their weights, and leave out their diagnostics."""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np

from numpyro_cnf._data.table import (
    Table,
    count_chains,
    read_table,
    read_variables,
    read_weights,
    require_same_order,
)


class _Convention(NamedTuple):
    """Patterns for whole column names. A table follows it if any name matches `signature`."""

    sampler: str
    signature: str
    diagnostics: str
    """Further columns to leave out, whose names could be variables in another table."""
    weights: str = ""


_INDEX_WEIGHTS = "weights (index level)"
_CONVENTIONS = (
    _Convention("CmdStan", r"[a-z_]+__|\.(chain|iteration|draw)", "chain|draw"),
    _Convention("Cobaya", r"minuslog(post|prior)(__.+)?", r"chi2(__.+)?|chain|.+\*", "weight"),
    _Convention(
        "anesthetic",
        rf"logL_birth|nlive|{re.escape(_INDEX_WEIGHTS)}",
        r"log[LP]|chi2(__.+)?|logprior(__.+)?|chain|insertion",
        rf"weights?|{re.escape(_INDEX_WEIGHTS)}",
    ),
    _Convention("bilby", "log_likelihood|log_prior", "iterations", "weights"),
    _Convention("GetDist", r"(minus|-)?log_?likes?|-log\(like\)", r"chain|.+\*", "weights?"),
)
_WEIGHT_NAMES = re.compile(r"weights?|multiplicity", re.IGNORECASE)
_LOG_WEIGHT_NAMES = re.compile(r"\.?(log|ln)_?(weights?|wt)", re.IGNORECASE)
_LIKELY_DIAGNOSTICS = re.compile(r"chain|like|chi2.*|(log|ln)_?(l|p|prob|post)", re.IGNORECASE)
# The rows of a table without names in which to look for GetDist's two leading columns.
_INSPECTED_ROWS = 5000


class Draws(NamedTuple):
    """The variables of a table, and the weight of each row."""

    table: Table
    weights: np.ndarray | None
    note: str | None
    """Which of a sampler's columns were used as weights or left out."""


def read_draws(data: Any, weights: Any = None, what: str = "data", *, raw: bool = False) -> Draws:
    """Read `data` and the user's `weights`. `what` and `raw` are those of `read_table`."""
    require_same_order(data, weights, "weights")
    variables, saved_weights, note = split_sampler_columns(data, what, weights)
    table = read_table(data if variables is None else variables, what, raw=raw)
    table = dataclasses.replace(table, chains=count_chains(data))
    if table.layout.names in (None, tuple(map(str, range(table.layout.size)))):
        _require_no_leading_weights(table, what)
    given, saved = (w if w is None else read_weights(w, table) for w in (weights, saved_weights))
    if given is not None and saved is not None and not np.allclose(given, saved, 1e-4, 1e-12):
        raise ValueError(
            f"`weights` differs from the weights that the sampler saved in `{what}`. Leave out "
            f"`weights`, or pass their product and only the variables' columns of `{what}`."
        )
    return Draws(table, saved if given is None else given, note)


def split_sampler_columns(
    data: Any, what: str, weights: Any = None
) -> tuple[dict[str, Any] | None, Any, str | None]:
    """Return the named variables of `data`, the weights saved with them, and a note on both."""
    if (columns := _read_columns(data, what)) is None:
        return None, None, None
    conventions = [c for c in _CONVENTIONS if _find_names(c.signature, columns)]
    weight_names = [
        name
        for name in _find_names("|".join(c.weights for c in conventions), columns)
        if np.ndim(columns[name]) == 1
    ]
    weight_names = weight_names or [
        name
        for name in _find_names(_WEIGHT_NAMES, columns)
        if np.array_equal(columns[name], weights)
    ]
    ignored = _find_names("|".join(f"{c.signature}|{c.diagnostics}" for c in conventions), columns)
    ignored = [name for name in ignored if name not in weight_names]
    variables = {name: v for name, v in columns.items() if name not in ignored + weight_names}
    if not variables:  # The user has chosen these very columns.
        return columns, None, None
    _require_no_warmup(columns, what)
    _require_no_ambiguous_weights(variables, what)
    notes = [f"Weights are from {weight_names[0]!r}."] if weight_names else []
    if ignored:
        notes.append(f"Left out, as {conventions[0].sampler}'s own columns: {', '.join(ignored)}.")
    return variables, columns[weight_names[0]] if weight_names else None, " ".join(notes) or None


def _find_names(pattern: str | re.Pattern[str], columns: dict[str, Any]) -> list[str]:
    """Return the names that match `pattern`, apart from spaces that padded the header."""
    return [name for name in columns if name.strip() and re.fullmatch(pattern, name.strip())]


def _read_columns(data: Any, what: str) -> dict[str, Any] | None:
    """Return everything that `data` has for each row, under the names of its sampler's files."""
    if hasattr(data, "getParamNames"):  # GetDist's `MCSamples`.
        names = [each.name + "*" * each.isDerived for each in data.getParamNames().names]
        columns = {"weight": data.weights, "loglike": data.loglikes}
        return columns | dict(zip(names, data.samples.T, strict=True))
    if hasattr(data, "search_parameter_keys"):  # bilby's `Result`.
        data = data.posterior[data.search_parameter_keys]
    named = read_variables(data, what)
    if named is not None and "weights" in getattr(getattr(data, "index", None), "names", ()):
        named[_INDEX_WEIGHTS] = np.asarray(data.index.get_level_values("weights"))
    return named


def _resembles_weights(column: Any) -> bool:
    """Return whether `column` holds multiplicities, or numbers with a sum or a maximum of one."""
    values = np.asarray(column)
    if values.ndim != 1 or values.dtype.kind not in "fiu" or not values.size or values.min() < 0:
        return False
    are_counts = (values == values.round()).all() and np.mean(values == 1) > 0.1
    return bool(are_counts or abs(values.sum() - 1) < 0.01 or values.max() == 1)


def _require_no_ambiguous_weights(variables: dict[str, Any], what: str) -> None:
    suspects = [
        name
        for name in _find_names(_LOG_WEIGHT_NAMES, variables)
        if "." in name or _resembles_log_weights(variables[name])
    ]
    suspects += [
        n for n in _find_names(_WEIGHT_NAMES, variables) if _resembles_weights(variables[n])
    ]
    if suspects:
        names = suspects + _find_names(_LIKELY_DIAGNOSTICS, variables)
        raise ValueError(
            f"The columns {names} of `{what}` look like a sampler's weights and diagnostics, and "
            f"not like variables. Drop them, and pass {suspects[0]!r} as `weights`, after "
            "`np.exp` if it is a logarithm. If they are variables, rename them."
        )


def _resembles_log_weights(column: Any) -> bool:
    """Return whether `column` spans more than the logarithm of any measured weight would."""
    values = np.asarray(column)
    return (
        values.ndim == 1 and values.dtype.kind == "f" and bool(values.size and np.ptp(values) > 25)
    )


def _require_no_warmup(columns: dict[str, Any], what: str) -> None:
    """Stan's step size is constant after warm-up, or with jitter differs in every row."""
    step_sizes = np.ravel([columns[name] for name in _find_names("stepsize__", columns)])
    if 16 + 0.02 * len(step_sizes) < len(np.unique(step_sizes)) < 0.9 * len(step_sizes):
        raise ValueError(
            f"'stepsize__' keeps changing in part of `{what}`, so those rows are Stan's warm-up. "
            "Drop them, or sample with `save_warmup=0`."
        )


def _require_no_leading_weights(table: Table, what: str) -> None:
    """GetDist's files have no header, and start with a weight and a negative log posterior."""
    if table.layout.size < 3 or len(table) < 10 * table.layout.size:
        return
    if not _resembles_weights(table.blocks[0][:, 0]):
        return
    rows = table.take(slice(None, None, -(-len(table) // _INSPECTED_ROWS)))
    centered = rows[:, 2:] - rows[:, 2:].mean(0)
    distances = np.sum(np.linalg.qr(centered).Q ** 2, 1)
    ranks = np.argsort(np.argsort([rows[:, 1], distances]))
    if np.corrcoef(*ranks).min() > 0.5:
        raise ValueError(
            f"Columns 0 and 1 of `{what}` look like a weight and a negative log posterior, as in "
            "GetDist's files. Pass the other columns, with column 0 as `weights`, or pass the "
            "`MCSamples` object. If both are variables, give the columns names."
        )
