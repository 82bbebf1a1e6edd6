"""A fitted posterior: its draws, and whether to trust them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_cnf import _checks
from numpyro_cnf._guides.flow import BLOCK, Flow
from numpyro_cnf._guides.guide import AutoCNFNormal
from numpyro_cnf._guides.neutra import FittedModel
from numpyro_cnf._guides.structured import StructuredFlow
from numpyro_cnf._guides.training import weigh
from numpyro_cnf._model.groups import Groups
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.target import Rows, Target
from numpyro_cnf._ode.steps import VariableSteps
from numpyro_cnf._posterior.by_group import ByGroup
from numpyro_cnf._posterior.structured import listed
from numpyro_cnf._posterior.summary import table
from numpyro_cnf._stats.pareto import smooth
from numpyro_cnf._stats.weights import choose, kish_size, resample
from numpyro_cnf._structure.grouped import Grouped

_MOST_POOL_CELLS = 2**27
# The gap from the ELBO to the log evidence, in nats, under which plain draws will do.
_CLOSE = 0.05
# The chance that no start lies in the smallest basin that the verdict vouches for.
_MISSED = 0.01

Names = Sequence[str] | str | None


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """What `fit_posterior` returns. Print it for a verdict in plain words.

    Examples:
        >>> def model():
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=2.0)
        >>> posterior = cnf.fit_posterior(jax.random.key(0), model, progress_bar=False)
        >>> draws = posterior.resample(jax.random.key(1), (10_000,))
        >>> posterior.reliable, round(float(draws["x"].mean()), 1)
        (True, 1.0)
    """

    guide: AutoCNFNormal
    """The guide, for `Predictive`, `NeuTraReparam` or further SVI."""
    model: Model
    """The model on all the data of the fit, whatever the guide is used for later."""
    params: dict[str, Any]
    """The guide's parameters, and the model's own if it has any."""
    log_evidence: float
    """The log marginal likelihood, from the correction."""
    log_evidence_error: float
    """Its standard error, which holds only if the posterior is `reliable`."""
    doubt: str | None
    """Why not to trust `resample` and the evidence, and what to do next."""
    elbo: float
    """The flow's evidence lower bound."""
    pareto_k: float
    """The tail shape of the flow's importance weights."""
    efficiency: float
    """The effective size of an importance sample from the flow, as a share of its draws."""
    rejected: float
    """The share of the flow's draws at which the model has no density. `sample` drops them."""
    particles: np.ndarray | None
    """The unconstrained draws that `resample` chooses from, after tempering or under a cap."""
    particle_weights: np.ndarray | None
    method: str
    """`"tempered"` if the search or the correction ran tempered SMC, and else `"elbo"`."""
    num_starts: int | None
    """How many starts the search climbed from. Files of format 1 do not say."""
    num_evaluations: int | None
    """The points at which the fit evaluated the model. Files of format 1 do not say."""
    num_modes: int
    """The number of modes that the fit found, with a barrier of low density between them."""
    solver_steps: int
    """The fewest RK4 steps that meet the solver tolerance."""
    interrupted: bool
    """Whether Ctrl-C ended the fit."""
    losses: np.ndarray
    """The negative ELBO of each training batch."""
    validation_losses: np.ndarray
    """The negative ELBO from a converged solve, from the start of training on."""
    validation_steps: np.ndarray
    """The number of batches before each validation loss."""
    validation_seconds: np.ndarray
    """The time from the start of the fit to each validation loss."""
    poor_groups: tuple[str, ...] = ()
    """The groups whose plain draws are far from the posterior, worst first, as in `schools[3]`."""
    by_group: tuple | None = None
    """The weighted draws of the globals, if the correction was within each group."""
    max_evaluations: int | None = None
    """The cap on the fit's evaluations. Under a cap, drawing never evaluates the model."""
    store: tuple | None = None
    """The points that the flow has learned from, for a later fit to carry on with."""
    probe: tuple | None = None
    """A few vectors near the posterior, and NumPyro's log density at them, or `None` if the fit
    could not evaluate it. `load` recognizes the model by them."""
    has_plain_coordinates: bool = False
    """Whether learned priors in `numpyro.sample` have the coordinates of file formats 1 and 2."""

    def __getstate__(self) -> dict[str, Any]:
        # The cached properties hold traced programs, which cannot be pickled.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def publish(self) -> "Posterior":
        """Return the result as users get it, and let its guide compute sites in the same way."""
        # JAX casts NumPy's float64 arrays silently where x64 is disabled, and not its own.
        params = jax.device_get(self.params) if self.model.needs_x64 else self.params
        assert self.probe is not None
        fitted = self.model, self.guide.model_params(params), self.probe[0]
        self.guide.set_fitted_model(FittedModel(*fitted, self.has_plain_coordinates))
        self.guide.flow_of(params)  # The guide learns its base from this.
        return dataclasses.replace(self, params=params)

    @property
    def reliable(self) -> bool:
        """Whether `resample` and the evidence passed their checks."""
        return self.doubt is None

    @property
    def is_evidence_defined(self) -> bool:
        """False if a site has an improper prior, which gives the evidence an arbitrary constant."""
        return not self.model.improper_sites

    @property
    def target(self) -> Target:
        """The log density of the unconstrained vector."""
        target = self.model.target.with_params(self.guide.model_params(self.params))
        target = target.with_floor(self.guide.get_floor(self.params))
        return target.within(self.max_evaluations) if self.max_evaluations else target

    @functools.cached_property
    def flow(self) -> Flow | StructuredFlow:
        """The flow over the unconstrained vector."""
        with self.model.enter_precision():
            flow = self.guide.flow_of(jax.device_get(self.params)).on_host()
        if isinstance(flow, Flow) and flow.weights is not None and flow.weights.is_identity:
            flow = flow.replace(weights=None)  # The Gaussians alone need no solve.
        return flow.replace(steps=VariableSteps(self.solver_steps))

    @functools.cached_property
    def grouped_density(self) -> Grouped:
        """The density of the globals, for a fit that was corrected within each group."""
        assert isinstance(self.flow, StructuredFlow)
        conditional = jax.tree.map(np.asarray, self.flow.conditional)
        groups = Groups.find(self.target, conditional.split)
        assert groups is not None
        return Grouped(self.target, conditional, groups=groups)

    def latents(self, key: Array, count: int, *, corrected: bool, shuffle: bool = True) -> Rows:
        """Draws as unconstrained vectors: those of `resample`, or else those of `sample`.

        Without `shuffle`, draws that depend on each other are neighbors, as in a Markov chain.
        """
        with self.model.enter_precision():
            return self._draw_latents(_checks.host_generator(key), count, corrected, shuffle)

    def _draw_latents(
        self, rng: np.random.Generator, count: int, corrected: bool, shuffle: bool
    ) -> Rows:
        if not count:
            return np.zeros((0, self.model.dim))
        corrected |= bool(self.max_evaluations and self.rejected)
        if corrected and self.particles is not None and self.particle_weights is not None:
            if shuffle or self.max_evaluations:
                return choose(rng, self.particles, self.particle_weights, count, shuffle=shuffle)
            # Tempering stores its runs in order, and the descendants of a particle together.
            return self.particles[resample(rng, self.particle_weights.astype(float), count)]
        if corrected and self.by_group is not None:
            return ByGroup(*self.by_group).draw(rng, self.grouped_density, count, shuffle=shuffle)
        if corrected:
            return resampled(rng, self.target, self.flow, self.efficiency, count, shuffle=shuffle)
        if not self.rejected:
            return self.flow.draw(rng, count)[0]
        kept: list[Rows] = []
        for _ in range(10):
            x, log_q = self.flow.draw(rng, int(count / max(1 - self.rejected, 0.01)) + BLOCK // 4)
            kept.append(x[np.isfinite(weigh(self.target, x, log_q))])
            if sum(map(len, kept)) >= count:
                return np.concatenate(kept)[:count]
        raise ValueError("The model rules out nearly all of the flow's draws. Use `resample`.")

    def _sites(
        self, key: Array, sample_shape: Any, sites: Names, corrected: bool
    ) -> dict[str, Array]:
        shape = _checks.shape_tuple(sample_shape)
        x = self.latents(key, math.prod(shape), corrected=corrected).reshape(*shape, self.model.dim)
        names = None if sites is None else _checks.name_tuple(sites)
        draws = self.model.constrain(x, self.guide.model_params(self.params), names=names)
        return {name: draws[name] for name in names or draws}

    def warn_if_unreliable(self) -> None:
        """Warn that draws which leave this object without its verdict are not to be trusted."""
        if self.doubt is not None:
            _checks.warn(f"This posterior is not reliable: {self.doubt}")

    def sample(
        self, key: Array, sample_shape: Any = (), *, sites: Names = None
    ) -> dict[str, Array]:
        """Independent draws from the flow, by site, with the deterministic sites.

        With `sites`, only those are computed, which spares a costly deterministic one.
        """
        self.warn_if_unreliable()
        return self._sites(key, sample_shape, sites, corrected=False)

    def resample(
        self, key: Array, sample_shape: Any = (), *, sites: Names = None
    ) -> dict[str, Array]:
        """The same, corrected against the model's own density. Some draws may repeat."""
        self.warn_if_unreliable()
        return self._sites(key, sample_shape, sites, corrected=True)

    def summary(
        self,
        prob: float = 0.9,
        *,
        sites: Names = None,
        key: Array | None = None,
        num_samples: int = 4000,
    ) -> None:
        """Print a table of corrected draws, as NumPyro's `print_summary` does, and the verdict.

        The draws are not a Markov chain, so the verdict stands in for `n_eff` and `r_hat`.

        Args:
            prob: The mass of the interval, which is the narrowest that holds so much.
            sites: The sites to show, which may be deterministic. By default, all the latent ones.
            key: A random key. By default, every call prints the same table.
            num_samples: The number of draws from `resample`.
        """
        if not 0 < _checks.positive("prob", prob) < 1:
            raise ValueError(f"`prob` must be under 1, such as 0.9, but got {prob}.")
        count = _checks.count("num_samples", num_samples, least=2)
        key = jax.random.key(0) if key is None else key
        draws = self._sites(key, (count,), sites or self.model.variables, corrected=True)
        print(table(draws, prob), end="\n\n")
        if self.num_modes > 1:
            print(
                f"These figures pool {self.num_modes} separate modes. See them with `plot_corner`."
            )
        print(self._verdict())

    def _verdict(self) -> str:
        if self.doubt is not None:
            return f"Do not trust the draws or the evidence: {self.doubt}"
        gap, is_defined = self.log_evidence - self.elbo, self.is_evidence_defined
        if gap > _CLOSE:
            poor = f", and worst for {listed(self.poor_groups)}" if self.poor_groups else ""
            verdict = (
                f"Trust `resample`{' and the evidence' * is_defined}. Plain `sample` draws are "
                f"only approximate: the flow is {gap:.2g} nats from the posterior{poor}."
            )
        else:
            trusted = ", `resample` and the evidence" if is_defined else " and `resample`"
            verdict = f"The fit is good: trust `sample`{trusted}."
        if is_defined:
            return verdict
        return (
            f"{verdict}\nDo not compare models by this evidence: the prior of "
            f"{listed(self.model.improper_sites)} is improper, so it may have an arbitrary "
            "constant."
        )

    def _budget(self) -> str:
        if not self.max_evaluations or self.particle_weights is None:
            return ""
        spent = f"It spent {self.num_evaluations:,} of {self.max_evaluations:,} evaluations"
        if not self.num_starts or not self.efficiency:
            return f"{spent}.\n"
        basin = 1 - _MISSED ** (1 / self.num_starts)
        return (
            f"{spent}. `resample` chooses from points worth {kish_size(self.particle_weights):,.0f}"
            f" independent draws. The search may have missed a mode whose basin holds under "
            f"{100 * basin:.2g}% of the prior.\n"
        )

    def __repr__(self) -> str:
        modes = f" in {self.num_modes} modes" if self.num_modes > 1 else ""
        precision = ", in float64" if self.model.needs_x64 else ""
        starts = f"{self.num_starts:,} starts and " if self.num_starts else ""
        within = " within each group" if self.by_group else ""
        correction = (
            f"importance sampling{within} (Pareto k {self.pareto_k:.2f})"
            if self.particles is None or self.max_evaluations
            else f"tempering ({len(self.particles):,} particles)"
        )
        size = f"{self.guide.latent_dim} coordinate{'s' * (self.guide.latent_dim != 1)}"
        return (
            f"Flow posterior over {size}{modes}{precision}, after {starts}"
            f"{len(self.losses):,} updates{' (interrupted)' if self.interrupted else ''}.\n"
            f"ELBO {self.elbo:.3f}, log evidence {self.log_evidence:.3f} "
            f"+/- {self.log_evidence_error:.1g} by {correction}.\n"
            f"{self._budget()}{self._verdict()}"
        )


def resampled(
    rng: np.random.Generator,
    target: Target,
    flow: Flow | StructuredFlow,
    efficiency: float,
    count: int,
    *,
    shuffle: bool = True,
) -> Rows:
    """Draws by Pareto-smoothed importance resampling, from enough that few are chosen twice."""
    pool = min(count * (10 / max(efficiency, 0.1) - 8), _MOST_POOL_CELLS // target.dim)
    x, log_q = flow.draw(rng, max(int(pool), count, BLOCK))
    return choose(rng, x, smooth(weigh(target, x, log_q))[0], count, shuffle=shuffle)
