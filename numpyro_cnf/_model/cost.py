"""Estimate the run time of a jaxpr from its operations."""

import math
from typing import Any

from jax.extend.core import Literal, jaxprs_in_params

from numpyro_cnf._model.jaxprs import get_shape

# Rough nanoseconds per number on one CPU core. They only set budgets, so results do not depend
# on the machine's speed.
_CHEAP, _PRODUCT, _FACTORISATION = 0.12, 0.04, 5.0
_COSTS = {
    **dict.fromkeys(("exp", "log", "log1p", "expm1", "tanh", "logistic", "erf", "erfc"), 1.0),
    **dict.fromkeys(("gather", "scatter", "scatter-add", "cumsum"), 1.5),
    **dict.fromkeys(("sin", "cos", "atan2", "pow", "lgamma", "digamma", "sort"), 10.0),
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "convert_element_type"), 0.0),
}
_WHILE_ITERATIONS = 30


def size_of(atom: Any) -> int:
    """The numbers in a variable or a literal of traced code."""
    return math.prod(get_shape(atom))


def estimate_cost(jaxpr: Any, varying: set) -> tuple[float, int]:
    """Return the nanoseconds of what depends on `varying`, and the size of its largest array."""
    total, largest = 0.0, 1
    for equation in jaxpr.eqns:
        inputs = [v for v in equation.invars if not isinstance(v, Literal) and v in varying]
        if not inputs:
            continue
        varying.update(equation.outvars)
        name, params = equation.primitive.name, equation.params
        size = max(map(size_of, [*inputs, *equation.outvars]))
        largest = max(largest, size)
        if bodies := list(jaxprs_in_params(params)):
            costs, sizes = zip(
                *(estimate_cost(b, _passed(equation, b, inputs)) for b in bodies), strict=True
            )
            repeats = params.get("length", _WHILE_ITERATIONS if name == "while" else 1)
            total, largest = total + repeats * sum(costs), max(largest, *sizes)
        elif name == "dot_general":
            shape, axes = equation.invars[0].aval.shape, params["dimension_numbers"][0][0]
            products = size_of(equation.outvars[0]) * math.prod(shape[i] for i in axes)
            total += _PRODUCT * products + _CHEAP * size
        elif name in ("cholesky", "triangular_solve", "lu", "eigh", "svd", "qr"):
            total += _FACTORISATION * size + 3 * _PRODUCT * size * equation.invars[0].aval.shape[-1]
        else:
            total += _COSTS.get(name, _CHEAP) * (size + 1)
    return total, largest


def _passed(equation: Any, body: Any, varying: list) -> set:
    """The arguments of `body` that vary. In a loop, any may come to."""
    if equation.primitive.name in ("scan", "while") or len(body.invars) != len(equation.invars):
        return set(body.invars)
    pairs = zip(equation.invars, body.invars, strict=True)
    return {inner for outer, inner in pairs if any(outer is atom for atom in varying)}
