"""What a file holds of a posterior, and how it is joined with its model again."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_uniform

from numpyro_cnf import _checks
from numpyro_cnf._distributions.layout import Layout
from numpyro_cnf._model.padding import is_placeholder
from numpyro_cnf._model.precision import PrecisionCheck
from numpyro_cnf._model.rounding import RUNS
from numpyro_cnf._model.site_functions import Fingerprint
from numpyro_cnf._model.sites import Site
from numpyro_cnf._ode.steps import MAX_STEPS
from numpyro_cnf._posterior.fit import guide_for
from numpyro_cnf._posterior.posterior import Posterior
from numpyro_cnf._priors.sites import PlainCoordinates

# The draws at which the precision of an older file's fit is checked, and the most numbers in them.
_CHECKED_DRAWS, _CHECKED_ELEMENTS = 2048, 2**16
# The rounding error of a large likelihood must not hide this change in a prior, in nats.
_MAX_SITE_TOLERANCE = 0.1


def describe_posterior(posterior: Posterior) -> dict[str, Any]:
    """Return the fields of `posterior`, and what identifies its model."""
    model, fields = posterior.model, dataclasses.fields(posterior)
    assert posterior.probe is not None
    params = posterior.guide.model_params(posterior.params)
    return {
        **{f.name: getattr(posterior, f.name) for f in fields if f.name not in ("guide", "model")},
        "layout": model.layout,
        "forward_mode": model.forward_mode,
        "extrapolated_sites": model.extrapolated_sites,
        "fingerprint": model.site_functions.compute_fingerprint(posterior.probe[0], params),
    }


@dataclasses.dataclass(frozen=True)
class SavedPosterior:
    """A posterior without its guide and its model."""

    posterior: Posterior
    layout: Layout
    forward_mode: bool
    extrapolated_sites: tuple[str, ...]
    fingerprint: Fingerprint | None
    version: int

    @classmethod
    def from_contents(cls, contents: dict[str, Any], version: int) -> Self:
        """Check the decoded result of `describe_posterior`."""
        names = "layout", "forward_mode", "extrapolated_sites", "fingerprint"
        layout, forward_mode, sites, fingerprint = (contents.pop(name) for name in names)
        # Only the parameters stay on the device.
        contents = jax.device_get(contents) | {"params": contents["params"]}
        _checks.count("solver_steps", contents["solver_steps"], most=MAX_STEPS)
        posterior = Posterior(guide=None, model=None, **contents)  # type: ignore[arg-type]
        return cls(posterior, layout, forward_mode, sites, jax.device_get(fingerprint), version)

    @property
    def _probe(self) -> tuple:
        assert self.posterior.probe is not None
        return self.posterior.probe

    def restore(
        self,
        path: str | os.PathLike,
        model: Callable,
        args: tuple,
        kwargs: Mapping[str, Any] | None,
    ) -> Posterior:
        """Return the posterior with its model, or raise if that is not the model of the fit."""
        posterior = self._attach(model, args, kwargs)
        cause = None
        # A file that is in doubt for this cause may have been saved again in a newer format.
        if posterior is None and (self.version <= 2 or self.posterior.doubt):
            unblocked = model
            while isinstance(unblocked, handlers.block | handlers.seed):
                unblocked = unblocked.fn
            posterior = None if unblocked is model else self._attach(unblocked, args, kwargs)
            cause = "it counted the sites that `handlers.block` hides"
        if posterior is None:
            raise ValueError(
                f"The model or its arguments differ from those that {path} was fitted with, so its "
                f"draws would be wrong. Pass the same ones (its sites are "
                f"{list(self.layout.names or ())}), or fit again."
            )
        if self.version <= 2:
            posterior = self._upgrade(posterior, cause)
        return posterior.publish()

    def _attach(
        self, fn: Callable, args: tuple, kwargs: Mapping[str, Any] | None
    ) -> Posterior | None:
        """Return the posterior with `fn` as its model, or `None` if its density differs."""
        (x, expected), posterior = self._probe, self.posterior
        coordinates = PlainCoordinates(fn) if posterior.has_plain_coordinates else None
        fn = coordinates or fn
        try:
            guide = guide_for(fn, args, kwargs, init_to_uniform, self.forward_mode)
        except ValueError:  # The fit may have needed its `init_loc_fn` for a valid point.
            guide = guide_for(fn, args, kwargs, self._init_to_probe, self.forward_mode)
        model = guide.model_for().exact
        if model.layout != self.layout:
            return None
        if x.dtype == np.float64:
            model = model.with_float64(self.extrapolated_sites)
        is_plain = bool(coordinates and coordinates.has_changed_a_site)
        posterior = dataclasses.replace(
            posterior, guide=guide, model=model.capture(), has_plain_coordinates=is_plain
        )
        with model.enter_precision():
            if expected is not None and self.version <= 2:
                expected = expected + np.asarray(jax.vmap(model.log_padding)(jnp.asarray(x)))
            posterior = dataclasses.replace(posterior, probe=(x, expected))
            if self._has_same_density(posterior, 0.0):
                return posterior
            # Another machine may round differently, by more than the usual tolerance.
            error = np.median(np.nan_to_num(posterior.target.rounding(x), posinf=0))
            return posterior if self._has_same_density(posterior, 3 * float(error)) else None

    def _has_same_density(self, posterior: Posterior, extra_tolerance: float) -> bool:
        assert posterior.probe is not None
        (x, expected), target = posterior.probe, posterior.target
        if self.fingerprint and not posterior.model.site_functions.has_fingerprint(
            self.fingerprint, x, target.params, min(extra_tolerance, _MAX_SITE_TOLERANCE)
        ):
            return False
        tolerances = 1e-5 if x.dtype == np.float32 else 1e-7, 0.01 + extra_tolerance
        return expected is None or np.allclose(target.log_densities(x), expected, *tolerances)

    def _init_to_probe(self, site: Site) -> Any:
        free = self.layout.unpack(self._probe[0][0]).get(site["name"])
        return init_to_uniform(site) if free is None else biject_to(site["fn"].support)(free)

    def _upgrade(self, posterior: Posterior, cause: str | None) -> Posterior:
        """Return a fit of format 1 or 2, in doubt if its density was not the one of today."""
        if posterior.doubt or not (cause := cause or _find_density_change(posterior)):
            return posterior
        doubt = (
            f"it is from a file of format {self.version}, whose fit had a wrong density: {cause}. "
            "Fit again."
        )
        return dataclasses.replace(posterior, doubt=doubt)


def _find_density_change(posterior: Posterior) -> str | None:
    """Return how the density of a fit of format 1 or 2 differs from today's, if it does."""
    model = posterior.model
    try:
        model.require_valid_enumeration()
    except (ValueError, RuntimeError) as error:
        return f"NumPyro refuses to enumerate the model ({str(error).rstrip('.')})"
    for name, mask in model.padded_masks.items():
        # Only the masks of `obs_mask` were padded, and only those that are arrays.
        leaves = map(np.asarray, jax.tree.leaves(model.trace[name]["fn"]))
        has_masked_array = any(leaf.dtype.kind == "b" and not leaf.all() for leaf in leaves)
        was_padded = is_placeholder(model.trace, name) and has_masked_array
        if not was_padded and not np.all(mask):
            return f"the masked entries of the site {name!r} added to the evidence"
    count = int(np.clip(_CHECKED_ELEMENTS // model.dim, 2 * RUNS, _CHECKED_DRAWS))
    is_stored = posterior.particles is not None or posterior.by_group is not None
    draws = posterior.latents(jax.random.key(0), count, corrected=is_stored)
    with model.enter_precision():
        groups = posterior.grouped_density.groups if posterior.by_group else None
        rounding = PrecisionCheck(model).measure(posterior.target, draws, 2 * RUNS, 0, groups)
    return None if rounding.is_sufficient else "its precision was too low for this posterior"
