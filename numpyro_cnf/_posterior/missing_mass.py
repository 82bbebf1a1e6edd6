"""Estimate the posterior mass that a flow misses, from draws that do not come from it.

Gradients do not lead into a flat region or across a step, and a flow's own importance weights say
nothing of a region that it never draws from.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._model.target import Rows, Values
from numpyro_cnf._posterior.correction import Correction
from numpyro_cnf._search.defects import is_raised_by_rounding
from numpyro_cnf._search.gaussian import DENSE_LIMIT, Gaussian
from numpyro_cnf._search.modes import Draw
from numpyro_cnf._stats.weights import choose, kish_size


@dataclasses.dataclass(frozen=True)
class _Settings:
    draw_counts: tuple[int, int] = (256, 8192)
    budget: float = 1e9
    """Between those counts, the nanoseconds that the draws may take."""
    capped_fraction: float = 0.04
    """Under a cap on evaluations, the fraction of it for these draws."""
    prior_draw_count: int = 256
    max_elements: int = 2**21
    min_weight: float = 100.0
    """The flow misses a point where the posterior's density is this many times its own."""
    min_refined_mass: float = 0.002
    """From this estimate, further draws near the missed points confirm or refute it."""
    max_missing_mass: float = 0.015
    """The limit on the evidence's standard error after importance sampling is the same."""
    refinement_count: int = 4
    local_scale: float = 5.0
    """The scale of the Cauchy draws around a mode, in its standard deviations."""


_SETTINGS = _Settings()
MAX_ATTEMPTS = 4
"""The most times that a flow is trained, each time with one more Gaussian for missing mass."""


class Density(NamedTuple):
    """What the test needs of a posterior, or of the marginal posterior of its globals."""

    log_densities: Callable[[Rows], Values]
    cost: float
    """The rough nanoseconds of one evaluation."""
    draw_prior: Draw
    estimate_rounding: Callable[[Rows], Values]


class MissingMass(NamedTuple):
    """The mass that corrected draws lack, as a fraction of the estimated evidence."""

    mass: float
    gaussian: Gaussian | None = None
    """A Gaussian that covers that mass, if there is too much of it to ignore."""

    def apply_to(self, correction: Correction) -> Correction:
        """Return `correction` with this mass in its error, and in its verdict if it is large."""
        doubt = self.gaussian and (
            f"draws from the prior found mass that the fit lacks, about "
            f"{self.mass / (1 + self.mass):.0%} of the posterior. The usual cause is a flat region "
            "or a step in the likelihood. Smooth it, or write the step as a discrete latent site."
        )
        error = math.hypot(correction.log_evidence_error, math.log1p(self.mass))
        return correction._replace(log_evidence_error=error, doubt=correction.doubt or doubt)


def choose_draw_count(density: Density, dim: int, effort: float) -> int:
    """Return the number of outside draws without a cap."""
    count = min(effort * _SETTINGS.budget / density.cost, _SETTINGS.max_elements / dim)
    return int(np.clip(count, *_SETTINGS.draw_counts))


def choose_capped_draw_count(cap: int, block_size: int) -> int:
    """Return the number of outside draws under a `cap`. Its quarter is a whole number of blocks."""
    count = min(_SETTINGS.capped_fraction * cap, _SETTINGS.draw_counts[1])
    unit = _SETTINGS.refinement_count * block_size
    return unit * math.ceil(count / unit)


def check_correction(
    rng: np.random.Generator,
    density: Density,
    flow: Flow,
    modes: list[Gaussian],
    correction: Correction,
    effort: float,
    log_evidence: float | None = None,
) -> tuple[Correction, MissingMass]:
    """Estimate the mass that `correction` lacks. Its particles start with the flow's coordinates.

    `log_evidence` is the normalizer of `density`, if that is only an approximate marginal.
    """
    weighted, dim = correction.weighted, flow.mixture.dim
    if not dim or (correction.doubt and (weighted is None or correction.interrupted)):
        return correction, MissingMass(0.0)
    missing = estimate_missing_mass(
        rng,
        density,
        flow,
        modes,
        log_evidence=correction.log_evidence if log_evidence is None else log_evidence,
        draw_count=choose_draw_count(density, dim, effort),
        draw_corrected=weighted and (lambda size: choose(rng, *weighted, size)[:, :dim]),
    )
    return missing.apply_to(correction), missing


@np.errstate(all="ignore")  # Outside draws are extreme by design.
def estimate_missing_mass(
    rng: np.random.Generator,
    density: Density,
    flow: Flow,
    modes: list[Gaussian],
    *,
    log_evidence: float,
    draw_count: int,
    draw_corrected: Callable[[int], Rows] | None = None,
) -> MissingMass:
    """Estimate, by adaptive importance sampling, the mass where `flow` seldom draws.

    It takes `draw_count` evaluations, and up to as many again if they find some. `draw_corrected`
    is for a correction that can itself move beyond the flow.
    """

    def is_missed(x: Rows, log_posterior: Values) -> np.ndarray:
        return ~(log_posterior - flow.pull(x)[1] < math.log(_SETTINGS.min_weight))

    def evaluate_missed(x: Rows, log_proposal: Values) -> Values:
        """Return the log posterior where the flow misses it, and `-inf` elsewhere."""
        log_posterior = density.log_densities(x) - log_evidence
        # A solve is spent only on a draw whose weight could matter.
        is_counted = log_posterior - log_proposal > math.log(_SETTINGS.min_refined_mass / 10)
        if is_counted.any():
            is_counted[is_counted] = is_missed(x[is_counted], log_posterior[is_counted])
        return np.where(is_counted, log_posterior, -np.inf)

    def compute_log_weights(log_proposal: Values) -> Values:
        """Return the log weights of `x`. Those that only rounding makes large become `-inf`."""
        while _needs_refinement(log_weights := log_missed - log_proposal):
            index = log_weights.argmax()
            value = log_missed[index] + log_evidence
            if not is_raised_by_rounding(density.estimate_rounding, modes[0], x[index], value):
                break
            log_missed[index] = -np.inf
        return log_weights

    outside = _OutsideProposal(modes, density.draw_prior(rng, _SETTINGS.prior_draw_count))
    x, gaussians = outside.draw(rng, draw_count), list[Gaussian]()
    log_outside = outside.log_density(x)
    log_missed = evaluate_missed(x, log_outside)
    log_weights = compute_log_weights(log_outside + math.log(draw_count))
    size = draw_count // _SETTINGS.refinement_count
    for _ in range(_SETTINGS.refinement_count):
        if not _needs_refinement(log_weights):
            break
        gaussians.append(Gaussian(_fit_moments(x, log_weights, modes), 0.0))
        new = gaussians[-1].map(rng.standard_normal((size, x.shape[1])))
        x, log_outside = np.r_[x, new], np.r_[log_outside, outside.log_density(new)]
        log_missed = np.r_[log_missed, evaluate_missed(new, gaussians[-1].log_density(new))]
        # Each draw is weighted against all the proposals (Cornuet et al. 2012).
        parts = [math.log(size) + gaussian.log_density(x) for gaussian in gaussians]
        log_weights = compute_log_weights(
            logsumexp([math.log(draw_count) + log_outside, *parts], 0)
        )
    log_mass = float(logsumexp(log_weights))
    mass = math.exp(min(log_mass, 50))
    if draw_corrected and gaussians:
        corrected = draw_corrected(draw_count // 2)
        covered = is_missed(corrected, density.log_densities(corrected) - log_evidence).mean()
        noise = np.linalg.norm(
            [mass * softmax(log_weights).max(), np.sqrt(covered / len(corrected))]
        )
        mass = max(mass - covered - 2 * min(float(noise), covered), 0.0)
    if not mass > _SETTINGS.max_missing_mass:
        return MissingMass(mass)
    # A Gaussian's ELBO is a lower bound on its log mass.
    return MissingMass(
        mass, Gaussian(_fit_moments(x, log_weights, modes), log_evidence + log_mass - 1)
    )


def _needs_refinement(log_weights: Values) -> bool:
    return logsumexp(log_weights) > math.log(_SETTINGS.min_refined_mass)


def _fit_moments(x: Rows, log_weights: Values, modes: list[Gaussian]) -> Whitening:
    """Return a Gaussian for weighted rows. With few effective rows it stays near a mode's shape."""
    weights, dim = softmax(log_weights), x.shape[1]
    mode = min(modes, key=lambda mode: mode.distance(x[weights.argmax()])).map
    size = kish_size(weights)
    offset = weights @ x - mode.loc
    # In most coordinates the missing mass lies where the mode does, and an offset is noise.
    is_significant = np.abs(offset) > np.sqrt(2 * np.log(dim) / size) * mode.scale
    mean = mode.loc + offset * is_significant
    if dim > DENSE_LIMIT:
        return Whitening(mean, mode.scale, mode.axes, mode.stretch)
    root, fraction = mode.scale * mode.spread(np.eye(dim)), size / (size + dim)
    rows = (np.sqrt(weights)[:, None] * (x - mean))[weights > 0]
    # The extent of a region is unknown from one draw, but its distance gives the scale.
    fallback = root.T @ root + np.diag((offset * is_significant) ** 2 / (4 * size))
    return Whitening.from_moments(mean, fraction * rows.T @ rows + (1 - fraction) * fallback)


class _OutsideProposal:
    """An equal mixture of three proposals, each with a density in closed form.

    1. Every coordinate is from a logistic distribution with the quartiles of its prior.
    2. One coordinate is from that, and the others are from a widened mode.
    3. The same, with that coordinate from a wide Cauchy distribution around the mode.
    """

    def __init__(self, modes: list[Gaussian], prior_draws: Rows):
        finite = np.ma.masked_invalid(prior_draws).filled(np.nan)
        finite[:, np.isnan(finite).all(0)] = 0
        low, high = np.nanquantile(finite, [0.25, 0.75], axis=0)
        self.loc, self.scale = (low + high) / 2, np.maximum((high - low) / math.log(9), 1e-3)
        factor = 1 + 1 / math.sqrt(len(low))
        self.modes = [Whitening(m.loc, factor * m.scale, m.axes, m.stretch) for m, _ in modes]
        self.weights = softmax(np.nan_to_num([mode.elbo for mode in modes]) / 2)

    def draw(self, rng: np.random.Generator, count: int) -> Rows:
        """Return `count` draws."""
        dim, rows = len(self.loc), np.arange(count)
        labels, kinds = rng.choice(len(self.modes), count, p=self.weights), rows % 3
        columns = rng.integers(dim, size=count)
        x, from_prior = np.empty((count, dim)), rng.logistic(self.loc, self.scale, (count, dim))
        for label, mode in enumerate(self.modes):
            own = rows[labels == label]
            x[own] = mode(rng.standard_normal((len(own), dim)))
            offsets = _SETTINGS.local_scale * rng.standard_cauchy(len(own))
            x[own, columns[own]] = mode.loc[columns[own]] + mode.scale[columns[own]] * offsets
        x[kinds == 1, columns[kinds == 1]] = from_prior[kinds == 1, columns[kinds == 1]]
        return np.where(kinds[:, None] == 0, from_prior, x)

    def log_density(self, x: Rows) -> Values:
        """Return the log density at each row of `x`."""
        distances = np.abs(x - self.loc) / self.scale
        log_prior = -distances - 2 * np.log1p(np.exp(-distances)) - np.log(self.scale)
        total = log_prior.sum(1)
        for mode, weight in zip(self.modes, self.weights, strict=True):
            width = _SETTINGS.local_scale * mode.scale
            log_cauchy = -np.log(np.pi * width) - np.log1p(((x - mode.loc) / width) ** 2)
            terms = _compute_log_marginals(mode, x) + np.logaddexp(log_prior, log_cauchy)
            total = np.logaddexp(total, logsumexp(terms, 1) + np.log(weight / x.shape[1]))
        return total - math.log(3)


def _compute_log_marginals(gaussian: Whitening, x: Rows) -> Rows:
    """Return, for each row and each coordinate, the log density of all the other coordinates."""
    z, dim = gaussian.inv(x), x.shape[1]
    precisions = 1 + gaussian.axes**2 @ (gaussian.stretch**-2 - 1)
    squares = (z**2).sum(1, keepdims=True) - gaussian.spread(z, -1) ** 2 / precisions
    constants = gaussian.log_det() + np.log(np.sqrt(precisions) / gaussian.scale)
    return -(np.maximum(squares, 0) + (dim - 1) * math.log(2 * math.pi)) / 2 - constants
