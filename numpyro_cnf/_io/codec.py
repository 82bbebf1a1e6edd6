"""Describe a flow as JSON and named arrays, and rebuild it from them."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from numpyro_cnf._distributions import stack
from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.embedding import Embedding
from numpyro_cnf._distributions.split import SplitField
from numpyro_cnf._distributions.transform import CNFTransform
from numpyro_cnf._io.catalogue import CLASSES, CONSTRAINTS
from numpyro_cnf._ode.concat_squash import ConcatSquashField
from numpyro_cnf._ode.mlp import MLPField

MAX_ELEMENTS = 2**28
"""The most numbers in one draw of a loaded distribution."""
_FIELDS = {cls.__name__: cls for cls in (MLPField, ConcatSquashField)}
_SIZES = ("dim", "width", "depth", "condition_dim", "harmonics")
# What `fit` records on a flow and on a block, which their constructors do not take.
_FLOW_RECORDS = ("layout", "condition_layout", "embedding", "several_modes")
_BLOCK_RECORDS = ("encoder", "region", "coverage", "calibrated")
_NAMES = {entry.cls: name for name, entry in CLASSES.items()}


class Refusal(ValueError):
    """A whole file that cannot be loaded as asked, for a reason that the user can fix."""


class Templates(NamedTuple):
    """A user's modules, which supply the code that a file never holds."""

    fields: Iterator[Callable | None]
    embedding: Callable | None


def encode(value: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """The JSON form of `value`. Its arrays go into `arrays`, under names that start with `path`."""

    def each(items: Any) -> dict[str, Any]:
        return {name: encode(item, f"{path}.{name}", arrays) for name, item in items}

    def attributes(*names: str) -> dict[str, Any]:
        return each((name, getattr(value, name)) for name in names)

    if eqx.is_array(value):
        # Dots in two users' names could otherwise give two arrays one name.
        name = path if path not in arrays else f"{path}#{len(arrays)}"
        arrays[name] = np.array(jnp.asarray(value), order="C")
        return {"array": name}
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers.
        return {"float": str(float(value))}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (list, tuple):
        items = list(each(enumerate(value)).values())
        return items if isinstance(value, list) else {"tuple": items}
    if type(value) is dict and all(isinstance(name, str) for name in value):
        return {"dict": each(value.items())}
    if isinstance(value, CNFDistribution) and value.stack_shape:
        raise ValueError("This is a stack of flows. Save each of them to a file of its own.")
    if isinstance(value, CNFDistribution):
        return {"flow": attributes("base_dist", "transforms", *_FLOW_RECORDS)}
    if isinstance(value, CNFTransform):
        field = value.field
        sizes = None
        if type(field) in _FIELDS.values():
            sizes = [getattr(field, name) for name in _SIZES if hasattr(field, name)]
        return {
            "block": attributes("steps", "t0", "t1", "condition", *_BLOCK_RECORDS),
            "stack": encode(np.zeros(value.stack_shape, np.float32), f"{path}.stack", arrays)
            if value.stack_shape
            else None,
            "field": type(field).__name__,
            "sizes": sizes,
            "leaves": each(_summaries(field).items()),
        }
    if isinstance(value, Embedding):
        return {
            "embedding": attributes("loc", "scale", "layout", "integers"),
            "network": type(value.network).__name__,
            "leaves": each(_summaries(value.network).items()),
        }
    for name, constraint in CONSTRAINTS.items():
        if value is constraint:
            return {"constraint": name}
    entry = CLASSES.get(_NAMES.get(type(value), ""))
    if entry is not None and not _has_lost_settings(value, entry.attributes):
        return {"class": _NAMES[type(value)], "arguments": attributes(*entry.attributes)}
    raise TypeError(
        f"`save` cannot store this {type(value).__name__} (at {path}). docs/files.md lists the "
        "bases, transforms and solvers that it can; replace this part with one of those."
    )


def _has_lost_settings(value: Any, attributes: tuple[str, ...]) -> bool:
    is_diffrax = isinstance(value, diffrax.AbstractSolver | diffrax.AbstractAdjoint)
    if not is_diffrax or attributes:
        return False
    default = type(value)()
    if isinstance(value, diffrax.AbstractERK):  # Its one setting does not change its results.
        return False
    return not eqx.tree_equal(value, default)


def _summaries(field: Callable) -> dict[str, Any]:
    """A field's leaves by path: arrays and numbers as they are, and the names of the rest."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): (
            leaf
            if eqx.is_array(leaf) or isinstance(leaf, int | float | str)
            else getattr(leaf, "__name__", type(leaf).__name__)
        )
        for path, leaf in jax.tree.leaves_with_path(field)
    }


def decode(node: Any, arrays: dict[str, np.ndarray], templates: Templates) -> Any:
    """The inverse of `encode`. Custom networks take their structure from `templates`."""

    def each(nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: decode(item, arrays, templates) for name, item in nodes.items()}

    match node:
        case list():
            return [decode(item, arrays, templates) for item in node]
        case {"array": name}:
            return _on_device(arrays[name])
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"tuple": list(items)}:
            return tuple(decode(items, arrays, templates))
        case {"dict": items}:
            return each(items)
        case {"constraint": name}:
            return CONSTRAINTS[name]
        case {"class": name, "arguments": arguments}:
            return _within_limits(CLASSES[name].build(**each(arguments)))
        case {"flow": arguments}:
            parts = each(arguments)
            flow = _within_limits(CNFDistribution(parts["base_dist"], parts["transforms"]))
            return flow.with_fields(**{name: parts[name] for name in _FLOW_RECORDS})
        case {"block": arguments, "field": name, "sizes": sizes, "leaves": leaves}:
            parts = each(arguments)
            records = {name: parts.pop(name) for name in _BLOCK_RECORDS}
            template = _template(name, sizes, templates.fields)
            if (
                sizes is not None
                and records["region"]
                and (extra := records["region"].extra_inputs)
            ):
                widen = type(template).with_extra_inputs  # type: ignore[attr-defined]
                template = eqx.filter_eval_shape(widen, template, jax.random.key(0), extra)
            marker = decode(node["stack"], arrays, templates) if node["stack"] else stack.marker()
            field = _filled(template, name, each(leaves), marker.shape)
            return CNFTransform(field, **parts).with_fields(**records).with_stack_marker(marker)
        case {"embedding": arguments, "network": name, "leaves": leaves}:
            if templates.embedding is None:
                raise Refusal(
                    f"This flow has an embedding ({name!r:.60}), whose code is not in the file. "
                    "Pass a template with the same structure: `load(path, embedding=template)`."
                )
            template = eqx.nn.inference_mode(templates.embedding)
            return Embedding(SplitField(_filled(template, name, each(leaves))), **each(arguments))
        case dict():
            raise ValueError(f"unknown entry {list(node)}")
    return node


def _on_device(array: np.ndarray) -> jax.Array:
    if array.dtype == np.float64 and jnp.result_type(float) != np.float64:
        raise Refusal(
            "This flow was saved in float64, and loading it as float32 would change its densities. "
            "Call `numpyro.enable_x64()` first."
        )
    return jnp.asarray(array)


def _within_limits(value: Any) -> Any:
    if hasattr(value, "event_shape") and math.prod(value.shape()) > MAX_ELEMENTS:
        raise ValueError(f"a shape of {value.shape()} is past the limit")
    return value


def _template(name: str, sizes: list[int] | None, templates: Iterator[Callable | None]) -> Callable:
    if sizes is not None:
        # Only shapes are made here, so a false size allocates nothing.
        arguments = dict(zip(_SIZES[: max(len(sizes), 4)], sizes, strict=True))
        return eqx.filter_eval_shape(_FIELDS[name], key=jax.random.key(0), **arguments)
    template = next(templates, None)
    if template is None:
        raise Refusal(
            f"This flow has a custom field ({name!r:.60}), whose code is not in the file. Pass a "
            "template with the same structure: `load(path, field=template)`, or a list of one "
            "for each custom block."
        )
    return template


def _filled(template: Callable, name: str, saved: dict[str, Any], lead: tuple = ()) -> Callable:
    leaves, structure = jax.tree.flatten(template)
    blank = jax.tree.map(
        lambda a: np.broadcast_to(False, lead + a.shape) if hasattr(a, "shape") else a, leaves
    )
    expected = _summaries(jax.tree.unflatten(structure, blank))
    have, need = ({k: getattr(v, "shape", v) for k, v in d.items()} for d in (expected, saved))
    have["class"], need["class"] = type(template).__name__, name
    for path in sorted(have.keys() | need.keys()):
        if have.get(path) != need.get(path):
            raise Refusal(
                f"The template does not match the saved network: at {path!r} it has "
                f"{have.get(path)!r}, and the file has {need.get(path)!r}. Make them match."
            )
    pairs = zip(expected, leaves, strict=True)
    return jax.tree.unflatten(
        structure, [saved[p] if eqx.is_array(saved[p]) else leaf for p, leaf in pairs]
    )
