"""When a fit checks its precision, and whether it starts again in a higher one."""

import contextlib
import math
from collections.abc import Callable

import numpy as np

from numpyro_cnf._model.groups import Groups
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.precision import PrecisionCheck, Rounding, is_prior_unresolved
from numpyro_cnf._model.rounding import RUNS
from numpyro_cnf._model.target import Exhausted, Rows, Target
from numpyro_cnf._search.modes import Draw
from numpyro_cnf._training.loop import History

# The most draws at which to perturb the density, and at which to look for mass at a bound.
_MAX_PERTURBED_DRAWS, _MAX_DRAWS = 16, 2048
_MAX_DRAWN_ELEMENTS = 2**16


class InsufficientPrecision(Exception):
    """The fit must start again, with `model.with_float64(extrapolated_sites)`."""

    def __init__(self, extrapolated_sites: tuple[str, ...]):
        self.extrapolated_sites = extrapolated_sites


class PrecisionGuard:
    """Its methods raise `InsufficientPrecision`. `agree` gives every process the first's value."""

    def __init__(self, model: Model, cap: int | None, history: History, agree: Callable):
        self._model, self._cap, self._history, self._agree = model, cap, history, agree
        self._check = PrecisionCheck(model)
        self._compared_count = 2 * RUNS if cap else 4 * RUNS
        self._perturbed_count = int(np.clip((cap or math.inf) / 1000, 4, _MAX_PERTURBED_DRAWS))

    @property
    def draw_count(self) -> int:
        """The number of draws that `check_draws` should get."""
        count = _MAX_DRAWN_ELEMENTS // self._model.dim
        return int(np.clip(count, self._compared_count, _MAX_DRAWS))

    def count_final_evaluations(self, target: Target) -> int:
        """Return the most evaluations that the final `check_draws` takes."""
        return RUNS * self._perturbed_count + 2 * max(self._compared_count, target.block)

    def retry_in_float64(self) -> None:
        """Raise, unless the model is in float64 already or cannot be traced in it."""
        if not self._model.is_float64 and self._check.supports_float64():
            raise InsufficientPrecision(())

    def check_prior(self, draw_prior: Draw) -> None:
        """Raise if float32 cannot resolve the prior, so that a search in it would be wasted."""
        with contextlib.suppress(Exhausted):
            draws = draw_prior(np.random.default_rng(0), self._compared_count)
            if self._agree(is_prior_unresolved(draws)):
                self.retry_in_float64()

    def check_draws(
        self, target: Target, draws: Rows, groups: Groups | None = None, is_final: bool = False
    ) -> Rounding:
        """Measure rounding at `draws`. Raise if the fit can still start again to remove it."""
        counts = self._compared_count, self._perturbed_count * is_final
        rounding = self._agree(self._check.measure(target, draws, *counts, groups))
        can_restart = not (self._history.interrupted or (is_final and self._cap))
        if rounding.extrapolated_sites is not None and can_restart:
            raise InsufficientPrecision(rounding.extrapolated_sites)
        return rounding
