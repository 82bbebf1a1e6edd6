"""A log density before it is summed: the arrays that its last additions start from.

They are read from the traced operations, so it does not matter whether a sum came from a plate,
`to_event`, an enumeration or the user's own `factor`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from numpyro_cnf._model.cost import size_of
from numpyro_cnf._model.jaxprs import CALLS, Interpreter
from numpyro_cnf._model.program import Program

_KEEP_THE_TOTAL = ("reduce_sum", "reshape", "squeeze", "transpose", "copy")
_LINEAR = ("add", "add_any", "sub", "neg", "mul", "div")
# A scalar that is used many times is opened as many times, which could grow without bound.
_MOST_TERMS = 1000


class _Term(NamedTuple):
    """`sign * atom * prod(factors) / prod(divisors)`, where only `atom` may be an array."""

    atom: Any
    sign: int = 1
    factors: tuple = ()
    divisors: tuple = ()


class _Inliner(Interpreter):
    """Inlines the calls that hide a sum."""

    def should_enter(self, equation: JaxprEqn) -> bool:
        sizes = map(size_of, equation.outvars)
        return equation.primitive.name in CALLS and 1 in sizes


def terms_of(density: Program, *examples: Any) -> Program:
    """A program that gives a list of arrays, whose entries add up to the scalar `density`."""
    inputs = *density.data, *jax.tree.leaves(examples)
    jaxpr = jax.make_jaxpr(lambda *a: _Inliner().evaluate(density.code.jaxpr, a))(*inputs)
    terms = _opened(jaxpr)
    atoms = [atom for term in terms for atom in (term.atom, *term.factors, *term.divisors)]
    opened = jaxpr.replace(outvars=atoms)

    def function(*args: Any) -> list[Array]:
        leaves = *density.data, *jax.tree.leaves(args)
        values = iter(jax.core.eval_jaxpr(opened, opened.consts, *leaves))
        arrays = []
        for term in terms:
            array = term.sign * jnp.asarray(next(values), float)
            array *= math.prod(jnp.ravel(next(values))[0] for _ in term.factors)
            arrays.append(array / math.prod(jnp.ravel(next(values))[0] for _ in term.divisors))
        return arrays

    return Program.trace(function, *examples)


def _opened(jaxpr: Any) -> list[_Term]:
    sums: dict[Any, tuple[int, Any]] = {}  # The most entries that each hides, and its equation.

    def hidden(atom: Any) -> int:
        return size_of(atom) if isinstance(atom, Literal) or atom not in sums else sums[atom][0]

    for equation in jaxpr.eqns:
        if len(equation.outvars) != 1 or not equation.invars:
            continue
        name, inputs, (output,) = equation.primitive.name, equation.invars, equation.outvars
        same = size_of(inputs[0]) == size_of(output) and name in (
            "broadcast_in_dim",
            "convert_element_type",
        )
        if name in _KEEP_THE_TOTAL or same or (name in _LINEAR and size_of(output) == 1):
            most = max(map(hidden, inputs[:1] if name == "div" else inputs))
            if most > size_of(output) and jnp.issubdtype(output.aval.dtype, jnp.floating):
                sums[output] = most, equation

    pending = [_Term(jaxpr.outvars[0])]
    terms: list[_Term] = []
    while pending:
        term = pending.pop()
        if hidden(term.atom) == size_of(term.atom) or len(terms) + len(pending) > _MOST_TERMS:
            terms.append(term)
            continue
        equation = sums[term.atom][1]
        name, inputs = equation.primitive.name, equation.invars
        if name == "mul":
            factor, atom = sorted(inputs, key=hidden)
            pending.append(term._replace(atom=atom, factors=(*term.factors, factor)))
        elif name == "div":
            pending.append(term._replace(atom=inputs[0], divisors=(*term.divisors, inputs[1])))
        else:
            signs = {"sub": (1, -1), "neg": (-1,)}.get(name, (1,) * len(inputs))
            pairs = zip(inputs, signs, strict=True)
            pending += [term._replace(atom=atom, sign=term.sign * sign) for atom, sign in pairs]
    return terms
