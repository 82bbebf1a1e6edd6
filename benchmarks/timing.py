"""Time calls, and time them against one another."""

import time

import jax
import numpy as np


def timed(function):
    """The result of one call, and its seconds."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start


def race(functions, seconds):
    """Each function's first call, and its median later call over five interleaved rounds."""
    first = [timed(function)[1] for function in functions]
    later = [[] for _ in functions]
    for _ in range(5 if seconds else 1):
        for function, times in zip(functions, later, strict=True):
            stop = time.perf_counter() + seconds / 5
            times.append(timed(function)[1])
            while time.perf_counter() < stop:
                times.append(timed(function)[1])
    return first, [float(np.median(times)) for times in later]


def cold():
    """Forget all compiled code, so that the next timing includes its compilation."""
    jax.clear_caches()
