"""A flow's base and its last fixed map, for vectors in which some entries are angles."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import Transform, biject_to

from numpyro_cnf._distributions.base import VectorTransform, matmul, namespace, with_entries
from numpyro_cnf._distributions.periodic import angle_in_plane, centred

WIDEST = 3.2
"""The largest scale of a wrapped normal, in radians. It is then uniform to about 1%."""
_TURNS = np.arange(-3, 4)  # These reach six times the widest scale.


class Circles(constraints.Constraint):
    """Real vectors whose entries at `angles` repeat with `periods`.

    The angles in `whole` have mass all round their circle. The others have none opposite zero,
    so a sampler can treat them as lines.
    """

    event_dim = 1

    def __init__(self, periods: Any, angles: tuple[int, ...], whole: tuple[int, ...]):
        self.periods, self.angles, self.whole = periods, angles, whole

    def __call__(self, x: Any) -> Array:
        return jnp.isfinite(x).all(-1)

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> tuple:
        return (self.periods,), (("periods",), {"angles": self.angles, "whole": self.whole})

    def __repr__(self) -> str:
        return f"Circles(angles={self.angles})"


class _OntoCircles(VectorTransform):
    """Whole angles come from a plane, whose other axes follow the vector; the rest by `tanh`."""

    data_fields = ("codomain",)

    def __init__(self, codomain: Circles):
        self.codomain = codomain

    def _groups(self) -> list[tuple[np.ndarray, Array]]:
        """The indices and the half periods of the whole angles, and of the others."""
        angles = np.array(self.codomain.angles)
        whole = np.isin(angles, self.codomain.whole)
        return [(angles[kind], self.codomain.periods[..., kind] / 2) for kind in (whole, ~whole)]

    def call_with_intermediates(self, x: Any) -> tuple[Array, Array]:
        (whole, half), (cut, reach) = self._groups()
        x, extra = jnp.split(x, [x.shape[-1] - len(whole)], -1)
        radians, term = angle_in_plane(extra, x[..., whole])
        u = x[..., cut] / reach
        y = x.at[..., whole].set(radians * half / math.pi).at[..., cut].set(reach * jnp.tanh(u))
        log_slopes = 2 * (math.log(2) - jnp.logaddexp(u, -u))
        return y, (term + jnp.log(half / math.pi)).sum(-1) + log_slopes.sum(-1)

    def __call__(self, x: Any) -> Array:
        return self.call_with_intermediates(x)[0]

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return self.call_with_intermediates(x)[1]

    def _inverse(self, y: Any) -> Array:
        (whole, half), (cut, reach) = self._groups()
        y = jnp.asarray(y)
        radians = y[..., whole] * math.pi / half
        share = centred(y[..., cut], 2 * reach) / reach * (1 - jnp.finfo(y.dtype).eps)
        x = y.at[..., whole].set(jnp.sin(radians)).at[..., cut].set(reach * jnp.arctanh(share))
        return jnp.concatenate([x, jnp.cos(radians) - 1], -1)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] - len(self.codomain.whole))

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] + len(self.codomain.whole))


@biject_to.register(Circles)
def _biject_to_circles(circles: Circles) -> Transform:
    return _OntoCircles(circles)


class WrappedNormal(Distribution):
    """Independent normals of mean zero, of which the angles are wrapped onto their circles."""

    pytree_data_fields = ("scale", "circles")

    def __init__(self, scale: Any, circles: Circles):
        self.scale, self.circles = scale, circles
        super().__init__(jnp.shape(scale)[:-1], jnp.shape(scale)[-1:], validate_args=False)

    @property
    def support(self) -> Circles:
        return self.circles

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        z = self.scale * jax.random.normal(key, self.shape(sample_shape))
        angles = np.array(self.circles.angles)
        return z.at[..., angles].set(centred(z[..., angles], self.circles.periods))

    def log_prob(self, value: Any) -> Any:
        xp, angles = namespace(value, self.scale), np.array(self.circles.angles)
        periods, scale = self.circles.periods, self.scale[..., angles]
        copies = centred(value[..., angles], periods)[..., None] + periods[..., None] * _TURNS
        add: Any = np.logaddexp.reduce if xp is np else logsumexp
        wrapped = add(-0.5 * (copies / scale[..., None]) ** 2, axis=-1)
        terms = with_entries(-0.5 * (value / self.scale) ** 2, angles, wrapped)
        return (terms - xp.log(self.scale * math.sqrt(2 * math.pi))).sum(-1)


class AngleShift(VectorTransform):
    """Whitening for angles: each is scaled to radians, then turned by its regression.

    The turn is `loc + features @ slopes + angles @ windings`. The features are the other
    entries, with `sin(angle - centre)` for an angle, and `windings` holds whole numbers, so the
    turn is periodic. An angle depends only on the angles before it.
    """

    data_fields = ("unit", "loc", "centres", "slopes", "windings")
    static_fields = ("angles",)

    def __init__(
        self, unit: Any, loc: Any, centres: Any, slopes: Any, windings: Any, angles: tuple[int, ...]
    ):
        self.unit, self.loc, self.centres = unit, loc, centres
        self.slopes, self.windings, self.angles = slopes, windings, angles

    def features(self, y: Any) -> Any:
        """What the turn is linear in."""
        index = np.array(self.angles)
        return with_entries(y, index, namespace(y).sin(y[..., index] - self.centres))

    def _turn(self, y: Any) -> Any:
        wound = matmul(y[..., np.array(self.angles)], self.windings)
        return self.loc + matmul(self.features(y), self.slopes) + wound

    def __call__(self, x: Any) -> Array:
        x, index = jnp.asarray(x), np.array(self.angles)

        def settle_one_more(_: int, y: Array) -> Array:
            return x.at[..., index].set(self.unit * x[..., index] + self._turn(y))

        return jax.lax.fori_loop(0, len(index), settle_one_more, x, unroll=len(index) <= 4)

    def _inverse(self, y: Any) -> Any:
        index = np.array(self.angles)
        return with_entries(y, index, centred(y[..., index] - self._turn(y)) / self.unit)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        xp = namespace(y, self.unit)
        return xp.broadcast_to(xp.log(self.unit).sum(), y.shape[:-1])
