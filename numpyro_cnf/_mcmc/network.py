"""Whether `FlowHMC`'s jumps should go through a flow's network, or come from Gaussians alone.

Both keep the chain exact. The Gaussians need no solve, and none is then compiled.
"""

import numpy as np

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import BLOCK, Flow
from numpyro_cnf._mcmc.work import noise_cost, solve_cost
from numpyro_cnf._model.target import Target, on_device
from numpyro_cnf._ode.steps import VariableSteps
from numpyro_cnf._search.mixture import Mixture

# The most jumps from a Gaussian that may stand for one from the flow. Beyond it, the network has
# learned tails or bends that a chain would miss, whatever that saved.
_MOST_JUMPS = 3.0
# The chance that the rarest local moves take a chain out of a tail, in one iteration.
_RESCUED = 0.025


def cheapest_proposal(flow: Flow, target: Target, steps: int) -> Flow:
    """The flow, or a Gaussian in its place if its solves of `steps` steps cost more than they gain.

    The Gaussian is the starting one or that of the flow's moments, and the flow stands in for the
    posterior to judge them. With several modes it stays: a few draws cannot speak for the smallest.
    """
    if flow.weights is None or len(flow.mixture) > 1:
        return flow
    host = flow.on_host().replace(steps=VariableSteps(32))
    x, log_q = host.draw(np.random.default_rng(0), 4 * BLOCK)
    if not np.isfinite(log_q).all():
        return flow
    gaussians = [Flow(host.mixture)]
    if host.mixture.whitening.axes.shape == (target.dim, target.dim):
        moments = x.mean(0), np.atleast_2d(np.cov(x, rowvar=False))
        gaussians.append(Flow(Mixture(Whitening.from_moments(*moments))))
    jumps = [_jumps_per_draw(x, log_q - gaussian.pull(x)[1]) for gaussian in gaussians]
    plain = target.value.cost()[0] + noise_cost(target.dim) / 2
    most = min(1 + 2 * solve_cost(flow, steps) / plain, _MOST_JUMPS)
    return on_device(gaussians[np.argmin(jumps)]) if np.min(jumps) < most else flow


def _jumps_per_draw(x: np.ndarray, log_weights: np.ndarray) -> float:
    """The worst autocorrelation time of an independence sampler, from draws of its target.

    It accepts a jump from `x` with probability `a = E min(1 / w(x), 1 / w(x'))`, so the time of a
    coordinate is the mean of `2 / a - 1`, weighted by the squared deviations.
    """
    inverse = np.exp(-np.clip(log_weights, -50, 50))
    order = np.argsort(inverse)
    inverse, squares = inverse[order], (x[order] - x.mean(0)) ** 2
    accepted = (inverse.cumsum() + inverse * np.arange(len(x))[::-1]) / len(x)
    leaves = accepted + _RESCUED * (1 - accepted)
    return float(np.max((2 / leaves - 1) @ squares / squares.sum(0)))
