"""The loss for a model that is cheap enough to evaluate anew in every update."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from numpyro_cnf._guides.flow import Flow, Weights, draw_base
from numpyro_cnf._guides.path import path_draw
from numpyro_cnf._model.target import Target
from numpyro_cnf._ode.steps import FixedSteps
from numpyro_cnf._search.mixture import Mixture
from numpyro_cnf._training.loop import Objective

# The neck of a funnel has long gradients, and Muon's steps do not grow with them.
_GRADIENT_LIMIT = 100.0


class PathObjective(Objective):
    """The negative ELBO, along the path gradient.

    That gradient vanishes at every draw when the flow is exact, so the draws may be chosen
    freely without moving the optimum. Light modes therefore get more than their share.
    """

    mixture: Mixture
    target: Target
    steps: FixedSteps
    num_particles: int = eqx.field(static=True)
    truncated: bool = eqx.field(static=True)
    """Whether the model rules out some of the Gaussians' draws."""

    def draw(self, key: Array) -> Array:
        if len(self.mixture) > 1:
            return draw_base(key, self.mixture, (self.num_particles,), power=0.5)
        half = draw_base(key, self.mixture, (self.num_particles // 2,))
        return jnp.concatenate([half, -half])

    def loss(self, params: Weights, batch: Array) -> tuple[Array, Array]:
        def log_densities(x: Array) -> Array:
            return self.target.over_rows(self.target.log_density, x)

        possible = (lambda x: jnp.isfinite(log_densities(x))) if self.truncated else None
        flow = Flow(self.mixture, params, self.steps)
        x, log_q = path_draw(flow, batch, _GRADIENT_LIMIT, possible)
        log_p = log_densities(x)
        valid = jnp.isfinite(log_p - log_q)
        loss = jnp.where(valid, log_q - log_p, 0).sum() / valid.sum()
        outside = jnp.isfinite(log_q) & ~valid & self.truncated
        stray = jnp.where(outside, log_q - jax.lax.stop_gradient(log_q), 0).sum() / valid.sum()
        return loss + stray, loss - jnp.log(valid.mean())
