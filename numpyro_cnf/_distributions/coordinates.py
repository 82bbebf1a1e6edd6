"""The coordinates in which samplers and guides move under a learned prior.

Samplers start near zero and take steps near one, in the coordinates of `biject_to(support)`. For a
fitted flow those are the standardized ones, whatever the data's units are. For a flow with several
modes they are the base's, in which there is one mode.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import ComposeTransform, Transform, biject_to

from numpyro_cnf._distributions import chain, stack
from numpyro_cnf._distributions.base import ConditionedTransform, VectorTransform
from numpyro_cnf._distributions.bounds import Bounds
from numpyro_cnf._distributions.maps import Each, Marginals, Radial, Whitening
from numpyro_cnf._distributions.spline import Splines
from numpyro_cnf._distributions.support import core
from numpyro_cnf._distributions.torus import AngleShift, Circles
from numpyro_cnf._distributions.transform import blocks_of

_PREPROCESSING = Radial | AngleShift | Whitening | Splines | Marginals | Each | Bounds


class SamplerSupport(Constraint):
    """The constraint `plain`, with `bijection` as its `biject_to`."""

    def __init__(self, plain: Constraint, bijection: Transform):
        self.plain, self.bijection = plain, bijection

    @property
    def event_dim(self) -> int:  # type: ignore[override]
        return self.plain.event_dim

    def __call__(self, x: Any) -> Any:
        return self.plain(x)

    def feasible_like(self, prototype: Any) -> Any:
        return self.plain.feasible_like(prototype)

    def eq(self, other: object, static: bool = False) -> Any:
        return self.plain.eq(getattr(other, "plain", other), static=static)

    def tree_flatten(self) -> tuple:
        return (self.plain, self.bijection), (("plain", "bijection"), {})

    def __repr__(self) -> str:
        return repr(self.plain)


class ConditionalSupport(SamplerSupport, constraints.greater_than):  # type: ignore[misc]
    """The same, where `bijection` depends on a condition, which may be latent.

    NumPyro constrains draws with the bijections of its first trace, unless some support has a bound
    that is an array. This one has, so NumPyro runs the model again for each draw.
    """

    lower_bound = np.array(-np.inf)


for _support_type in (SamplerSupport, ConditionalSupport):
    biject_to.register(_support_type, lambda support: support.bijection)


def get_plain_support(support: Constraint) -> Constraint:
    """Return the constraint on each value, without `independent` and a sampler's coordinates."""
    support = core(support)
    return get_plain_support(support.plain) if isinstance(support, SamplerSupport) else support


def count_inner_transforms(transforms: Sequence[Transform], several_modes: bool) -> int:
    """Return the number of transforms between the base and the sampler's coordinates."""
    inner = [i for i, part in enumerate(transforms) if not isinstance(part, _PREPROCESSING)]
    return 0 if several_modes else max(inner, default=-1) + 1


def get_conditions(transforms: Sequence[Transform]) -> list[Array]:
    """Return the conditions that the transforms have been given."""

    def is_conditioned(node: Any) -> bool:
        return isinstance(node, ConditionedTransform) and node.condition is not None

    return [n.condition for n in jax.tree.leaves(transforms, is_conditioned) if is_conditioned(n)]


def create_support(plain: Constraint, flow: Any, parts: list[Transform]) -> Constraint:
    """Return the support of a `CNFDistribution` whose last transforms are solved as `parts`."""
    if not parts:
        return plain
    source, is_base = flow.base_dist.support, len(parts) == len(flow.transforms)
    if not is_base and not isinstance(source, Circles):
        source = constraints.real_vector
    elif not is_base and not isinstance(parts[0], AngleShift | Each):
        # A condition turns the angles.
        source = Circles(np.full(len(source.angles), 2 * math.pi), source.angles, source.angles)
    bijection = ComposeTransform([biject_to(source), _ToData(flow, parts, plain)])
    return (ConditionalSupport if get_conditions(parts) else SamplerSupport)(plain, bijection)


class Preimage(NamedTuple):
    """The point in a sampler's coordinates that a value came from."""

    source: Array
    log_det: Array
    transforms: list[Transform] | None
    """Those of the flow whose support was used. `None` if JAX has rebuilt that support."""


# NumPyro asks for a value, its log-determinant and its density in three calls. With this cache they
# share one solve, whose error then cancels. An entry lives as long as its value.
_preimages: dict[int, tuple[weakref.ref, Preimage]] = {}


def find_preimage(value: Any) -> Preimage | None:
    """Return the preimage of this very array, if a sampler's coordinates gave it."""
    reference, preimage = _preimages.get(id(value), (lambda: None, None))
    return preimage if reference() is value else None


def _store_preimage(value: Array, preimage: Preimage) -> None:
    key = id(value)
    _preimages[key] = weakref.ref(value, lambda _: _preimages.pop(key, None)), preimage


@jax.jit
def compute_inner_log_prob(base: Distribution, parts: list[Transform], source: Array) -> Array:
    """Return the log density in the sampler's coordinates, which `parts` reach from `base`."""
    return chain.pull(base, parts, source, 1)[0]


def require_same_condition(preimage: Preimage, transforms: list[Transform], value: Array) -> Array:
    """Return `value`, or raise if a guide took it through this flow under another condition."""
    earlier = preimage.transforms or []
    pairs = zip(blocks_of(earlier), blocks_of(transforms), strict=False)
    if not any(first.split is second.split for first, second in pairs):
        return value
    message = (
        "This guide fixed the coordinates of a learned prior with several modes under one "
        "condition, but the condition has changed, as a latent or a subsampled one does. Use "
        "`cnf.sample_sites`, `TransformReparam` or `cnf.AutoCNFNormal`."
    )
    for first, second in zip(get_conditions(earlier), get_conditions(transforms), strict=False):
        differs = first.shape != second.shape or ~jnp.allclose(first, second, 1e-4, 1e-6)
        if isinstance(differs, jax.core.Tracer):
            value = eqx.error_if(value, differs, message)
        elif differs:
            raise ValueError(message)
    return value


class _ToData(VectorTransform):
    """The last transforms of a flow, compiled as one. It stores the preimage of each value."""

    data_fields = ("parts", "codomain")
    static_fields = ("stack_shape", "batch_shape", "sizes")
    transforms: list[Transform] | None = None

    def __init__(self, flow: Any, parts: list[Transform], codomain: Constraint):
        self.parts, self.codomain, self.transforms = parts, codomain, flow.transforms
        self.stack_shape, self.batch_shape = flow.stack_shape, flow.batch_shape
        self.sizes = flow.base_dist.event_shape[-1], flow.event_shape[-1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"transforms": None}

    def map_members(self, function: Any, value: Any) -> Any:
        """Call `function(parts, value)` for each flow of a stack, as NumPyro's `scan` leaves."""
        own_ndim = len(self.batch_shape) - len(self.stack_shape) + 1
        value = jnp.asarray(value, float)
        return stack.map_values(function, self.parts, self.stack_shape, value, own_ndim)

    def call_with_intermediates(self, x: Any) -> tuple[Array, Array]:
        y, log_det = self.map_members(_push, x)
        if not self.stack_shape:
            _store_preimage(y, Preimage(jnp.asarray(x, float), log_det, self.transforms))
        return y, log_det

    def __call__(self, x: Any) -> Array:
        return self.call_with_intermediates(x)[0]

    def _inverse(self, y: Any) -> Array:
        return self.map_members(_invert, y)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        if intermediates is not None:
            return intermediates
        preimage = find_preimage(y)
        if preimage and self.transforms is not None and preimage.transforms is self.transforms:
            return preimage.log_det
        return self.map_members(_push, x)[1]

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*jnp.broadcast_shapes(tuple(shape[:-1]), self.batch_shape), self.sizes[1])

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*self.forward_shape(shape)[:-1], self.sizes[0])


@jax.jit
def _push(parts: list[Transform], x: Array) -> tuple[Array, Array]:
    return chain.push(parts, x, 1)


@jax.jit
def _invert(parts: list[Transform], y: Array) -> Array:
    return ComposeTransform(parts).inv(y)
