"""The distribution of a base pushed through continuous flows."""

import contextvars
import copy
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import (
    Distribution,
    Independent,
    MaskedDistribution,
    TransformedDistribution,
)
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform, biject_to

from numpyro_cnf import _checks
from numpyro_cnf._device import full_products
from numpyro_cnf._distributions import chain, coordinates, stack
from numpyro_cnf._distributions.base import ConditionedTransform, as_float
from numpyro_cnf._distributions.coverage import noted
from numpyro_cnf._distributions.embedding import Embedding
from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._distributions.support import flatten, support_after
from numpyro_cnf._distributions.trajectory import states_along
from numpyro_cnf._distributions.transform import CNFTransform, Probes, double_steps, map_blocks
from numpyro_cnf._ode.steps import Steps

default_coordinates = contextvars.ContextVar("default_coordinates", default="fitted")
"""What `CNFDistribution.coordinates` means where it is `"default"`."""


@dataclasses.dataclass(eq=False)
class Draw:
    """The density of a draw, valid only for this very value under this very distribution.

    It flattens to nothing, so it is forgotten wherever JAX could change either of them.
    """

    distribution: Distribution | None = None
    value: Array | None = None
    log_prob: Any = None

    @staticmethod
    def recall(intermediates: Any, distribution: Distribution, value: Any) -> Array | None:
        """The log density that `intermediates` holds for this distribution and value, if any."""
        draw = intermediates[0] if intermediates else None
        if isinstance(draw, Draw) and draw.distribution is distribution and draw.value is value:
            return draw.log_prob
        return None


jax.tree_util.register_pytree_node(Draw, lambda _: ((), None), lambda *_: Draw())


class CNFDistribution(TransformedDistribution):
    """A base distribution pushed through continuous flows and any other transforms.

    `log_prob` is deterministic, uses the exact divergence, and takes one solve per block.
    It gives `-inf` outside the support, and NaN for a point whose solve fails.

    Args:
        base_distribution: Any continuous distribution with at least one axis.
        transforms: One transform or a list, applied left to right.
        validate_args: Whether to warn of values outside the support.

    Examples:
        >>> field = cnf.MLPField(2, key=jax.random.key(0))
        >>> flow = cnf.CNFDistribution(dist.Normal(jnp.zeros(2), 1.0), cnf.CNFTransform(field))
        >>> flow.log_prob(flow.sample(jax.random.key(1), (5,))).shape
        (5,)
    """

    pytree_data_fields: tuple[str, ...] = ("embedding", "_marker", "_probes")
    pytree_aux_fields = ("layout", "condition_layout", "several_modes", "coordinates")

    base_dist: Distribution
    transforms: list[Transform]
    layout: Layout | None = None
    """The names and shapes of the variables, for a flow that came from `fit`."""
    condition_layout: Layout | None = None
    embedding: Embedding | None = None
    """What `given` passes a condition through. Its `.network` is the trained module."""
    several_modes: bool = False
    """Whether `fit` found parts that a valley of low density separates."""
    coordinates: Literal["default", "plain", "refined"] = "default"
    """The `biject_to` of a fitted flow's support. `"plain"` is that of the constraint alone, and
    `"refined"` is the default for a flow whose steps already suit the valleys between its modes."""
    # Set only on the short-lived copies that a stochastic objective makes for itself.
    _probes: Probes | None = None

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        *,
        validate_args: bool | None = None,
    ):
        if not isinstance(base_distribution, Distribution) or base_distribution.is_discrete:
            raise TypeError(
                "The base must be a continuous NumPyro distribution, such as "
                f"`dist.Normal(jnp.zeros(dim), 1.0)`, but got {base_distribution!r}."
            )
        listed = list(transforms) if isinstance(transforms, Sequence) else [transforms]
        if not listed or not all(isinstance(t, Transform) for t in listed):
            raise TypeError(
                "`transforms` must be one transform or a list of them. Wrap a field as "
                f"`CNFTransform(field)`. Got {transforms!r}."
            )
        if not base_distribution.shape():
            raise ValueError(
                "A flow moves vectors, but the base is a scalar. Use "
                "`dist.Normal(jnp.zeros(dim), 1.0)`, with `dim=1` for one variable."
            )
        if isinstance(base_distribution, CNFDistribution):
            self.condition_layout = base_distribution.condition_layout
            self.embedding = base_distribution.embedding
        if isinstance(base_distribution, TransformedDistribution):
            listed = [*base_distribution.transforms, *listed]
            base_distribution = base_distribution.base_dist
        try:
            base, listed = jax.tree.map(_as_array, (base_distribution, listed))
        except NotImplementedError as error:
            raise TypeError(
                "Every transform must be a pytree. Give your own `Transform` subclass a "
                "`tree_flatten` method, as NumPyro's transforms have."
            ) from error
        self._marker = stack.marker()
        super().__init__(base, listed, validate_args=validate_args)
        # The base keeps its own batch shape, so that a later condition may have another.
        self.base_dist = base.to_event(self.base_dist.event_dim - base.event_dim)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.stack_shape + self._batch_shape

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The axes that `vmap` or `scan` added to every array."""
        return getattr(self._marker, "shape", ())

    @property
    def support(self) -> Constraint:
        """The values with a density. For a fitted flow, its `biject_to` suits NUTS and guides."""
        plain = support_after(self.base_dist.support, self.transforms)
        kind = default_coordinates.get() if self.coordinates == "default" else self.coordinates
        if self.layout is None or kind == "plain":
            return plain
        start = coordinates.count_inner_transforms(self.transforms, self.several_modes)
        return coordinates.create_support(plain, self, self.refine_steps().transforms[start:])

    def refine_steps(self) -> Self:
        """Return the flow with the solver steps that a sampler needs in its base's coordinates."""
        # With several modes a guide solves forward and the model back. In a valley the two errors
        # change steeply: at usual steps their gradient moves a tenth of the mass between modes.
        if not self.several_modes or self.coordinates == "refined":
            return self.with_fields(coordinates="refined")
        return self.with_fields(transforms=double_steps(self.transforms), coordinates="refined")

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> Distribution:
        return _keep_conditional_support(super().to_event(reinterpreted_batch_ndims))

    def expand(self, batch_shape: Sequence[int]) -> Distribution:
        if self.stack_shape or tuple(batch_shape) == self.batch_shape:
            return super().expand(batch_shape)
        shape = super().expand(batch_shape).batch_shape
        return self.with_fields(base_dist=self.base_dist.expand(shape), _batch_shape=shape)

    def mask(self, mask: Any) -> Distribution:
        """NumPyro's mask over whole vectors. A mask over single coordinates is refused."""
        per_coordinate = self.event_shape != (1,) and jnp.shape(mask)[-1:] == self.event_shape
        if per_coordinate:
            return _MaskedPerCoordinate(self, mask)
        return self if mask is True else _Masked(self, mask)

    def sample(self, key: Array, sample_shape: Any = ()) -> Array:
        """Draws of shape `sample_shape + batch_shape + event_shape`."""
        return self._from_base(_carry, key, sample_shape)

    def rsample(self, key: Array, sample_shape: Any = ()) -> Array:
        if not self.has_rsample:
            raise NotImplementedError("The base has no `rsample`, so this flow has none.")
        return self.sample(key, sample_shape)

    def sample_with_intermediates(self, key: Array, sample_shape: Any = ()) -> tuple[Array, list]:
        """Draws, and what `log_prob` needs to score them without another solve."""
        if not self.has_rsample:  # The density's gradient must then hold the value fixed.
            return self.sample(key, sample_shape), []

        def draw(member: CNFDistribution, z: Array) -> tuple[Array, Array]:
            x, log_det = chain.push(member.transforms, z, member.base_dist.event_dim, self._probes)
            return x, member.base_dist.log_prob(z) - log_det

        value, log_prob = self._from_base(draw, key, sample_shape)
        return value, [Draw(self, value, log_prob)]

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """The log density. A flow fitted to named data also takes a dict or a DataFrame."""
        if (known := Draw.recall(intermediates, self, value)) is not None:
            return known
        flow, preimage = self, coordinates.find_preimage(value)
        if preimage and preimage.transforms is self.transforms and self._probes is None:
            end = coordinates.count_inner_transforms(self.transforms, self.several_modes)
            parts = self.base_dist, self.transforms[:end]
            inner = coordinates.compute_inner_log_prob(*parts, preimage.source)
            return noted(self, value, inner - preimage.log_det)
        value = self._checked_value(value)
        if preimage and self.several_modes:
            flow = self.refine_steps()
            value = coordinates.require_same_condition(preimage, self.transforms, value)
        if not value.size:  # NumPyro's own sums fail on an empty batch.
            return jnp.zeros(jnp.broadcast_shapes(value.shape[: -self.event_dim], self.batch_shape))
        log_prob, inside = _log_prob(flow, value)
        if self._validate_args and not isinstance(inside, jax.core.Tracer) and not np.all(inside):
            warnings.warn("Out-of-support values provided to log prob method.", stacklevel=2)
        return noted(self, value, log_prob)

    def estimate_log_prob(
        self, key: Array, value: Any, probes: int = 1, *, noise: str = "rademacher"
    ) -> Array:
        """An unbiased estimate of `log_prob`, by Hutchinson's estimator of the divergence.

        Each point gets its own `probes` vectors of `"rademacher"` or `"gaussian"` noise.
        The exponential of the estimate is biased, so never use it in MCMC or as a weight.
        """
        return self.with_probes(Probes.checked(key, probes, noise)).log_prob(value)

    def given(self, condition: Any) -> Self:
        """The distribution under a condition, whose leading axes become batch axes."""
        if self.condition_layout is not None:
            condition = self.condition_layout.pack(condition)

        def is_conditioned(node: Any) -> bool:
            return isinstance(node, ConditionedTransform) and node.condition_dim != 0

        def one(member: CNFDistribution) -> CNFDistribution:
            nodes, structure = jax.tree.flatten(member.transforms, is_conditioned)
            if not any(map(is_conditioned, nodes)):
                raise ValueError(
                    "This flow takes no condition. Fit it with `condition=`, or build its "
                    "field with `condition_dim`."
                )
            vector = condition
            if member.embedding is not None and condition is not None:
                vector = member.embedding(condition)
            parts = jax.tree.unflatten(
                structure, [n.given(vector) if is_conditioned(n) else n for n in nodes]
            )
            shape = CNFDistribution(member.base_dist, parts).batch_shape
            return member.with_fields(transforms=parts, _batch_shape=shape)

        return stack.map_members(one, self, self.stack_shape)

    def with_steps(self, steps: Steps) -> Self:
        """The same distribution, with every block integrated by `steps`."""
        return self.with_fields(
            transforms=map_blocks(lambda b: b.with_steps(steps), self.transforms)
        )

    def trajectory(self, key: Array, n: int, num_times: int = 9) -> Array:
        """`n` draws at evenly spaced times across all blocks, of shape `(num_times, n, ...)`.

        Each state also goes through the later transforms that are not flows, so all frames
        are in the data's units. The last frame is `sample(key, (n,))`.
        """
        num_times = _checks.count("num_times", num_times, least=2)

        def frames(member: CNFDistribution, z: Array) -> Array:
            return jnp.moveaxis(states_along(member.transforms, z, num_times), 0, -1)

        return jnp.moveaxis(self._from_base(frames, key, (n,)), -1, 0)

    def _from_base(self, function: Callable, key: Array, sample_shape: Any) -> Any:
        key, sample_shape = _checks.random_key(key), _checks.shape_tuple(sample_shape)

        @full_products()
        def one(member: CNFDistribution, key: Array) -> Any:
            z = member.base_dist.expand(member._batch_shape).sample(key, sample_shape)
            return function(member, as_float(z))

        keys = jax.random.split(key, self.stack_shape) if self.stack_shape else key
        return stack.map_members(one, self, self.stack_shape, keys, axis=len(sample_shape))

    def _checked_value(self, value: Any) -> Array:
        value = as_float(value if self.layout is None else self.layout.pack(value))
        if value.shape[max(value.ndim - self.event_dim, 0) :] == self.event_shape:
            return value
        expected = ", ".join(["...", *map(str, self.event_shape)])
        message = f"Expected values of shape ({expected}), but got {value.shape}."
        if self.layout is not None and self.layout.augment:
            message += (
                f" This flow has {self.layout.augment} augmented coordinates, and its density is "
                "the joint one. Fit with `augment=0` for a density of the real variables alone."
            )
        elif self.event_shape == (1,):
            message += " For one variable, add an axis with `value[..., None]`."
        raise ValueError(message)

    def with_probes(self, probes: Probes | None) -> Self:
        """Return a copy whose `log_prob` estimates the divergence from `probes`."""
        return self.with_fields(_probes=probes)

    def without_validation(self) -> Self:
        """Return a copy whose `log_prob` does not warn of values outside the support."""
        return self.with_fields(_validate_args=False)

    def with_fields(self, **changes: Any) -> Self:
        """Return a copy with other values of some attributes, which are not checked."""
        new = copy.copy(self)
        new.__dict__.update(changes)
        return new

    def __repr__(self) -> str:
        names = (
            f"variables={list(self.layout.names)}, " if self.layout and self.layout.names else ""
        )
        parts = [
            repr(t) if isinstance(t, CNFTransform) else type(t).__name__ for t in self.transforms
        ]
        return (
            f"CNFDistribution({names}batch_shape={self.batch_shape}, "
            f"event_shape={self.event_shape}, transforms=[{', '.join(parts)}])"
        )


class _Independent(Independent):
    """A batch of flows as one event, whose support NumPyro must still see to be conditional."""

    @property
    def support(self) -> Constraint:
        support = super().support
        return coordinates.ConditionalSupport(support, biject_to(support))

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> Distribution:
        return _keep_conditional_support(super().to_event(reinterpreted_batch_ndims))


def _keep_conditional_support(event: Distribution) -> Distribution:
    if type(event) is Independent and isinstance(
        event.base_dist.support, coordinates.ConditionalSupport
    ):
        return _Independent(event.base_dist, event.reinterpreted_batch_ndims)
    return event


class _Masked(MaskedDistribution):
    """A flow under a mask."""

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> Distribution:
        return _keep_conditional_support(super().to_event(reinterpreted_batch_ndims))


class _MaskedPerCoordinate(_Masked):
    """A flow under a mask that ends in the shape of one vector, by chance or by mistake."""

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        if jnp.ndim(self._mask) >= jnp.ndim(value):
            raise ValueError(
                f"A mask of shape {jnp.shape(self._mask)} has an entry for each coordinate of a "
                f"value of shape {jnp.shape(value)}, but NumPyro masks only whole vectors. Sample "
                "the missing coordinates yourself, and pass `flow.log_prob` of the full vector "
                "to `numpyro.factor`."
            )
        return super().log_prob(value)


@jax.jit
def _carry(distribution: CNFDistribution, x: Array) -> Array:
    for part in flatten(distribution.transforms):
        x = part(x)
    return x


@jax.jit
@full_products()
def _log_prob(distribution: CNFDistribution, value: Array) -> tuple[Array, Array]:
    probes, members = distribution._probes, distribution.stack_shape
    # Every element of the batch needs its own row, or they would share their probes.
    if probes is not None:
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, distribution.shape()))

    def one(member: CNFDistribution, value: Array) -> tuple[Array, Array]:
        result = chain.pull(member.base_dist, member.transforms, value, member.event_dim, probes)
        shape = jnp.broadcast_shapes(result[0].shape, member._batch_shape)
        return jax.tree.map(lambda a: jnp.broadcast_to(a, shape), result)

    own_ndim = len(distribution._batch_shape) + distribution.event_dim
    return stack.map_values(one, distribution.with_probes(None), members, value, own_ndim)


def _as_array(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, int | float) else leaf


@promote_batch_shape.register
def _promote_batch_shape(distribution: CNFDistribution) -> CNFDistribution:
    return copy.copy(distribution)  # Its batch shape already follows its arrays.


def require_flow(name: str, value: Any) -> CNFDistribution:
    """Return `value`, or raise if it is not a `CNFDistribution`."""
    if not isinstance(value, CNFDistribution):
        hint = " Pass its `.distribution`." if hasattr(value, "distribution") else ""
        raise TypeError(f"`{name}` must be a CNFDistribution, got {type(value).__name__}.{hint}")
    return value
