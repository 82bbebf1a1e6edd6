"""How much of a log density is rounding error, by running it with its last digits perturbed.

NumPyro's gamma, beta, negative binomial and Student-t densities cancel at huge shapes. What is left
may be smooth, far above the true peak, and the same in float32 and float64, so neither values,
gradients nor a second precision show that it is false.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from numpyro_cnf._model.jaxprs import Dependence, Interpreter, get_dtype, split_while_operands
from numpyro_cnf._model.program import Program

RUNS = 8
"""The evaluations that one estimate takes."""
ROUNDING_REMEDY = (
    "The usual cause is a huge shape of a gamma, beta, negative binomial or Student-t "
    "distribution, or a huge offset. Narrow the prior of such a shape, and center large data."
)
_SHIFTS = 1021


def rounding_error(density: Program, x: np.ndarray, params: dict) -> np.ndarray:
    """A generous estimate in nats for each row of `x`.

    It is infinite where the perturbed runs fail, which a sound model's may do everywhere.
    """
    precision = jnp.result_type(float)
    factors = _create_factors(_SHIFTS + density.cost()[1], precision)
    copies = (np.tile(row.astype(precision), (RUNS, 1)) for row in x)
    values = np.array([_evaluate_perturbed(density, rows, params, factors) for rows in copies])
    return np.ma.masked_invalid(values).std(1, float).filled(np.inf)


def evaluate_unperturbed(density: Program, x: np.ndarray, params: dict) -> np.ndarray:
    """Return the log density at each of a multiple of `RUNS` rows.

    It shares its compiled code with `rounding_error`, which is quicker to compile than a batch.
    """
    precision = jnp.result_type(float)
    ones = np.ones((RUNS, _SHIFTS + density.cost()[1]), precision)
    blocks = x.astype(precision).reshape(-1, RUNS, x.shape[1])
    return np.concatenate([_evaluate_perturbed(density, rows, params, ones) for rows in blocks])


@functools.lru_cache(1)  # A search asks again at each optimum.
def _create_factors(length: int, precision: np.dtype) -> np.ndarray:
    signs = np.random.default_rng(0).choice([-1, 1], (RUNS, length))
    return (1 + np.finfo(precision).eps * signs).astype(precision)


@jax.jit(compiler_options={"xla_backend_optimization_level": 0})  # It runs only a few times.
def _evaluate_perturbed(density: Program, rows: Array, params: dict, factors: Array) -> Array:
    def evaluate_row(x: Array, factors: Array) -> Array:
        inputs, dependence = [*density.data, x, *jax.tree.leaves(params)], Dependence()
        dependence.propagate(density.code.expanded, [leaf is x for leaf in inputs])
        return _Perturber(factors, dependence.variables).evaluate(density.code.expanded, inputs)[0]

    return jax.lax.map(lambda pair: evaluate_row(*pair), (rows, factors))


class _Perturber(Interpreter):
    """Multiplies by `factors` the terms of each sum whose result is in `varying`."""

    def __init__(self, factors: Array, varying: set):
        self.factors, self.varying, self.shifts = factors, varying, itertools.count()

    def should_enter(self, equation: JaxprEqn) -> bool:
        return not self.varying.isdisjoint(equation.outvars)

    def apply_primitive(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        is_sum = equation.primitive.name in ("add", "sub")
        if is_sum and self.should_enter(equation) and get_dtype(equation.outvars[0]).kind == "f":
            operands = list(map(self._perturb, map(jnp.asarray, operands)))
        return super().apply_primitive(equation, operands)

    def _perturb(self, array: Array) -> Array:
        start = 37 * next(self.shifts) % _SHIFTS
        factors = jnp.resize(self.factors[start : start + array.size], array.shape)
        return (array * factors).astype(array.dtype)

    def apply_while(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        """An unperturbed copy of the carry ends the loop, since noise may prevent convergence."""
        predicate_constants, constants, initial = split_while_operands(equation, operands)
        predicate, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
        plain = Interpreter()
        return jax.lax.while_loop(
            lambda pair: plain.evaluate(predicate, predicate_constants + pair[0])[0],
            lambda pair: (
                plain.evaluate(body, constants + pair[0]),
                self.evaluate(body, constants + pair[1]),
            ),
            (initial, initial),
        )[1]
