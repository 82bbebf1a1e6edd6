"""Signs that a model has no posterior to find, or no gradient to find it by."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._model.rounding import ROUNDING_REMEDY
from numpyro_cnf._model.target import Rows, Values
from numpyro_cnf._search.ascent import Density
from numpyro_cnf._search.gaussian import Gaussian, elbo
from numpyro_cnf._search.penalties import mask_penalties

UNRESOLVED = 10.0
"""From this estimate of its rounding error, which is generous, a log density is nats off."""
# The highest of many points may have been raised by this many times the usual rounding error.
_MAX_ROUNDING_FACTOR = 10.0


class NoFiniteDensity(ValueError):
    """The log density is not finite at any point that the search tried."""


def require_gradient(target: Density, gaussian: Whitening, labels: list[str], probes: int) -> None:
    """Raise if the gradient is NaN over much of a mode."""
    noise = np.random.default_rng(0).standard_normal((probes, target.dim))
    lacking = target.lacks_gradient(gaussian(noise)).mean(0) > 0.25
    if lacking.any():
        raise ValueError(
            f"The model's density is finite, but its gradient in {_named(labels, lacking)} is not. "
            "The usual cause is a `jnp.where` whose unused branch is NaN or infinite. Pass that "
            "branch a safe value, as in `jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)`."
        )


def impropriety(target: Density, gaussian: Whitening, labels: list[str], probes: int) -> str | None:
    """What to tell the user, if the density does not fall off along some direction."""
    noise = np.random.default_rng(0).standard_normal((probes, target.dim))
    widest = gaussian.axes.T[np.argsort(-gaussian.stretch)[:2]]
    coordinates = np.arange(target.dim) == np.argsort(-gaussian.scale)[:32, None]
    directions = gaussian.scale * np.r_[coordinates, gaussian.spread(widest)]
    evaluate = mask_penalties(target.evaluate)
    level = elbo(evaluate, gaussian, noise)

    def is_flat(shift: np.ndarray) -> bool:
        moved = gaussian.with_fields(loc=gaussian.loc + shift)
        return elbo(evaluate, moved, noise) > level - 2

    def along(direction: np.ndarray) -> str:
        return _named(labels, np.abs(direction) >= 0.3 * np.abs(direction).max())

    for direction in np.r_[directions, -directions]:
        # A fit that a step in the density has stopped may be far too narrow to set the scale.
        farthest = max(100, 10 / np.max(np.abs(direction) / (1 + np.abs(gaussian.loc))))
        if all(is_flat(r * direction) for r in sorted({10, 30, 100, farthest})):
            is_rounded = target.rounding(gaussian.loc[None])[0] > UNRESOLVED
            other = f" If it has one, the density is mostly rounding error. {ROUNDING_REMEDY}"
            return (
                "The posterior looks improper: its density does not fall off along "
                f"{along(direction / gaussian.scale)}. Give each such variable a proper prior."
                + other
                * bool(is_rounded)
            )
    # A ridge without end stretches the fit until rounding hides its width.
    epsilon = jnp.finfo(jnp.result_type(float)).eps
    rounding = 3 * epsilon * (1 + np.abs(gaussian.loc) / gaussian.scale)
    blurred = np.linalg.norm(gaussian.axes.T * rounding, axis=1) + 2e-7 > gaussian.stretch
    if blurred.any():
        return (
            "The posterior looks improper, or too narrow for this precision, along "
            f"{along(gaussian.axes.T[blurred][0])}. Give each such variable a proper prior, "
            "centre it, or call `numpyro.enable_x64()`."
        )
    return None


def _named(labels: list[str], chosen: np.ndarray) -> str:
    return ", ".join(np.array(labels)[chosen][:6])


def is_raised_by_rounding(
    estimate_rounding: Callable[[Rows], Values], best: Gaussian, x: np.ndarray, value: float
) -> bool:
    """Return whether rounding, of which the `best` mode has far less, explains `value` at `x`."""
    if best.distance(x) < 1 + np.sqrt(len(x)):
        return False
    if (error := estimate_rounding(x[None])[0]) < UNRESOLVED:
        return False
    if value - _MAX_ROUNDING_FACTOR * error > best.elbo + best.log_density(best.map.loc):
        return False
    return error > _MAX_ROUNDING_FACTOR * estimate_rounding(best.map.loc[None])[0]
