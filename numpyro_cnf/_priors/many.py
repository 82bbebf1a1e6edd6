"""Learn a distribution from each table of a catalogue."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from numpyro_cnf import _checks
from numpyro_cnf._data.prepare import Prepared, prepare
from numpyro_cnf._data.supports import Support, read_support
from numpyro_cnf._data.table import Table
from numpyro_cnf._distributions import accuracy
from numpyro_cnf._distributions.domains import Box
from numpyro_cnf._distributions.each import batched
from numpyro_cnf._distributions.transform import blocks_of
from numpyro_cnf._priors.learn import Inputs, Learner
from numpyro_cnf._priors.problem import Size, default_problems, num_check_points
from numpyro_cnf._priors.result import FitManyResult, FitResult
from numpyro_cnf._priors.schedule import LIKELIHOOD
from numpyro_cnf._training import devices
from numpyro_cnf._x64 import set_x64

# Likelihood takes half of a fit's time, and seldom improves on flow matching with few rows. So the
# largest tables try it first, and the others follow if one of those gains this many nats.
_PILOTS, _LEAST_GAIN = 4, 0.02
# All tables get the most steps that any needs, so each is checked on fewer points.
_CHECKS = 512


@devices.without_current_mesh
def fit_many(
    key: Array,
    datasets: Sequence[Any],
    *,
    weights: Sequence[Any] | None = None,
    support: Any = None,
    log_density: Sequence[Any] | None = None,
    score: Sequence[Any] | None = None,
    field: Callable | None = None,
    method: str = "auto",
    tolerance: float = accuracy.TOLERANCE,
    optimizer: Any = None,
    batch_size: int | None = None,
    num_steps: int | None = None,
    progress_bar: bool = True,
) -> FitManyResult:
    """`fit` for each of a list of tables, which have the same columns and any lengths.

    The tables share their compiled code, and each stops on its own held-out rows. All are checked
    before any is trained. The result's `.distribution` has batch shape `(len(datasets),)`.

    `weights`, `log_density` and `score` are lists with one entry for each table, which may be
    `None`. The other arguments are those of `fit`, and hold for every table.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> tables = [rng.normal(mean, size=(rows, 2)) for mean, rows in [(0, 300), (5, 400)]]
        >>> result = cnf.fit_many(jax.random.key(0), tables, num_steps=1, progress_bar=False)
        >>> result.distribution.batch_shape
        (2,)
    """
    key = _checks.random_key(key)
    learner = Learner(method, tolerance, optimizer, batch_size, num_steps)
    datasets = _listed("datasets", datasets)
    lists = {"weights": weights, "log_density": log_density, "score": score}
    extras = [_listed(name, each, len(datasets)) for name, each in lists.items()]
    inputs: list[Inputs] = []
    for index, (data, *extra) in enumerate(zip(datasets, *extras, strict=True)):
        with _about(index):
            inputs.append(Inputs.read(data, None, *extra))
            inputs[-1] = inputs[-1]._replace(table=_like(inputs[0].table, inputs[-1].table))

    layout = inputs[0].table.layout
    keys = [jax.random.split(jax.random.fold_in(key, index), 4) for index in range(len(inputs))]
    rngs = [_checks.host_generator(own[0]) for own in keys]
    prepared = _prepared(rngs, inputs, read_support(support, layout), field)
    size = max(
        Size.of(own.rows.train, 0, bool(given.densities))
        for own, given in zip(prepared, inputs, strict=True)
    )

    def one(index: int) -> FitResult:
        with _about(index):
            own = keys[index][1], rngs[index], prepared[index]
            problems = default_problems(*own, layout, field=field, size=size)
            return learner(keys[index][2:], rngs[index], problems, inputs[index])

    order = sorted(range(len(inputs)), key=lambda i: -prepared[i].rows.train.effective_size)
    learner.most_checks = _CHECKS if len(order) > _PILOTS else None
    with tqdm(total=len(order), desc="tables", disable=not progress_bar) as bar:
        found = _side_by_side(one, learner.stop, order[:_PILOTS], bar)
        learner.polish = max(map(_gain_of_likelihood, found.values())) > _LEAST_GAIN
        found |= _side_by_side(one, learner.stop, order[_PILOTS:], bar)
    steps = max(blocks_of(own.distribution.transforms)[0].steps.n for own in found.values())  # type: ignore[union-attr]
    results = tuple(
        dataclasses.replace(own, distribution=accuracy.calibrated(own.distribution, steps))
        for _, own in sorted(found.items())
    )
    return FitManyResult(batched([own.distribution for own in results]), results)


def _gain_of_likelihood(result: FitResult) -> float:
    """How much the held-out loss fell in that stage."""
    names, starts = [name for name, _ in result.stages], [start for _, start in result.stages]
    if LIKELIHOOD not in names:
        return 0.0
    edges = [*starts, len(result.losses)][names.index(LIKELIHOOD) :][:2]
    before, after = (result.validation_losses[result.validation_steps <= e].min() for e in edges)
    return float(before - after)


def _about(index: int) -> Any:
    return _checks.about(f"`datasets[{index}]`")


def _listed(name: str, values: Any, count: int | None = None) -> list:
    if values is None and count:
        return [None] * count
    is_array = hasattr(values, "shape") and not hasattr(values, "columns")
    if not (
        isinstance(values, list | tuple) or (is_array and np.ndim(values) > (1 if count else 2))
    ):
        hint = " Pass its `list(...values())`." if isinstance(values, Mapping) and not count else ""
        raise TypeError(
            f"`{name}` must be a list with one entry for each table, but got "
            f"{type(values).__name__}.{hint} For one table, use `fit`."
        )
    if not len(values) or len(values) != (count or len(values)):
        raise ValueError(
            f"`{name}` has {len(values):,} entries. Give one for each of "
            f"{f'the {count:,}' if count else 'one or more'} tables."
        )
    return list(values)


def _like(first: Table, table: Table) -> Table:
    """`table` with the variables of the first, in its order."""
    have, need = table.layout.described(), first.layout.described()
    if have != need:
        raise ValueError(
            f"It has the columns {have}, but `datasets[0]` has {need}. Give every table the same."
        )
    return table.arranged_as(first.layout, "data")


def _prepared(
    rngs: list[np.random.Generator], inputs: list[Inputs], support: Support, field: Callable | None
) -> list[Prepared]:
    """Each table's rows, with supports of one kind."""
    most = num_check_points(field, inputs[0].table.layout.size)

    def one(index: int, support: Support) -> Prepared:
        with _about(index):
            return prepare(rngs[index], *inputs[index][:3], support, most)

    found = [one(index, support) for index in range(len(inputs))]
    # A pile in one table gives a variable bounds of its own in all.
    boxes = np.array([[isinstance(part, Box) for part in own.support.parts] for own in found])
    for index in np.flatnonzero((boxes != boxes.any(0)).any(1)).tolist():
        found[index] = one(index, support.boxed(boxes.any(0)))
    return found


def _side_by_side(
    one: Callable[[int], FitResult], stop: threading.Event, indices: list[int], bar: tqdm
) -> dict[int, FitResult]:
    """Run the fits in threads, which fill the cores that one small network cannot."""
    x64, device = jax.config.jax_enable_x64, jax.config.jax_default_device

    def run(index: int) -> FitResult:
        with set_x64(x64), jax.default_device(device):  # These are set for each thread.
            return one(index)

    pool = ThreadPoolExecutor()
    try:
        futures = {index: pool.submit(run, index) for index in indices}
        try:
            for future in as_completed(futures.values()):
                future.result()
                bar.update()
        except KeyboardInterrupt:
            stop.set()
        return {index: future.result() for index, future in futures.items()}
    except BaseException:
        stop.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
