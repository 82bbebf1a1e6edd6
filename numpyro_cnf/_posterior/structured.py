"""From a model's groups, or its series, to a flow and its correction."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._guides.local_training import Scorer, with_shared_flow
from numpyro_cnf._guides.start import Start
from numpyro_cnf._guides.store import Store
from numpyro_cnf._guides.structured import StructuredFlow
from numpyro_cnf._guides.training import Problem, Trained, Trainer, calibrated
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.target import Rows, Target, on_device
from numpyro_cnf._posterior import missing_mass
from numpyro_cnf._posterior.by_group import ByGroup, GroupSampler, Sampled
from numpyro_cnf._posterior.correction import INTERRUPTED, Correction, Corrector, total_error
from numpyro_cnf._posterior.importance import Importance
from numpyro_cnf._search.gaussian import Gaussian, elbo
from numpyro_cnf._search.mixture import Mixture
from numpyro_cnf._search.modes import Draw
from numpyro_cnf._stats.weights import choose
from numpyro_cnf._structure.averages import Rule
from numpyro_cnf._structure.conditional import Conditional
from numpyro_cnf._structure.grouped import Grouped, new_seeds
from numpyro_cnf._structure.marginal import Marginal
from numpyro_cnf._structure.mixtures import resolution
from numpyro_cnf._structure.searcher import Structure


@dataclasses.dataclass(frozen=True)
class _Settings:
    cheap: float = 1e5
    """While a marginal density takes fewer nanoseconds, the globals' flow always trains."""
    efficiency: float = 0.25
    """A sample with less than this stops early, while there are other flows to try."""
    matchings: int = 3
    workable: float = 0.1
    """With this efficiency, more draws cost less than training on a costly marginal does."""
    hopeless: float = 0.003
    coarse: tuple[float, float] = (8.0, 0.02)
    """With this share of the mass within this factor of what floats resolve, more lies beyond."""
    variance: float = 0.5
    """From this variance of their log estimates, the groups are to blame for a failure."""
    unseen: float = 0.02
    """The mass that all the groups together may have in modes that are not listed."""
    poor: float = 0.25
    """The gap, in nats, from which the verdict names a group."""
    centring_draws: int = 256
    outside_slowdown: float = 5.0
    """The factor on the cost of fitting the locals, at globals far from the posterior."""


_SETTINGS = _Settings()


class Outcome(NamedTuple):
    """A flow on the host, and its correction."""

    flow: Flow | StructuredFlow
    correction: Correction
    may_retry: bool = False
    """Whether the general path might clear the doubt."""


@dataclasses.dataclass(frozen=True)
class StructuredFit:
    """The stages after the search, for a model with structure."""

    rng: np.random.Generator
    model: Model
    trainer: Trainer
    progress: Callable
    draw_prior: Draw

    def __call__(self, structure: Structure, start: Start) -> Outcome:
        if isinstance(structure.marginal, Grouped):
            return self._groups(structure, structure.marginal, start)
        return self._series(structure)

    def _groups(self, structure: Structure, marginal: Grouped, start: Start) -> Outcome:
        rng, trainer, history = self.rng, self.trainer, self.trainer.history
        assert structure.unseen is not None and structure.variances is not None
        flow, (importance, draws, blame), missing = self._cover_globals(structure, marginal, start)
        rule, is_unresolved = Rule(*draws.rule), False
        if structure.variances.sum() > _SETTINGS.variance:
            blame = structure.variances
        whole = StructuredFlow(flow, on_device(marginal.conditional))
        whole, score = with_shared_flow(trainer, whole, Scorer(rng, whole, marginal, rule))
        plain = Importance.of(score.log_weights)
        history.record(-plain.elbo)

        name, doubt, may_retry = marginal.groups.split.name(self.model.trace), None, False
        if structure.unseen.sum() > _SETTINGS.unseen:
            doubt = (
                f"{listed(_worst(name, structure.unseen))} may have more modes than the search can "
                "list. Narrow their priors, or remove their symmetries."
            )
        elif is_unresolved := bool(_coarse_share(rng, marginal, draws) > _SETTINGS.coarse[1]):
            doubt = (
                f"the spread of the latents in {name!r} is lost in their rounding. Write them in "
                "non-centred form, as `LocScaleReparam(0)` does."
            )
        elif not importance.passes and history.interrupted:
            doubt = INTERRUPTED
        elif not importance.passes and blame is not None:
            doubt = (
                f"{listed(_worst(name, blame**2))} are fitted too poorly to correct. "
                "Write their latents in another form, centred or not, or run `FlowHMC(posterior)` "
                "to convergence."
            )
        elif not importance.passes:
            may_retry = True
            doubt = (
                "the flow over the global sites is too far from the posterior. Fit again with "
                f"`effort={4 * trainer.effort:g}`, or run `FlowHMC(posterior)` to convergence."
            )
        unseen = np.log1p(structure.modes.unseen) + structure.unseen.sum()
        poor = [g for g in np.argsort(-score.gaps) if score.gaps[g] > _SETTINGS.poor]
        correction = Correction(
            importance._replace(elbo=plain.elbo, rejected=plain.rejected),
            None,
            importance.log_evidence,
            total_error(importance, marginal.target, flow, unseen),
            doubt,
            history.interrupted,
            draws,
            tuple(f"{name}[{g}]" for g in poor),
            is_unresolved,
        )
        return Outcome(whole, missing.apply_to(correction), may_retry or bool(missing.gaussian))

    def _draw_global_prior(self, marginal: Marginal, rng: np.random.Generator, count: int) -> Rows:
        return marginal.conditional.split.separate(self.draw_prior(rng, count))[0]

    def _cover_globals(
        self, structure: Structure, marginal: Grouped, start: Start
    ) -> tuple[Flow, Sampled, missing_mass.MissingMass]:
        """Sample the globals, with one more Gaussian each time that outside draws find mass."""
        rng, modes = self.rng, structure.modes.gaussians

        def estimate_density(rule: Rule, theta: Rows) -> np.ndarray:
            lenient = dataclasses.replace(marginal, must_separate=False)
            return lenient.log_estimates(theta, new_seeds(rng, len(theta)), rule)

        for _ in range(missing_mass.MAX_ATTEMPTS):
            flow, sampled = self._best_sample(structure, marginal, start)
            importance, rule = sampled.importance, Rule(*sampled.draws.rule)
            if not importance.passes:
                return flow, sampled, missing_mass.MissingMass(0.0)
            density = missing_mass.Density(
                functools.partial(estimate_density, rule),
                marginal.cost * _SETTINGS.outside_slowdown + rule.size * marginal.point_cost,
                functools.partial(self._draw_global_prior, marginal),
                marginal.rounding,
            )
            estimates = importance.log_evidence, importance.log_evidence_error
            correction = Correction(importance, None, *estimates, None, False)
            problem = rng, density, flow, modes, correction, self.trainer.effort
            missing = missing_mass.check_correction(*problem)[1]
            if missing.gaussian is None or self.trainer.history.interrupted:
                break
            modes = [*modes, missing.gaussian]
            weights = softmax([mode.elbo for mode in modes])
            start = start._replace(mixture=Mixture.of([mode.map for mode in modes], weights))
        return flow, sampled, missing

    def _best_sample(
        self, structure: Structure, marginal: Grouped, start: Start
    ) -> tuple[Flow, Sampled]:
        """Sample from one flow over the globals after another, until one passes."""
        rule, history = structure.rule, self.trainer.history
        tried: list[tuple[Flow, Sampled]] = []
        assert rule and structure.variances is not None
        sample = GroupSampler(self.rng, marginal, self.trainer.effort, history, self.progress)
        gaussians = calibrated(self.rng, Flow(start.mixture))
        if not marginal.dim or structure.variances.sum() >= _SETTINGS.variance:
            return gaussians, sample(gaussians, rule, _SETTINGS.hopeless)

        def best() -> tuple[Flow, Sampled]:
            return max(tried, key=lambda t: (t[1].importance.passes, t[1].importance.efficiency))

        def flows() -> Iterator[Flow]:
            if is_cheap := marginal.cost <= _SETTINGS.cheap:
                yield self._trained(structure, marginal, start)
            yield gaussians
            # Training follows the groups' ELBO, whose errors add up. The weights have none.
            for _ in range(_SETTINGS.matchings):
                flow, (importance, draws, _) = tried[-1]
                if 0 < importance.efficiency < _SETTINGS.efficiency:
                    yield flow.replace(mixture=flow.mixture.matched(draws.theta, draws.weights))
            if not is_cheap and best()[1].importance.efficiency < _SETTINGS.workable:
                yield self._trained(structure, marginal, start)

        for flow in flows():
            tried.append((flow, sampled := sample(flow, rule, _SETTINGS.efficiency)))
            rule = Rule(*sampled.draws.rule)
            if sampled.importance.passes or history.interrupted:
                return best()
        flow, sampled = best()
        was_cut_short = sampled.importance.efficiency < _SETTINGS.efficiency
        return flow, sample(flow, rule, _SETTINGS.hopeless) if was_cut_short else sampled

    def _trained(self, structure: Structure, marginal: Grouped, start: Start) -> Flow:
        assert structure.tilt is not None
        problem = Problem(functools.partial(marginal.tilted, structure.tilt), marginal.cost)
        untrained = Trained(Flow(start.mixture), Store.empty(marginal.dim))
        return calibrated(self.rng, self.trainer.run(self.rng, problem, untrained).flow)

    def _series(self, structure: Structure) -> Outcome:
        """Correct in the coordinates of the globals and the series' noise."""
        target, (mode,) = structure.marginal.target, structure.modes.gaussians
        conditional, gaussian = self._centred(target, structure.marginal.conditional, mode.map)
        standard, padded = _standardised(target, conditional), _padded(gaussian, target.dim)
        level = elbo(standard.evaluate, padded, self.rng.standard_normal((64, target.dim)))
        order = conditional.split.separate(np.arange(target.dim))
        history = self.trainer.history
        labels = np.array(self.model.layout.labels())[np.r_[order[0], order[1].ravel()]]
        correct = Corrector(self.rng, list(labels), self.trainer.effort, self.progress)
        modes = structure.modes._replace(gaussians=[Gaussian(padded, level)])
        correction = correct(
            standard,
            Flow(Mixture(padded)),
            modes,
            lambda rng, count: padded(rng.standard_normal((count, target.dim))),
            history.interrupted,
        )
        history.record(-correction.importance.elbo)
        history.interrupted |= correction.interrupted
        marginal, flow = structure.marginal, calibrated(self.rng, Flow(Mixture(gaussian)))
        density = missing_mass.Density(
            lambda theta: marginal.evaluate(theta)[0],
            marginal.cost * _SETTINGS.outside_slowdown,
            functools.partial(self._draw_global_prior, marginal),
            marginal.rounding,
        )
        # Laplace's method shifts the marginal's level and its optimum, which are those of `mode`.
        both = Flow(Mixture.of([mode.map, gaussian], np.full(2, 0.5))) if marginal.dim else flow
        problem = self.rng, density, both, [mode], correction, self.trainer.effort, mode.elbo
        correction = missing_mass.check_correction(*problem)[0]
        if weighted := correction.weighted:
            x = np.asarray(_placed(on_device(conditional), on_device(weighted.x)), float)
            correction = correction._replace(weighted=weighted._replace(x=x))
        return Outcome(StructuredFlow(flow, on_device(conditional)), correction, True)

    def _centred(
        self, target: Target, conditional: Conditional, gaussian: Whitening
    ) -> tuple[Conditional, Whitening]:
        """Move the Gaussians from the optimum to the mean, by a Newton step on the ELBO."""
        standard, padded = _standardised(target, conditional), _padded(gaussian, target.dim)
        half = self.rng.standard_normal((_SETTINGS.centring_draws, target.dim))
        noise = np.r_[half, -half]
        slope = padded.spread(padded.scale * standard.evaluate(padded(noise))[1].mean(0))
        moves = [share * slope for share in (0, 0.25, 0.5, 1)]
        best = max(moves, key=lambda move: elbo(standard.evaluate, padded, noise[::4] + move))
        y = np.stack(
            [padded(best), np.r_[padded(best)[: len(gaussian.loc)], 0 * best[len(gaussian.loc) :]]]
        )
        theta, (moved, still) = conditional.split.separate(
            np.asarray(_placed(*on_device((conditional, y))))
        )
        coefficients = conditional.coefficients.copy()
        coefficients[0, 0, 0, : conditional.split.width] += moved - still
        conditional = dataclasses.replace(conditional, coefficients=coefficients)
        return conditional, gaussian.with_fields(loc=theta[0].astype(float))


def listed(names: tuple[str, ...] | list[str]) -> str:
    """A few of the names, and how many are left."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def _coarse_share(rng: np.random.Generator, marginal: Grouped, draws: ByGroup) -> float:
    """The posterior's share in which some group is barely wider than its floats can resolve."""
    each = map(marginal.conditional.at, choose(rng, draws.theta, draws.weights, 256))
    return np.mean([resolution(at.locs, at.scales).min() < _SETTINGS.coarse[0] for at in each])


def _worst(name: str, amounts: np.ndarray) -> list[str]:
    """The fewest groups that hold nine tenths of the total, worst first."""
    order = np.argsort(-amounts)
    count = 1 + np.searchsorted(amounts[order].cumsum(), 0.9 * amounts.sum())
    return [f"{name}[{g}]" for g in order[:count]]


def _padded(gaussian: Whitening, dim: int) -> Whitening:
    """The globals' Gaussian, followed by standard normals."""
    extra = dim - len(gaussian.loc)
    return Whitening(
        np.pad(gaussian.loc, (0, extra)),
        np.pad(gaussian.scale, (0, extra), constant_values=1),
        np.pad(gaussian.axes, ((0, extra), (0, 0))),
        gaussian.stretch,
    )


def _standardised(target: Target, conditional: Conditional) -> Target:
    labels, conditional = np.zeros(conditional.split.num_groups, int), on_device(conditional)
    return target.through(lambda y: conditional.locate(y, labels))


@jax.jit
def _placed(conditional: Conditional, y: jax.Array) -> jax.Array:
    labels = jnp.zeros(conditional.split.num_groups, int)
    return jax.lax.map(lambda y: conditional.locate(y, labels)[0], y, batch_size=64)
