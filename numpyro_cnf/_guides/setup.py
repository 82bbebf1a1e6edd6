"""The autoguide's set-up: which models it takes, and the search for its start."""

import functools
import math
import warnings
from collections.abc import Callable

import numpy as np
from tqdm.auto import tqdm

from numpyro_cnf import _checks
from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._guides.start import Start, search, search_structure, start_from, structured_start
from numpyro_cnf._guides.structured import StructuredFlow
from numpyro_cnf._model.groups import Groups
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.precision import PrecisionCheck
from numpyro_cnf._model.target import NO_GRADIENT, Rows
from numpyro_cnf._search.mixture import draw_from_modes
from numpyro_cnf._search.modes import Modes

MAX_LATENTS = 200_000
# In a model with classes, modes whose ELBOs are this close only swap the labels.
_RELABELLING = 0.3
# SVI's own noise hides a smaller rounding error than this, in nats.
_MAX_ROUNDING_ERROR, _COMPARED_DRAWS = 0.5, 16


def guide_start(
    rng: np.random.Generator, model: Model, part: Layout, init_loc_fn: Callable, plate: str | None
) -> tuple[Start, Modes]:
    """The start of a guide for the sites in `part`. `plate` is subsampled, and holds locals."""
    if not model.target.has_gradient:
        raise ValueError(NO_GRADIENT)
    chosen, progress = model.first_point(rng, init_loc_fn), functools.partial(tqdm, delay=5)
    problem = rng, model, model.target, model.prior(model.target), chosen, 1, progress
    is_whole = model.layout == part and model.subsampling == 1 and (plate or not model.discrete)
    if is_whole and (structure := search_structure(*problem, plate)):
        start = structured_start(rng, model, structure)
        # Gradients do not see a hard edge, and only the general flow is kept from crossing it.
        if plate or not (start.truncated or structure.modes.impropriety):
            flow = StructuredFlow(Flow(start.mixture), structure.marginal.conditional)
            _warn_of_rounding(
                model,
                flow.on_host().draw(np.random.default_rng(0), _COMPARED_DRAWS)[0],
                structure.groups,
            )
            return start, structure.modes
    if plate:
        raise not_separable(plate)
    found = search(*problem)
    if found.interrupted:
        raise KeyboardInterrupt
    modes = found.gaussians
    if not found.impropriety:
        _warn_of_rounding(model, draw_from_modes(np.random.default_rng(0), modes, _COMPARED_DRAWS))
    if model.discrete:
        gaps = -np.diff([mode.elbo for mode in modes], prepend=np.inf)
        modes = [mode for mode, gap in zip(modes, gaps, strict=True) if gap > _RELABELLING]
    elif found.crowded:
        warnings.warn(
            f"The posterior has more modes than the guide can list, and it keeps {len(modes)}. "
            "Use `fit_posterior`, which then tempers from the prior.",
            stacklevel=2,
        )
    return start_from(rng, model, model.target.with_floor(found.floor), modes, part), found


def _warn_of_rounding(model: Model, draws: Rows, groups: Groups | None = None) -> None:
    """SVI evaluates the user's model itself, so the guide cannot raise its precision."""
    if model.is_float64:
        return
    rounding = PrecisionCheck(model).measure(model.target, draws, len(draws), 0, groups)
    if rounding.error > _MAX_ROUNDING_ERROR:
        _checks.warn(
            f"float32 changes this model's log density by about {rounding.error:.2g} nats near its "
            "posterior, and SVI would fit that error. Call `numpyro.enable_x64()` first, or use "
            "`fit_posterior`, which changes to float64 by itself."
        )


def require_suitable(model: Model) -> None:
    """Refuse a model that the guide cannot fit."""
    if model.discrete:
        raise ValueError(
            f"A flow cannot handle discrete latent sites, such as {model.discrete}. Use "
            "`fit_posterior`, which sums them out, or hide them from the guide with `AutoCNFNormal("
            f"handlers.block(handlers.seed(model, 0), hide={model.discrete}))` and use "
            "`TraceEnum_ELBO`."
        )
    if not model.dim:
        raise ValueError(
            "The model has no latent sites that are continuous, so there is no posterior to fit. "
            "Check that not every `numpyro.sample` has `obs`."
        )
    if model.dim > MAX_LATENTS:
        raise ValueError(
            f"The model has {model.dim:,} latent coordinates, past the limit of {MAX_LATENTS:,}. "
            "Use an amortised guide, as in examples/amortised_guide.py."
        )


def with_all_groups(model: Model, plate: str) -> Model:
    """The model with none of its plates subsampled."""
    full = model.enlarged(math.inf)
    if full is None or full.subsampling > 1:
        raise ValueError(
            f"The subsampled plate {plate!r} holds local latent variables, so the guide needs the "
            "data of every group at its set-up. Pass every row, and select the subsample inside "
            "the model with the plate's indices."
        )
    return full


def not_separable(plate: str | None) -> ValueError:
    """The refusal of subsampled locals that are not independent groups."""
    return ValueError(
        f"The subsampled plate {plate!r} holds local latent variables, but its members could not "
        "be fitted one by one: they depend on each other, have no finite density or gradient, or "
        "share globals with many modes. Drop `subsample_size`, which also gives a closer diagnosis."
    )
