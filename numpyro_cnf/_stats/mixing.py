"""Whether Markov moves have mixed a population of particles."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Columns = Float[np.ndarray, "particles columns"]
_COMPONENTS = 4


class Summaries(NamedTuple):
    """Bounded functions of a particle: each column, and the columns' leading components.

    A slow direction may be spread too thinly over the columns to show in any one of them.
    """

    loc: np.ndarray
    scale: np.ndarray
    components: np.ndarray

    @classmethod
    def of(cls, rng: np.random.Generator, columns: Columns) -> "Summaries":
        """Summaries at the scale of this population."""
        loc, scale = np.nanmedian(columns, 0), np.nanstd(columns, 0) + 1e-30
        bounded = np.nan_to_num(np.tanh((columns - loc) / scale))
        axes = rng.standard_normal((len(loc), min(_COMPONENTS, len(loc))))
        for _ in range(20):
            axes = np.linalg.qr(bounded.T @ (bounded @ axes))[0]
        return cls(loc, scale, axes)

    def __call__(self, columns: Columns) -> Columns:
        bounded = np.nan_to_num(np.tanh((columns - self.loc) / self.scale))
        return np.c_[bounded, bounded @ self.components]


def correlation(start: Columns, end: Columns) -> np.ndarray:
    """The correlation of each column with its earlier self. It is zero for a constant."""
    variance = start.var(0) + end.var(0)
    squares = np.mean((end - start) ** 2, 0)
    return 1 - np.divide(squares, variance, out=np.ones_like(variance), where=variance > 1e-12)


def memory(start: Columns, halfway: Columns, end: Columns, *, within_modes: bool) -> np.ndarray:
    """What each column keeps of its start, as a correlation.

    Particles that stay in separate modes never forget which. What counts then is whether their
    squared displacement still grows: in an autoregression, it does so by the square root of the
    correlation. Its median ignores the few that change modes.
    """
    plain = correlation(start, end)
    if not within_modes:
        return plain
    half, whole = (np.median((later - start) ** 2, 0) for later in (halfway, end))
    growth = np.divide(whole, half, out=np.full_like(whole, 2), where=half > 0) - 1
    return np.minimum(plain, growth * np.abs(growth))
