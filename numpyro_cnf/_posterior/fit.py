"""Fit a flow posterior in one call."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh
from numpyro import handlers
from numpyro.infer import init_to_uniform
from tqdm.auto import tqdm

from numpyro_cnf import _checks
from numpyro_cnf._guides.guide import AutoCNFNormal
from numpyro_cnf._guides.training import Trainer
from numpyro_cnf._model.model import Model
from numpyro_cnf._posterior.earlier import Earlier
from numpyro_cnf._posterior.pipeline import Pipeline
from numpyro_cnf._posterior.posterior import Posterior
from numpyro_cnf._posterior.precision_guard import InsufficientPrecision
from numpyro_cnf._search.values import MOST_COORDINATES
from numpyro_cnf._training import devices, hosts
from numpyro_cnf._training.loop import History

# Setting up runs the model this often at most, which counts against a cap.
_SETUP_RUNS = 4
# The cap for a model without gradients, which cannot be tempered and whose cost is unknown.
_WITHOUT_GRADIENTS = 100_000


def _explain_model_arguments[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Name `model_args` and `model_kwargs` to a caller who uses the style of `mcmc.run`."""

    @functools.wraps(function)
    def call_checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            inspect.signature(function).bind_partial(*args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"`{function.__name__}`: {error}. Pass the model's own arguments as "
                "`model_args=(x,)` and `model_kwargs={'y': y}`."
            ) from None
        return function(*args, **kwargs)

    return call_checked


@_explain_model_arguments
@devices.without_current_mesh
def fit_posterior(
    key: Array,
    model: Callable,
    *,
    model_args: tuple = (),
    model_kwargs: Mapping[str, Any] | None = None,
    method: str = "auto",
    init_loc_fn: Callable = init_to_uniform,
    max_steps: int | None = None,
    max_evaluations: int | None = None,
    draws: Mapping[str, Any] | Posterior | None = None,
    effort: float = 1.0,
    forward_mode_differentiation: bool = False,
    mesh: Mesh | None = None,
    progress_bar: bool = True,
) -> Posterior:
    """Search a model's posterior for modes, fit a flow to them, and correct what the flow misses.

    Subsampled plates are used in full, and discrete latent sites are summed out. The model's own
    `numpyro.param` sites are set to maximise the evidence. Ctrl-C returns what there is so far.
    The fit runs in float64 if float32 would change its result, and its draws are then NumPy arrays.

    Args:
        key: A random key.
        model: A NumPyro model.
        model_args: The model's positional arguments.
        model_kwargs: The model's keyword arguments.
        method: `"tempered"` also searches for modes by tempering from the prior. `"auto"` tempers
            from the prior only if there are too many modes to list.
        init_loc_fn: One of NumPyro's `init_to_*` strategies, which gives the first start.
        max_steps: A cap on the number of updates.
        max_evaluations: A hard cap on the points at which the model is evaluated. `resample` then
            chooses from those points. A model without gradients gets 100,000 by default.
        draws: Earlier draws by site, or an earlier result, which only guide the fit. A result for
            the same model and data is carried on, with the evaluations that it has stored.
        effort: A factor on the work that the search, the training and the correction may spend.
        forward_mode_differentiation: For a model with no reverse-mode derivative.
        mesh: Devices to split each training batch across.
        progress_bar: Whether to show progress.

    Examples:
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal()), 1.0), obs=y)
        >>> key = jax.random.key(0)
        >>> posterior = cnf.fit_posterior(key, model, model_args=(2.0,), progress_bar=False)
        >>> posterior.reliable, round(posterior.log_evidence, 2)
        (True, -2.27)
    """
    if isinstance(draws, Posterior):  # Under the same key, it must not repeat the earlier starts.
        key = jax.random.fold_in(_checks.random_key(key), draws.num_starts or 0)
    rng = _checks.host_generator(key)
    _checks.choice("method", method, ("auto", "tempered"))
    steps = math.inf if max_steps is None else _checks.count("max_steps", max_steps, least=0)
    if max_evaluations is not None:
        max_evaluations = _checks.count("max_evaluations", max_evaluations, least=_SETUP_RUNS + 1)
    effort, mesh = _checks.positive("effort", effort), devices.flat_mesh(mesh)
    guide = guide_for(model, model_args, model_kwargs, init_loc_fn, forward_mode_differentiation)
    exact = guide.model_for().exact
    exact.require_valid_enumeration()
    progress = functools.partial(tqdm, disable=not progress_bar)
    cap, evaluation_count = _cap(exact, max_evaluations, effort, method), _SETUP_RUNS
    while True:
        tally = exact.capture().target.tally
        tally.count += evaluation_count
        trainer = Trainer(_checks.random_key(key), History(), steps, effort, mesh, progress_bar)
        try:
            with exact.enter_precision(), hosts.holding_interrupts(mesh):
                chosen, earlier = exact.first_point(rng, init_loc_fn), Earlier.of(rng, exact, draws)
                settings = method == "tempered", trainer, progress, earlier, cap
                posterior = Pipeline(rng, guide, exact, chosen, *settings).run()
        except InsufficientPrecision as error:
            exact, evaluation_count = exact.with_float64(error.extrapolated_sites), tally.count
        else:
            return posterior.publish()
        finally:
            tally.limit, tally.failures = math.inf, None


def _cap(model: Model, cap: int | None, effort: float, method: str) -> int | None:
    """The cap on this fit's evaluations. Refuse what cannot be done under one."""
    if cap is None and model.target.has_gradient:
        return None
    cause = "under `max_evaluations`" if model.target.has_gradient else "without gradients"
    if method == "tempered":
        raise ValueError(f"`method='tempered'` cannot run {cause}. Use the default method.")
    if names := list(model.sites_of("param")):
        raise ValueError(
            f"The model's own parameters {names} cannot be fitted {cause}, since each trial of "
            "them is a whole fit. Give them priors, or fixed values."
        )
    if not model.target.has_gradient and model.dim > MOST_COORDINATES:
        raise ValueError(
            f"The model has {model.dim:,} latent coordinates, past the limit of {MOST_COORDINATES} "
            "for one without gradients. Give its callback a derivative with `jax.custom_vjp`."
        )
    return cap or max(int(effort * _WITHOUT_GRADIENTS), _SETUP_RUNS + 1)


def guide_for(
    model: Callable,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    init_loc_fn: Callable = init_to_uniform,
    forward_mode: bool = False,
) -> AutoCNFNormal:
    """A guide over the model's continuous latent sites, set up for these arguments."""
    if not isinstance(args, tuple | list):  # A bare array would be spread into one per row.
        raise TypeError(
            f"`model_args` must be a tuple, but got {type(args).__name__}. "
            "For one argument, write `model_args=(y,)`."
        )
    if isinstance(model, handlers.block | handlers.seed):
        # The guide looks through outer blocks for latent sites, but these define the model.
        model = functools.partial(model)
    if callable(model):
        arguments = tuple(args), kwargs or {}
        if discrete := Model.of(model, *arguments, forward_mode, init_loc_fn).discrete:
            model = handlers.block(handlers.seed(model, 0), hide=discrete)
    guide = AutoCNFNormal(model, init_loc_fn=init_loc_fn, forward_mode_differentiation=forward_mode)
    guide.model_for(tuple(args), kwargs)
    return guide
