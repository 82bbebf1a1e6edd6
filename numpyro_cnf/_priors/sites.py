"""A flow's named variables inside a model."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from jax import Array
from numpyro import handlers
from numpyro.infer.reparam import TransformReparam
from numpyro.primitives import Messenger

from numpyro_cnf._distributions.coordinates import get_conditions
from numpyro_cnf._distributions.distribution import (
    CNFDistribution,
    default_coordinates,
    require_flow,
)
from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._priors.given import Given, given_for, is_claimed, is_substituted


def sample_sites(name: str, distribution: CNFDistribution) -> dict[str, Array]:
    """Sample a flow that was fitted to named data, and return its variables by name.

    The whole vector is the sample site `name`, and each variable is recorded as a
    deterministic site under its own name and shape. Augmented coordinates are sampled but
    not returned. The columns of a plain array count as one variable, `"x"`.

    Values that `Predictive`, `substitute` or `condition` hold for all the variables are used,
    and so is a value that `do` holds for any. Values for only some are refused.

    Examples:
        >>> draws = {"slope": np.random.default_rng(0).normal(size=200)}
        >>> prior = cnf.fit(jax.random.key(0), draws, num_steps=1, progress_bar=False)
        >>> with numpyro.handlers.seed(rng_seed=0):
        ...     list(cnf.sample_sites("earlier", prior.distribution))
        ['slope']
    """
    layout = require_flow("distribution", distribution).layout
    if layout is None or (layout.names is None and not layout.augment):
        raise ValueError(
            "This flow has no variable names. Use `numpyro.sample(name, flow)`, or fit it to a "
            "dict, a DataFrame or an ArviZ posterior."
        )
    if name in (layout.names or ("x",)):
        raise ValueError(f"{name!r} is also the name of a variable. Give the site another name.")
    offers = zip(layout.names or ("x",), layout.shapes, strict=True)
    given = {label: held for label, shape in offers if (held := given_for(label, shape))}
    variables = layout.unpack(_vector(name, distribution, layout, given))
    for label, held in given.items():
        # Where NumPyro replaces the record itself, its model graphs need to see where it came from.
        if held.by != "substitute" or not is_substituted(label, "deterministic"):
            variables[label] = _broadcast(label, held.value, variables[label].shape)
    return {label: numpyro.deterministic(label, value) for label, value in variables.items()}


def _vector(name: str, flow: CNFDistribution, layout: Layout, given: dict[str, Given]) -> Array:
    """The whole vector: sampled, unless values given by name stand in for it."""
    observed = [label for label, held in given.items() if held.by == "condition"]
    values = {label: held.value for label, held in given.items() if held.by != "do"}
    has_base, has_vector = is_substituted(f"{name}_base"), is_substituted(name)
    complete = len(values) == len(layout.shapes) and not layout.augment
    if observed or (values and not has_base and not has_vector):
        if not complete:
            raise _partial(name, list(values), layout)
        vector = layout.pack(values)
        handler: Any = handlers.condition if observed else handlers.substitute
        # Under a name of its own, it is out of the reach of a `reparam` for `name`.
        with handler(data={f"{name}_given": vector}):
            vector = numpyro.sample(f"{name}_given", flow)
        return numpyro.deterministic(
            name, jnp.broadcast_to(vector, jnp.broadcast_shapes(vector.shape, flow.shape()))
        )

    # A guide fixes a site's coordinates at the start, but a condition may be latent.
    by_reparam = False
    if flow.several_modes and get_conditions(flow.transforms):
        flow = flow.with_fields(several_modes=False)
        by_reparam = has_base or not is_claimed(name, flow.event_shape)
    reparam = handlers.reparam(config={name: TransformReparam()})
    with handlers.trace() as trace, reparam if by_reparam else contextlib.nullcontext():
        vector = numpyro.sample(name, flow.refine_steps())
    is_reparameterised = any(entry["type"] == "deterministic" for entry in trace.values())
    if is_reparameterised and has_vector and not has_base and not complete:
        raise ValueError(
            f"A value was given for {name!r}, but the model samples its base, so the value would "
            f"be ignored. Give {name + '_base'!r}, or each of {list(layout.names or 'x')}."
        )
    return vector


def _partial(name: str, labels: list[str], layout: Layout) -> ValueError:
    rest = [label for label in layout.names or () if label not in labels]
    return ValueError(
        f"Values were given for {labels} but not for {rest or 'the augmented coordinates'}, which "
        f"depend on them in the flow {name!r}. Give every variable, or use `handlers.do` to fix "
        "some and leave the rest as they are. To condition on some, sample the rest yourself and "
        "pass `flow.log_prob` of them all to `numpyro.factor`."
    )


def _broadcast(label: str, value: Any, shape: tuple[int, ...]) -> Array:
    value = jnp.asarray(value, float)
    try:
        return jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, shape))
    except ValueError as error:
        raise ValueError(
            f"The value given for {label!r} has shape {value.shape}, but it needs {shape}."
        ) from error


class PlainCoordinates(Messenger):
    """Give the flows in `numpyro.sample` the coordinates that files of formats 1 and 2 assume."""

    def __init__(self, fn: Callable):
        super().__init__(fn)
        self.has_changed_a_site = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        token = default_coordinates.set("plain")  # No handler sees a site inside NumPyro's `scan`.
        try:
            return super().__call__(*args, **kwargs)
        finally:
            default_coordinates.reset(token)

    def process_message(self, msg: Any) -> None:
        def is_fitted(node: Any) -> bool:
            is_flow = isinstance(node, CNFDistribution)
            return is_flow and node.layout is not None and node.coordinates == "default"

        if msg["type"] != "sample" or msg["is_observed"]:
            return
        nodes, structure = jax.tree.flatten(msg["fn"], is_fitted)
        if any(map(is_fitted, nodes)):
            nodes = [n.with_fields(coordinates="plain") if is_fitted(n) else n for n in nodes]
            msg["fn"], self.has_changed_a_site = jax.tree.unflatten(structure, nodes), True
