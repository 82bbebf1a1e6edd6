"""A structured flow as NumPyro's objects: as it is, in training, and as a transform."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution, constraints

from numpyro_cnf._distributions.base import VectorTransform
from numpyro_cnf._distributions.distribution import Draw
from numpyro_cnf._guides.flow import draw_base
from numpyro_cnf._guides.path import path_draw
from numpyro_cnf._guides.structured import StructuredFlow
from numpyro_cnf._search.mixture import Mixture


def _over_batch(flow: StructuredFlow, function: Callable, shape: tuple, *arrays: Array) -> Any:
    """Map `function` over the leading `shape` of the arrays, a few at a time."""
    if not shape:
        return function(*arrays)
    rows = [a.reshape(math.prod(shape), *a.shape[len(shape) :]) for a in arrays]
    results = jax.lax.map(
        lambda row: function(*row), rows, batch_size=min(flow.batch, len(rows[0]))
    )
    return jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), results)


class StructuredDistribution(Distribution):
    """The distribution of a structured flow over the model's unconstrained vector."""

    support = constraints.real_vector
    pytree_data_fields: tuple[str, ...] = ("flow",)

    def __init__(self, flow: StructuredFlow):
        self.flow = flow
        super().__init__((), (flow.conditional.split.layout.size,), validate_args=False)

    def sample(self, key: Array, sample_shape: Any = ()) -> Array:
        return _sample(self.flow, key, tuple(sample_shape))

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        return _log_prob(self.flow, jnp.asarray(value))


@jax.jit(static_argnums=2)
def _sample(flow: StructuredFlow, key: Array, shape: tuple[int, ...]) -> Array:
    def complete(key: Array, theta: Array) -> Array:
        return flow.conditional.split.join(theta, flow.place_locals(key, theta, steps))

    global_key, local_key = jax.random.split(key)
    theta = flow.flow.push(draw_base(global_key, flow.mixture, shape))[0]
    steps = flow.fewest_steps(key, flow.conditional.centres[0])
    return _over_batch(flow, complete, shape, jax.random.split(local_key, shape), theta)


@jax.jit
def _log_prob(flow: StructuredFlow, x: Array) -> Array:
    theta, u = flow.conditional.split.separate(x)
    each = _over_batch(flow, lambda *point: flow.pull_locals(*point)[1], x.shape[:-1], theta, u)
    return flow.flow.pull(theta)[1] + _scale(flow) * each.sum(-1)


def _scale(flow: StructuredFlow) -> float:
    return max(flow.total / flow.conditional.split.num_groups, 1)


class StructuredPath(StructuredDistribution):
    """The guide's site during training, for all the groups or for a subsample of them."""

    pytree_data_fields = ("mean_levels",)
    pytree_aux_fields = ("limit", "log_padding")

    def __init__(
        self,
        flow: StructuredFlow,
        whole: StructuredFlow,
        limit: float | None,
        log_padding: Callable,
    ):
        self.limit, self.log_padding = limit, log_padding
        self.mean_levels = whole.conditional.levels.mean(-1) if flow.total else None
        super().__init__(flow)

    def sample(self, key: Array, sample_shape: Any = ()) -> Array:
        return self.sample_with_intermediates(key, sample_shape)[0]

    def sample_with_intermediates(self, key: Array, sample_shape: Any = ()) -> tuple:
        x, log_q = _path_sample(self.flow, self.mean_levels, key, tuple(sample_shape), self.limit)
        return x, [Draw(self, x, log_q)]

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        log_q = Draw.recall(intermediates, self, value)
        if log_q is None:
            log_q = _log_prob(jax.lax.stop_gradient(self.flow), jnp.asarray(value))
        # SVI runs the model as it is, so the term that the model lacks is taken off here.
        return log_q - jnp.vectorize(self.log_padding, signature="(d)->()")(value)


@jax.jit(static_argnums=(3, 4))
def _path_sample(
    flow: StructuredFlow, mean_levels: Array | None, key: Array, shape: tuple, limit: float | None
) -> tuple[Array, Array]:
    conditional = flow.conditional

    def complete(key: Array, theta: Array) -> tuple[Array, Array]:
        u, each = flow.path_locals(key, theta, limit)
        log_q = each.sum()
        if mean_levels is not None:
            # The groups pull the globals many ways, and a subsample's pulls do not cancel. Their
            # regression, less its mean over all subsamples, takes that noise out with no bias.
            excess = jnp.sum(conditional.levels - mean_levels[..., None], -1)
            log_q += jnp.sum(conditional.features(theta) * excess)
        return conditional.split.join(theta, u), _scale(flow) * log_q

    global_key, local_key = jax.random.split(key)
    z = draw_base(global_key, flow.mixture, shape)
    theta, log_q = path_draw(flow.flow, z, limit) if flow.mixture.dim else flow.flow.push(z)
    x, local = _over_batch(flow, complete, shape, jax.random.split(local_key, shape), theta)
    return x, log_q + local


class StructuredBase(Distribution):
    """The globals' starting Gaussians, and then a standard normal for each local."""

    support = constraints.real_vector
    pytree_data_fields = ("mixture",)

    def __init__(self, mixture: Mixture, dim: int):
        self.mixture = mixture
        super().__init__((), (dim,), validate_args=False)

    def sample(self, key: Array, sample_shape: Any = ()) -> Array:
        global_key, local_key = jax.random.split(key)
        noise = jax.random.normal(
            local_key, (*sample_shape, self.event_shape[0] - self.mixture.dim)
        )
        return jnp.concatenate([draw_base(global_key, self.mixture, sample_shape), noise], -1)

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        z, noise = jnp.split(value, [self.mixture.dim], -1)
        return self.mixture.log_density(z) + dist.Normal().log_prob(noise).sum(-1)


class StructuredTransform(VectorTransform):
    """The map from `StructuredBase`. A group with several modes goes to its heaviest one."""

    data_fields = ("flow",)

    def __init__(self, flow: StructuredFlow):
        self.flow = flow

    def __call__(self, x: Any) -> Array:
        return _push(self.flow, jnp.asarray(x))[0]

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return _push(self.flow, jnp.asarray(x))[1]

    def _inverse(self, y: Any) -> Array:
        flow, y = self.flow, jnp.asarray(y)
        theta, u = flow.conditional.split.separate(y)
        z = _over_batch(flow, lambda *p: flow.pull_locals(*p)[0][0].ravel(), y.shape[:-1], theta, u)
        return jnp.concatenate([flow.flow.pull(theta)[0], z], -1)


@jax.jit
def _push(flow: StructuredFlow, z: Array) -> tuple[Array, Array]:
    conditional, split = flow.conditional, flow.conditional.split

    def complete(theta: Array, noise: Array) -> tuple[Array, Array]:
        labels, gaussians = jnp.zeros(split.num_groups, int), conditional.at(theta)
        u, log_q = flow.push_locals(theta, labels, noise.reshape(-1, split.width))
        return split.join(theta, u), jnp.sum(
            log_q + (gaussians.log_shares(u) - gaussians.logits)[0]
        )

    first, noise = jnp.split(z, [split.num_globals], -1)
    theta, log_q = flow.flow.push(first)
    x, local = _over_batch(flow, complete, z.shape[:-1], theta, noise)
    return x, StructuredBase(flow.mixture, z.shape[-1]).log_prob(z) - log_q - local
