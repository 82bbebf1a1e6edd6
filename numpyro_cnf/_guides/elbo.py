"""An ELBO with a stochastic divergence."""

import copy
from collections.abc import Callable
from typing import Any

import numpyro
from jax import Array
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
)
from numpyro.infer import Trace_ELBO
from numpyro.primitives import Messenger

from numpyro_cnf import _checks
from numpyro_cnf._distributions.distribution import CNFDistribution
from numpyro_cnf._distributions.transform import NOISES, Probes


class HutchinsonELBO(Trace_ELBO):
    """`Trace_ELBO` with Hutchinson's estimate of each flow's divergence.

    Every step, particle and row gets fresh probes, so the loss and its gradient are unbiased.
    Flows inside a mixture stay exact, because an estimate would be biased there. So does
    `AutoCNFNormal`, whose exact divergence is the cheaper one.

    Args:
        num_particles: Draws from the guide per step.
        probes: Probes per point.
        noise: `"rademacher"` or `"gaussian"`.
        **kwargs: Passed to `Trace_ELBO`.

    Examples:
        >>> cnf.HutchinsonELBO(num_particles=8, probes=2).num_particles
        8
    """

    def __init__(
        self, num_particles: int = 1, probes: int = 1, *, noise: str = "rademacher", **kwargs: Any
    ):
        _checks.choice("noise", noise, NOISES)
        super().__init__(_checks.count("num_particles", num_particles), **kwargs)
        self.probes, self.noise = _checks.count("probes", probes), noise

    def loss_with_mutable_state(
        self,
        rng_key: Array,
        param_map: dict,
        model: Callable,
        guide: Callable,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        model, guide = (_Estimate(fn, self.probes, self.noise) for fn in (model, guide))
        return super().loss_with_mutable_state(rng_key, param_map, model, guide, *args, **kwargs)


class _Estimate(Messenger):
    """Hand probes to each site whose log density is linear in a flow's."""

    def __init__(self, fn: Callable, count: int, noise: str):
        super().__init__(fn)
        self.count, self.noise = count, noise

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "sample":
            msg["fn"] = self._with_probes(msg["fn"])

    def _with_probes(self, fn: Distribution) -> Distribution:
        if isinstance(fn, CNFDistribution):
            return fn.with_probes(Probes(numpyro.prng_key(), self.count, self.noise))
        if isinstance(fn, Independent | ExpandedDistribution | MaskedDistribution):
            fn = copy.copy(fn)
            fn.base_dist = self._with_probes(fn.base_dist)
        return fn
