"""Questions about a jaxpr."""

import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, jaxprs_in_params

from refgrad.core.dtypes import is_inexact
from refgrad.core.walker import CALLS, equations, live, value_of

EXACT = {
    "abs", "broadcast_in_dim", "ceil", "clamp", "concatenate", "cond", "conj", "copy", "cummax",
    "cummin", "dynamic_slice", "dynamic_update_slice", "floor", "gather", "imag", "max", "min",
    "neg", "pad", "real", "reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min",
    "reshape", "rev", "round", "scan", "scatter", "scatter-max", "scatter-min", "select_n", "sign",
    "slice", "sort", "split", "squeeze", "stack", "stop_gradient", "tile", "top_k", "transpose",
    "unstack", "while", "optimization_barrier", *CALLS,
}  # fmt: skip
MOVES = {
    "broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice",
    "dynamic_update_slice", "optimization_barrier", "pad", "reshape", "rev", "slice", "split",
    "squeeze", "stack", "tile", "transpose", "unstack",
}  # fmt: skip
MATRIX_ROUTINES = {p.name for name, p in vars(lax.linalg).items() if name.endswith("_p")}
# An operation with one of these parameters works across elements.
ACROSS = {
    "axes", "axis", "dimension", "dimension_numbers", "dimensions", "fft_type", "permutation",
    "window_dimensions",
}  # fmt: skip
CASTS = {"convert_element_type", "reduce_precision"}


def spacing(dtype: Any) -> float:
    """The relative distance between neighbours in a float format."""
    return float(jnp.finfo(dtype).eps)


def rounding(eqn: JaxprEqn, result: Any) -> float:
    """The spacing to which an equation rounds one of its results; 0 if it is exact."""
    name = eqn.primitive.name
    if name in EXACT or not is_inexact(result):
        return 0.0
    if name == "reduce_precision":
        return 2.0 ** -eqn.params["mantissa_bits"]
    source: Any = eqn.invars[0].aval if name in CASTS else None
    if source is not None and is_inexact(source) and spacing(source.dtype) >= spacing(result.dtype):
        return 0.0
    return 0.0 if source is not None and source.dtype == bool else spacing(result.dtype)


def produced_dtypes(jaxpr: Jaxpr) -> set[np.dtype]:
    avals: Iterator[Any] = (var.aval for eqn in equations(jaxpr) for var in eqn.outvars)
    return {aval.dtype for aval in avals if is_inexact(aval) and not aval.weak_type}


def uses(jaxpr: Jaxpr, primitive: str) -> bool:
    return any(eqn.primitive.name == primitive for eqn in equations(jaxpr))


def is_elementwise(eqn: JaxprEqn) -> bool:
    """Whether each element of the one result comes from those in its place in the operands."""
    if len(eqn.outvars) != 1 or not is_on_arrays(eqn):
        return False
    result, *operands = (np.shape(var.aval) for var in (*eqn.outvars, *eqn.invars))
    inner = [part for body in jaxprs_in_params(eqn.params) for part in equations(body)]
    return all(
        len(shape) in (0, len(result)) and all(n in (1, m) for n, m in zip(shape, result))
        for shape in operands
    ) and not any(
        ACROSS & set(part.params)
        or part.primitive.name in {*MATRIX_ROUTINES, "pallas_call", "pad", "scan"}
        for part in (eqn, *inner)
    )


def is_on_arrays(eqn: JaxprEqn) -> bool:
    """As opposed to refs."""
    return all(isinstance(var.aval, jax.core.ShapedArray) for var in eqn.invars)


def downstream(jaxpr: Jaxpr, source: JaxprEqn) -> set[int]:
    """The ids of the variables that depend on an equation."""
    reached = set(map(id, source.outvars))
    for eqn in jaxpr.eqns:
        if not reached.isdisjoint(map(id, eqn.invars)):
            reached.update(map(id, eqn.outvars))
    return reached


def is_mask(eqn: JaxprEqn) -> bool:
    """A cast of booleans. XLA turns a product with one into a selection, which stops a NaN."""
    source: Any = eqn.invars[0].aval if eqn.primitive.name == "convert_element_type" else None
    return source is not None and source.dtype == bool and is_inexact(eqn.outvars[0].aval)


def leading_to(jaxpr: Jaxpr, results: Sequence[int]) -> Iterator[JaxprEqn]:
    """The operations behind these results, the last first, from inside calls and loops too."""
    needed = {id(jaxpr.outvars[n]) for n in results}
    for eqn in reversed(jaxpr.eqns):
        if not (slots := [n for n, var in enumerate(eqn.outvars) if id(var) in needed]):
            continue
        needed.update(map(id, eqn.invars))
        if eqn.primitive.name not in (*CALLS, "scan", "cond", "while"):
            yield eqn
            continue
        for body in jaxprs_in_params(eqn.params):
            if body is not eqn.params.get("cond_jaxpr"):
                yield from leading_to(body, slots)


def literals(jaxpr: Jaxpr) -> Iterator[np.ndarray]:
    """The floats that are written into the program."""
    atoms = (var for eqn in equations(jaxpr) for var in eqn.invars)
    return (value_of(var) for var in atoms if isinstance(var, Literal) and is_inexact(var.aval))


def is_solver(eqn: JaxprEqn) -> bool:
    """Whether this is a loop that ends by a test on floats, and not by counting."""
    if eqn.primitive.name != "while":
        return False
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    carried = len(eqn.outvars)

    def read(jaxpr: Jaxpr, results: list) -> tuple[bool, set[int]]:
        """Whether these results depend on a float, and on which of the carried values."""
        used = [*results, *(x for part in live(jaxpr, results) for x in part.invars)]
        known = set(map(id, used))
        carry = jaxpr.invars[len(jaxpr.invars) - carried :]
        return any(is_inexact(x.aval) for x in used), {
            i for i, x in enumerate(carry) if id(x) in known
        }

    floats, needed = read(test, list(test.outvars))
    while not floats:
        floats, more = read(body, [body.outvars[i] for i in needed])
        if more <= needed:
            break
        needed |= more
    return floats


@cache
def is_jaxs_own(primitive: Primitive) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    return any(value is primitive for module in modules for value in vars(module).values())


def has_solver(jaxpr: Jaxpr) -> bool:
    return any(map(is_solver, equations(jaxpr)))


def reads_bits(jaxpr: Jaxpr) -> bool:
    """Whether a float is read as bits, which keep their own precision when it is widened."""
    casts = (eqn for eqn in equations(jaxpr) if eqn.primitive.name == "bitcast_convert_type")
    return any(is_inexact(eqn.invars[0].aval) for eqn in casts)


def sees_symbolic_zeros(jaxpr: Jaxpr) -> bool:
    return any(eqn.params.get("symbolic_zeros") for eqn in equations(jaxpr))


def draws(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations that shape random bits into a sample, with no float argument involved."""
    bound = {id(var) for var in jaxpr.invars if is_inexact(var.aval)}
    random: set[int] = set()
    for eqn in live(jaxpr):
        given, made = set(map(id, eqn.invars)), map(id, eqn.outvars)
        bodies = [x for x in eqn.params.values() if isinstance(x, Jaxpr)]
        bodies += eqn.params.get("branches", ())
        if given & bound:
            bound.update(made)
            for body in bodies:
                yield from draws(body)
        elif (
            given & random
            or eqn.primitive.name.startswith("random_")
            or any(uses(body, "random_bits") for body in bodies)
        ):
            random.update(made)
            yield eqn
