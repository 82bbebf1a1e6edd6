"""What the default device is like, for the sizes and the precision that depend on it."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

# Work holds many arrays of its largest size at once: a gradient stores one for each stage.
_BYTES_PER_CELL = 2**11
_MOST_CELLS = 2**26


def _get_platform() -> str:
    """Return the platform of `jax.default_device`, or else that of the default backend."""
    chosen = jax.config.jax_default_device
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def on_cpu() -> bool:
    """Whether JAX computes on a CPU, and not on an accelerator."""
    return _get_platform() == "cpu"


def cells(in_cache: int) -> int:
    """The numbers in the largest array of one batch of work.

    A CPU is fastest with those that stay `in_cache`. An accelerator takes what its memory allows.
    """
    if on_cpu():
        return in_cache
    return min(_memory() // _BYTES_PER_CELL, _MOST_CELLS)


def _memory() -> int:
    """The bytes that JAX may use on this process's accelerator."""
    chosen = jax.config.jax_default_device
    device = chosen if hasattr(chosen, "platform") else jax.local_devices(backend=chosen)[0]
    return (device.memory_stats() or {}).get("bytes_limit", 2**33)


def widening(cells_per_batch: float, most: int) -> int:
    """A factor on a batch that suits a CPU. An accelerator that is not yet full runs it as fast."""
    return 1 if on_cpu() else power_of_two(cells(0) / 16 / cells_per_batch, 1, most)


def power_of_two(size: float, least: int, most: int) -> int:
    """`size` within its limits, rounded down so that few sizes are compiled."""
    return 2 ** int(np.log2(np.clip(size, least, most)))


def full_precision() -> str | None:
    """The precision to ask of products: a GPU's TF32 would move a log density by 0.02 nats."""
    # A CPU always has full precision, and asking for it there selects a slower kernel.
    return None if on_cpu() else "highest"


@contextlib.contextmanager
def full_products() -> Iterator[None]:
    """Ask for that precision in code that is not ours. As a decorator, it goes inside `jit`."""
    with jax.default_matmul_precision(full_precision()):
        yield
