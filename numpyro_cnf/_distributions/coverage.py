"""What a fitted block records of its rows, and the means to see where a model uses it."""

import contextlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Float

Watcher = Callable[[Any, Any, Any], Any]
"""Takes a flow or a block, a value, and its log density if one was asked for, which it returns."""

# This context is part of the key of JAX's caches, so a user's jitted function is traced again.
_watcher = jax.make_user_context(None)


class Coverage(eqx.Module):
    """Enough to tell later whether a point lies where the rows were."""

    rows: Float[Any, ""]
    """The number of independent rows that the data were worth."""
    scale: Float[Any, " dim"]
    """That of the base, which is normal, or wrapped normal for an angle."""
    conditions: Float[Any, "2 length"] | None
    """The least and the greatest standardised condition."""
    names: tuple[str, ...] | None = eqx.field(static=True)


def watching(watcher: Watcher | None) -> contextlib.AbstractContextManager:
    """Show `watcher` each use of a flow. NumPyro's handlers would miss those in a `factor`."""
    return _watcher(watcher)


def noted(user: Any, value: Any, log_prob: Any = None) -> Any:
    """Tell any watcher of a use, and return `log_prob`."""
    if (watcher := _watcher.value) is None:
        return log_prob
    with watching(None):
        return watcher(user, value, log_prob)
