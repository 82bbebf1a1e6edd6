"""Points beyond a flow's data, where a later posterior may lie and its solver must still hold."""

import jax.numpy as jnp
from jax import Array
from numpyro.distributions.transforms import ComposeTransform, IdentityTransform, Transform

from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.support import flatten
from numpyro_cnf._distributions.transform import is_block

_SPREAD = 1.5


def split_after_blocks(flow: CNFDistribution) -> tuple[list[Transform], list[Transform]]:
    """The transforms up to the last block, and the fixed maps after it."""
    parts = flatten(flow.transforms)
    cut = 1 + max(i for i, part in enumerate(parts) if is_block(part))
    return parts[:cut], parts[cut:]


def widened(flow: CNFDistribution, x: Array) -> Array:
    """The rows of `x` at one and a half times their spread, as the last block sees them."""
    fixed = ComposeTransform([IdentityTransform(), *split_after_blocks(flow)[1]])
    u = jnp.nan_to_num(fixed.inv(x), posinf=0, neginf=0)
    return fixed(u.mean(0) + _SPREAD * (u - u.mean(0)))
