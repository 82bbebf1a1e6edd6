"""Carry a float64 chain through `MCMC`'s float32 state, as rounded values and their remainders."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_cnf._distributions.layout import Layout

_RESIDUAL = "_float64_residual"


def split_residual(layout: Layout, z: Mapping, energy: Array) -> tuple[dict[str, Array], Array]:
    """Return the sites and the energy of each chain rounded to float32, with a further site."""
    exact = jnp.column_stack([layout.pack(z), energy])
    # XLA may remove a pair of casts, but never this.
    rounded = jax.lax.reduce_precision(exact, exponent_bits=8, mantissa_bits=23)
    return layout.unpack(rounded[:, :-1]) | {_RESIDUAL: exact - rounded}, rounded[:, -1]


def restore_vector(layout: Layout, z: Mapping) -> Array:
    """Return the vector of the sites in `z`, with any remainder that `split_residual` kept."""
    return layout.pack(z) + z[_RESIDUAL][..., :-1] if _RESIDUAL in z else layout.pack(z)


def restore_energy(z: Mapping, energy: Array) -> Array:
    """Return `energy` with the remainder that `split_residual` kept in `z`."""
    return energy + z[_RESIDUAL][..., -1]
