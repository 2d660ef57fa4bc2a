"""Proves a pullback linear in its cotangents, from the operations that they go through."""

from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn

from refgrad.core.dtypes import is_inexact
from refgrad.core.walker import CALLS, live

LINEAR = {
    "add", "add_any", "broadcast_in_dim", "complex", "concatenate", "conj", "convert_element_type",
    "copy", "cumsum", "dynamic_slice", "dynamic_update_slice", "fft", "gather", "imag", "neg",
    "optimization_barrier", "pad", "real", "reduce_precision", "reduce_sum", "reduce_window_sum",
    "reshape", "rev", "scatter", "scatter-add", "select_n", "slice", "split", "squeeze", "stack",
    "sub", "tile", "transpose", "unstack",
}  # fmt: skip
LINEAR_IN_ONE = {"conv_general_dilated", "dot_general", "mul"}
LINEAR_IN = {"div": 0, "select_and_scatter_add": 0, "triangular_solve": 1}


class _Bent(Exception):
    pass


def is_straight(pullback: Jaxpr, cotangents: int) -> bool:
    """Whether an opened jaxpr is affine in its last inputs, whatever their values."""
    count = len(pullback.invars)
    try:
        _reached(pullback, [i >= count - cotangents for i in range(count)])
    except _Bent:
        return False
    return True


def _reached(jaxpr: Jaxpr, inputs: Sequence[bool]) -> list[bool]:
    """Which results depend on the marked inputs."""
    marked = {id(var) for var, flag in zip(jaxpr.invars, inputs) if flag}
    for eqn in live(jaxpr):
        if any(given := [id(var) in marked for var in eqn.invars]):
            marked.update(id(var) for var, flag in zip(eqn.outvars, _through(eqn, given)) if flag)
    return [id(var) in marked for var in jaxpr.outvars]


def _through(eqn: JaxprEqn, given: list[bool]) -> list[bool]:
    name, params = eqn.primitive.name, eqn.params
    if name in CALLS:
        return _reached(params["jaxpr"], given)
    if name == "cond":
        return list(map(any, zip(*(_reached(branch, given[1:]) for branch in params["branches"]))))
    if name == "scan":
        constants, carry, rows = map(list, params["ft_in"].update(given).unpack())
        while True:
            reached = _reached(params["jaxpr"], [*constants, *carry, *rows])
            if (grown := [a or b for a, b in zip(carry, reached)]) == carry:
                return [*carry, *reached[len(carry) :]]
            carry = grown
    linear = name in LINEAR or (
        sum(given) == 1 and (name in LINEAR_IN_ONE or given.index(True) == LINEAR_IN.get(name))
    )
    if not (linear and all(is_inexact(var.aval) for var in eqn.outvars)):
        raise _Bent
    return [True] * len(eqn.outvars)
