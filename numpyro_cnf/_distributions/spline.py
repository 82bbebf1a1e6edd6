"""A monotone spline for each column."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from numpyro_cnf._distributions.base import VectorTransform, namespace, split_at

NO_KNEE = 1e9


class Splines(VectorTransform):
    """Rational-quadratic splines (Gregory and Delbourgo 1982), which go on as straight lines.

    Each takes `inputs` to `outputs` with the derivatives `slopes`. Past `knee` an input first
    grows as `sinh`, so that the density of a far outlier is low and not absurd.
    """

    data_fields = ("inputs", "outputs", "slopes", "knee")

    def __init__(
        self,
        inputs: Float[Any, "columns knots"],
        outputs: Float[Any, "columns knots"],
        slopes: Float[Any, "columns knots"],
        knee: Float[Any, " columns"],
    ):
        self.inputs, self.outputs, self.slopes, self.knee = inputs, outputs, slopes, knee

    @classmethod
    def identity(cls, columns: int, knots: int) -> "Splines":
        """Splines that change nothing."""
        inputs = np.tile(np.linspace(-4, 4, knots), (columns, 1))
        return cls(inputs, inputs.copy(), np.ones_like(inputs), np.full(columns, NO_KNEE))

    def call_with_intermediates(self, x: Any) -> tuple[Any, Any]:
        xp = namespace(x, self.inputs)
        core, excess = split_at(x, -self.knee, self.knee)
        x, beyond = split_at(core + xp.sinh(excess), self.inputs[:, 0], self.inputs[:, -1])
        piece = _Piece(self, x, self.inputs)
        share = (x - piece.x) / piece.width
        slope = piece.slope(share)
        return piece.value(share) + beyond * slope, xp.log(slope * xp.cosh(excess)).sum(-1)

    def __call__(self, x: Any) -> Any:
        return self.call_with_intermediates(x)[0]

    def _inverse(self, y: Any) -> Any:
        return self.inverse_and_log_slopes(y)[0]

    def inverse_and_log_slopes(self, y: Any) -> tuple[Any, Any]:
        """The preimage of `y`, and the log of each column's derivative there."""
        xp = namespace(y, self.inputs)
        y, beyond = split_at(y, self.outputs[:, 0], self.outputs[:, -1])
        piece = _Piece(self, y, self.outputs)
        share = piece.share(y)
        slope = piece.slope(share)
        x = piece.x + share * piece.width + beyond / slope
        core, excess = split_at(x, -self.knee, self.knee)
        return core + xp.arcsinh(excess), xp.log(slope * xp.hypot(1.0, excess))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return self.inverse_and_log_slopes(y)[1].sum(-1) if intermediates is None else intermediates


class _Piece:
    """The piece of its spline on which each of `points` lies, given the knots on that axis."""

    def __init__(self, splines: Splines, points: Any, knots: Any):
        xp = self.xp = namespace(points, knots)
        if xp is np:
            each = zip(knots, np.moveaxis(points, -1, 0), strict=True)
            index = np.stack([np.searchsorted(k[1:-1], p, "right") for k, p in each], -1)
        else:
            index = (points[..., None] >= jax.lax.stop_gradient(knots[:, 1:-1])).sum(-1)
        index = index + knots.shape[1] * np.arange(len(knots))
        table = xp.stack([splines.inputs, splines.outputs, splines.slopes]).reshape(3, -1)
        (self.x, self.y, left), (x, y, right) = table[:, index], table[:, index + 1]
        self.width, self.height = x - self.x, y - self.y
        self.secant = self.height / self.width
        self.left, self.right = left / self.secant, right / self.secant

    def _denominator(self, share: Any) -> Any:
        return 1 + (self.left + self.right - 2) * share * (1 - share)

    def value(self, share: Any) -> Any:
        rise = share * (share + self.left * (1 - share)) / self._denominator(share)
        return self.y + self.height * rise

    def slope(self, share: Any) -> Any:
        top = self.right * share**2 + 2 * share * (1 - share) + self.left * (1 - share) ** 2
        return self.secant * top / self._denominator(share) ** 2

    def share(self, y: Any) -> Any:
        """The inverse of `value`, in a form that does not cancel."""
        rise = (y - self.y) / self.height
        lean = self.left * (1 - rise) - self.right * rise
        root = self.xp.sqrt(lean**2 + 4 * rise * (1 - rise))
        # The two forms are equal, since (root + lean) * (root - lean) = 4 * rise * (1 - rise).
        far = root + self.xp.abs(lean)
        return self.xp.where(lean >= 0, 2 * rise / (2 * rise + far), far / (2 * (1 - rise) + far))
