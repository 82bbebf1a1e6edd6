"""The work of the moves, in rough nanoseconds per chain. It is counted, and never timed."""

from typing import Any, NamedTuple

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._guides.structured import StructuredFlow, globals_of
from numpyro_cnf._model.target import Target

# A step of a solve has six stages, each at half its cost in training.
_STAGES = 3


def leapfrog_cost(target: Target, metric: Whitening) -> float:
    """One leapfrog step goes through the model, the metric and the Gaussians."""
    modes, dim, rank = metric.axes.shape
    return target.cost + 20 + dim * (2 + 0.08 * rank) * modes**0.5


def solve_cost(flow: Flow, steps: int) -> float:
    """One solve with its log-determinant."""
    return _STAGES * steps * flow.stage_cost


def noise_cost(dim: int) -> float:
    """The random numbers of one jump and one local move."""
    return 400 + 40 * dim


class Work(NamedTuple):
    """The parts of an iteration of `FlowHMC`."""

    jump: float
    leapfrog: float
    trajectory: float
    """What a local move costs beside its steps."""
    rescoring: float
    """The flow's density where a local move ended, which only a jump needs."""
    keeping: float
    """Constraining and storing the draw."""

    @classmethod
    def of(
        cls,
        target: Target,
        flow: Flow | StructuredFlow,
        metric: Whitening,
        steps: int,
        jump_evaluations: int,
    ) -> "Work":
        """The work with solves of `steps` steps."""
        solve, noise = solve_cost(globals_of(flow), steps), noise_cost(target.dim) / 2
        leapfrog = leapfrog_cost(target, metric)
        value = leapfrog - target.cost + target.value.cost()[0]
        if isinstance(flow, StructuredFlow):
            placing = 10 * target.dim + 0.1 * flow.conditional.coefficients.size
            leapfrog, value = leapfrog + 2 * placing, value + 2 * placing
        jump = jump_evaluations * value + 2 * solve + noise
        return cls(jump, leapfrog, leapfrog + noise, 3 * solve, noise / 2)

    def of_iteration(self, num_leapfrog: Any, global_share: Any, local_share: Any) -> Any:
        """The mean work of an iteration, if one of the shares is 1."""
        local = self.trajectory + num_leapfrog * self.leapfrog + global_share * self.rescoring
        return self.keeping + global_share * self.jump + local_share * local
