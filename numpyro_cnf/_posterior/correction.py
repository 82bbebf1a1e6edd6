"""Choose the cheapest correction that passes its own checks, and say what is in doubt."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from numpyro_cnf._distributions import accuracy
from numpyro_cnf._distributions.base import matmul
from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._model.target import Rows, Target, on_device
from numpyro_cnf._posterior.by_group import ByGroup
from numpyro_cnf._posterior.importance import Importance, importance_sample
from numpyro_cnf._posterior.tempered import Tempered, prior_flow, temper
from numpyro_cnf._search.gaussian import LARGE
from numpyro_cnf._search.mixture import Mixture
from numpyro_cnf._search.modes import Draw, Modes

# Past this gap, in nats, so few moves are accepted under a flow that its Gaussians serve better.
_USABLE_GAP = 6.0
INTERRUPTED = (
    "the fit was interrupted before it could be checked. Carry on with "
    "`fit_posterior(..., draws=posterior)`."
)


class Weighted(NamedTuple):
    """Draws from the posterior."""

    x: Rows
    weights: np.ndarray


class Correction(NamedTuple):
    """The evidence, what draws are corrected with, and why not to trust them."""

    importance: Importance
    weighted: Weighted | None
    """`None` if each call of `resample` takes a new importance sample."""
    log_evidence: float
    log_evidence_error: float
    doubt: str | None
    interrupted: bool
    by_group: ByGroup | None = None
    """`None` unless the importance sampling was within each group."""
    poor_groups: tuple[str, ...] = ()
    is_unresolved: bool = False
    """Whether the doubt is that the floats do not resolve the spread of the locals."""


@dataclasses.dataclass(frozen=True)
class Corrector:
    """The settings of one fit's correction."""

    rng: np.random.Generator
    labels: list[str]
    effort: float
    progress: Callable

    def __call__(
        self,
        target: Target,
        flow: Flow,
        modes: Modes,
        draw_prior: Draw,
        interrupted: bool,
        importance: Importance | None = None,
    ) -> Correction:
        """Correct a flow on the host. After Ctrl-C, only a short importance sample is taken.

        `importance` is that sample, if the caller has already taken it.
        """
        importance = importance or importance_sample(self.rng, target, flow, hurry=interrupted)
        tempered = None
        sampled = importance.passes and not modes.crowded
        if not sampled and not interrupted:
            start = flow
            if modes.crowded:
                start = prior_flow(draw_prior(self.rng, 1024), modes.gaussians)
            elif not importance.log_evidence - importance.elbo < _USABLE_GAP:
                start = Flow(flow.mixture)
            tempered, interrupted = self._temper(target, start, modes)
        best = tempered or importance
        unseen = 0 if tempered and modes.crowded else float(np.log1p(modes.unseen))
        unseen += tempered.unreached if tempered else 0
        error = total_error(best, target, flow, unseen)
        cause = None if sampled else _cause(tempered)
        doubt: str | None
        if modes.interrupted or (cause and interrupted):
            doubt = INTERRUPTED
        else:
            doubt = cause and f"{cause}. {self._remedy(modes)}"
        weighted = tempered and Weighted(tempered.x, tempered.weights)
        return Correction(importance, weighted, best.log_evidence, error, doubt, interrupted)

    def _temper(self, target: Target, flow: Flow, modes: Modes) -> tuple[Tempered | None, bool]:
        settings, whitening = (self.labels, self.effort, self.progress), flow.mixture.whitening
        dim, rank = whitening.axes.shape
        if flow.weights is not None or len(modes.gaussians) > 1 or modes.crowded or rank <= LARGE:
            return temper(self.rng, target, flow, modes.gaussians, *settings)
        # In a dense Gaussian's own units, a leapfrog step has two large products and not eight.
        root = whitening.scale * whitening.spread(np.eye(dim))
        loc, root, log_det = on_device((whitening.loc, root, whitening.log_det()))
        standard = target.through(lambda z: (loc + matmul(z, root), log_det))
        unit = Whitening(np.zeros(dim), np.ones(dim), np.eye(dim, 1), np.ones(1))
        mode = modes.gaussians[0]._replace(map=unit)
        tempered, interrupted = temper(self.rng, standard, Flow(Mixture(unit)), [mode], *settings)
        return tempered and tempered._replace(x=whitening(tempered.x)), interrupted

    def _remedy(self, modes: Modes) -> str:
        again = f"Fit again with `effort={4 * self.effort:g}`"
        if modes.crowded:
            return (
                f"There are more modes than the search can list. {again}, narrow the priors, or "
                "remove symmetries from the model, for example by ordering components."
            )
        return (
            "If latent sites have a latent scale, write them in non-centred form, as "
            f"`LocScaleReparam(0)` does. {again}, or run `FlowHMC(posterior)` to convergence."
        )


def total_error(best: Importance | Tempered, target: Target, flow: Flow, unseen: float) -> float:
    """The evidence's standard error, with rounding, solver error and mass that may be missing."""
    rounding = jnp.finfo(jnp.result_type(float)).eps * (abs(best.log_evidence) + target.dim)
    solver = 0 if flow.weights is None else accuracy.TOLERANCE / 2
    return float(np.linalg.norm([best.log_evidence_error, rounding, solver, unseen]))


def _cause(tempered: Tempered | None) -> str | None:
    if tempered is None:
        return "the flow is too far from the posterior to correct within the budget"
    return tempered.doubt
