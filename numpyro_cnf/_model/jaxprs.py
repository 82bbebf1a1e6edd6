"""Walk a jaxpr through its higher-order primitives: dependence analysis and re-evaluation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

# Primitives that evaluate their only jaxpr once, on their own operands.
CALLS = ("jit", "closed_call", "call", "eval_jaxpr", "remat2")
# The same, with a derivative rule that inlining the jaxpr would discard.
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


def get_dtype(atom: Any) -> Any:
    """Return the dtype of a variable or a literal, or `None` if it is no array."""
    return getattr(atom.aval, "dtype", None)


def get_shape(atom: Any) -> tuple[int, ...]:
    """Return the shape of a variable or a literal."""
    return getattr(atom.aval, "shape", ())


def is_callback(equation: JaxprEqn) -> bool:
    """Return whether `equation` computes its results in Python, outside JAX."""
    return equation.primitive.name in ("pure_callback", "io_callback")


def expand_primitives(jaxpr: Jaxpr) -> Jaxpr:
    """Replace JAX's high-level primitives, which hide their bodies, by their implementations."""
    if not jaxpr.is_high:
        return jaxpr
    function = jax.jit(lambda *inputs: jax.core.eval_jaxpr(jaxpr, jaxpr.consts, *inputs))
    return function.trace(*jaxpr.in_avals).lojax.jaxpr


def iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of `jaxpr` and of every jaxpr nested in it."""
    for equation in jaxpr.eqns:
        yield from iterate_nested(equation)


def iterate_nested(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yield `equation` and every equation nested in it."""
    yield equation
    for body in jaxprs_in_params(equation.params):
        yield from iterate_equations(body)


def split_scan_operands[T](equation: JaxprEqn, operands: Sequence[T]) -> list[list[T]]:
    """Split the operands of a `scan` into its constants, its carry and its scanned arrays."""
    constant_count, carry_count, _ = map(len, equation.params["ft_in"].unpack())
    return _split_list(operands, constant_count, carry_count)


def split_while_operands[T](equation: JaxprEqn, operands: Sequence[T]) -> list[list[T]]:
    """Split the operands of a `while` into the predicate's constants, the body's, and the carry."""
    return _split_list(operands, equation.params["cond_nconsts"], equation.params["body_nconsts"])


def _split_list[T](items: Sequence[T], first_count: int, second_count: int) -> list[list[T]]:
    end = first_count + second_count
    return [list(items[:first_count]), list(items[first_count:end]), list(items[end:])]


class Dependence:
    """Finds the variables that depend on flagged inputs, or on a result of a source equation.

    Every result of an unknown higher-order primitive depends on all of its operands.
    """

    def __init__(self, is_source: Callable[[JaxprEqn], bool] = lambda _: False):
        self.is_source = is_source
        self.variables: set[Any] = set()
        """The dependent variables at every depth, over all calls of `propagate`."""

    def propagate(self, jaxpr: Jaxpr, input_flags: Sequence[bool]) -> list[bool]:
        """Return whether each output of `jaxpr` is dependent, given the same for each input."""
        dependent = {v for v, flag in zip(jaxpr.invars, input_flags, strict=True) if flag}

        def read_flags(atoms: Sequence[Any]) -> list[bool]:
            return [not isinstance(atom, Literal) and atom in dependent for atom in atoms]

        for equation in jaxpr.eqns:
            flags = self._propagate_equation(equation, read_flags(equation.invars))
            dependent.update(v for v, flag in zip(equation.outvars, flags, strict=True) if flag)
        self.variables |= dependent
        return read_flags(jaxpr.outvars)

    def _propagate_equation(self, equation: JaxprEqn, flags: list[bool]) -> list[bool]:
        name, params = equation.primitive.name, equation.params
        if name in CALLS + CUSTOM_DERIVATIVES:
            return self.propagate(next(jaxprs_in_params(params)), flags)
        if name == "cond":
            branches = [self.propagate(branch, flags[1:]) for branch in params["branches"]]
            return [flags[0] or any(column) for column in zip(*branches, strict=True)]
        if name == "scan":
            return self._propagate_loop(params["jaxpr"], *split_scan_operands(equation, flags))
        if name == "while":
            predicate_flags, constants, carry = split_while_operands(equation, flags)
            carry = self._propagate_loop(params["body_jaxpr"], constants, carry, [])
            (is_length_dependent,) = self.propagate(params["cond_jaxpr"], predicate_flags + carry)
            return [flag or is_length_dependent for flag in carry]
        is_dependent = any(flags) or any(map(self.is_source, iterate_nested(equation)))
        return [is_dependent] * len(equation.outvars)

    def _propagate_loop(
        self, body: Jaxpr, constants: list[bool], carry: list[bool], scanned: list[bool]
    ) -> list[bool]:
        while True:
            outputs = self.propagate(body, constants + carry + scanned)
            merged = [old or new for old, new in zip(carry, outputs, strict=False)]
            if merged == carry:
                return carry + outputs[len(carry) :]
            carry = merged


class Interpreter:
    """Evaluates a jaxpr equation by equation. Subclasses override how equations are applied.

    It inlines calls, and rebuilds `scan`, `cond` and `while` around their interpreted bodies. Any
    other higher-order primitive goes to `apply_primitive` with its bodies unchanged.
    """

    def evaluate(self, jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
        """Return the outputs of `jaxpr` at `inputs`."""
        values = dict(zip(jaxpr.constvars, map(self.read_constant, jaxpr.consts), strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read_atom(atom: Any) -> Any:
            return self.read_constant(atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._apply_equation(equation, list(map(read_atom, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read_atom, jaxpr.outvars))

    def read_constant(self, value: Any) -> Any:
        """Return the value to use for a literal or a constant."""
        return value

    def should_enter(self, equation: JaxprEqn) -> bool:
        """Return whether to interpret the bodies of a higher-order `equation`."""
        return equation.primitive.name not in CUSTOM_DERIVATIVES

    def _apply_equation(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name = equation.primitive.name
        loops = {"scan": self.apply_scan, "cond": self.apply_cond, "while": self.apply_while}
        if name in CALLS + CUSTOM_DERIVATIVES and self.should_enter(equation):
            return self.evaluate(next(jaxprs_in_params(equation.params)), operands)
        # Under `vmap`, a `while` may have one predicate per element, which no public loop takes.
        is_batched = name == "while" and equation.params["cond_jaxpr"].out_avals[0].shape
        if name in loops and self.should_enter(equation) and not is_batched:
            return loops[name](equation, operands)
        return self.apply_primitive(equation, operands)

    def apply_primitive(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        """Bind the primitive of `equation`."""
        primitive = equation.primitive
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        return results if primitive.multiple_results else [results]

    def apply_scan(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        """Scan over the interpreted body."""
        params = equation.params
        constants, initial, scanned = split_scan_operands(equation, operands)

        def run_step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = self.evaluate(params["jaxpr"], constants + carry + slices)
            return outputs[: len(carry)], outputs[len(carry) :]

        final, stacked = jax.lax.scan(
            run_step, initial, scanned, params["length"], params["reverse"], params["unroll"]
        )
        return final + stacked

    def apply_cond(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        """Switch between the interpreted branches."""
        branches = equation.params["branches"]
        functions = [lambda b=branch: self.evaluate(b, operands[1:]) for branch in branches]
        if platforms := equation.params.get("branches_platforms"):
            pairs = zip(platforms, functions, strict=True)
            named = {name: function for names, function in pairs for name in names or ["default"]}
            return jax.lax.platform_dependent(**named)
        return jax.lax.switch(operands[0], functions)

    def apply_while(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        """Loop over the interpreted body."""
        predicate_constants, constants, initial = split_while_operands(equation, operands)
        predicate, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
        return jax.lax.while_loop(
            lambda carry: self.evaluate(predicate, predicate_constants + carry)[0],
            lambda carry: self.evaluate(body, constants + carry),
            initial,
        )
