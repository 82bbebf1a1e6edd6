"""Conditions of any shape, through a network that trains with the flow."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY
from numpy.testing import assert_allclose
from scipy import stats

import numpyro_cnf as cnf
from numpyro_cnf._data.prepare import prepare
from numpyro_cnf._data.supports import read_support
from numpyro_cnf._data.table import read_table
from numpyro_cnf._priors.embedded import embedding_for
from numpyro_cnf._priors.stages import Trainer

SIGNAL = np.outer([1, -1, 0], [1, 0, 0, -1])


class Reader(eqx.Module):
    layer: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __init__(self, key, outputs=3):
        self.layer, self.dropout = eqx.nn.Linear(12, outputs, key=key), eqx.nn.Dropout()

    def __call__(self, image):
        assert image.shape == (3, 4)
        return self.dropout(self.layer(image.ravel()))


def simulate(seed, count):
    """Amplitudes, noisy images, and each amplitude's exact log posterior."""
    rng = np.random.default_rng(seed)
    theta = rng.standard_normal(count)
    images = theta[:, None, None] * SIGNAL + rng.standard_normal((count, 3, 4))
    return theta, images, stats.norm((images * SIGNAL).sum((1, 2)) / 5, 5**-0.5).logpdf(theta)


THETA, IMAGES, _ = simulate(0, 3000)
FRESH = simulate(1, 2000)


def divergence(flow):
    return float(np.mean(FRESH[2] - flow.given(FRESH[1]).log_prob(FRESH[0][:, None])))


@pytest.fixture(scope="module")
def flow():
    options = {"embedding": Reader(KEY), "num_steps": 400, "progress_bar": False}
    return cnf.fit(KEY, THETA, condition=IMAGES, **options).distribution


def test_it_learns_the_exact_posterior(flow):
    assert abs(divergence(flow)) < 0.03
    draws = flow.given(2.5 * SIGNAL / 2).sample(KEY, (4000,))
    assert_allclose([draws.mean(), draws.std()], [1, 5**-0.5], atol=0.07)
    assert flow.given(FRESH[1][:6].reshape(2, 3, 3, 4)).batch_shape == (2, 3)


def test_the_embedding_runs_in_given_and_never_in_a_solve(flow, monkeypatch):
    posterior = flow.given(FRESH[1][:7])
    monkeypatch.setattr(Reader, "__call__", lambda *_: pytest.fail("it ran again"))
    draws = posterior.sample(KEY, (500,))
    assert_allclose(draws.std(0), 5**-0.5, rtol=0.2)


def test_data_unlike_any_simulation_are_beyond_reach(flow):
    usual, strange = flow.given(FRESH[1][0]), flow.given(20.0 * SIGNAL)
    assert cnf.reach(usual, usual.sample(KEY, (500,))).within
    assert "under a condition" in cnf.reach(strange, strange.sample(KEY, (500,))).doubt


def test_a_file_needs_a_template_and_keeps_the_weights(flow, tmp_path):
    cnf.save(path := tmp_path / "flow", flow)
    assert divergence(cnf.load(path, embedding=Reader(jax.random.key(5)))) == divergence(flow)
    with pytest.raises(ValueError, match="embedding=template"):
        cnf.load(path)
    with pytest.raises(ValueError, match="does not match"):
        cnf.load(path, embedding=Reader(KEY, 4))


def test_a_fit_carries_on_with_its_embedding(flow, monkeypatch):
    monkeypatch.setattr(Trainer, "_stage", lambda self, run, index: run)
    again = cnf.fit(KEY, THETA, condition=IMAGES, flow=flow, progress_bar=False).distribution
    assert divergence(again) == pytest.approx(divergence(flow), abs=0.005)


def test_data_too_small_to_move_the_network_are_reported():
    options = {"embedding": Reader(KEY), "method": "flow_matching", "progress_bar": False}
    with pytest.warns(UserWarning, match="ignores its condition"):
        cnf.fit(KEY, THETA, condition=1e-21 * IMAGES, **options)


def test_named_variables_keep_their_shapes_and_integers():
    data = {"token": np.array([2, 0, 1]), "image": IMAGES[:3]}
    table = jnp.array([10.0, 20.0, 40.0])

    def network(row):
        return jnp.stack([table[row["token"]], row["image"][1, 2]])

    embedding = embedding_for(network, condition := read_table(data, raw=True))
    vectors = embedding(condition.layout.pack(data)) * embedding.scale + embedding.loc
    assert_allclose(vectors, np.c_[[40, 10, 20], IMAGES[:3, 1, 2]], atol=1e-5)


def test_rows_are_repeats_only_if_their_raw_data_are_too():
    theta = read_table(np.tile(THETA[:100], 3))
    raw = read_table(np.r_[IMAGES[:200], IMAGES[:100]], raw=True)
    support, rng = read_support(None, theta.layout), np.random.default_rng(0)
    rows = prepare(rng, theta, raw, None, support, 2000, raw=True).rows.everything
    assert sorted(rows.weights) == [1] * 100 + [2] * 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embedding": None}, "give an `embedding`"),
        ({"condition": None}, "Pass them as `condition`"),
        ({"embedding": Reader}, "an instance"),
        ({"embedding": lambda image: image}, r"a vector.*\(3, 4\)"),
        ({"embedding": eqx.nn.Linear(5, 2, key=KEY)}, "one row, not a batch"),
        ({"embedding": lambda image: jnp.log(image[0])}, "not finite on row"),
        ({"condition": IMAGES[:9]}, "has 9 rows"),
        ({"condition": np.where(IMAGES[5, 1, 1] == IMAGES, np.nan, IMAGES)}, "NaN.* row 5"),
    ],
)
def test_refusals_name_the_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cnf.fit(KEY, THETA, **{"condition": IMAGES, "embedding": Reader(KEY)} | options)


def test_a_condition_of_another_shape_is_refused_and_a_missing_value_gives_nan(flow):
    with pytest.raises(ValueError, match=r"end in shape \(3, 4\)"):
        flow.given(IMAGES[0].T)
    assert np.isnan(flow.given(IMAGES[0] * np.nan).log_prob(np.zeros(1)))
