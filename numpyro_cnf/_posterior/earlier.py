"""What a fit takes over from `draws=`: places to look, or a whole fit to carry on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer.util import unconstrain_fn

from numpyro_cnf._distributions.maps import Whitening
from numpyro_cnf._guides.flow import Flow
from numpyro_cnf._guides.store import Store
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.target import Rows, Target, on_device
from numpyro_cnf._posterior.posterior import Posterior
from numpyro_cnf._search.gaussian import LARGE, Gaussian

_MOST_DRAWS, _MOST_CELLS = 2048, 2**22
# The stored points whose densities must be unchanged for a store to be this model's.
_COMPARED = 4


class Earlier(NamedTuple):
    """Unconstrained draws that may be wrong, and the parts of an earlier fit of the same data."""

    x: Rows
    store: Store
    flow: Flow | None = None
    num_starts: int = 0

    @classmethod
    def of(cls, rng: np.random.Generator, model: Model, draws: Any) -> "Earlier":
        """Read `draws`, without evaluating the model."""
        store, count = Store.empty(model.dim), max(min(_MOST_DRAWS, _MOST_CELLS // model.dim), 8)
        if draws is None:
            return cls(store.x, store)
        if not isinstance(draws, Posterior):
            return cls(unconstrained(rng, model, draws, count), store)
        if draws.model.layout != model.layout:
            raise ValueError(
                f"`draws` is a posterior over {draws.model.shapes}, but the model's latent sites "
                f"are {model.shapes}. Leave it out."
            )
        x = draws.flow.draw(rng, count)[0]
        x = x[np.isfinite(x).all(1)]
        if draws.store is None or not isinstance(draws.flow, Flow) or not draws.num_starts:
            return cls(x, store)
        store = Store(*(np.asarray(a, float) for a in draws.store))
        return cls(x, store, draws.flow, draws.num_starts)

    def checked(self, target: Target) -> "Earlier":
        """Only the draws, unless the stored densities are those of `target`."""
        if len(self.store.x):
            rows = np.linspace(0, len(self.store.x) - 1, _COMPARED).astype(int)
            values = target.log_densities(self.store.x[rows])
            if np.allclose(values, self.store.log_p[rows], 1e-6, 1e-3):
                return self._replace(x=self.x[:0])
        return Earlier(self.x, Store.empty(target.dim))

    @property
    def modes(self) -> list[Whitening]:
        """The Gaussians of the earlier fit."""
        mixture = self.flow and self.flow.mixture
        return [mixture.component(k) for k in range(len(mixture))] if mixture else []

    def with_draws(self, target: Target, most: int) -> Store:
        """The store, with the model evaluated at up to `most` of the draws."""
        x = self.x[: most // target.block * target.block]
        if target.dim > LARGE or len(x) <= 2 * target.dim or not np.ptp(x, axis=0).all():
            return self.store
        # Their Gaussian stands in for the density that they came from, so far draws weigh nothing.
        moments = Whitening.from_moments(x.mean(0), np.atleast_2d(np.cov(x, rowvar=False)))
        return self.store.joined(Store(x, *target.evaluate(x), Gaussian(moments, 0).log_density(x)))


def unconstrained(rng: np.random.Generator, model: Model, draws: Any, count: int) -> Rows:
    """Up to `count` of a sampler's draws by site, as vectors."""
    if not isinstance(draws, Mapping):
        raise TypeError(
            "`draws` must be a dict by site, as from `mcmc.get_samples()`, or an earlier result "
            f"of `fit_posterior`, but got {type(draws).__name__}."
        )
    sites = {}
    for name in model.shapes:
        if name not in draws:
            raise ValueError(f"`draws` lacks the site {name!r}. Give all of {list(model.shapes)}.")
        value, shape = np.asarray(draws[name], float), np.shape(model.trace[name]["value"])
        if value.shape[max(value.ndim - len(shape), 0) :] != shape:
            raise ValueError(
                f"`draws[{name!r}]` has shape {value.shape}, but must end in the site's shape "
                f"{shape}. Put the draws on the first axis."
            )
        sites[name] = value.reshape(-1, *shape)
    if len(lengths := {len(value) for value in sites.values()}) > 1:
        counts = {name: len(value) for name, value in sites.items()}
        raise ValueError(f"The sites in `draws` need equally many draws, but have {counts}.")
    rows = rng.permutation(lengths.pop())[:count]

    def vector(values: dict) -> jax.Array:
        with handlers.block():
            free = unconstrain_fn(
                model.bound(model.initial_params), model.args, model.kwargs, values
            )
        return model.layout.pack(free)

    chosen = on_device({name: value[rows] for name, value in sites.items()})
    x = np.asarray(jax.jit(lambda rows: jax.lax.map(vector, rows))(chosen), float)
    if not (valid := np.isfinite(x).all(1)).any():
        raise ValueError(
            "None of `draws` lies inside the supports of the model's sites. Give constrained "
            "values, as `mcmc.get_samples()` does."
        )
    return x[valid]
