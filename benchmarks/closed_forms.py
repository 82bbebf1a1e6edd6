"""Whether default `fit_posterior` ever calls a wrong answer reliable, on small models."""

import warnings

import jax

import numpyro_cnf as cnf
from benchmarks.accuracy import errors
from benchmarks.closed_form_models import PROBLEMS
from benchmarks.timing import timed
from benchmarks.workers import in_processes

# The evidence is wrong beyond both this many nats and this many stated errors.
MAX_EVIDENCE_ERROR, MAX_STATED_ERRORS = 0.03, 4
MAX_MEAN_ERROR = 0.2
MIN_RELIABLE_FRACTION = 0.9


def fit_once(name, seed, max_steps):
    problem, key = PROBLEMS[name](), jax.random.key(seed)
    options = {"model_kwargs": problem.kwargs, "max_steps": max_steps, "progress_bar": False}
    posterior, seconds = timed(lambda: cnf.fit_posterior(key, problem.model, **options))
    with warnings.catch_warnings(action="ignore"):  # The row says whether it is reliable.
        mean_error, spread_error = errors(posterior.resample(key, (10_000,)), problem.moments)
    evidence_error = abs(posterior.log_evidence - problem.log_evidence)
    tolerance = max(MAX_EVIDENCE_ERROR, MAX_STATED_ERRORS * posterior.log_evidence_error)
    is_right = evidence_error <= tolerance and mean_error <= MAX_MEAN_ERROR
    return {
        "model": name,
        "seed": seed,
        "reliable": posterior.reliable,
        "float64": posterior.model.is_float64,
        "evidence": evidence_error,
        "stated": posterior.log_evidence_error,
        "mean": mean_error,
        "sd": spread_error,
        "s": round(seconds),
        "passes": "yes" if is_right or not posterior.reliable else "NO",
    }


def run(options):
    names = options.select(PROBLEMS)
    jobs = [(name, seed, None) for seed in range(options.seeds) for name in names]
    rows = []
    for row in in_processes(fit_once, [("waiting_times", 0, 8)] if options.quick else jobs):
        rows.append(row)
        yield row
    reliable_count = sum(row["reliable"] for row in rows)
    yield {
        "model": "the number of reliable fits",
        "reliable": f"{reliable_count}/{len(rows)}",
        "passes": "yes" if reliable_count >= MIN_RELIABLE_FRACTION * len(rows) else "NO",
    }
