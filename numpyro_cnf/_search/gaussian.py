"""Fit a Gaussian to a posterior near a starting point, by its ELBO.

It uses gradients that are averaged over the Gaussian, or values alone. The fit therefore works
on models with no second derivative, and stays out of the neck of a funnel. The draws are
held fixed, which makes the ELBO an ordinary function to climb.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import exprel, softmax

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._search.ascent import Evaluate, ascend
from numpyro_cnf._search.values import quadratic
from numpyro_cnf._stats.weights import elbo_and_gap, kish_size

LARGE = 400
"""Beyond this many dimensions, the work of every stage is kept to what the result needs."""
DENSE_LIMIT = 2000
"""The most dimensions that get a full covariance. Beyond it, memory is linear."""
_RANK = 32
_UNIT_ENTROPY = (1 + np.log(2 * np.pi)) / 2
# The steps after which a hopeless fit gives up: usually, and in a large model.
_TRIAL_STEPS = 60, 25
# On an improper posterior a fit widens without end. It stops well short of overflow.
_WIDEST = 1e25
_FIRST_SCALES = 0.03 / 5.0 ** np.arange(8)
# Gradients do not see a hard edge, so a fit that loses this share of its draws matches moments.
_LOST = 0.02
# At the optimum of the ELBO, every curvature is one in the Gaussian's own units.
_STALLED_CURVATURE = 0.1
_MOMENT_STEPS, _MOMENT_LIMIT = 25, 100


class Care(NamedTuple):
    """How closely a Gaussian is fitted."""

    steps: int = 300
    """A fit that starts deep in a funnel climbs out slowly. Cut short, it may pass for a mode."""
    gain: float = 2e-3
    """A full step that gains fewer nats is the last."""
    probes: int = 64
    """The draws at each first scale."""


FULL_CARE = Care()


class Gaussian(NamedTuple):
    """A Gaussian, as the map from a standard normal, and its ELBO."""

    map: Whitening
    elbo: float

    def distance(self, x: np.ndarray) -> np.ndarray:
        """The Mahalanobis distance of each row of `x`."""
        return np.linalg.norm(self.map.inv(x), axis=-1)

    def log_density(self, x: np.ndarray) -> np.ndarray:
        """The normalised log density at each row of `x`."""
        return -0.5 * (self.distance(x) ** 2 + x.shape[-1] * np.log(2 * np.pi)) - self.map.log_det()


def fixed_noise(rng: np.random.Generator, dim: int, unit: int = 64) -> np.ndarray:
    """Antithetic standard normal draws, with exact second moments where there are enough."""
    if dim > DENSE_LIMIT:
        half = rng.standard_normal((_RANK, dim))
        half /= np.sqrt(np.mean(half**2, 0))
    else:
        count = unit * -(-(dim if dim > LARGE else 2 * dim) // unit)
        half = np.linalg.qr(rng.standard_normal((count, dim)))[0] * np.sqrt(count)
    return np.concatenate([half, -half])


def _average(value: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean log density, less a charge for failed draws, and weights that skip those."""
    valid = np.isfinite(value)
    if valid.mean() < 0.4:
        return -np.inf, np.zeros(len(value))
    return value[valid].mean() + 4 * np.log(valid.mean()), valid / valid.sum()


def elbo(evaluate: Evaluate, gaussian: Whitening, noise: np.ndarray) -> float:
    """The ELBO of a Gaussian on fixed draws."""
    return elbo_and_gap(_log_weights(evaluate, gaussian, noise))[0]


def _log_weights(evaluate: Evaluate, gaussian: Whitening, noise: np.ndarray) -> np.ndarray:
    log_normal = -0.5 * (np.sum(noise**2, 1) + noise.shape[1] * np.log(2 * np.pi))
    return evaluate(gaussian(noise))[0] - log_normal + gaussian.log_det()


def between(first: Whitening, second: Whitening, shares: np.ndarray) -> Iterator[Whitening]:
    """Gaussians on the way from `first` to `second`, whose scales change geometrically.

    The mean moves in step with the scale, as it does along a funnel.
    """
    identity = np.eye(len(first.loc))
    relative = first.spread(second.scale * second.spread(identity) / first.scale, -1)
    _, ratios, axes = np.linalg.svd(relative)
    directions, offset = first.scale * first.spread(axes), axes @ first.inv(second.loc)
    for share in shares:
        progress = share * exprel(share * np.log(ratios)) / exprel(np.log(ratios))
        root = ratios[:, None] ** share * directions
        yield Whitening.from_moments(first.loc + progress * offset @ directions, root.T @ root)


def fit_gaussian(
    evaluate: Evaluate,
    start: np.ndarray,
    noise: np.ndarray,
    floor: float = -np.inf,
    care: Care = FULL_CARE,
) -> Gaussian:
    """Climb the ELBO from a narrow Gaussian at `start`. Give up early if it stays under `floor`."""
    # A fit that starts wider than its peak slides off it.
    scales = [np.maximum(size, 1e-6 * np.abs(start)) for size in _FIRST_SCALES]
    few = noise[:: max(1, len(noise) // care.probes)]
    values = evaluate(np.concatenate([start + s * few for s in scales]))[0].reshape(len(scales), -1)
    scale = scales[
        np.argmax([_average(v)[0] + np.log(s).sum() for v, s in zip(values, scales, strict=True)])
    ]
    if len(start) <= DENSE_LIMIT:
        gaussian, gave_up, is_stalled = _dense(evaluate, start, np.diag(scale), noise, floor, care)
        if gave_up and len(start) > LARGE:
            return Gaussian(gaussian, -np.inf)
    else:
        gaussian, is_stalled = _low_rank(evaluate, start, scale, noise), False
    if len(start) > LARGE:  # So many parameters have fitted the draws as well as the posterior.
        noise = np.random.default_rng(2).standard_normal((256, len(start)))
    log_weights = _log_weights(evaluate, gaussian, noise)
    # A fit that an edge has stopped may be many times too narrow in every coordinate.
    hopeful = elbo_and_gap(log_weights)[0] > floor - 3 * len(start)
    is_at_edge = is_stalled or np.isinf(log_weights).mean() > _LOST
    if hopeful and is_at_edge and len(start) <= _MOMENT_LIMIT:
        gaussian, log_weights = _by_moments(evaluate, gaussian, min(1024, 8 * len(noise)))
    return Gaussian(gaussian, elbo_and_gap(log_weights)[0])


def refit_gaussian(evaluate: Evaluate, gaussian: Whitening, noise: np.ndarray) -> Whitening:
    """Climb the ELBO from a dense Gaussian that is already close."""
    root = (gaussian.scale * gaussian.spread(np.eye(len(gaussian.loc)))).T
    return _dense(evaluate, gaussian.loc, root, noise, -np.inf, FULL_CARE)[0]


def _by_moments(
    evaluate: Evaluate, gaussian: Whitening, count: int
) -> tuple[Whitening, np.ndarray]:
    """Adaptive importance sampling, which needs only values, and its last log weights.

    Weights are flattened until enough draws count (Koblents and Miguez 2015).
    """
    dim, rng = len(gaussian.loc), np.random.default_rng(0)
    best, waited = None, 0
    for _ in range(_MOMENT_STEPS):
        noise = rng.standard_normal((count * (1 + dim // 10), dim))
        log_weights = _log_weights(evaluate, gaussian, noise)
        valid, waited = np.isfinite(log_weights), waited + 1
        if best is None or elbo_and_gap(log_weights)[0] > elbo_and_gap(best[1])[0] + 0.02:
            best, waited = (gaussian, log_weights), 0
        if waited > 3 or valid.sum() < 5 * dim or gaussian.scale.max() > _WIDEST:
            break
        power, x = 1.0, gaussian(noise[valid])
        while kish_size(weights := softmax(power * log_weights[valid])) < valid.sum() / 3:
            power /= 2
        covariance = np.atleast_2d(np.cov(x, rowvar=False, aweights=weights))
        if not (np.diag(covariance) > 0).all():
            break
        gaussian = Whitening.from_moments(weights @ x, covariance)
    assert best is not None
    return best


def _dense(
    evaluate: Evaluate,
    mean: np.ndarray,
    root: np.ndarray,
    noise: np.ndarray,
    floor: float,
    care: Care,
) -> tuple[Whitening, bool, bool]:
    """Damped natural-gradient steps. A full step is Newton's, exact on a Gaussian posterior.

    Also say whether it was still climbing under `floor` when it gave up, and whether it stalled:
    no step gained, though the gradients call for a far wider Gaussian, as at a step in the density.
    """

    def measure(mean: np.ndarray, root: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient = evaluate(mean + noise @ root.T)
        average, weights = _average(value)
        entropy = np.linalg.slogdet(root)[1] + len(mean) * _UNIT_ENTROPY
        if np.isnan(gradient).all():
            return average + entropy, *quadratic(noise, value)
        slopes = weights[:, None] * (gradient @ root)
        curvature = -slopes.T @ (noise - weights @ noise)
        return average + entropy, slopes.sum(0), (curvature + curvature.T) / 2

    rate = 1.0
    best, slope, curvature = measure(mean, root)
    for step in range(care.steps):
        gave_up = step >= _TRIAL_STEPS[len(mean) > LARGE] and best < floor
        if gave_up or np.abs(root).max() > _WIDEST:
            break
        values, axes = np.linalg.eigh(curvature)
        # Negative curvature says how fast the slope changes too, so it limits the move.
        move = axes @ (rate * (slope @ axes) / np.maximum(1 - rate + rate * np.abs(values), 1 / 16))
        precision = np.clip(1 - rate + rate * values, 1 / 16, 1e6)
        trial = mean + root @ move, root @ (axes / np.sqrt(precision)) @ axes.T
        value, *derivatives = measure(*trial)
        if value > best:
            gain, best, (mean, root), (slope, curvature) = value - best, value, trial, derivatives
            if gain < care.gain * rate:
                break
            rate = min(1.0, 1.5 * rate)
        elif (rate := rate / 3) < 1e-4 or (value > best - 1e-3 and slope @ slope < 0.01):
            break
    is_stalled = rate < 1e-4 and np.abs(np.linalg.eigvalsh(curvature)).min() < _STALLED_CURVATURE
    return Whitening.from_moments(mean, root @ root.T), gave_up, bool(is_stalled)


def _low_rank(
    evaluate: Evaluate, mean: np.ndarray, scale: np.ndarray, noise: np.ndarray
) -> Whitening:
    """A diagonal Gaussian, then its stiffest directions by subspace iteration."""
    dim = len(mean)

    def objective(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shift, log_stretch = np.split(rows[0], 2)
        spread = scale * np.exp(np.minimum(log_stretch, 30)) * noise
        value, gradient = evaluate(mean + scale * shift + spread)
        average, weights = _average(value)
        slopes = np.r_[scale * (weights @ gradient), weights @ (gradient * spread) + 1]
        return np.array([average + log_stretch.sum()]), slopes[None]

    for _ in range(4):  # Each round restarts in units of the last one's scales.
        for _ in range(8):  # Newton steps, which reach any scale sooner than L-BFGS would.
            curvature = 1 - objective(np.zeros((1, 2 * dim)))[1][0, dim:]
            scale = scale / np.sqrt(np.clip((1 + 3 * np.abs(curvature)) / 4, None, 1e4))
        shift, log_stretch = np.split(ascend(objective, np.zeros((1, 2 * dim)), 80).x[0], 2)
        mean, scale = mean + scale * shift, scale * np.exp(np.minimum(log_stretch, 30))

    pushed = noise[:_RANK].T
    for _ in range(6):
        axes = np.linalg.qr(pushed)[0]
        ahead, behind = np.split(evaluate(mean + scale * np.r_[axes.T, -axes.T])[1] * scale, 2)
        pushed = (behind - ahead).T / 2
    values, rotation = np.linalg.eigh((axes.T @ pushed + pushed.T @ axes) / 2)
    values = np.maximum(values, 1)
    # The curvatures average 1 here, so what the stiff directions take, the others lack.
    rest = np.clip((dim - values.sum()) / (dim - _RANK), 1e-2, 1)
    options = [
        Whitening(mean, scale / np.sqrt(bulk), axes @ rotation, np.sqrt(bulk / stiff))
        for bulk, stiff in ((1, np.ones(_RANK)), (1, values), (rest, values))
    ]
    fresh = fixed_noise(np.random.default_rng(1), dim)
    return max(options, key=lambda option: elbo(evaluate, option, fresh))
