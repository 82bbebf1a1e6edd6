"""An MCMC kernel that jumps through a fitted flow."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from numpyro_cnf import _checks
from numpyro_cnf._device import full_products
from numpyro_cnf._guides.guide import AutoCNFNormal
from numpyro_cnf._guides.structured import StructuredFlow, globals_of
from numpyro_cnf._mcmc.iteration import Moves, Outcome
from numpyro_cnf._mcmc.metric import estimate_metric
from numpyro_cnf._mcmc.moves import Particles
from numpyro_cnf._mcmc.network import cheapest_proposal
from numpyro_cnf._mcmc.proposal import SOLVER, steps_for_jumps
from numpyro_cnf._mcmc.residual import restore_energy, restore_vector, split_residual
from numpyro_cnf._mcmc.tuning import Plan, Tuner, Tuning
from numpyro_cnf._mcmc.work import Work
from numpyro_cnf._model.float64 import call_in_float64
from numpyro_cnf._model.groups import Groups
from numpyro_cnf._model.model import Model
from numpyro_cnf._model.precision import find_rounded_sites
from numpyro_cnf._model.sites import is_traced
from numpyro_cnf._model.target import Target, on_device
from numpyro_cnf._ode.steps import FixedSteps, VariableSteps
from numpyro_cnf._training import devices
from numpyro_cnf._x64 import set_x64

_CANDIDATES, _CANDIDATE_CELLS = 2048, 2**21


@runtime_checkable
class Fitted(Protocol):
    """What the kernel needs of a `Posterior`."""

    @property
    def guide(self) -> AutoCNFNormal: ...

    @property
    def model(self) -> Model: ...

    @property
    def params(self) -> dict[str, Any]: ...

    @property
    def particles(self) -> np.ndarray | None: ...

    def latents(self, key: Array, count: int, *, corrected: bool) -> np.ndarray: ...


class FlowHMCState(NamedTuple):
    """The state of a chain. Any field but `tuning` can be named in `extra_fields`.

    Examples:
        >>> def model():
        ...     numpyro.sample("x", dist.Normal())
        >>> posterior = cnf.fit_posterior(jax.random.key(0), model, progress_bar=False)
        >>> mcmc = MCMC(cnf.FlowHMC(posterior), num_warmup=50, num_samples=100, progress_bar=False)
        >>> mcmc.run(jax.random.key(1), extra_fields=("global_accept_prob",))
        >>> bool(mcmc.get_extra_fields()["global_accept_prob"].mean() > 0.99)
        True
    """

    i: Array
    z: dict[str, Array]
    """The unconstrained value of each latent site. A chain in float64 without x64 enabled has a
    further entry, with the digits of these values and of the energy that float32 drops."""
    potential_energy: Array
    flow_log_prob: Array
    """The flow's log density, or NaN in an iteration without a jump, which needs none."""
    flow_trusted: Array
    """Whether the solve behind `flow_log_prob` was accurate enough to jump from."""
    global_accept_prob: Array
    """The acceptance probability of the latest jump."""
    group_accept_prob: Array
    """The groups' mean acceptance probability, or NaN if the flow has no structure."""
    local_accept_prob: Array
    """The acceptance probability of the latest local move."""
    diverging: Array
    num_evaluations: Array
    """The points at which this iteration evaluated the model, with its gradient or without."""
    step_size: Array
    num_leapfrog: Array
    """The steps of a local move."""
    global_share: Array
    """The share of iterations that include a jump."""
    local_share: Array
    """The share of iterations that include a local move."""
    mean_global_accept_prob: Array
    num_warmup: Array
    tuning: Tuning
    """What warm-up has measured. Vectorised chains have one between them."""
    rng_key: Array


class FlowHMC(MCMCKernel):
    """An MCMC kernel that mixes global jumps from a flow with local Hamiltonian moves.

    Warm-up tunes the step size of local moves. It also measures how far each kind of move takes
    the slowest coordinate, and chooses the length of trajectories and the mix of moves that give
    the most effective draws for their work. Vectorised chains share that tuning, so all do the
    same work. The chain targets the model's posterior however poor the flow is.

    Args:
        posterior: The result of `fit_posterior`, or an `AutoCNFNormal` guide.
        params: With a guide, the parameters from its SVI run.
        num_leapfrog: Leapfrog steps in each local move. By default, warm-up chooses them.
        mesh: Devices of this host to spread vectorised chains across.

    Examples:
        >>> def model():
        ...     numpyro.sample("x", dist.Normal())
        >>> posterior = cnf.fit_posterior(jax.random.key(0), model, progress_bar=False)
        >>> mcmc = MCMC(cnf.FlowHMC(posterior), num_warmup=50, num_samples=100, progress_bar=False)
        >>> mcmc.run(jax.random.key(1))
        >>> mcmc.get_samples()["x"].shape
        (100,)
    """

    sample_field = "z"
    default_fields = ("z", "diverging")

    def __init__(
        self,
        posterior: Fitted | AutoCNFNormal,
        params: Mapping[str, Any] | None = None,
        *,
        num_leapfrog: int | None = None,
        mesh: Mesh | None = None,
    ):
        if isinstance(posterior, Fitted) and params is None:
            self._guide, self._params = posterior.guide, posterior.params
        elif isinstance(posterior, AutoCNFNormal) and params is not None:
            self._guide, self._params = posterior, dict(params)
        else:
            raise TypeError(
                "Use `FlowHMC(posterior)` with the result of `fit_posterior`, or "
                "`FlowHMC(guide, params)` with an `AutoCNFNormal` and its trained parameters."
            )
        self._fitted = posterior.model if isinstance(posterior, Fitted) else None
        if self._fitted and jax.config.jax_enable_x64:
            self._fitted = self._fitted.with_float64(self._fitted.extrapolated_sites)
        self._is_float64 = bool(self._fitted and self._fitted.is_float64)
        self._converted: tuple[Model, Model] | None = None
        self._num_leapfrog = (
            None if num_leapfrog is None else _checks.count("num_leapfrog", num_leapfrog)
        )
        self._mesh = devices.flat_mesh(mesh)
        if self._mesh is not None and self._mesh.is_multi_process:
            raise ValueError(
                "Each process runs its own chains, but `mesh` spans several. Build it from "
                "`jax.local_devices()`."
            )
        with set_x64(self._is_float64 or jax.config.jax_enable_x64):
            self._prepare_proposal(posterior)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_groups": None}  # Traced programs cannot be pickled.

    def _prepare_proposal(self, posterior: Fitted | AutoCNFNormal) -> None:
        flow = self._guide.flow_of(self._params)
        if (weights := globals_of(flow).weights) is None or weights.is_identity:
            flow = flow.replace(weights=None)
        host = flow.on_host().replace(steps=VariableSteps(32))
        count = (
            int(np.clip(_CANDIDATE_CELLS // flow.conditional.split.layout.size, 64, _CANDIDATES))
            if isinstance(flow, StructuredFlow)
            else _CANDIDATES
        )
        if isinstance(posterior, Fitted):
            corrected = posterior.particles is not None or isinstance(flow, StructuredFlow)
            x = posterior.latents(jax.random.key(0), count, corrected=corrected)
        else:
            x = host.draw(np.random.default_rng(0), count)[0]
        x = x[np.isfinite(x).all(1)]
        if len(x) < count / 2:
            raise ValueError("The flow's draws are not finite, so its training failed. Fit again.")
        self._candidates = on_device(x)
        self._groups: tuple[Model, Groups | None] | None = None
        self._steps, target = steps_for_jumps(globals_of(flow)), None
        if isinstance(flow, StructuredFlow):
            # A solve for every group would cost far more than the jumps that it gains.
            flow = StructuredFlow(flow.flow, flow.conditional)
            x = flow.conditional.split.separate(x)[0]
        elif target := self._fitted_target():
            flow = cheapest_proposal(flow, target, self._steps)
        self._metric = estimate_metric(host.mixture, x, target)
        self._flow = flow.replace(steps=FixedSteps(self._steps, solver=SOLVER))

    @property
    def model(self) -> Callable:
        """The model on all its data, with its own parameters at their trained values.

        Without arguments it takes those of the fit, as `mcmc.run` does.
        """
        model = self._fitted or self._guide.model_for().exact
        if model.needs_x64:
            _checks.warn(
                "The fit needed float64, but a caller of `FlowHMC.model` computes in float32, as "
                "ArviZ does for `log_likelihood`. Use `cnf.to_arviz(posterior, key)` for that."
            )
        return functools.partial(_run_model, model, self._guide.model_params(self._params))

    def _fitted_target(self) -> Target | None:
        """The density under the data of the fit. A guide with restored parameters may lack them."""
        if not self._fitted and self._guide.prototype_trace is None:
            return None
        model = self._fitted or self._guide.model_for()
        return None if is_traced((model.args, model.kwargs)) else self._exact((), None)[1]

    def _exact(
        self, args: tuple, kwargs: Mapping[str, Any] | None, *, retrace: bool = False
    ) -> tuple[Model, Target]:
        model = None if args or kwargs else self._fitted
        model = model or self._convert(self._guide.model_for(args, kwargs, retrace=retrace).exact)
        target = model.target.with_params(self._guide.model_params(self._params))
        # A loop over batches would gather the chains that a mesh has spread.
        return model, target if self._mesh is None else dataclasses.replace(target, batch=2**30)

    def _convert(self, model: Model) -> Model:
        """Return `model` in the precision of the fit."""
        if not (self._fitted and self._is_float64):
            return model
        if self._fitted.needs_x64 and is_traced((model.args, model.kwargs)):
            raise ValueError(
                "The fit needed float64, but `jit_model_args=True` rounds the model's arguments to "
                "float32. Leave that option out, or call `numpyro.enable_x64()`."
            )
        if not self._converted or self._converted[0] is not model:
            self._converted = model, model.with_float64(self._fitted.extrapolated_sites)
        return self._converted[1]

    def _groups_of(self, model: Model, target: Target) -> Groups | None:
        """The groups under these data. Traced data take those of the last real ones."""
        if not isinstance(self._flow, StructuredFlow) or self._flow.conditional.banded:
            return None
        real = model
        if is_traced((model.args, model.kwargs)):
            real = (
                self._groups[0] if self._groups else self._fitted or self._guide.model_for().exact
            )
        if not self._groups or self._groups[0] is not real:
            with jax.core.eval_context():
                probed = real.target.with_params(self._guide.model_params(self._params))
                self._groups = real, Groups.find(probed, self._flow.conditional.split)
        groups = self._groups[1]
        return groups if real is model or groups is None else groups.for_target(target)

    def _parts(self, model: Model, target: Target) -> tuple[Moves, Tuner]:
        flow = self._flow
        moves = Moves(target, flow, self._metric, self._groups_of(model, target))
        work = Work.of(target, flow, self._metric, self._steps, moves.jump_evaluations)
        components = flow.conditional.num_components if isinstance(flow, StructuredFlow) else 1
        return moves, Tuner(work, self._num_leapfrog, max(len(flow.mixture), components) > 1)

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Any,
        model_args: tuple,
        model_kwargs: Any,
    ) -> FlowHMCState:
        """Start each chain at a draw of the fit, or at the unconstrained `init_params`."""
        model, target = self._exact(model_args, model_kwargs, retrace=True)
        keys = rng_key[None] if is_prng_key(rng_key) else rng_key

        def create_state(keys: Array, init_params: Any) -> FlowHMCState:
            if init_params is None:
                x = _possible_starts(target, self._candidates, keys)
            else:
                x = model.layout.pack(init_params).reshape(len(keys), model.dim)
            tuner, structured = (
                self._parts(model, target)[1],
                isinstance(self._flow, StructuredFlow),
            )
            state = _first_state(tuner, structured, target, keys, x, num_warmup)
            return state._replace(z=model.layout.unpack(x))

        if model.needs_x64:
            self._require_float32_draws(model, target)
            state = call_in_float64(
                lambda *inputs: _split_residual(model, create_state(*inputs)), keys, init_params
            )
        else:
            state = create_state(keys, init_params)
        energy = state.potential_energy
        if not is_traced(energy) and not np.isfinite(energy).all():
            raise ValueError(
                "The model's log density is not finite where a chain starts. Check that the "
                "arguments are those of the fit and hold no NaN, or pass valid `init_params`."
            )
        return _by_chain(_only, state) if is_prng_key(rng_key) else state

    def _require_float32_draws(self, model: Model, target: Target) -> None:
        """Raise if `MCMC`, which collects its draws in float32, would round their spread away."""
        with jax.core.eval_context():
            names = find_rounded_sites(None, model, np.asarray(self._candidates), target.params)
        if names:
            raise ValueError(
                f"`MCMC` stores its draws in float32, which is too coarse for the sites {names}. "
                "Subtract their offset in the model, or run inside `with jax.enable_x64():`."
            )

    def sample(self, state: FlowHMCState, model_args: tuple, model_kwargs: Any) -> FlowHMCState:
        """One iteration of one chain, or of a batch of vectorised chains."""
        model, target = self._exact(model_args, model_kwargs)
        needs_x64 = model.needs_x64

        def advance(state: FlowHMCState) -> FlowHMCState:
            if not needs_x64:
                return self._advance(model, target, state)
            return call_in_float64(advance_in_float64, state)

        def advance_in_float64(state: FlowHMCState) -> FlowHMCState:
            energy = restore_energy(state.z, state.potential_energy)
            z = model.layout.unpack(restore_vector(model.layout, state.z))
            state = state._replace(z=z, potential_energy=energy)
            return _split_residual(model, self._advance(model, target, state))

        if state.i.ndim == 0:
            return _by_chain(_only, advance(_by_chain(lambda a: a[None], state)))
        return _by_chain(lambda a: devices.split_rows(a, self._mesh), advance(state))

    @full_products()
    def _advance(self, model: Model, target: Target, state: FlowHMCState) -> FlowHMCState:
        moves, tuner = self._parts(model, target)
        keys = jax.vmap(lambda k: jax.random.split(k, 3), out_axes=1)(state.rng_key)
        i, num_warmup = state.i[0], state.num_warmup[0]
        plan, latest = jax.tree.map(_only, _part(state, Plan)), _part(state, Outcome)
        x = model.layout.pack(state.z)
        start = Particles(x, -state.potential_energy, state.flow_log_prob, state.flow_trusted)
        moved, chains, outcome = moves.iterate(keys[1:], i, start, plan, latest)
        # Later iterations count for more, so the rate forgets where the chains started.
        rate = jnp.fmin(outcome.global_accept_prob.mean(), outcome.group_accept_prob.mean())
        mean = state.mean_global_accept_prob
        mean = mean + (rate - mean) * 2 / (i + 2)
        measured = (start, moved, chains), outcome.local_accept_prob.mean(), mean[0]
        tuning, plan = jax.lax.cond(
            i < num_warmup,
            lambda: tuner.update(state.tuning, i, num_warmup, *measured),
            lambda: (state.tuning, plan),
        )
        return state._replace(
            i=state.i + 1,
            z=model.layout.unpack(chains.x),
            potential_energy=-chains.log_p,
            flow_log_prob=chains.log_q,
            flow_trusted=chains.trusted,
            mean_global_accept_prob=mean,
            tuning=tuning,
            rng_key=keys[0],
            **_by_name(outcome),
            **_for_each(plan, len(x)),
        )

    def postprocess_fn(self, model_args: tuple, model_kwargs: Any) -> Callable:
        """The map from `z` to constrained values, with the deterministic sites."""
        model, target = self._exact(model_args, model_kwargs)

        def constrain(z: dict[str, Array]) -> dict[str, Array]:
            return model.constrain(restore_vector(model.layout, z), target.params)

        return functools.partial(call_in_float64, constrain) if model.needs_x64 else constrain

    def get_diagnostics_str(self, state: FlowHMCState) -> str:
        return (
            f"jumps accepted {state.mean_global_accept_prob:.0%}, step size {state.step_size:.2g}"
        )

    def __repr__(self) -> str:
        return f"FlowHMC({self._guide!r}, num_leapfrog={self._num_leapfrog})"


def _run_model(model: Model, params: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (args or kwargs):
        args, kwargs = model.args, dict(model.kwargs)
    return model.bound(params)(*args, **kwargs)


def _split_residual(model: Model, state: FlowHMCState) -> FlowHMCState:
    z, energy = split_residual(model.layout, state.z, state.potential_energy)
    return state._replace(z=z, potential_energy=energy)


def _by_chain(function: Callable, state: FlowHMCState) -> FlowHMCState:
    """Apply `function` to the arrays that each chain has its own of."""
    own = jax.tree.map(function, state._replace(tuning=None))  # type: ignore[arg-type]
    return own._replace(tuning=state.tuning)


def _only(array: Array) -> Array:
    return array[0]


def _part[T: (Plan, Outcome)](state: FlowHMCState, kind: type[T]) -> T:
    return kind(*(getattr(state, name) for name in kind.__match_args__))


def _by_name(part: Plan | Outcome) -> dict[str, Any]:
    return dict(zip(part.__match_args__, part, strict=True))


def _for_each(plan: Plan, num_chains: int) -> dict[str, Any]:
    return {name: jnp.full(num_chains, value) for name, value in _by_name(plan).items()}


@jax.jit
def _possible_starts(target: Target, candidates: Array, keys: Array) -> Array:
    possible = jnp.isfinite(target.over_rows(target.log_density, candidates))
    marks = jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, 1)))(keys)
    return candidates[jnp.searchsorted(possible.cumsum(), marks * possible.sum(), "right")]


@jax.jit(static_argnums=(0, 1))
def _first_state(
    tuner: Tuner, structured: bool, target: Target, keys: Array, x: Array, num_warmup: int
) -> FlowHMCState:
    """The first iteration has both moves, so it finds the flow's density itself."""
    (tuning, plan), zeros = tuner.start(target.dim), jnp.zeros(len(keys))
    return FlowHMCState(
        i=zeros.astype(int),
        z={},
        potential_energy=-target.over_rows(target.log_density, x),
        flow_log_prob=zeros + jnp.nan,
        flow_trusted=zeros.astype(bool),
        global_accept_prob=zeros,
        group_accept_prob=zeros + (0 if structured else jnp.nan),
        local_accept_prob=zeros,
        diverging=zeros.astype(bool),
        num_evaluations=zeros.astype(int),
        mean_global_accept_prob=zeros,
        num_warmup=jnp.full(len(keys), num_warmup, int),
        tuning=tuning,
        rng_key=jax.vmap(lambda key: jax.random.fold_in(key, 2))(keys),
        **_for_each(plan, len(keys)),
    )
