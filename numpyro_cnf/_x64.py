"""Switch JAX's precision without reusing NumPy arrays that it converted in the other one.

JAX caches the conversion of a NumPy array by its identity, for as long as any traced function holds
the result. The key includes neither the x64 mode nor the contents. After NUTS has run on a model's
float64 globals, a trace under x64 would therefore silently read them rounded to float32.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterator

import jax
import numpy as np


@contextlib.contextmanager
def set_x64(enabled: bool = True) -> Iterator[None]:
    """Like `jax.enable_x64`, but no converted array passes between the two modes."""
    if enabled == jax.config.jax_enable_x64:
        yield
        return
    clear_conversion_cache()
    try:
        with jax.enable_x64(enabled):
            yield
    finally:
        clear_conversion_cache()


def clear_conversion_cache() -> None:
    """Make JAX convert each NumPy array again, from its current contents."""
    # The cache has no method for this. It removes an entry when a weak reference calls back.
    for reference in gc.get_referents(*_find_conversion_caches()):
        if isinstance(reference, weakref.ref) and reference.__callback__ is not None:
            reference.__callback__(reference)


@functools.cache
def _find_conversion_caches() -> list[object]:
    """Return the caches that hold a weak reference to a traced array. JAX does not export them."""
    array = np.zeros(2)
    jaxpr = jax.make_jaxpr(lambda: jax.lax.neg(array))()
    referrers = gc.get_referrers(*weakref.getweakrefs(array))
    del jaxpr  # It has kept the entry alive.
    return [cache for cache in referrers if type(cache).__name__ == "WeakKeyWeakValueCache"]
