"""A traced function whose data are its leaves, so that new data reuse its compiled code."""

import dataclasses
import hashlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from numpyro_cnf._device import full_products
from numpyro_cnf._model.cost import estimate_cost
from numpyro_cnf._model.float64 import promote_to_float64
from numpyro_cnf._model.jaxprs import (
    CUSTOM_DERIVATIVES,
    Dependence,
    expand_primitives,
    get_shape,
    is_callback,
    iterate_equations,
)
from numpyro_cnf._x64 import clear_conversion_cache


class _Token:
    """Stands for one signature. `jit` compares it on every call, and identity is quick."""


_tokens: weakref.WeakValueDictionary[tuple, _Token] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class _Code:
    token: _Token
    outputs: Any
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    """Its inputs are the program's data, followed by the leaves of the arguments."""
    expanded: Jaxpr = dataclasses.field(compare=False)
    """The same, with the bodies of primitives such as `custom_root` visible. It is for analysis
    and for values only, since it lacks their derivative rules."""

    @classmethod
    def from_jaxpr(cls, jaxpr: Jaxpr, outputs: Any, rule_signature: tuple = ()) -> "_Code":
        """Equal operations and `rule_signature` give equal code."""
        expanded = expand_primitives(jaxpr)
        signature = *_generate_signature(expanded), rule_signature
        return cls(_tokens.setdefault(signature, _Token()), outputs, jaxpr, expanded)


class Program(eqx.Module):
    """What a function computed when it was traced.

    Compiled code is keyed on the operations, not on the Python function. A model may therefore
    prepare its data with NumPy or read them from a global that changes between fits.
    """

    data: list
    code: _Code = eqx.field(static=True)

    @classmethod
    def trace(cls, function: Callable, *examples: Any) -> "Program":
        """Record `function` on arguments like `examples`. With x64, nothing stays in float32."""
        clear_conversion_cache()
        with full_products():
            # JAX would answer from its cache if it had seen the function itself before.
            jaxpr, outputs = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*examples)
        if jax.config.jax_enable_x64:
            jaxpr = promote_to_float64(jaxpr)
        with jax.core.eval_context():
            # On a CPU, `device_put` may alias a NumPy array, which its owner can still change.
            data = [
                c if isinstance(c, jax.Array) else jax.device_put(c, may_alias=False)
                for c in jaxpr.consts
            ]
        return cls(data, _Code.from_jaxpr(jaxpr.with_consts([]), jax.tree.structure(outputs)))

    def __call__(self, *args: Any) -> Any:
        leaves = jax.core.eval_jaxpr(self.code.jaxpr, self.data, *jax.tree.leaves(args))
        return self.code.outputs.unflatten(leaves)

    def select_outputs(self, selector: Callable[[Any], Any]) -> "Program":
        """Return a program for `selector(outputs)`, without the equations that it does not need.

        The compiler would keep those that have effects, such as an `io_callback`.
        """
        jaxpr = self.code.jaxpr
        indices, outputs = jax.tree.flatten(
            selector(self.code.outputs.unflatten(range(len(jaxpr.outvars))))
        )
        outvars, equations = [jaxpr.outvars[index] for index in indices], []
        needed = {v for v in outvars if not isinstance(v, Literal)}
        for equation in reversed(jaxpr.eqns):
            if needed.intersection(equation.outvars):
                equations.append(equation)
                needed.update(v for v in equation.invars if not isinstance(v, Literal))
        effects = {effect for equation in equations for effect in equation.effects}
        selected = jaxpr.replace(outvars=outvars, eqns=equations[::-1], effects=effects)
        return Program(self.data, _Code.from_jaxpr(selected, outputs))

    def with_rule_signature(self) -> "Program":
        """Return a program that may be differentiated: its custom rules also key compiled code.

        A rule may close over data, which the operations of the values do not show.
        """
        code = self.code
        names = (equation.primitive.name for equation in iterate_equations(code.jaxpr))
        if not code.jaxpr.is_high and set(names).isdisjoint(CUSTOM_DERIVATIVES):
            return self

        def compute_total(x: jax.Array, data: list, others: list) -> jax.Array:
            return sum(map(jnp.sum, jax.core.eval_jaxpr(code.jaxpr, data, x, *others)), 0 * x.sum())

        x, *others = code.jaxpr.in_avals[len(self.data) :]
        gradient = jax.make_jaxpr(jax.grad(compute_total))(x, self.data, others)
        signature = tuple(_generate_signature(expand_primitives(gradient)))
        return Program(self.data, _Code.from_jaxpr(code.jaxpr, code.outputs, signature))

    def find_dependent_outputs(self, argument_flags: Sequence[bool]) -> Any:
        """Return, in the structure of the outputs, whether each depends on a flagged leaf."""
        flags = [False] * len(self.data) + list(argument_flags)
        return self.code.outputs.unflatten(Dependence().propagate(self.code.expanded, flags))

    def find_callback_outputs(self) -> Any:
        """Return, in the structure of the outputs, whether each depends on a callback."""
        jaxpr = self.code.expanded
        flags = Dependence(is_callback).propagate(jaxpr, [False] * len(jaxpr.invars))
        return self.code.outputs.unflatten(flags)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the arrays that it gives."""
        return list(map(get_shape, self.code.jaxpr.outvars))

    @property
    def _callbacks(self) -> list[JaxprEqn]:
        return list(filter(is_callback, iterate_equations(self.code.expanded)))

    @property
    def has_batches(self) -> bool:
        """Whether it may go under `vmap`, which a callback without a `vmap_method` refuses."""
        return all(callback.params.get("vmap_method") for callback in self._callbacks)

    @property
    def calls_back(self) -> bool:
        """Whether a call runs code outside JAX, whose cost is unknown."""
        callbacks = self._callbacks
        return bool(callbacks) and (
            any(callback.effects for callback in callbacks)
            or any(jax.tree.leaves(self.find_callback_outputs()))
        )

    def cost(self) -> tuple[float, int]:
        """The rough nanoseconds of one call in a batch, and the numbers in its largest array.

        What does not depend on the first argument is shared by the batch, and so is free.
        """
        jaxpr = self.code.expanded
        return estimate_cost(jaxpr, {jaxpr.invars[len(self.data)]})


def over_rows(program: Program, function: Callable, *arrays: jax.Array) -> Any:
    """Map `function`, which calls `program`, over the rows of `arrays`."""
    if program.has_batches:
        return jax.vmap(function)(*arrays)
    return jax.lax.map(lambda row: function(*row), arrays)


def _generate_signature(jaxpr: Jaxpr) -> Iterator[Any]:
    """Yield everything that decides what `jaxpr` computes from its inputs."""
    index: dict[Any, int] = {}

    def describe_atom(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return atom.aval, _compute_digest(atom.val)
        return atom.aval, index.setdefault(atom, len(index))

    yield tuple(map(_compute_digest, jaxpr.consts))
    yield tuple(map(describe_atom, [*jaxpr.constvars, *jaxpr.invars]))
    for equation in jaxpr.eqns:
        yield equation.primitive, tuple(map(describe_atom, [*equation.invars, *equation.outvars]))
        # Derivative rules are new objects in every trace. See `with_rule_signature`.
        has_rules = equation.primitive.name in CUSTOM_DERIVATIVES
        for key, value in equation.params.items():
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, Jaxpr):
                    yield from _generate_signature(item)
                elif not has_rules:
                    yield key, item
    yield tuple(map(describe_atom, jaxpr.outvars))


def _compute_digest(value: Any) -> bytes:
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        with jax.core.eval_context():
            value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(value).tobytes()).digest()
