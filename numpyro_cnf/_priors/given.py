"""Ask the enclosing handlers which values they hold for a name, and leave no trace of it.

`condition`, `do` and `Predictive` act only on sample sites, and a flow's named variables are
deterministic ones. So each name is first offered to them as a site that is never recorded.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.primitives import apply_stack


class Given(NamedTuple):
    """A handler's value for a site, and the handler's kind."""

    value: Any
    by: Literal["substitute", "condition", "do"]


class _Unrecorded(dict):
    """A message that `trace` passes over, as it does any message that has no name."""

    def __contains__(self, key: object) -> bool:
        return key != "name" and super().__contains__(key)

    def copy(self) -> "_Unrecorded":
        return _Unrecorded(self)


def _offer(kind: str, name: str, shape: tuple[int, ...]) -> tuple[dict, bool]:
    blank = np.zeros(shape, np.float32)
    message = _Unrecorded(
        type=kind,
        name=name,
        fn=dist.ImproperUniform(constraints.real, (), shape),
        args=(),
        kwargs={"rng_key": None, "sample_shape": ()},
        value=blank,
        scale=None,
        # As an observed site it draws no key and no starting value. `condition` writes `True`.
        is_observed=1,
        intermediates=[],
        cond_indep_stack=[],
        infer={},
    )
    return message, apply_stack(message)["value"] is not blank


def given_for(name: str, shape: tuple[int, ...]) -> Given | None:
    """What the handlers would make of a sample site `name` of this shape."""
    message, changed = _offer("sample", name, shape)
    if not changed:
        return None
    if message["is_observed"] is not True:
        return Given(message["value"], "substitute")
    return Given(message["value"], "do" if message["name"].endswith("__CF") else "condition")


def is_claimed(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a handler has a value or a reparameterisation for a sample site `name`."""
    try:
        return given_for(name, shape) is not None
    except AssertionError:  # NumPyro's reparameterisers assert that a site has no value.
        return True


def is_substituted(name: str, kind: str = "mutable") -> bool:
    """Whether a site of this kind would get a value. Only `substitute` acts on the default kind."""
    return _offer(kind, name, ())[1]
