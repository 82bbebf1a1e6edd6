"""Measure the rounding error of a fit, against float64, and choose the precision that it needs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_cnf._model import saturation
from numpyro_cnf._model.groups import Groups
from numpyro_cnf._model.model import Model, Params
from numpyro_cnf._model.program import Program
from numpyro_cnf._model.rounding import (
    ROUNDING_REMEDY,
    RUNS,
    evaluate_unperturbed,
    rounding_error,
)
from numpyro_cnf._model.target import Rows, Target, Values
from numpyro_cnf._x64 import set_x64


@dataclasses.dataclass(frozen=True)
class _Settings:
    max_density_error: float = 0.01
    """From this effect of float32 on the log evidence, in nats, a fit needs float64."""
    max_site_error: float = 0.03
    """The same for the error of a site's values, in its standard deviations."""
    max_saturated_mass: float = 0.003
    """The same for the mass within `saturated_steps` of a bound. More mass lies beyond those."""
    max_error: float = 0.1
    """A fit is not reliable if rounding that no precision removes may move its evidence so far."""
    saturated_steps: int = 30
    resolved_steps: int = 1000
    """At this many rounding steps from a bound, the density is accurate enough to compare with."""


_SETTINGS = _Settings()


class Rounding(NamedTuple):
    """What the precision of a model does to its posterior."""

    error: float
    """The estimated error of the log evidence, in nats."""
    is_sufficient: bool
    extrapolated_sites: tuple[str, ...] | None
    """If this precision is insufficient and a higher one works, the argument of `with_float64`."""

    def describe_failure(self) -> str | None:
        """Return why not to trust a fit that ended with this rounding, if it matters."""
        if self.error > _SETTINGS.max_error:
            return (
                f"the model's log density has a rounding error of about {self.error:.2g} nats "
                f"where the fit lies, over the limit of {_SETTINGS.max_error}. {ROUNDING_REMEDY}"
            )
        if self.extrapolated_sites is not None:
            return (
                "the posterior needs more precision than the fit had, which could not start again. "
                "Carry on with `fit_posterior(..., draws=posterior)`, which starts with more."
            )
        if not self.is_sufficient:
            return (
                "part of the posterior lies nearer to a bound than the fit could resolve. Call "
                "`numpyro.enable_x64()` before creating any array, or move the prior's mass inward."
            )
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class PrecisionCheck:
    """Compares `model` with the same model in float64, on the user's original data."""

    model: Model

    @functools.cached_property
    def _float64_model(self) -> Model:
        return self.model.with_float64()

    @functools.cached_property
    def _references(self) -> list[Callable[[], Program]]:
        """Tracers of the density in float64, best first. One that fails is removed."""
        model = self._float64_model
        examples = jax.ShapeDtypeStruct((model.dim,), np.float64), model.initial_params

        def call_float32(*args: object) -> jax.Array:
            return self.model.target.value(*jax.tree.map(lambda a: a.astype("float32"), args))

        # A model may mix dtypes that x64 cannot, as in a `scan` that starts from a float32 global.
        # Its float32 operations can still run in float64, though on data that are rounded.
        functions = [model.log_density] + [call_float32] * (not self.model.is_float64)
        return [functools.cache(functools.partial(Program.trace, f, *examples)) for f in functions]

    def _evaluate_reference(self, x: Rows, params: dict) -> tuple[Program, Values]:
        while len(self._references) > 1:
            with contextlib.suppress(Exception):  # A callback may also refuse float64 operands.
                return (program := self._references[0]()), evaluate_unperturbed(program, x, params)
            self._references.pop(0)
        return (program := self._references[0]()), evaluate_unperturbed(program, x, params)

    def measure(
        self,
        target: Target,
        draws: Rows,
        compared_count: int,
        perturbed_count: int = 0,
        groups: Groups | None = None,
    ) -> Rounding:
        """Measure the rounding error at `draws` from the posterior, or from an approximation.

        Args:
            target: The density of the model, whose tally counts the evaluations.
            draws: At least `compared_count` vectors. More of them resolve less mass at a bound.
            compared_count: The draws to evaluate in both precisions, a multiple of `RUNS`.
            perturbed_count: The draws at which to estimate the error of float64 itself.
            groups: The terms by group, if the fit sums those in place of calling `target`.
        """
        model, saturated_mass, saturated_sites = self.model, *self._measure_saturation(draws)
        x, error = self._choose_points(draws[:compared_count]), 0.0
        params = jax.tree.map(lambda a: np.asarray(a, float), target.params)
        is_compared = not model.is_float64 or model.extrapolated_sites
        with set_x64():
            if is_compared:
                target.tally.spend(len(x))
                reference, expected = self._evaluate_reference(x, params)
            else:
                reference = target.value
            if perturbed_count:
                target.tally.spend(RUNS * perturbed_count)
                errors = rounding_error(reference, x[:perturbed_count], params)
                # One draw may lie in a far tail, where the error has no effect.
                error = float(np.sort(np.nan_to_num(errors, posinf=0))[-2])
        difference = 0.0
        if is_compared:
            actual = groups.sum_terms(target, x) if groups else target.log_densities(x)
            difference = _estimate_evidence_error(actual, expected)
        error = float(np.linalg.norm([error, difference, saturated_mass]))
        is_saturated = saturated_mass > _SETTINGS.max_saturated_mass
        if model.is_float64:
            sites = tuple(dict.fromkeys(model.extrapolated_sites + saturated_sites))
            can_improve = is_saturated and sites != model.extrapolated_sites
            return Rounding(error, not is_saturated, sites if can_improve else None)
        if len(self._references) == 1:
            return Rounding(error, not is_saturated, None)
        is_sufficient = not (
            is_saturated
            or difference > _SETTINGS.max_density_error
            or find_rounded_sites(model, self._float64_model, x, params)
        )
        return Rounding(error, is_sufficient, None if is_sufficient else ())

    def supports_float64(self) -> bool:
        """Return whether the model, which is in float32, can be traced in float64."""
        try:
            with set_x64():
                self._references[0]()
        except Exception:
            return False
        return len(self._references) > 1

    def _measure_saturation(self, draws: Rows) -> tuple[float, tuple[str, ...]]:
        """Return the fraction of `draws` with an unresolved distance to a bound, and the sites."""
        model, dtype = self.model, np.float64 if self.model.is_float64 else np.float32
        low, high = saturation.find_resolved_limits(
            model.trace, model.layout, dtype, _SETTINGS.saturated_steps
        )
        limits = saturation.find_extrapolation_limits(
            model.trace, model.layout, model.extrapolated_sites
        )
        margin = saturation.MAX_EXTRAPOLATION / 2
        low = np.where(np.isfinite(limits[0]), limits[0] - margin, low)
        high = np.where(np.isfinite(limits[1]), limits[1] + margin, high)
        flags = {
            name: is_saturated.reshape(len(draws), -1).any(1)
            for name, is_saturated in model.layout.unpack((draws < low) | (draws > high)).items()
            if is_saturated.any()
        }
        return float(np.mean(np.any(list(flags.values()), 0))), tuple(flags)

    def _choose_points(self, draws: Rows) -> Rows:
        model = self.model
        if not model.is_float64:
            # Draws that float32 has already rounded would hide the error of that rounding.
            noise = np.random.default_rng(0).uniform(-0.5, 0.5, draws.shape)
            return draws + noise * np.spacing(draws.astype(np.float32))
        limits = model.trace, model.layout, np.float64, _SETTINGS.resolved_steps
        return np.clip(draws, *saturation.find_resolved_limits(*limits))


def is_prior_unresolved(prior_draws: Rows) -> bool:
    """Return whether float32 is too coarse even for the prior's spread in some coordinate."""
    low, high = np.quantile(np.nan_to_num(prior_draws), [0.25, 0.75], axis=0)
    magnitudes = np.minimum(np.abs(low), np.abs(high))
    with np.errstate(all="ignore"):
        steps = np.finfo(np.float32).eps * np.where(magnitudes < 1e38, magnitudes, 0)
        return bool(np.any(steps > _SETTINGS.max_site_error * (high - low)))


def _estimate_evidence_error(actual: Values, expected: Values) -> float:
    """Return the mean difference of two log densities, combined with a third of its spread."""
    actual, expected = (np.where(np.isfinite(v), v, -np.inf) for v in (actual, expected))
    highest = np.maximum(actual, expected)
    if not np.isfinite(highest).any():
        return 0.0
    # A draw of an approximation may lie where the posterior has no mass.
    top, middle = np.quantile(highest[np.isfinite(highest)], [1, 0.75])
    is_typical = highest >= middle - 10 * (top - middle + 1)
    differences = np.clip(actual[is_typical] - expected[is_typical], -1e6, 1e6)
    return float(np.hypot(differences.mean(), differences.std() / 3))


def find_rounded_sites(
    float32_model: Model | None, float64_model: Model, x: Rows, params: Params
) -> list[str]:
    """Return the sites whose values at the rows of `x` are too coarse in float32.

    Without `float32_model`, the sites are computed in float64 and only stored in float32.
    """
    functions = float64_model.site_functions
    names = tuple(n for n in functions.find_callback_free("values") if n in functions.value_names)
    if not names:
        return []
    expected = jax.device_get(float64_model.constrain(x, params, names=names))
    actual = float32_model and jax.device_get(float32_model.constrain(x, params, names=names))

    def is_rounded(name: str) -> bool:
        if not isinstance(values := expected[name], np.ndarray) or values.dtype.kind != "f":
            return False
        with np.errstate(all="ignore"):
            rounded = actual[name] if actual else values.astype(jnp.float32)
            is_finite = np.isfinite(values).all(0)
            error = np.sqrt(np.sum(np.mean((rounded - values) ** 2, 0), where=is_finite))
            spread = np.sqrt(np.sum(values.var(0), where=is_finite))
        # A site that varies only by float64's own rounding is a constant.
        return bool(_SETTINGS.max_site_error * spread < error < 1e7 * spread)

    return list(filter(is_rounded, names))
