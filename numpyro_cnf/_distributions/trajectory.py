"""States on the way through stacked blocks."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions.transforms import Transform

from numpyro_cnf._distributions.support import flatten
from numpyro_cnf._distributions.transform import CNFTransform


def states_along(transforms: Iterable[Transform], x: Array, num_times: int) -> Array:
    """States at evenly spaced times over all blocks, each passed through the later fixed maps."""
    parts = flatten(transforms)
    spans = [abs(p.t1 - p.t0) for p in parts if isinstance(p, CNFTransform)]
    remaining = np.linspace(0, sum(spans), num_times)
    frames = jnp.broadcast_to(x, (num_times, *x.shape))
    for part in parts:
        if not isinstance(part, CNFTransform):
            frames = part(frames)
            continue
        # The last frame has been through every earlier block, so it is this block's input.
        span, started = abs(part.t1 - part.t0), remaining > 0
        if started.any():
            ts = part.t0 + np.sign(part.t1 - part.t0) * np.minimum(remaining[started], span)
            frames = frames.at[started].set(part.trajectory(frames[-1], ts))
        remaining = remaining - span
    return frames
