"""A posterior's flow as NumPyro's distributions: as it is, in training, and cut to the model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import AffineTransform

from numpyro_cnf._distributions.distribution import CNFDistribution, Draw
from numpyro_cnf._distributions.transform import CNFTransform
from numpyro_cnf._guides.flow import Flow, draw_base
from numpyro_cnf._guides.path import path_draw
from numpyro_cnf._guides.structured import StructuredFlow
from numpyro_cnf._guides.structured_distributions import StructuredDistribution
from numpyro_cnf._search.mixture import Mixture

_MOST_TRIES = 1000
_path_draw = jax.jit(path_draw, static_argnums=2)


def base_of(mixture: Mixture) -> Distribution:
    """The mixture before its whitening."""
    locs, roots = mixture.locs, mixture.roots
    if len(mixture) == 1:
        return dist.Normal(locs[0], 1.0).to_event(1)
    components = (
        dist.MultivariateNormal(locs, scale_tril=roots, validate_args=False)
        if roots.ndim == 3
        # This is a diagonal Gaussian, in a form that NumPyro 0.21 agrees to mix.
        else dist.LowRankMultivariateNormal(locs, 0 * roots[..., None], roots**2)
    )
    return dist.MixtureSameFamily(dist.Categorical(logits=mixture.log_weights), components)


def distribution_of(flow: Flow | StructuredFlow) -> Any:
    """The distribution over the model's unconstrained vector."""
    if isinstance(flow, StructuredFlow):
        return StructuredDistribution(flow)
    assert flow.weights is not None
    block = CNFTransform(flow.weights.field, steps=flow.steps).with_fields(region=flow.cells)
    parts = [block, AffineTransform(*flow.affine()), flow.mixture.whitening]
    return CNFDistribution(base_of(flow.mixture), parts, validate_args=False)


class PathGradient(Distribution):
    """The guide's site during training. It is no likelihood: its weights get no score term."""

    support = constraints.real_vector
    pytree_data_fields = ("flow", "possible")
    pytree_aux_fields = ("limit", "log_padding")

    def __init__(
        self, flow: Flow, limit: float | None, possible: Callable | None, log_padding: Callable
    ):
        self.flow, self.limit, self.possible, self.log_padding = flow, limit, possible, log_padding
        super().__init__((), (flow.mixture.dim,), validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.sample_with_intermediates(key, sample_shape)[0]

    def sample_with_intermediates(self, key: Array, sample_shape: tuple[int, ...] = ()) -> tuple:
        z = draw_base(key, self.flow.mixture, sample_shape)
        x, log_q = _path_draw(self.flow, z, self.limit, self.possible)
        return x, [Draw(self, x, log_q)]

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        log_q = Draw.recall(intermediates, self, value)
        if log_q is None:
            log_q = jax.lax.stop_gradient(self.flow).pull(jnp.asarray(value))[1]
        # SVI runs the model as it is, so the term that the model lacks is taken off here.
        return log_q - jnp.vectorize(self.log_padding, signature="(d)->()")(value)


class Possible(Distribution):
    """A flow where `possible` holds. A draw that fails every try is NaN.

    `log_prob` is the flow's own, so it lacks the constant for the mass that is left out.
    """

    support = constraints.real_vector
    pytree_data_fields = ("flow", "possible")

    def __init__(self, flow: Distribution, possible: Callable):
        self.flow, self.possible = flow, possible
        super().__init__((), flow.event_shape, validate_args=False)

    def sample(self, key: Array, sample_shape: Any = ()) -> Array:
        def is_pending(state: tuple[Array, Array]) -> Array:
            return (state[0] < _MOST_TRIES) & jnp.isnan(state[1]).any()

        def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
            tries, x = state
            new = self.flow.sample(jax.random.fold_in(key, tries), sample_shape)
            return tries + 1, jnp.where(jnp.isnan(x) & self.possible(new)[..., None], new, x)

        blank = jnp.full(self.shape(sample_shape), jnp.nan)
        return jax.lax.while_loop(is_pending, again, (jnp.zeros((), int), blank))[1]

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        return self.flow.log_prob(value)
