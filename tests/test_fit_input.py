"""What `fit` takes in, and what it refuses before it compiles any training."""

import io
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import KEY, curved_flow
from numpyro.distributions import constraints

import numpyro_cnf as cnf
from numpyro_cnf._data import rows
from numpyro_cnf._data.table import read_table
from numpyro_cnf._priors.stages import Trainer

X = np.random.default_rng(0).uniform(1, 9, (60, 3)).round(3)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


def changed(row, column, value):
    x = X.copy()
    x[row, column] = value
    return x


def reread(frame=FRAME, write=None, **read):
    return pd.read_csv(io.StringIO(frame.to_csv(**{"index": False, **(write or {})})), **read)


@pytest.mark.parametrize(
    "data",
    [
        X.tolist(),
        np.asfortranarray(X),
        FRAME,
        FRAME.astype("Float64"),
        FRAME.astype(object),
        FRAME.to_records(index=False),
        reread(pd.DataFrame(X)),
        reread(write={"sep": ";", "decimal": ","}, sep=";", decimal=","),
        {"a": X[:, 0], "rest": X[:, 1:]},
    ],
)
def test_every_form_reads_as_the_same_numbers(data):
    assert np.array_equal(read_table(data).take(slice(None)), X)


def test_nullable_integers_and_arviz_posteriors():
    counts = pd.DataFrame({"n": pd.array([1, 2, 3], "Int64")})
    assert read_table(counts).take(slice(None)).tolist() == [[1], [2], [3]]
    arviz = pytest.importorskip("arviz")
    draws = {"a": X[:, 0].reshape(2, 30), "rest": X[:, 1:].reshape(2, 30, 2)}
    table = read_table(arviz.from_dict({"posterior": draws}))
    assert table.layout.labels() == ["a", "rest[0]", "rest[1]"]
    assert np.array_equal(table.take(slice(None)), X)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.zeros((0, 2)), {}, "empty"),
        ({}, {}, "empty"),
        (X[:1], {}, "1 rows"),
        (X.T, {}, "transposed"),
        (np.ones((3, 5000)), {}, "limit"),
        (X.reshape(2, 30, 3), {}, "one row per draw"),
        ([[1, 2], [3]], {}, "different lengths"),
        ({"a": X[:, 0], "b": X[1:, 1]}, {}, "same number of draws"),
        ("table.csv", {}, "read it first"),
        (changed(7, 1, np.nan), {}, "NaN.* row 7 of column 1"),
        (changed(8, 2, -np.inf), {}, "infinite value in row 8 of column 2"),
        (np.ma.masked_greater(X, 8.9), {}, "missing"),
        (FRAME.assign(n=pd.array([1, None] * 30, "Int64")), {}, "missing.* row 1 of column 'n'"),
        (FRAME.assign(kind="x"), {}, "'kind'.* 'x' in row 0"),
        (FRAME.assign(day=pd.date_range("2020", periods=60)), {}, "'day'.* dates"),
        (FRAME.assign(day=pd.date_range("2020", periods=60, tz="UTC")), {}, "'day'"),
        (X + 1j, {}, "complex"),
        (FRAME.assign(k=2.0), {}, "'k' is constant"),
        (FRAME.assign(total=FRAME.a + FRAME.c), {}, "'a' and column 'c' and column 'total'"),
        (X / X.sum(1, keepdims=True), {}, "simplex"),
        (FRAME.set_axis(["a", "a", "c"], axis=1), {}, "two columns named 'a'"),
        (np.repeat(X[:4], 20, 0), {}, "worth only"),
        (reread(write={"sep": ";"}), {}, "`sep`"),
        (reread(write={"sep": " "}), {}, "`sep`"),
        (reread(write={"sep": ";", "decimal": ","}), {}, "`sep`"),
        (reread(write={"sep": ";", "decimal": ","}, sep=";"), {}, "`decimal`"),
        (reread(FRAME[["a"]], write={"sep": ";", "decimal": ","}), {}, "`decimal`"),
        (reread(write={"header": False}), {}, "header=None"),
        (reread(header=None), {}, "`header`"),
        (reread(write={"index": True}), {}, "index_col"),
        (FRAME, {"support": {"b": constraints.interval(2, 10)}}, "of column 'b' .* outside"),
        (changed(5, 0, -0.01), {"support": constraints.positive}, "Row 5 of column 0 .* outside"),
        (50 * FRAME, {"support": {"b": constraints.circular}}, "of column 'b' .* degrees"),
        (X, {"support": constraints.simplex}, "Row 0 .* outside"),
        (X, {"support": constraints.zero_sum(1)}, "Row 0 .* outside"),
        (X, {"support": constraints.sphere}, "Row 0 .* outside"),
        (X, {"support": constraints.ordered_vector}, "Row 0 .* outside"),
        (X, {"support": constraints.corr_matrix}, "dicts by name"),
        (FRAME, {"support": {"d": constraints.positive}}, "'d', which is not in the data"),
        (FRAME, {"support": {"a": constraints.simplex}}, "cannot constrain"),
        (X, {"support": (0, 10)}, "NumPyro constraint"),
        (X, {"support": constraints.interval(0, np.nan)}, "NaN"),
        (X, {"weights": -X[:, 0]}, "log weights"),
        (X, {"weights": np.zeros(60)}, "all zero"),
        (X, {"weights": np.ones(59)}, r"\(60,\)"),
        (X, {"weights": 10.0 ** -np.arange(60)}, "worth only"),
        (X, {"condition": X[1:]}, "59 rows"),
        (FRAME[::-1], {"weights": FRAME.a}, "another order"),
        (FRAME[["a"]].sort_values("a"), {"condition": FRAME[["b"]]}, "another order"),
        (X, {"condition": X[:, 0]}, "the condition"),
        (X, {"method": "mle"}, "'likelihood'"),
        (X, {"method": "flow_matching", "divergence": "hutchinson"}, "needs `method"),
        (X, {"flow": curved_flow(2)}, "3 columns"),
        (X, {"flow": curved_flow(3), "augment": 1}, "Leave out"),
        (X, {"field": lambda t, x, c: x}, "no weights"),
        (X, {"optimizer": "adam"}, "optax"),
        (X, {"mesh": 2}, "Mesh"),
    ],
)
def test_refusals_name_the_cause(data, options, message, monkeypatch):
    monkeypatch.setattr(Trainer, "run", lambda *_: pytest.fail("the input was accepted"))
    with pytest.raises((ValueError, TypeError), match=message):
        cnf.fit(KEY, data, **options)


def test_float32_refuses_a_column_that_it_cannot_resolve():
    with jax.enable_x64(False), pytest.raises(ValueError, match="'b'.*enable_x64"):
        cnf.fit(KEY, FRAME.assign(b=1e4 + 1e-4 * FRAME.b))


def test_millions_of_rows_are_not_copied():
    data = np.random.default_rng(0).random((4_000_000, 8), np.float32)
    tracemalloc.start()
    chosen, _ = rows.gather(np.random.default_rng(0), read_table(data), None, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(chosen.values) == rows.MAX_ROWS and peak < 0.6 * data.nbytes
