"""Say whether a posterior has left the reach of the learned priors in its model."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_cnf import _checks
from numpyro_cnf._distributions.coverage import watching
from numpyro_cnf._model.program import Program, over_rows
from numpyro_cnf._model.target import Rows, on_device
from numpyro_cnf._posterior.reach_markers import Use, UseReader, count_markers, find_uses, mark_use
from numpyro_cnf._priors.reach import Places, beyond, get_row_counts, outskirts

# The share of the posterior that may lie beyond reach. The prior's own is at most 6%.
_MOST_BEYOND = 0.25
# The flow's own draws that are to fall in its outskirts, so as to find their edge.
_EDGE_DRAWS = 40
# The points that are placed in all, and at once. Each element of a batch gets some draws anyway.
_POINTS, _BLOCK_POINTS, _LEAST_DRAWS = 2**19, 2**14, 100
DRAWS = 1000
"""The draws of a posterior that the check needs."""
_REMEDY = (
    "The prior's density there is a guess. Fit it to more rows from that region, or to its "
    "`log_density` too, or analyse both sets of data together."
)


@dataclasses.dataclass(frozen=True)
class Reach:
    """What `reach` returns. Print it for a verdict in plain words.

    Examples:
        >>> rows = np.random.default_rng(0).normal(size=(2000, 2))
        >>> prior = cnf.fit(jax.random.key(0), rows, num_steps=1, progress_bar=False).distribution
        >>> print(cnf.reach(prior, 0.1 * rows))
        The draws are within reach: 0% lie where a prior had few rows.
    """

    share: float
    """The share of the draws that lie where a learned prior had few rows, for the worst prior."""
    doubt: str | None
    """Which prior that is, and what to do, if the share is over a quarter."""

    @property
    def within(self) -> bool:
        """Whether the draws lie within the reach of every learned prior."""
        return self.doubt is None

    def __repr__(self) -> str:
        if self.doubt is not None:
            return f"Do not trust the draws: {self.doubt}"
        return f"The draws are within reach: {self.share:.0%} lie where a prior had few rows."


def check(
    rng: np.random.Generator, log_density: Callable, dim: int, draws: Callable[[], Rows]
) -> Reach | None:
    """Judge `draws()` under the fitted flows in `log_density`, or give `None` if it has none."""
    x = jax.ShapeDtypeStruct((dim,), jnp.result_type(float))
    with watching(mark_use):
        marked = Program.trace(log_density, x)
    uses = find_uses(marked.code.jaxpr)
    if count_markers(marked.code.expanded) > len(uses):
        _checks.warn(
            "The model uses a learned prior inside a `while_loop` or a solver, where its reach "
            "cannot be checked. Check its values with `cnf.reach(flow, values)`."
        )
    if not uses:
        return None

    def read_uses(offsets: list[Array], x: Array, seed: Array) -> tuple[Array, list[Places]]:
        reader = UseReader(offsets, seed)
        return reader.evaluate(marked.code.jaxpr, [*marked.data, x])[0], reader.get_places()

    # A density counts as far as the model's depends on it: a masked one does not, and one in
    # a mixture by its share. The rest of the model is dropped, the likelihood included.
    def measure(x: Array, seed: Array) -> list[tuple[Places, Array]]:
        offsets = [jnp.zeros(use.shape) for use in uses]
        slopes, found = jax.grad(read_uses, has_aux=True)(offsets, x, seed)
        weights = [
            jnp.minimum(abs(slope), 1) if use.is_scored else 1.0 * ~jnp.isnan(own.rows)
            for slope, use, own in zip(slopes, uses, found, strict=True)
        ]
        return list(zip(found, weights, strict=True))

    program = Program.trace(measure, x, jax.ShapeDtypeStruct((2,), np.uint32))
    program = program.select_outputs(lambda outputs: outputs)
    verdicts = map(_judged, uses, _measured(rng, program, uses, draws()))
    return max(verdicts, key=lambda verdict: verdict.share)


def _measured(rng: np.random.Generator, program: Program, uses: list[Use], x: Rows) -> list:
    """The results of `program` at `x`, which is repeated until the flows have draws enough."""
    elements = max(sum(math.prod(use.shape) for use in uses), 1)
    size = int(np.clip(_BLOCK_POINTS // elements, 1, DRAWS))
    count: float = _LEAST_DRAWS
    parts: list = []
    while (done := len(parts) * size) < count:
        seeds = rng.integers(2**32, size=(size, 2), dtype=np.uint32)
        rows = on_device(x[np.arange(done, done + size) % len(x)])
        parts.append(jax.device_get(_each(program, rows, seeds)))
        each = zip(uses, parts[0], strict=True)
        least = min(
            outskirts(u.dim, get_row_counts(found)).min(initial=1) for u, (found, _) in each
        )
        count = max(min(max(_EDGE_DRAWS / least, DRAWS), _POINTS // elements), _LEAST_DRAWS)
    return jax.tree.map(lambda *a: np.concatenate(a).reshape(done, -1), *parts)


@jax.jit
def _each(program: Program, x: Array, seeds: Array) -> Any:
    return over_rows(program, program, x, seeds)


def _judged(use: Use, measured: tuple[Places, np.ndarray]) -> Reach:
    (found, weights), names = measured, use.names
    if not weights.size:
        return Reach(0.0, None)
    thin, far = beyond(use.dim, found)
    # Some elements of a plate lie in the outskirts by chance, so there they count together.
    together = np.sum(weights * (thin | far)) / max(weights.sum(), len(weights))
    alone = np.mean(weights * far, 0)
    if (share := float(max(together, alone.max()))) <= _MOST_BEYOND:
        return Reach(share, None)
    prior, worst = f"the learned prior{f' over {list(names)}' if names else ''}", alone.argmax()
    if weights.shape[1] > 1 and alone[worst] >= together:
        prior += f" (element {list(map(int, np.unravel_index(worst, use.shape)))} of its batch)"
    where = f"where {prior} had few rows"
    if np.isposinf(found.extreme[:, worst]).mean() > _MOST_BEYOND:
        where += ", under a condition beyond those of its rows"
    return Reach(share, f"{share:.0%} of the posterior lies {where}. {_REMEDY}")
