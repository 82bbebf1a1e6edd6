"""Fit a model's own `numpyro.param` sites, by raising the evidence."""

from typing import Any

import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to
from scipy.special import logsumexp, softmax

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.target import Rows, Target, on_device
from numpyro_cnf._search.ascent import ascend
from numpyro_cnf._search.gaussian import fit_gaussian, fixed_noise
from numpyro_cnf._stats.weights import kish_size

SETTLED = 0.01
"""The gain in the log evidence, in nats, under which the parameters have converged."""
_STEPS, _ALTERNATIONS = 200, 10
# Draws stand for the posterior at other parameters while they keep this share of their worth.
_EFFECTIVE_SHARE = 0.25


class Parameters:
    """The parameters as one unconstrained vector, `theta`, and the two ways to improve it."""

    def __init__(self, model: Model):
        self._bijections = {
            name: biject_to(site["kwargs"].get("constraint", constraints.real))
            for name, site in model.sites_of("param").items()
        }
        free = {name: self._bijections[name].inv(v) for name, v in model.initial_params.items()}
        initial, self._unravel = ravel_pytree(free)
        self.initial, self._target, dim = np.asarray(initial, float), model.target, model.dim
        self._joint = Target.of(
            lambda v, _: model.log_density(v[:dim], self.values(v[dim:])),
            dim + len(initial),
            {},
            forward_mode=model.forward_mode,
        )

    def values(self, theta: Any) -> dict:
        """The constrained value of each site."""
        free = self._unravel(on_device(theta))
        return {name: self._bijections[name](value) for name, value in free.items()}

    def _evaluate(self, x: Rows, theta: np.ndarray) -> tuple[np.ndarray, Rows, Rows]:
        """The log density, and its gradients in `x` and in `theta`."""
        before = self._joint.tally.count
        value, gradient = self._joint.evaluate(np.c_[x, np.tile(theta, (len(x), 1))])
        self._target.tally.count += self._joint.tally.count - before
        return value, gradient[:, : x.shape[1]], gradient[:, x.shape[1] :]

    def approach(self, rng: np.random.Generator, start: np.ndarray) -> np.ndarray:
        """Climb the ELBO of one Gaussian from `start`, in its own parameters and the model's."""
        theta, noise, best = self.initial, fixed_noise(rng, len(start)), -np.inf
        for _ in range(_ALTERNATIONS):
            evaluate = self._target.with_params(self.values(theta)).evaluate
            gaussian = fit_gaussian(evaluate, start, noise)
            if not gaussian.elbo > best + SETTLED:
                break
            best, (start, theta) = gaussian.elbo, self._climbed(gaussian.map, theta, noise)
        return theta

    def _climbed(
        self, gaussian: Whitening, theta: np.ndarray, noise: Rows
    ) -> tuple[np.ndarray, np.ndarray]:
        dim = noise.shape[1]

        def elbo(rows: Rows) -> tuple[np.ndarray, Rows]:
            shift, log_stretch, theta = np.split(rows[0], [dim, 2 * dim])
            offsets = np.exp(np.minimum(log_stretch, 30)) * noise
            value, in_x, in_theta = self._evaluate(gaussian(shift + offsets), theta)
            valid, slopes = np.isfinite(value), gaussian.spread(in_x * gaussian.scale)
            if not valid.any():
                return np.array([-np.inf]), np.zeros_like(rows)
            gradient = np.c_[slopes, slopes * offsets + 1, in_theta][valid].mean(0)
            total = value[valid].mean() + log_stretch.sum() + np.log(valid.mean())
            return np.array([total]), gradient[None]

        best = ascend(elbo, np.r_[np.zeros(2 * dim), theta][None], _STEPS).x[0]
        return gaussian(best[:dim]), best[2 * dim :]

    def refine(self, draws: Rows, theta: np.ndarray) -> tuple[np.ndarray, float]:
        """Climb the evidence, from draws of the posterior at `theta`. Also give the gain.

        The evidence changes by the draws' mean ratio of densities (Geyer and Thompson 1992).
        """
        draws = draws[: max(256, 2**24 // (draws.shape[1] + len(theta)))]
        base = self._evaluate(draws, theta)[0]

        def gain(rows: Rows) -> tuple[np.ndarray, Rows]:
            value, _, in_theta = self._evaluate(draws, rows[0])
            weights = softmax(value - base)
            if not kish_size(weights) > _EFFECTIVE_SHARE * len(draws):
                return np.array([-np.inf]), np.zeros_like(rows)
            total = logsumexp(value - base) - np.log(len(draws))
            return np.array([total]), (weights @ in_theta)[None]

        best = ascend(gain, theta[None], _STEPS // 4)
        return best.x[0], float(best.values[0])
