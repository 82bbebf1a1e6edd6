"""Groups and series: how they are found, and the Gaussians of their locals."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import plate, sample
from scipy import integrate, special, stats
from tqdm import tqdm

from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._guides.start import search_structure
from numpyro_cnf._model.groups import Groups
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.split import Split, candidates
from numpyro_cnf._structure.averages import Rule
from numpyro_cnf._structure.bands import Band, in_line
from numpyro_cnf._structure.grouped import Grouped, new_seeds
from numpyro_cnf._structure.mixtures import Mixtures, cholesky

GROUP = np.array([0, 3, 3, 1, 4, 3, 0])  # Of unequal sizes, and the third is empty.
Y = np.linspace(-1, 2, 7)


def indexed():
    scale = sample("scale", dist.HalfNormal())
    with plate("groups", 5):
        z, spread = sample("z", dist.Normal(0.0, scale)), sample("spread", dist.Exponential())
    with plate("rows", 7), numpyro.handlers.mask(mask=Y < 1.9), numpyro.handlers.scale(scale=2.0):
        sample("y", dist.Normal(z[GROUP], spread[GROUP]), obs=Y)


def summed_by_hand():
    scale = sample("scale", dist.HalfNormal())
    z = sample("z", dist.Normal().expand([2, 5]).to_event(2))
    numpyro.factor("y", -jnp.sum((np.eye(5)[GROUP] @ (z[0] * z[1]) - Y) ** 2) / (2 * scale))


def with_classes():
    scale = sample("scale", dist.HalfNormal())
    with plate("groups", 5):
        sample("z", dist.Normal(2.0 * sample("class", dist.Bernoulli(0.3)), scale))


def outer_plate():
    scale = sample("scale", dist.HalfNormal())
    with plate("groups", 5, dim=-2), plate("parts", 2, dim=-1):
        sample("z", dist.Dirichlet(scale * jnp.ones(3)))


def groups_of(fn):
    model = Model.of(fn, (), {})
    splits = [s for s in candidates(model.layout, model.trace) if s.num_groups == 5]
    return model, Groups.find(model.target, splits[0])


@pytest.mark.long
@pytest.mark.parametrize("fn", [indexed, summed_by_hand, with_classes, outer_plate])
def test_terms_add_up_to_the_density_and_each_depends_on_one_group(fn, rng):
    model, groups = groups_of(fn)
    x = rng.uniform(-1, 1, model.dim).astype("f")
    theta, u = groups.split.separate(x)
    assert len(theta) == 1
    each, rest = jax.jit(Groups.__call__)(groups, theta, u)
    np.testing.assert_allclose(each.sum() + rest, model.target.log_densities(x[None])[0], 1e-5)
    in_each, in_rest = jax.jit(jax.jacfwd(Groups.__call__, 2))(groups, theta, u)
    np.testing.assert_array_equal(np.any(in_each, 1), np.eye(5))
    assert not np.any(in_rest)


@pytest.mark.parametrize(
    "coupling",
    [lambda z: z - z.mean(), jnp.cumsum, lambda z: z.at[4].add(z[0] > 0), lambda z: z[::-1] * z],
)
def test_groups_that_depend_on_each_other_are_not_separated(coupling):
    def model():
        with plate("groups", 5):
            sample("y", dist.Normal(coupling(sample("z", dist.Normal())), 1.0), obs=Y[:5])

    assert groups_of(model)[1] is None


@given(st.lists(st.tuples(st.lists(st.integers(1, 3), max_size=2), st.integers(-1, 2)), max_size=3))
def test_a_split_joins_what_it_separates(sites):
    shapes, axes = [(4,)], [0]
    for shape, axis in sites:
        axes.append(None if axis < 0 else min(axis, len(shape)))
        shapes.append(tuple(shape if axis < 0 else [*shape[:axis], 4, *shape[axis:]]))
    split = Split(Layout(tuple("abcd"[: len(shapes)]), tuple(shapes)), tuple(axes))
    x = np.arange(2.0 * split.layout.size).reshape(2, -1)
    theta, u = split.separate(x)
    assert theta.shape == (2, split.num_globals) and u.shape == (2, split.width, 4)
    np.testing.assert_array_equal(split.join(theta, u), x)


def test_small_matrices_match_lapack(rng):
    roots = rng.normal(size=(6, 3, 3))
    matrices = roots @ roots.swapaxes(1, 2) + np.eye(3)
    factors = cholesky(jnp.asarray(np.moveaxis(matrices, 0, -1)), 0.01)
    np.testing.assert_allclose(np.moveaxis(factors, -1, 0), np.linalg.cholesky(matrices), atol=1e-5)
    mixtures, noise = Mixtures.from_table(rng.normal(size=(2, 14, 6))), rng.normal(size=(3, 6))
    np.testing.assert_allclose(mixtures.standardise(mixtures.place(noise)), [noise, noise])
    np.testing.assert_allclose(Mixtures.from_table(mixtures.table(0.0)).roots, mixtures.roots)


def test_a_band_has_the_precision_that_it_was_made_from(rng):
    factor = np.r_[rng.uniform(1, 2, (1, 8)), rng.normal(0, 0.5, (3, 8))]
    lower = sum(np.diag(row[: 8 - j], -j) for j, row in enumerate(factor))
    band = Band.from_table(jnp.asarray(Band.table(np.arange(8.0), factor, 2)), 2)
    noise = rng.normal(size=(2, 4))
    u = band.place(noise)
    np.testing.assert_allclose(lower.T @ (in_line(u[0]) - np.arange(8)), in_line(noise), atol=1e-5)
    np.testing.assert_allclose(band.standardise(u)[0], noise, atol=1e-5)
    np.testing.assert_allclose(band.log_dets.sum(), -np.linalg.slogdet(lower)[1], 1e-5)


def structure_of(fn, rng):
    model, quiet = Model.of(fn, (), {}), functools.partial(tqdm, disable=True)
    problem = model, model.target, model.prior(model.target), np.zeros((1, model.dim))
    return search_structure(rng, *problem, 0.05, quiet, None)


@pytest.mark.long
def test_lattices_are_unbiased_for_groups_with_two_modes(rng):
    y = np.linspace(0.2, 9, 25)

    def model():
        with plate("groups", 25):
            sample("y", dist.Normal(sample("z", dist.Normal(0.5, 2.0)) ** 2, 0.3), obs=y)

    def density(z):
        return stats.norm(0.5, 2).pdf(z) * stats.norm(z**2, 0.3).pdf(y)

    z = np.linspace(-5, 5, 4001)[:, None]
    truth, marginal = integrate.trapezoid(density(z), z, axis=0), structure_of(model, rng).marginal
    # So small a lattice is far from exact in any one draw.
    parts = list(marginal.estimates(np.zeros((4096, 0)), new_seeds(rng, 4096), Rule(5, 1.3, 2.0)))
    log_means, u = (np.concatenate([part[i] for part in parts]) for i in (0, 2))
    np.testing.assert_allclose(np.exp(log_means).mean(0), truth, 0.02)
    positive = integrate.trapezoid(density(z) * (z > 0), z, axis=0) / truth
    shares = np.sum(special.softmax(log_means, 0) * (u[:, 0] > 0), 0)
    np.testing.assert_allclose(shares, positive, atol=0.03)


def test_a_linear_series_has_its_exact_marginal_density(rng):
    y, differences = rng.normal(size=60).cumsum(), np.diff(np.eye(60), 2, 0)

    def model():
        log_scale = sample("log_scale", dist.Normal())
        z = sample("z", dist.Normal(0.0, 10.0).expand([60]).to_event(1))
        sample("bends", dist.Normal(jnp.diff(z, 2), jnp.exp(log_scale)), obs=jnp.zeros(58))
        sample("y", dist.Normal(z, 1.0), obs=y)

    def truth(log_scale):
        design = np.r_[differences, np.eye(60)]
        noise = np.r_[np.full(58, np.exp(2 * log_scale)), np.ones(60)]
        normal = stats.multivariate_normal(cov=100 * design @ design.T + np.diag(noise))
        return normal.logpdf(np.r_[np.zeros(58), y]) + stats.norm.logpdf(log_scale)

    marginal = structure_of(model, rng).marginal
    assert marginal.bandwidth == 2
    values, gradients = marginal.evaluate(np.array([[-2.0], [0.0]]))
    np.testing.assert_allclose(values, [truth(-2), truth(0)], atol=0.01)
    slopes = [(truth(t + 1e-3) - truth(t - 1e-3)) / 2e-3 for t in (-2, 0)]
    np.testing.assert_allclose(gradients[:, 0], slopes, atol=0.3)


@pytest.mark.long
def test_groups_that_interact_only_where_the_posterior_is_are_not_trusted(rng):
    def model():
        with plate("groups", 25):
            z = sample("z", dist.Normal(40.0, 1.0))
            sample("y", dist.Normal(z + jnp.where(z > 20, jnp.roll(z, 1), 0), 1.0), obs=80.0)

    assert structure_of(model, rng) is None


def test_a_series_with_several_modes_is_left_to_the_general_search(rng):
    def model():
        z = sample("z", dist.Normal(0.0, 2.0).expand([50]).to_event(1))
        numpyro.factor("wells", -jnp.sum(3 * (z**2 - 2) ** 2) - 0.1 * z[1:] @ z[:-1])

    assert structure_of(model, rng) is None


@pytest.mark.long
def test_separate_modes_of_the_globals_each_get_their_own_locals(rng):
    y = rng.normal(3, 1, 30)

    def model():
        root = sample("root", dist.Normal(0.3, 1.0))
        with plate("groups", 30):
            sample("y", dist.Normal(root * sample("z", dist.Normal(root, 0.3)), 1.0), obs=y)

    structure = structure_of(model, rng)
    assert isinstance(structure.marginal, Grouped)
    roots = np.linspace(-3, 3, 6001)
    logs = stats.norm(roots**2, np.hypot(1, 0.3 * roots)).logpdf(y[:, None]).sum(0)
    logs += stats.norm(0.3).logpdf(roots) + np.log(1e-3)
    for mode in structure.modes.gaussians:
        (root,), side = mode.map.loc, np.sign(mode.map.loc[0])
        assert mode.elbo == pytest.approx(special.logsumexp(logs[side * roots > 0]), abs=0.03)
        means = root + 0.09 * root * (y - root**2) / (1 + 0.09 * root**2)
        locs = structure.marginal.conditional.at(mode.map.loc).locs
        np.testing.assert_allclose(locs[0, 0], means, atol=0.005)
    assert len(structure.modes.gaussians) == 2


@pytest.mark.long
def test_light_modes_of_a_group_stay_where_they_are_as_the_globals_move(rng):
    x = rng.normal(0, 2, 100)
    y = np.clip(2 * np.sin(1.5 * rng.normal(x, 0.6)), -1.5, 1.5)

    def model():
        height = sample("height", dist.Normal(2.0, 0.05))
        with plate("groups", 100):
            z = sample("z", dist.Normal(x, 0.6))
            sample("y", dist.Normal(height * jnp.sin(1.5 * z), 0.25), obs=y)

    conditional = structure_of(model, rng).marginal.conditional
    assert conditional.num_components > 2
    for theta in conditional.centres + conditional.scales * np.linspace(-2, 2, 9)[:, None]:
        locs, _, logits = conditional.at(theta)
        assert np.abs(theta * np.sin(1.5 * locs[:, 0]) - y)[logits > -5].max() < 1


def test_a_grid_is_a_series_with_few_diagonals(rng):
    def model():
        z = sample("z", dist.Normal().expand([20, 12]).to_event(2))
        numpyro.factor("smooth", -sum(jnp.sum(jnp.diff(z, axis=a) ** 2) for a in (0, 1)) / 2)

    first, second = (np.diff(np.eye(n), axis=0) for n in (20, 12))
    precision = np.kron(first.T @ first, np.eye(12)) + np.kron(np.eye(20), second.T @ second)
    marginal = structure_of(model, rng).marginal
    assert list(marginal.diagonals) == [0, 1, 12]
    truth = -np.linalg.slogdet(precision + np.eye(240))[1] / 2
    assert marginal.evaluate(np.zeros((1, 0)))[0][0] == pytest.approx(truth, abs=0.01)
