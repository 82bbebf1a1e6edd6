"""Save and load flows and posteriors."""

import itertools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from numpyro_cnf._distributions.distribution import CNFDistribution, require_flow
from numpyro_cnf._io import codec, container
from numpyro_cnf._io.migrations import migrated
from numpyro_cnf._io.saved_posterior import SavedPosterior, describe_posterior
from numpyro_cnf._posterior.posterior import Posterior
from numpyro_cnf._x64 import set_x64


def save(path: str | os.PathLike, distribution: CNFDistribution | Posterior) -> None:
    """Write a flow, or the result of `fit_posterior`, to one safetensors file.

    The write is atomic: if it fails or is killed, any old file at `path` stays whole.
    Saving a posterior runs no callback of its model.

    Examples:
        >>> field = cnf.MLPField(2, key=jax.random.key(0))
        >>> flow = cnf.CNFDistribution(dist.Normal(jnp.zeros(2), 1.0), cnf.CNFTransform(field))
        >>> cnf.save("flow.safetensors", flow)
        >>> cnf.load("flow.safetensors").event_shape
        (2,)
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"The path comes first, as in `save(path, flow)`, but got {type(path).__name__}."
        )
    arrays: dict[str, np.ndarray] = {}
    if isinstance(distribution, Posterior):
        with distribution.model.enter_precision():
            contents = describe_posterior(distribution)
            description = {"posterior": codec.encode(contents, "posterior", arrays)}
    else:
        flow = require_flow("distribution", distribution)
        description = {"distribution": codec.encode(flow, "distribution", arrays)}
    container.write(path, description, arrays)


def load(
    path: str | os.PathLike,
    *,
    field: Callable | Sequence[Callable] | None = None,
    embedding: Callable | None = None,
    model: Callable | None = None,
    model_args: tuple = (),
    model_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Read what `save` wrote: a `CNFDistribution` or a `Posterior`. No code in the file runs.

    Args:
        path: The file.
        field: For a flow with a custom field, a template of the same structure, whose arrays
            are replaced by the saved ones. Give a list if the custom blocks differ.
        embedding: For a flow with an embedding, such a template of that module.
        model: For a posterior, the model that it was fitted to.
        model_args: The model's positional arguments, as they were in the fit.
        model_kwargs: The model's keyword arguments, as they were in the fit.

    Examples:
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal()), 1.0), obs=y)
        >>> key = jax.random.key(0)
        >>> cnf.save("fit", cnf.fit_posterior(key, model, model_args=(2.0,), progress_bar=False))
        >>> round(cnf.load("fit", model=model, model_args=(2.0,)).log_evidence, 2)
        -2.27
    """
    text, arrays, version = container.read(path)
    fields = iter(field) if isinstance(field, Sequence) else itertools.repeat(field)
    templates = codec.Templates(fields, embedding)
    try:
        ((kind, node),) = json.loads(text).items()
        node = migrated(kind, node, arrays, version)
        if kind == "distribution":
            return require_flow("distribution", codec.decode(node, arrays, templates))
        with set_x64(any(array.dtype == np.float64 for array in arrays.values())):
            saved = SavedPosterior.from_contents(codec.decode(node, arrays, templates), version)
    except codec.Refusal:
        raise
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(
            f"{path} does not describe a valid flow ({error!r:.200}). Save it again."
        ) from error
    if model is None:
        raise ValueError(
            f"{path} holds a posterior, which needs its model: "
            "`load(path, model=model, model_args=..., model_kwargs=...)`."
        )
    return saved.restore(path, model, model_args, model_kwargs)
