"""The code in the manual, the docstrings and the examples. Run with `make test-manual`."""

import doctest
import re
from pathlib import Path

import diffrax
import jax
import numpy as np
import numpyro
import optax
import pytest
from helpers import output, python

import numpyro_cnf as cnf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIALS = sorted((ROOT / "docs" / "tutorials").glob("*.md"))
pytestmark = pytest.mark.manual


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")


def code_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_each_page_runs_from_top_to_bottom(page):
    assert "nan" not in output(python(code_of(page))).split()


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda p: p.stem)
def test_each_tutorial_gives_the_right_answer(page):
    check = f"\nimport tutorial_checks\ntutorial_checks.{page.stem}(**globals())"
    assert "nan" not in output(python(code_of(page) + check)).split()


@pytest.mark.parametrize("name", cnf.__all__)
def test_docstring_examples(name):
    names = {"cnf": cnf, "diffrax": diffrax, "jax": jax, "jnp": jax.numpy, "np": np, "optax": optax}
    names |= {"numpyro": numpyro, "dist": numpyro.distributions, **vars(numpyro.infer)}
    test = doctest.DocTestParser().get_doctest(getattr(cnf, name).__doc__, names, name, None, 0)
    assert test.examples and not doctest.DocTestRunner().run(test).failed
    assert f"numpyro_cnf.{name}\n" in (ROOT / "docs" / "api.md").read_text()


def example(name, *flags):
    folder = ROOT / "examples"
    code = f"import sys; sys.path.insert(0, {str(folder)!r}); import {name}; {name}.main()"
    return output(python(code, *flags))


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("quickstart", "Saved"),
        ("two_moons", "two_moons.pdf"),
        ("two_moons --textbook --divergence hutchinson", "two_moons.pdf"),
        ("amortised_guide", "exactly"),
        ("sequential_update", "at once"),
        ("known_densities", "marginal"),
        ("population", "from a joint fit"),
        ("raw_data", "uniform at"),
        ("tension", "NUTS at 73.0: Do not trust"),
        ("simulation_based", "by rejection"),
    ],
)
def test_examples_run(command, printed):
    assert printed in example(*command.split(), "--short")


def test_empirical_bayes_recovers_the_population():
    printed = example("empirical_bayes")
    mass, left, distance = map(float, re.findall(r": ([\d.]+)", printed))
    assert abs(mass - 1) < 0.01 and abs(left - 0.3) < 0.03 and distance < 0.08


def test_a_weighted_chain_gives_the_posterior_of_both_seasons():
    assert "The two posteriors agree." in example("weighted_chain")


def test_the_multilevel_model_agrees_with_nuts():
    assert "fit_posterior agrees with NUTS" in example("multilevel")
