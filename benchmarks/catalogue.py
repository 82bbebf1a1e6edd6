"""`fit_many` beside a loop of `fit`, each in a new process with every core."""

import jax
import numpy as np

import numpyro_cnf as cnf
from benchmarks.timing import timed
from benchmarks.workers import alone

TABLES = 100


def table(index, seed):
    """Rows of three columns, and fresh ones. Tables are bent, skewed, split in two or plain."""
    rng = np.random.default_rng(index)
    rows, (bend, noise), kind = rng.integers(1000, 3001), rng.uniform(0.3, 0.8, 2), index % 4
    z = np.random.default_rng([index, seed]).standard_normal((rows + 5000, 4))
    x = z[:, :3].copy()
    if kind == 0:
        x[:, 1] = bend * z[:, 0] ** 2 + noise * z[:, 1]
    elif kind == 1:
        x[:, 0] = np.exp(bend * z[:, 0])
        x[:, 2] = np.sin(2 * z[:, 1]) + noise * z[:, 2]
    elif kind == 2:
        x[:, :2] += np.where(z[:, 3:] > bend, 3.0, -1.0) * [1, noise]
    x = x * np.exp(rng.normal(size=3)) + 10 * rng.normal(size=3)
    return x[:rows], x[rows:]


def fit_all(together, count, num_steps):
    """The loss of each table's fresh rows, and the seconds of the fits."""
    tables, fresh = zip(*(table(index, 0) for index in range(count)), strict=True)
    key, options = jax.random.key(0), {"num_steps": num_steps, "progress_bar": False}
    if together:
        result, seconds = timed(lambda: cnf.fit_many(key, tables, **options))
        return -np.mean(np.asarray(result.distribution.log_prob(np.stack(fresh, 1))), 0), seconds
    keys, losses, seconds = jax.random.split(key, count), [], 0
    for key, rows, others in zip(keys, tables, fresh, strict=True):
        result, time = timed(lambda: cnf.fit(key, rows, **options))  # noqa: B023
        losses.append(-float(result.distribution.log_prob(others).mean()))
        seconds += time
    return np.array(losses), seconds


def run(options):
    sizes = (1, 1) if options.quick else (TABLES, None)
    loop, many = (alone(fit_all, together, *sizes) for together in (False, True))
    low, median, high = np.quantile(many[0] - loop[0], [0, 0.5, 1])
    yield {
        "tables": sizes[0],
        "loop, s": loop[1],
        "fit_many, s": many[1],
        "speed-up": loop[1] / many[1],
        "median loss over the loop's": median,
        "range": f"{low:.3f} to {high:.3f}",
    }
