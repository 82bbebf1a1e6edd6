"""From a target through the search, the Gaussians and the flow to the correction."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp, softmax

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._guides.guide import AutoCNFNormal
from numpyro_cnf._guides.start import (
    TRUNCATED,
    Start,
    probe_of,
    search,
    search_structure,
    start_from,
    structured_start,
)
from numpyro_cnf._guides.store import Store
from numpyro_cnf._guides.structured import StructuredFlow, globals_of
from numpyro_cnf._guides.training import Problem, Trained, Trainer, calibrated
from numpyro_cnf._model.groups import NotSeparable
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.target import GIVE_NAN, Exhausted, Rows, Target, Values
from numpyro_cnf._posterior import missing_mass, reach
from numpyro_cnf._posterior.capped import LEAST_EFFECTIVE, correct_within
from numpyro_cnf._posterior.correction import Correction, Corrector
from numpyro_cnf._posterior.earlier import Earlier
from numpyro_cnf._posterior.importance import importance_sample
from numpyro_cnf._posterior.parameters import SETTLED, Parameters
from numpyro_cnf._posterior.posterior import Posterior
from numpyro_cnf._posterior.precision_guard import PrecisionGuard
from numpyro_cnf._posterior.structured import StructuredFit
from numpyro_cnf._posterior.tempered import explore, prior_flow
from numpyro_cnf._search.connectivity import count_modes
from numpyro_cnf._search.defects import NoFiniteDensity
from numpyro_cnf._search.gaussian import Gaussian
from numpyro_cnf._search.mixture import Mixture, draw_from_modes
from numpyro_cnf._search.modes import Draw, Modes
from numpyro_cnf._training import hosts

# Whole fits, each at better values of the model's own parameters.
_MOST_REFITS = 4
# The most coordinates for which the general path may succeed where a structured one has failed.
_RETRIED = 1000
_PROBE_POINTS = 8
# The shares of a cap for the search: what it aims for, and where it is cut off.
_SEARCH = 0.2, 0.6
# The share of the rest for training, and the share of that for earlier draws.
_TRAINING, _GUIDANCE = 0.6, 0.25
# The most earlier draws that the search starts from. Each stands for this many of its evaluations.
_STARTS, _START_COST = 256, 200
# The arguments that every search starts with.
type _Problem = tuple[np.random.Generator, Model, Target, Draw, Rows, float, Callable]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The settings and the stages of one fit."""

    rng: np.random.Generator
    guide: AutoCNFNormal
    model: Model
    chosen: Rows
    tempered_search: bool
    trainer: Trainer
    progress: Callable
    earlier: Earlier
    cap: int | None

    def run(self) -> Posterior:
        """Fit the model, or raise `InsufficientPrecision`."""
        if self.cap:
            posterior = self.capped(self.model.target.within(self.cap))
        elif self.model.sites_of("param"):
            posterior = self.with_parameters()
        else:
            posterior = self(self.model.target)
        return self.with_reach(posterior)

    def __call__(self, target: Target) -> Posterior:
        """Fit with no cap on the evaluations."""
        rng, model, trainer, earlier = (
            self.rng,
            self.model,
            self.trainer,
            self.earlier.checked(target),
        )
        draw_prior, chosen = model.prior(target), self._starts(earlier, _STARTS)
        self._precision.check_prior(draw_prior)
        if self.tempered_search:
            wide = prior_flow(draw_prior(rng, 1024), [])
            chosen = np.r_[chosen, explore(rng, target, wide, trainer.effort)]
        problem = rng, model, target, draw_prior, chosen, trainer.effort, self.progress
        if result := self._agreed(self._structured(problem)):
            return self._completed(self._posterior, target, *result, None)
        modes = self._modes(problem, earlier)
        target = target.with_floor(modes.floor)
        for remaining_attempts in reversed(range(missing_mass.MAX_ATTEMPTS)):
            start = self._completed(start_from, rng, model, target, modes.gaussians, model.layout)
            start = self._agreed(start)
            flow, store = self._trained(target, modes, start, earlier, math.inf)
            arguments = target, flow, modes, draw_prior, remaining_attempts > 0
            flow, outcome = self._agreed((flow, self._completed(self._correct, *arguments)))
            if isinstance(outcome, Correction):
                break
            modes = modes._replace(gaussians=[*modes.gaussians, outcome])
            earlier = Earlier(earlier.x[:0], store)
        modes = self._completed(self._count_modes, target.log_densities, modes)
        return self._completed(self._posterior, target, modes, start, flow, outcome, store)

    def _correct(
        self, target: Target, flow: Flow, modes: Modes, draw_prior: Draw, can_retry: bool
    ) -> Correction | Gaussian:
        """Return the correction of `flow`, or a Gaussian for mass that it misses, to retry with."""
        rng, effort, history = self.rng, self.trainer.effort, self.trainer.history
        correct = Corrector(rng, self.model.layout.labels(), effort, self.progress)
        density = missing_mass.Density(
            target.log_densities, target.cost, draw_prior, target.rounding
        )
        importance = importance_sample(rng, target, flow, hurry=history.interrupted)
        # A Gaussian on the missing mass is quicker and surer than tempering across a step.
        if can_retry and not (importance.passes or modes.crowded or history.interrupted):
            missing = missing_mass.estimate_missing_mass(
                rng,
                density,
                flow,
                modes.gaussians,
                log_evidence=importance.log_evidence,
                draw_count=missing_mass.choose_draw_count(density, target.dim, effort),
            )
            if missing.gaussian:
                return missing.gaussian
        correction = correct(target, flow, modes, draw_prior, history.interrupted, importance)
        history.interrupted |= correction.interrupted
        if modes.crowded:  # Tempering has started from the prior.
            return correction
        correction, missing = missing_mass.check_correction(
            rng, density, flow, modes.gaussians, correction, effort
        )
        return (can_retry and not history.interrupted and missing.gaussian) or correction

    def _count_modes(self, log_densities: Callable[[Rows], Values], modes: Modes) -> Modes:
        count = len(modes.gaussians)
        with contextlib.suppress(Exhausted):
            count = count_modes(log_densities, [mode.map for mode in modes.gaussians])
        return modes._replace(separate_count=self._agreed(count))

    def _structured(self, problem: _Problem) -> tuple | None:
        """The modes, start, flow and correction of a model with structure, if they are to stand."""
        rng, model = self.rng, self.model
        if not (structure := search_structure(*problem, self.guide.subsampled_plate)):
            return None
        marginal, modes = structure.marginal, structure.modes
        if modes.impropriety and not model.improper_sites:
            self._precision.retry_in_float64()
        _require_proper(modes)
        start = structured_start(rng, model, structure)
        gaussians = StructuredFlow(Flow(start.mixture), marginal.conditional).on_host()
        x = gaussians.draw(np.random.default_rng(0), self._precision.draw_count)[0]
        self._completed(self._precision.check_draws, marginal.target, x, structure.groups)
        # Its networks are too small to gain from a mesh.
        trainer = dataclasses.replace(self.trainer, mesh=None)
        with contextlib.suppress(NotSeparable):
            fit = StructuredFit(rng, model, trainer, self.progress, problem[3])
            flow, correction, may_retry = self._completed(fit, structure, start)
            if correction.is_unresolved and not correction.interrupted:
                self._precision.retry_in_float64()
            may_retry &= model.dim <= _RETRIED and not correction.interrupted
            if not (correction.doubt and may_retry):
                modes = self._count_modes(lambda theta: marginal.evaluate(theta)[0], modes)
                return modes, start, flow, correction
        return None

    def _agreed[T](self, value: T) -> T:
        """The first process's `value`, with all else that its later decisions depend on."""
        history, tally, source = (
            self.trainer.history,
            self.model.target.tally,
            self.rng.bit_generator,
        )
        mine = value, source.state, tally.count, vars(history)
        value, source.state, tally.count, past = hosts.agreed(mine, self.trainer.mesh)
        vars(history).update(past)
        return value

    def capped(self, target: Target) -> Posterior:
        """Fit within the cap, which `target` enforces."""
        assert self.cap
        rng, model, tally, earlier, probe = self.rng, self.model, target.tally, self.earlier, None
        cap, history = self.cap - tally.count, self.trainer.history
        allowance = int(_SEARCH[0] * cap)
        tally.limit = tally.count + int(_SEARCH[1] * cap)
        try:
            # An earlier fit may have ended, too late to start again, in too low a precision.
            if earlier.flow and len(earlier.x) >= self._precision.draw_count // 2:
                self._precision.check_draws(target, earlier.x)
            earlier, probe = earlier.checked(target), probe_of(target)
        except Exhausted:
            earlier = Earlier(earlier.x, Store.empty(target.dim))
        chosen = self._starts(earlier, min(_STARTS, 2 + allowance // _START_COST))
        draw_prior = model.prior(target)
        self._precision.check_prior(draw_prior)
        problem = rng, model, target, draw_prior, chosen, 1, self.progress
        modes = self._modes(problem, earlier, allowance)
        target = target.with_floor(modes.floor)
        modes = self._count_modes(target.log_densities, modes)
        tally.failures = []
        checks = self._precision.count_final_evaluations(target)
        density = missing_mass.Density(
            target.log_densities, target.cost, draw_prior, target.rounding
        )
        outside_count = missing_mass.choose_capped_draw_count(cap, target.block)
        for attempt in range(missing_mass.MAX_ATTEMPTS, 0, -1):
            shares = softmax([mode.elbo for mode in modes.gaussians])
            mixture = Mixture.of([mode.map for mode in modes.gaussians], shares)
            start = Start(mixture, False, probe, floor=modes.floor)
            left = max(tally.left - checks - outside_count, 0)
            most = np.clip(left - 1.25 * LEAST_EFFECTIVE, _TRAINING / 2 * left, _TRAINING * left)
            flow, store = self._trained(target, modes, start, earlier, most)
            missing = self._agreed(
                self._find_missing_mass(density, flow, modes, store, outside_count)
            )
            if missing.gaussian is None or attempt == 1:
                break
            modes = modes._replace(gaussians=[*modes.gaussians, missing.gaussian])
            earlier = Earlier(earlier.x[:0], store)
        most = max(int(tally.left) - checks, 0)
        correction, new = self._completed(correct_within, rng, target, flow, modes, history, most)
        correction = missing.apply_to(correction)
        if tally.failures:
            doubt = (
                f"the model raised an error ({tally.failures[0]}). {GIVE_NAN} Then carry on with "
                "`fit_posterior(..., draws=posterior)`."
            )
            correction = correction._replace(doubt=doubt)
        tally.failures = None
        flow, correction = self._agreed((flow, correction))
        start = start._replace(truncated=correction.importance.rejected > TRUNCATED)
        result = target, modes, start, flow, correction, store.joined(new)
        return self._completed(self._posterior, *result)

    def _find_missing_mass(
        self, density: missing_mass.Density, flow: Flow, modes: Modes, store: Store, draw_count: int
    ) -> missing_mass.MissingMass:
        """Under a cap, look for missing mass before the correction spends what is left."""
        history, log_weights = self.trainer.history, store.log_weights[len(store.x) // 2 :]
        if not len(log_weights) or history.interrupted:
            return missing_mass.MissingMass(0.0)
        try:
            return missing_mass.estimate_missing_mass(
                self.rng,
                density,
                flow,
                modes.gaussians,
                log_evidence=logsumexp(log_weights) - np.log(len(log_weights)),
                draw_count=draw_count,
            )
        except Exhausted:  # Too little is then left for the correction to pass.
            return missing_mass.MissingMass(0.0)
        except KeyboardInterrupt:
            history.interrupted = True
            return missing_mass.MissingMass(0.0)

    @functools.cached_property
    def _precision(self) -> PrecisionGuard:
        return PrecisionGuard(self.model, self.cap, self.trainer.history, self._agreed)

    def _starts(self, earlier: Earlier, most: int) -> Rows:
        """The first start is the user's choice, or else an earlier draw."""
        parts = self.chosen, earlier.x[:most]
        return np.concatenate(parts if self.chosen.any() else parts[::-1])

    def _modes(self, problem: _Problem, earlier: Earlier, allowance: int | None = None) -> Modes:
        try:
            modes = self._agreed(search(*problem, allowance=allowance, known=earlier.modes))
        except NoFiniteDensity:
            self._precision.retry_in_float64()
            raise
        self.trainer.history.interrupted |= modes.interrupted
        target = problem[2]
        target.tally.limit = self.cap or math.inf
        x = draw_from_modes(np.random.default_rng(0), modes.gaussians, self._precision.draw_count)
        with contextlib.suppress(Exhausted):
            if not modes.interrupted:
                self._completed(self._precision.check_draws, target, x)
        _require_proper(modes)
        return modes._replace(num_starts=modes.num_starts + earlier.num_starts)

    def _trained(
        self, target: Target, modes: Modes, start: Start, earlier: Earlier, allowance: float
    ) -> Trained:
        """Train a new flow, or the earlier one if the search has found nothing new."""
        flow, known = Flow(start.mixture), earlier.modes
        if earlier.flow and _centres(known) == _centres([mode.map for mode in modes.gaussians]):
            flow = earlier.flow
        store, before = earlier.store, target.tally.count
        if not self.trainer.history.interrupted:
            try:
                store = earlier.with_draws(target, int(min(_GUIDANCE * allowance, len(earlier.x))))
            except KeyboardInterrupt:
                self.trainer.history.interrupted = True
        flow, store = self._agreed((flow, store))
        allowance -= target.tally.count - before
        if self.cap:
            problem = Problem(target.evaluate, target.cost, allowance, target.block)
        else:
            problem = Problem(
                target.evaluate, target.cost, target=target, truncated=start.truncated
            )
        flow, store = self.trainer.run(self.rng, problem, Trained(flow, store), skip=modes.crowded)
        return Trained(self._completed(calibrated, self.rng, flow), store)

    def _posterior(
        self,
        target: Target,
        modes: Modes,
        start: Start,
        flow: Flow | StructuredFlow,
        correction: Correction,
        store: Store | None,
    ) -> Posterior:
        (importance, weighted, *_), history = correction, self.trainer.history
        tempered, precision = weighted and not self.cap, jnp.result_type(float)
        posterior = Posterior(
            guide=self.guide,
            model=self.model,
            params=target.params | self.guide.params_of(self.trainer.key, start, flow),
            log_evidence=correction.log_evidence,
            log_evidence_error=correction.log_evidence_error,
            doubt=correction.doubt,
            elbo=importance.elbo,
            pareto_k=importance.pareto_k,
            efficiency=importance.efficiency,
            rejected=importance.rejected,
            particles=weighted and weighted.x.astype(precision),
            particle_weights=weighted and weighted.weights.astype(precision),
            method="tempered" if tempered or self.tempered_search else "elbo",
            num_starts=modes.num_starts,
            num_evaluations=target.tally.count,
            num_modes=modes.separate_count or len(modes.gaussians),
            solver_steps=int(globals_of(flow).steps.n),  # type: ignore[union-attr]
            interrupted=correction.interrupted,
            losses=history.all_losses,
            validation_losses=np.array(history.validation_losses),
            validation_steps=np.array(history.validation_steps),
            validation_seconds=np.array(history.validation_seconds),
            poor_groups=correction.poor_groups,
            by_group=correction.by_group and tuple(correction.by_group),
            max_evaluations=self.cap,
            store=store and tuple(a.astype(precision) for a in store),
        )
        # Without a correction that passed, there may be no draw with any weight.
        is_corrected = bool(weighted) or not posterior.doubt
        draws = posterior.latents(
            self.trainer.key, self._precision.draw_count, corrected=is_corrected
        )
        draws = np.nan_to_num(np.asarray(draws, float))
        probe = self._create_probe(target, draws, store)
        if not (self.cap and posterior.doubt):
            groups = posterior.grouped_density.groups if posterior.by_group else None
            rounding = self._precision.check_draws(target, draws, groups, is_final=True)
            error = math.hypot(posterior.log_evidence_error, rounding.error)
            doubt = rounding.describe_failure() or posterior.doubt
            posterior = dataclasses.replace(posterior, doubt=doubt, log_evidence_error=error)
        return dataclasses.replace(posterior, probe=probe, num_evaluations=target.tally.count)

    def _create_probe(self, target: Target, draws: Rows, store: Store | None) -> tuple:
        """Return a few vectors and their log densities. Under a cap it evaluates nothing."""
        dtype, x = jnp.result_type(float), draws[:_PROBE_POINTS]
        if store and len(store.x) >= _PROBE_POINTS:
            rows = np.argsort(-store.log_weights)[:_PROBE_POINTS]
            return store.x[rows].astype(dtype), store.log_p[rows].astype(dtype)
        return x.astype(dtype), None if self.cap else target.log_densities(x).astype(dtype)

    def _completed[T](self, step: Callable[..., T], *args: Any) -> T:
        """Take a step that any result needs. A first Ctrl-C only ends the optional work."""
        try:
            return step(*args)
        except KeyboardInterrupt:
            if self.trainer.history.interrupted:
                raise
            self.trainer.history.interrupted = True
            return step(*args)

    def with_reach(self, fit: Posterior) -> Posterior:
        """The fit, in doubt if it lies where a learned prior in its model had few rows."""
        if fit.doubt:
            return fit
        density = functools.partial(self.model.log_density, params=fit.target.params)
        draws = functools.partial(fit.latents, self.trainer.key, reach.DRAWS, corrected=True)
        found = self._completed(reach.check, self.rng, density, self.model.dim, draws)
        if (found := self._agreed(found)) is None:
            return fit
        return dataclasses.replace(fit, doubt=found.doubt, num_evaluations=fit.target.tally.count)

    def with_parameters(self) -> Posterior:
        """Fit again at better values of the model's own parameters, until they settle."""
        parameters, tally = Parameters(self.model), self.model.target.tally
        with np.errstate(all="ignore"):
            theta = self._agreed(parameters.approach(self.rng, self.chosen[0]))
        for index in range(_MOST_REFITS):
            fit = self(self.model.target.with_params(parameters.values(theta)))
            if fit.doubt:
                return fit
            if fit.interrupted:
                break
            draws = fit.latents(jax.random.fold_in(self.trainer.key, index), 4096, corrected=True)
            with np.errstate(all="ignore"):
                theta, gain = self._agreed(self._completed(parameters.refine, draws, theta))
            if gain < SETTLED:
                return dataclasses.replace(fit, num_evaluations=tally.count)
        doubt = (
            f"the model's own parameters {list(self.model.sites_of('param'))} had not converged. "
            "Start them at their values in `posterior.params` and fit again, or give them priors."
        )
        return dataclasses.replace(fit, doubt=doubt, num_evaluations=tally.count)


def _centres(modes: list[Whitening]) -> set[bytes]:
    return {mode.loc.tobytes() for mode in modes}


def _require_proper(modes: Modes) -> None:
    if modes.impropriety:
        raise ValueError(modes.impropriety)
