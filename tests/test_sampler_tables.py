"""Tables as samplers save them: weights, diagnostic columns and rounded digits."""

import io
from types import SimpleNamespace

import arviz as az
import numpy as np
import pandas as pd
import pytest
from helpers import KEY, maps_alone, prepared
from numpy.testing import assert_allclose

import numpyro_cnf as cnf
from numpyro_cnf._data.samplers import read_draws

ROW_COUNT = 400
_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROW_COUNT, 2))
WEIGHTS = _rng.geometric(0.4, ROW_COUNT).astype(float)
ENERGY = (X**2).sum(1) / 2
VARIABLES = {"a": X[:, 0], "b": X[:, 1]}


def create_frame(**columns):
    return pd.DataFrame(VARIABLES | columns)


def read_cobaya_file():
    columns = {"weight": WEIGHTS, "minuslogpost": ENERGY, **VARIABLES, "minuslogprior": 1.0}
    columns |= {"minuslogprior__0": 1.0, "chi2": 2 * ENERGY, "chi2__planck.TT": 2 * ENERGY}
    text = "#    " + pd.DataFrame(columns).to_csv(sep=" ", index=False)
    return pd.read_csv(io.StringIO(text), sep=r"\s+")


def create_anesthetic_frame():
    frame = create_frame(logL=-ENERGY, logL_birth=-np.inf, nlive=100)
    frame.columns = pd.MultiIndex.from_tuples(
        [(n, f"${n}$") for n in frame], names=[None, "labels"]
    )
    return frame.set_axis(
        pd.MultiIndex.from_arrays([frame.index, WEIGHTS], names=[None, "weights"])
    )


def create_getdist_samples():
    names = [
        SimpleNamespace(name=name, isDerived=name == "product") for name in ("a", "b", "product")
    ]
    return SimpleNamespace(
        getParamNames=lambda: SimpleNamespace(names=names),
        samples=np.c_[X, X.prod(1)],
        weights=WEIGHTS,
        loglikes=ENERGY,
    )


BILBY_FRAME = create_frame(log_likelihood=-ENERGY, log_prior=-3.0)
TABLES = {
    "CmdStan": (create_frame(lp__=-ENERGY, stepsize__=0.8, divergent__=0, chain__=1), None),
    "Cobaya": (read_cobaya_file(), WEIGHTS),
    "padded header": (create_frame(**{" weight": WEIGHTS, " minuslogpost ": ENERGY}), WEIGHTS),
    "anesthetic": (create_anesthetic_frame(), WEIGHTS),
    "GetDist frame": (create_frame(weight=WEIGHTS, loglike=ENERGY, **{"c*": X.prod(1)}), WEIGHTS),
    "GetDist object": (create_getdist_samples(), WEIGHTS),
    "bilby frame": (BILBY_FRAME, None),
    "bilby nested samples": (BILBY_FRAME.assign(weights=WEIGHTS / WEIGHTS.sum()), WEIGHTS),
    "bilby result": (
        SimpleNamespace(posterior=BILBY_FRAME.assign(fixed=1.0), search_parameter_keys=["a", "b"]),
        None,
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_weights_are_used_and_diagnostics_are_left_out(name):
    data, expected_weights = TABLES[name]
    table, weights, _ = read_draws(data)
    assert table.layout.names == ("a", "b")
    assert_allclose(table.take(slice(None)), X)
    if expected_weights is None:
        assert weights is None
    else:
        assert_allclose(weights, expected_weights / expected_weights.max())


@pytest.mark.long
@pytest.mark.usefixtures("unoptimised")
def test_fit_follows_the_saved_weights_and_reports_the_columns():
    frame = create_frame(weight=np.exp(X[:, 0]), minuslogpost=ENERGY)
    result = cnf.fit(KEY, frame, num_steps=1, progress_bar=False)
    assert "Weights are from 'weight'. Left out, as Cobaya's own columns: minus" in repr(result)
    expected = np.average(X, 0, frame.weight)
    assert_allclose(result.distribution.sample(KEY, (4000,)).mean(0), expected, atol=0.1)


def test_names_that_no_sampler_accompanies_are_variables():
    frame = create_frame(weight=70 + 9 * X[:, 0] ** 2, logP=X[:, 1] ** 3, logL=ENERGY)
    table, weights, note = read_draws(frame)
    assert (table.layout.names, weights, note) == (tuple(frame), None, None)
    assert read_draws(frame.assign(lp__=-ENERGY)).table.layout.names == tuple(frame)


def test_a_column_that_is_also_passed_as_weights_is_no_variable():
    frame = create_frame(weight=WEIGHTS)
    assert read_draws(frame, frame.weight).table.layout.names == ("a", "b")


@pytest.mark.parametrize(
    ("data", "weights", "message"),
    [
        (
            create_frame(chain=1, weight=WEIGHTS, logL=ENERGY),
            None,
            r"\['weight', 'chain', 'logL'\]",
        ),
        (create_frame(logwt=-20 * ENERGY), None, "'logwt'.*np.exp"),
        (create_frame(**{" weight": WEIGHTS}), None, "' weight' as `weights`"),
        (np.c_[WEIGHTS, ENERGY, X], None, "column 0 as `weights`"),
        (pd.DataFrame(np.c_[WEIGHTS, ENERGY, X]), None, "GetDist"),
        (read_cobaya_file(), np.exp(X[:, 0]), "differs from the weights"),
        (create_frame(stepsize__=np.minimum(np.arange(ROW_COUNT), 200)), None, "warm-up"),
        (BILBY_FRAME.assign(ra=1.0, dec=2.0), None, "'ra' and column 'dec' are constant"),
    ],
)
def test_ambiguous_columns_are_refused_in_one_message(data, weights, message):
    with pytest.raises(ValueError, match=message):
        cnf.fit(KEY, data, weights=weights)


def test_an_array_of_counts_and_other_variables_is_accepted():
    assert read_draws(np.c_[WEIGHTS, X, ENERGY]).table.layout.size == 4


def test_chain_and_draw_dimensions_of_a_data_array_are_rows():
    tree = az.from_dict({"posterior": {"mean": X.reshape(4, 100, 2)}})
    table = read_draws(tree.posterior["mean"]).table
    assert (table.layout.names, table.chains) == (("mean",), 4)
    assert_allclose(table.take(slice(None)), X)


def test_log_prob_takes_a_frame_with_labeled_columns():
    flow = maps_alone(VARIABLES)
    assert_allclose(flow.log_prob(create_anesthetic_frame()), flow.log_prob(X))


@pytest.mark.parametrize("text_format", [".1g", ".2g", ".3g", ".2f"])
def test_smoothing_moves_a_value_only_within_its_rounding_interval(rng, text_format):
    exact = 10 ** rng.uniform(-2 if text_format == ".2f" else -8, 1, 6000)
    rounded = np.array([float(format(value, text_format)) for value in exact])
    rows = prepared(np.c_[rounded, rng.normal(size=len(exact))]).rows.everything
    smoothed, original = rows.values[:, 0], rounded[rows.source]
    decades = 10 ** np.floor(np.log10(original) + 1e-9)
    step = 0.01 if text_format == ".2f" else decades * 10.0 ** (1 - int(text_format[1]))
    moves = np.abs(smoothed - original) / step
    assert moves.max() < 0.51 and moves.mean() == pytest.approx(0.25, abs=0.02)
