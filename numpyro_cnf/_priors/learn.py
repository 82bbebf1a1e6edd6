"""From a table's problems to its result: the part that `fit` and `fit_many` share."""

import dataclasses
import functools
import threading
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array
from jax.sharding import Mesh

from numpyro_cnf import _checks
from numpyro_cnf._data.densities import Densities, read_densities
from numpyro_cnf._data.samplers import read_draws
from numpyro_cnf._data.table import Table
from numpyro_cnf._distributions.weights import with_weights
from numpyro_cnf._priors.finish import measure, recorded
from numpyro_cnf._priors.problem import Problem
from numpyro_cnf._priors.reach import coverage_of
from numpyro_cnf._priors.result import FitResult
from numpyro_cnf._priors.schedule import FLOW_MATCHING, LIKELIHOOD, densities_plan, schedule
from numpyro_cnf._priors.sharpen import sharpen
from numpyro_cnf._priors.stages import Trainer


class Inputs(NamedTuple):
    """A table, and what comes with each of its rows."""

    table: Table
    condition: Table | None
    weights: np.ndarray | None
    densities: Densities | None
    sampler_columns: str | None
    """The `note` of `read_draws`."""

    @classmethod
    def read(
        cls, data: Any, condition: Table | None, weights: Any, log_density: Any, score: Any
    ) -> Self:
        """Read the arguments of these names."""
        table, weights, note = read_draws(data, weights)
        densities = read_densities(data, table, condition, log_density, score)
        return cls(table, condition, weights, densities, note)


@dataclasses.dataclass
class Learner:
    """The settings of a fit, which it checks."""

    method: str
    tolerance: float
    optimizer: Any
    batch_size: int | None
    num_steps: int | None
    progress_bar: bool = False
    probes: int = 0
    """The number of Hutchinson probes, or 0 for the exact divergence."""
    own_flow: bool = False
    mesh: Mesh | None = None
    polish: bool = True
    """Whether likelihood follows flow matching, under the default method and step count."""
    most_checks: int | None = None
    """A cap on the points at which the solver's steps are chosen."""
    stop: threading.Event = dataclasses.field(default_factory=threading.Event)
    """Another thread sets this to end training, as Ctrl-C would."""

    def __post_init__(self) -> None:
        _checks.choice("method", self.method, ("auto", "flow_matching", "likelihood"))
        if self.method == "flow_matching" and (self.own_flow or self.probes):
            cause = "`flow`" if self.own_flow else "`divergence='hutchinson'`"
            raise ValueError(f"{cause} needs `method='likelihood'`. Leave out `method`.")
        self.tolerance, optimizer = _checks.positive("tolerance", self.tolerance), self.optimizer
        if optimizer is not None and not (
            hasattr(optimizer, "init")
            and hasattr(optimizer, "update")
            and not hasattr(optimizer, "get_params")
        ):
            raise TypeError(f"`optimizer` must be an optax optimiser, but got {optimizer!r}.")
        if self.batch_size is not None:
            self.batch_size = _checks.count("batch_size", self.batch_size)
        if self.num_steps is not None:
            self.num_steps = _checks.count("num_steps", self.num_steps)

    @property
    def _stages(self) -> tuple[str, ...]:
        if self.method == "likelihood" or self.own_flow or self.probes:
            return (LIKELIHOOD,)
        return (FLOW_MATCHING,) if self.method == "flow_matching" else (FLOW_MATCHING, LIKELIHOOD)

    def __call__(
        self, keys: Array, rng: np.random.Generator, problems: list[Problem], inputs: Inputs
    ) -> FitResult:
        """Train the best of `problems`, and measure it. `keys` has one key for each of those."""
        densities, steps = inputs.densities, self.num_steps
        settings = problems[0].train, self.optimizer, self.batch_size
        last = steps // 2 if steps and densities else None
        plans = schedule(self._stages, *settings, steps - last if steps and last else steps)
        plans = plans if self.polish or steps else plans[:1]
        trainer = Trainer(
            keys[0], rng, plans, self.probes, self.own_flow, self.mesh, self.progress_bar, self.stop
        )
        run, note = trainer.run(problems), None
        if densities:
            stage = densities_plan(*settings, last, densities.scores is not None)
            train = functools.partial(trainer.on_densities, stage)
            run, note = sharpen(keys[1], rng, run, densities, train, self.mesh)
        problem, history = run.problem, run.history
        is_new = problem.flow.embedding and not (self.own_flow or steps or history.interrupted)
        if is_new and not run.beats(trainer.start(problem)):
            _checks.warn(
                "The held-out rows gained nothing from the embedding, so the flow ignores its "
                "condition. Bring the data to about unit scale inside the embedding, and check "
                "that their rows are in the order of `data`."
            )
        is_default = not self.own_flow or coverage_of(problem.flow) is not None
        trained = with_weights(problem.flow, run.params)
        trained = recorded(trained, problem, inputs.table.layout.names) if is_default else trained
        checks = problem.check_rows.take(slice(self.most_checks))
        measured = measure(keys[1], trained, checks, self.tolerance, self.mesh)
        return FitResult(
            distribution=problem.to_data_units(measured.flow).with_fields(
                several_modes=measured.several_modes
            ),
            losses=history.all_losses,
            validation_losses=np.array(history.validation_losses),
            validation_steps=np.array(history.validation_steps),
            validation_loss=run.loss,
            gaussian_loss=problem.gaussian_loss,
            solver_error=measured.solver_error,
            stages=tuple(history.stages),
            interrupted=history.interrupted,
            validation_error=problem.validation.error_of_mean(run.losses),
            effective_rows=problem.effective_rows,
            num_rows=len(inputs.table),
            densities=note,
            sampler_columns=inputs.sampler_columns,
        )
