"""What `fit` and `fit_many` return."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

import numpy as np

from numpyro_cnf._distributions.accuracy import SolverError
from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.transform import blocks_of


@dataclasses.dataclass(frozen=True, eq=False)
class FitResult:
    """A learned distribution and the record of its training. Losses are in nats per row.

    Examples:
        >>> rows = np.random.default_rng(0).normal(size=(500, 2))
        >>> result = cnf.fit(jax.random.key(0), rows, num_steps=1, progress_bar=False)
        >>> result.num_rows, result.distribution.event_shape
        (500, (2,))
    """

    distribution: CNFDistribution
    """The flow, in the data's own units, with the fewest fixed steps that meet the tolerance."""
    losses: np.ndarray
    """The loss of each batch: a squared error for flow matching, else a negative log-likelihood."""
    validation_losses: np.ndarray
    """The negative log-likelihood of the held-out rows, from the start of training on."""
    validation_steps: np.ndarray
    """The number of batches before each validation loss."""
    validation_loss: float
    """The loss of the weights that were kept, which are the first if no gain was clear."""
    gaussian_loss: float | None
    """The validation loss of a Gaussian, for comparison. `None` for a `flow` of your own."""
    solver_error: SolverError
    """The error of `distribution.log_prob` against a converged solve."""
    stages: tuple[tuple[str, int], ...]
    """The name of each stage of training, and its first index in `losses`."""
    interrupted: bool
    """Whether Ctrl-C ended training. `fit(..., flow=result.distribution)` carries on."""
    validation_error: float
    """The standard error of `validation_loss`, allowing for weights and dependent rows."""
    effective_rows: float
    """How many independent, equally weighted rows hold as much as the rows that were used."""
    num_rows: int
    """The number of rows in the data."""
    densities: str | None = None
    """What became of `log_density` and `score`, if either was given."""
    sampler_columns: str | None = None
    """Which columns that a sampler saved were used as weights or left out, if any were."""

    @property
    def notes(self) -> list[str]:
        """The sentences that end the printed result."""
        return [note for note in (self.sampler_columns, self.densities) if note]

    def __repr__(self) -> str:
        layout = self.distribution.layout
        joint = " (joint with the augmented coordinates)" if layout and layout.augment else ""
        gaussian = (
            "" if self.gaussian_loss is None else f"; a Gaussian has {self.gaussian_loss:.3f}"
        )
        steps = blocks_of(self.distribution.transforms)[0].steps
        return (
            f"Flow over {self.distribution.event_shape[0]} coordinates, trained on "
            f"{len(self.losses):,} batches{' until interrupted' if self.interrupted else ''}.\n"
            f"Data: {self.num_rows:,} rows, worth {self.effective_rows:,.0f} independent ones.\n"
            f"Validation loss{joint}: {self.validation_loss:.3f} +/- {self.validation_error:.3f} "
            f"nats{gaussian}.\n"
            f"Solver: {steps!r}, with a mean error of {self.solver_error.mean:.1g} nats."
        ) + "".join(f"\n{note}" for note in self.notes)


@dataclasses.dataclass(frozen=True, eq=False)
class FitManyResult:
    """What `fit_many` returns. Losses are in nats per row.

    Examples:
        >>> tables = list(np.random.default_rng(0).normal(size=(2, 300, 2)))
        >>> result = cnf.fit_many(jax.random.key(0), tables, num_steps=1, progress_bar=False)
        >>> [each.num_rows for each in result.results]
        [300, 300]
    """

    distribution: CNFDistribution
    """All the flows as one, with a batch axis over the tables."""
    results: tuple[FitResult, ...]
    """Each table's own flow, and the record of its training."""

    @property
    def validation_loss(self) -> np.ndarray:
        """The loss of each table's held-out rows."""
        return np.array([result.validation_loss for result in self.results])

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C ended training. Each of `results` says if it ended that table's."""
        return any(result.interrupted for result in self.results)

    def __repr__(self) -> str:
        results, steps = self.results, blocks_of(self.distribution.transforms)[0].steps

        def spread(values: Iterable[float], form: str) -> str:
            low, middle, high = np.quantile(list(values), [0, 0.5, 1])
            return f"{middle:{form}} ({low:{form}} to {high:{form}})"

        lines = [
            f"Flows over {self.distribution.event_shape[0]} coordinates, for {len(results):,} "
            "tables. Figures are medians, with their ranges.",
            f"Data: {spread((r.num_rows for r in results), ',.0f')} rows, worth "
            f"{spread((r.effective_rows for r in results), ',.0f')} independent ones.",
            f"Validation loss: {spread(self.validation_loss, '.3f')} nats; a Gaussian has "
            f"{spread((r.gaussian_loss or 0 for r in results), '.3f')}.",
            f"Solver: {steps!r}, with a mean error of at most "
            f"{max(r.solver_error.mean for r in results):.1g} nats.",
        ]
        if stopped := [index for index, result in enumerate(results) if result.interrupted]:
            lines.append(
                f"Interrupted: {len(stopped):,} tables were trained in part or not at all, of "
                f"which the first is `datasets[{stopped[0]}]`."
            )
        notes = Counter(note for result in results for note in result.notes)
        return "\n".join(lines + [f"For {count:,}: {note}" for note, count in notes.items()])
