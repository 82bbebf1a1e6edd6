"""Lattice rules: points in the unit cube that average a smooth periodic function well."""

import functools

import numpy as np

SIZES = (5, 8, 13, 21, 34, 55, 89, 144, 233, 377, 610, 987)
"""Fibonacci's numbers, which give the best lattices in two dimensions."""


@functools.cache
def generator(size: int, dim: int) -> np.ndarray:
    """The vector whose multiples, modulo one, are the points.

    Each entry in turn minimises the worst error (Sloan and Reztsov 2002).
    """
    options = np.flatnonzero(np.gcd(np.arange(size), size) == 1)
    t = np.outer(options, np.arange(size)) % size / size
    factors, product, chosen = 1 + 3 * (t**2 - t + 1 / 6), np.ones(size), []
    for _ in range(dim):
        chosen.append(np.argmin(np.round(factors @ product, 9)))
        product = product * factors[chosen[-1]]
    return options[chosen] / size
