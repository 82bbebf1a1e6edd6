"""Default `fit_posterior` against known answers. Each fit has a new process and one core."""

import jax
import numpy as np

import numpyro_cnf as cnf
from benchmarks import grouped_models, hard_models, reference_models, targets
from benchmarks.guides import worst_ks
from benchmarks.timing import timed
from benchmarks.workers import in_processes

# The models with limits of their own, on the error of the evidence and on that of a mean.
LIMITS = {
    **dict.fromkeys(("funnel", "rosenbrock", "forty_modes", "seeds", "sonar"), (0.05, 0.12)),
    **dict.fromkeys(("many_well", "sparse_credit"), (0.1, 0.15)),
    **dict.fromkeys(("item_response", "cox_process", "volatility"), (0.3, 0.25)),
    "glmm": (0.1, 0.15),
}
TARGETS = tuple(LIMITS)
LIMITS |= dict.fromkeys(
    ("indexed_counts", "two_mode_locals", "non_centred", "looks_separable"), (0.1, 0.15)
)
OWN = hard_models.PROBLEMS | grouped_models.PROBLEMS
MOST_KS = 0.035
MAX_SPREAD_ERROR = 0.15
# A spread can depend on rare, far modes, which 4,000 exact draws misjudge by up to 0.3.
DRAW_COUNT, MAX_DRAWN_ELEMENTS = 40_000, 25_000_000


def load(name, data):
    """The problem, and its reference draws if it has any."""
    if name in OWN:
        return OWN[name](), None
    if name in TARGETS:
        return targets.load(name, data / "targets"), None
    model, kwargs, reference = reference_models.load(name, data / "posteriors")
    moments = {site: (x.mean(0), x.std(0)) for site, x in reference.items()}
    return hard_models.Problem(model, kwargs, None, moments), reference


def errors(draws, moments):
    """The worst error of a mean, in standard deviations, and the worst log ratio of those."""
    pairs = [(np.asarray(draws[site], float), *truth) for site, truth in moments.items()]
    return (
        max(np.max(np.abs(x.mean(0) - mean) / sd) for x, mean, sd in pairs),
        max(np.max(np.abs(np.log(x.std(0) / sd))) for x, _, sd in pairs),
    )


def fit_once(name, seed, data, max_steps):
    (problem, reference), key = load(name, data), jax.random.key(seed)
    options = {"model_kwargs": problem.kwargs, "max_steps": max_steps, "progress_bar": False}
    posterior, seconds = timed(lambda: cnf.fit_posterior(key, problem.model, **options))
    draw_count = min(DRAW_COUNT, MAX_DRAWN_ELEMENTS // posterior.guide.latent_dim)
    draws = posterior.resample(key, (draw_count,))
    known = problem.log_evidence is not None
    return {
        "latents": posterior.guide.latent_dim,
        "reliable": posterior.reliable,
        "tempered": posterior.particles is not None,
        "evidence": abs(posterior.log_evidence - problem.log_evidence) if known else 0.0,
        **dict(zip(("mean", "sd"), errors(draws, problem.moments), strict=True)),
        "KS": reference and worst_ks(draws, reference),
        "plain KS": reference and worst_ks(posterior.sample(key, (10_000,)), reference),
        "evaluations": posterior.num_evaluations,
        "seconds": seconds,
        "known": known,
    }


def passes(name, fit):
    """Every fit must be reliable, and right in its evidence, its means and its spreads."""
    evidence, mean = LIMITS.get(name, (0.1, 0.2) if fit["latents"] <= 400 else (0.3, 0.25))
    return bool(
        fit["reliable"]
        and fit["evidence"] <= evidence
        and fit["mean"] < mean
        and fit["sd"] < min(mean, MAX_SPREAD_ERROR)
        and (fit["KS"] is None or max(fit["KS"], fit["plain KS"]) <= MOST_KS)
    )


def row(name, fits):
    def worst(column):
        return None if fits[0][column] is None else f"{np.max([f[column] for f in fits]):.3f}"

    def count(column):
        return f"{sum(fit[column] for fit in fits)}/{len(fits)}"

    return {
        "model": name,
        "latents": fits[0]["latents"],
        **{column: count(column) for column in ("reliable", "tempered")},
        "evidence": worst("evidence") if fits[0]["known"] else None,
        **{column: worst(column) for column in ("mean", "sd", "KS", "plain KS")},
        "million evaluations": f"{np.median([fit['evaluations'] for fit in fits]) / 1e6:.1f}",
        "s": round(np.median([fit["seconds"] for fit in fits])),
        "passes": "yes" if all(passes(name, fit) for fit in fits) else "NO",
    }


def run(options):
    names = [*reference_models.NAMES, *TARGETS] if options.data else []
    names = options.select([*OWN, *names])
    names, seeds = (["narrow_modes"], 1) if options.quick else (names, options.seeds)
    settings = options.data, 8 if options.quick else None
    fits = in_processes(fit_once, [(n, seed, *settings) for n in names for seed in range(seeds)])
    for name in names:
        yield row(name, [next(fits) for _ in range(seeds)])
