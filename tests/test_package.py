"""Importing the package, and the imports inside it."""

import ast
import re
from pathlib import Path

from helpers import python

import numpyro_cnf as cnf

NAMED_TUPLE_API = {"_replace", "_asdict", "_fields", "_make"}
LAYERS = [
    "_checks",
    "_device",
    "_x64",
    "_stats",
    "_ode",
    "_distributions",
    "_training",
    "_data",
    "_priors",
    "_model",
    "_search",
    "_structure",
    "_guides",
    "_mcmc",
    "_posterior",
    "_io",
    "_report",
]


def test_imports_point_one_way():
    root = Path(cnf.__file__).parent
    for rank, layer in enumerate(LAYERS[3:], 3):
        source = "".join(path.read_text() for path in (root / layer).glob("*.py"))
        used = set(re.findall(r"from numpyro_cnf(?:\.| import )(\w+)", source))
        assert source and used <= set(LAYERS[: rank + 1]), layer
        if layer in ("_stats", "_ode", "_training", "_search", "_structure"):
            assert not re.search(r"(from|import) numpyro\b", source)


def test_no_module_reads_anothers_private_fields_or_the_call_stack():
    for path in Path(cnf.__file__).parent.rglob("*.py"):
        source = path.read_text()
        nodes = list(ast.walk(ast.parse(source)))
        reads = [node for node in nodes if isinstance(node, ast.Attribute)]
        names = {n.attr for n in reads} | {n.arg or "" for n in nodes if isinstance(n, ast.keyword)}
        # A named tuple's methods are public. No class of ours may hide behind their names.
        assert not re.search(r"def (_replace|_asdict|_fields|_make)\b", source), path
        private = {name for name in names if re.match("_[a-z]", name)} - NAMED_TUPLE_API
        own = {n.attr for n in reads if getattr(n.value, "id", None) == "self"}
        assert private <= own | set(re.findall(r"def (\w+)|$", source)), path
        assert path.name == "trainable.py" or not re.search(
            "currentframe|_getframe|stack\\(\\)|walk_stack", source
        )


def test_importing_is_silent_light_and_changes_no_setting():
    code = """
import sys, jax
before = dict(jax.config.values)
import numpyro_cnf
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"arviz", "matplotlib"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # This raises once a backend has started.
"""
    process = python(code)
    assert process.communicate(timeout=200) == ("", "") and process.returncode == 0


def test_the_page_on_the_verdict_quotes_real_messages():
    root = Path(cnf.__file__).parent
    trees = (ast.parse(path.read_text()) for path in root.rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    messages = "".join(node.value for node in nodes if isinstance(node.value, str))
    page = (Path(__file__).parents[1] / "docs" / "verdict.md").read_text()
    quotes = re.findall(r'^\| "(.+?)" \|', page, re.MULTILINE)
    assert len(quotes) > 20 and not [quote for quote in quotes if quote not in messages]
