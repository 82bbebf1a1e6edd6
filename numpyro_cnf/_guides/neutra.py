"""The guide's transform, and the correction that stock `NeuTraReparam` needs.

NeuTra adds the flow's log-determinant at the model's first latent site. Under a `scale` or a `mask`
handler, or in a plate before NumPyro 0.23, the term then counts too often or too seldom, and the
posterior is silently wrong. NeuTra unpacks the latent vector right after it asks for the term, so
the guide's hook for unpacking repairs that. For a fit in float64, it also exchanges the user's
float32 density for that of the fit.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import ComposeTransform, Transform

from numpyro_cnf import _checks
from numpyro_cnf._distributions import chain
from numpyro_cnf._model.float64 import call_in_float64
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.precision import find_rounded_sites
from numpyro_cnf._model.sites import is_latent

_LEAVES_PLATES = tuple(map(int, numpyro.__version__.split(".")[:2])) >= (0, 23)


@dataclasses.dataclass(eq=False)
class Ledger:
    """The latest log-determinant that a guide's transform gave out, until it is unpacked."""

    log_det: Array | None = None

    def __getstate__(self) -> dict[str, None]:
        return {"log_det": None}


class FittedModel(NamedTuple):
    """The model of a `fit_posterior` result, whose guide would otherwise know only a part of it."""

    model: Model
    params: dict[str, Any]
    probe: np.ndarray
    """A few vectors near the posterior."""
    has_plain_coordinates: bool


class GuideTransform(ComposeTransform):
    """A composition whose log-determinant takes one solve."""

    def __init__(self, parts: list[Transform], ledger: Ledger):
        super().__init__(parts)
        self.ledger = ledger

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        if intermediates is not None:
            return super().log_abs_det_jacobian(x, y, intermediates)
        self.ledger.log_det = log_det = chain.push(self.parts, jnp.asarray(x), 1)[1]
        return log_det

    def tree_flatten(self) -> tuple:
        return (self.parts,), (("parts",), {"ledger": self.ledger})


def unpack_for_neutra(
    model: Model, fitted: FittedModel | None, ledger: Ledger, prefix: str, x: Array
) -> dict[str, Array]:
    """The sites in `x`. Inside a model, also add the factor that makes NeuTra's density right."""
    log_det, ledger.log_det = ledger.log_det, None
    if log_det is not None and jnp.ndim(x) == 1 and numpyro.get_mask() is not False:
        first, mask = next(filter(is_latent, model.trace.values())), numpyro.get_mask()
        weights = (1 if first["scale"] is None else first["scale"]) * (1 if mask is None else mask)
        shape = jnp.shape(first["value"])[: jnp.ndim(first["value"]) - first["fn"].event_dim]
        times = jnp.sum(weights * jnp.ones(() if _LEAVES_PLATES else shape))
        # This site meets the same handlers, but not the plates.
        missing = model.log_padding(x) + (_correct_density(fitted, x) if fitted else 0)
        unit = dist.Unit(((1 - times) * log_det + missing) / jnp.sum(weights))
        plates = {"is_auxiliary": True, "block_plates": set(model.sites_of("plate"))}
        numpyro.sample(f"_{prefix}_log_det", unit, obs=unit.sample(None), infer=plates)
    return model.layout.unpack(x)


def _correct_density(fitted: FittedModel, x: Array) -> Array | float:
    """Return the fit's log density at `x`, less the one that NumPyro computes there."""
    model, params = fitted.model, fitted.params
    if fitted.has_plain_coordinates:
        raise ValueError(
            "This posterior is from a file of format 1 or 2, when `numpyro.sample` gave a learned "
            "prior other coordinates than `NeuTraReparam` uses now. Fit again, or use `FlowHMC`."
        )
    if not (model.needs_x64 or model.extrapolated_sites):
        return 0.0
    target = model.target.with_params(params)
    if not model.needs_x64:
        return target.log_density(x) - model.with_float64().log_density(x, params)
    float32_model = model.with_float32()
    with jax.core.eval_context():
        names = find_rounded_sites(float32_model, model, fitted.probe, params)
    if names:
        _checks.warn(
            f"`NeuTraReparam` computes the sites {names} in float32, which is too coarse for their "
            "posterior. Use `FlowHMC`, or call `numpyro.enable_x64()`."
        )

    def compute_with_gradient(x: Array) -> tuple[Array, Array]:
        return call_in_float64(jax.value_and_grad(target.log_density), x)

    log_density = jax.custom_jvp(lambda x: compute_with_gradient(x)[0])

    @log_density.defjvp
    def differentiate(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        value, gradient = compute_with_gradient(*primals)
        return value, jnp.sum(gradient * tangents[0])

    return log_density(x) - float32_model.log_density(x, params)
