"""Evaluates a small jaxpr with NumPy, which is done long before a compiler would be.

It also keeps the oracles of most rules independent of the compiler that runs the rule.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from refgrad.certifier import jaxprs

MOST_WORK = 2**19  # elements produced in all, beyond which compiling pays


def _complex(x: Any, y: Any) -> Any:
    return np.stack(np.broadcast_arrays(x, y), -1).view(np.result_type(x, 1j))[..., 0]


# Primitives whose parameters do not change what they compute.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": np.abs, "add": np.add, "add_any": np.add, "and": np.bitwise_and, "ceil": np.ceil,
    "conj": np.conj, "copy": np.asarray, "cos": np.cos, "cosh": np.cosh, "eq": np.equal,
    "exp": np.exp, "exp2": np.exp2, "expm1": np.expm1, "floor": np.floor, "ge": np.greater_equal,
    "gt": np.greater, "imag": np.imag, "is_finite": np.isfinite, "le": np.less_equal,
    "log": np.log, "lt": np.less, "max": np.maximum, "min": np.minimum, "mul": np.multiply,
    "ne": np.not_equal, "neg": np.negative, "not": np.invert, "or": np.bitwise_or,
    "real": np.real, "sin": np.sin, "sinh": np.sinh, "sqrt": np.sqrt, "square": np.square,
    "stop_gradient": np.asarray, "sub": np.subtract, "tan": np.tan, "tanh": np.tanh,
    "xor": np.bitwise_xor,
    "complex": _complex,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *xs: np.choose(which, xs),
}  # fmt: skip

# Those that NumPy computes otherwise for integers, or at complex edges.
ON_FLOATS: dict[str, Callable[..., Any]] = {
    "acos": np.arccos, "acosh": np.arccosh, "asin": np.arcsin, "asinh": np.arcsinh,
    "atan": np.arctan, "atan2": np.arctan2, "atanh": np.arctanh, "cbrt": np.cbrt,
    "div": np.divide, "log1p": np.log1p, "pow": np.power, "rem": np.fmod, "sign": np.sign,
    "erf": np.vectorize(math.erf, "d"), "erfc": np.vectorize(math.erfc, "d"),
}  # fmt: skip


def _broadcast(x: Any, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _dot(a: Any, b: Any, dimension_numbers: tuple, **_: Any) -> Any:
    (a_inner, b_inner), (a_batch, b_batch) = dimension_numbers
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_inner, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_inner, *b_batch)]

    def grouped(x: Any, *groups: Sequence[int]) -> Any:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(sizes)

    product = grouped(a, a_batch, a_free, a_inner) @ grouped(b, b_batch, b_inner, b_free)
    return product.reshape([a.shape[i] for i in (*a_batch, *a_free)] + [b.shape[i] for i in b_free])


def _pad(x: Any, fill: Any, padding_config: tuple) -> Any:
    spans = [max(0, n + (n - 1) * gap) for n, (_, _, gap) in zip(x.shape, padding_config)]
    edges = [(max(low, 0), n, max(high, 0)) for n, (low, high, _) in zip(spans, padding_config)]
    padded = np.full([sum(parts) for parts in edges], fill)
    padded[tuple(slice(a, a + n, c[2] + 1) for (a, n, _), c in zip(edges, padding_config))] = x
    kept = (slice(max(-a, 0), n + min(b, 0)) for n, (a, b, _) in zip(padded.shape, padding_config))
    return padded[tuple(kept)]


def _slice(x: Any, start_indices: tuple, limit_indices: tuple, strides: tuple | None) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _iota(dtype: Any, shape: tuple, dimension: int, **_: Any) -> Any:
    return _broadcast(np.arange(shape[dimension], dtype=dtype), shape, (dimension,))


def _reshape(x: Any, new_sizes: tuple, dimensions: tuple | None, **_: Any) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _shifted(x: Any, bits: Any, kind: str) -> Any:
    dtype = f"{kind}{x.itemsize}"
    return (x.astype(dtype) >> bits.astype(dtype)).astype(x.dtype)


def _reduction(ufunc: Any) -> Callable[..., Any]:
    return lambda x, axes, **_: ufunc.reduce(x, tuple(axes), x.dtype)


STRUCTURED: dict[str, Callable[..., Any]] = {
    "argmax": lambda x, axes, index_dtype: x.argmax(*axes).astype(index_dtype),
    "argmin": lambda x, axes, index_dtype: x.argmin(*axes).astype(index_dtype),
    "bitcast_convert_type": lambda x, new_dtype: x.view(new_dtype),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "convert_element_type": lambda x, new_dtype, **_: x.astype(new_dtype),
    "dot_general": _dot,
    "integer_pow": lambda x, y: x**y,
    "iota": _iota,
    "pad": _pad,
    "reduce_and": _reduction(np.bitwise_and),
    "reduce_max": _reduction(np.maximum),
    "reduce_min": _reduction(np.minimum),
    "reduce_or": _reduction(np.bitwise_or),
    "reduce_sum": _reduction(np.add),
    "reshape": _reshape,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "shift_right_arithmetic": lambda x, n: _shifted(x, n, "i"),
    "shift_right_logical": lambda x, n: _shifted(x, n, "u"),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


def interpreted(jaxpr: ClosedJaxpr) -> Callable[..., list] | None:
    """`jaxpr` as a function of NumPy arrays, if it is small and every primitive is known here."""
    steps = [eqn for eqn in jaxprs.equations(jaxpr) if eqn.primitive.name not in jaxprs.CALLS]
    if not all(map(_function, steps)):
        return None
    work = sum(aval.size for eqn in steps for aval in _avals(eqn.outvars))
    return _Plan(jaxpr) if work <= MOST_WORK else None


class _Plan:
    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        body = jaxprs.body_of(jaxpr)
        constants = [np.asarray(c) for c in getattr(jaxpr, "consts", ())]
        self.known = dict(zip(map(id, body.constvars), constants))
        self.body = body  # which keeps its variables, and so their ids, alive
        self.results = list(map(self._slot, body.outvars))
        self.steps = [(_function(eqn), list(map(self._slot, eqn.invars)), eqn) for eqn in body.eqns]

    def __call__(self, *args: Any) -> list:
        values = self.known | dict(zip(map(id, self.body.invars), map(np.asarray, args)))
        for function, slots, eqn in self.steps:
            assert function
            outputs = function(*[values[slot] for slot in slots])
            if eqn.primitive.multiple_results:
                values.update(zip(map(id, eqn.outvars), outputs))
            else:
                values[id(eqn.outvars[0])] = outputs
        return [values[slot] for slot in self.results]

    def _slot(self, var: Any) -> int:
        if isinstance(var, Literal):
            self.known[id(var)] = jaxprs.value_of(var)
        return id(var)


def _function(eqn: JaxprEqn) -> Callable[..., Any] | None:
    name = eqn.primitive.name
    if name in jaxprs.CALLS:
        return _Plan(jaxprs.callee(eqn))
    given, made = ([aval.dtype for aval in _avals(each)] for each in (eqn.invars, eqn.outvars))
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "biufc" for dtype in given + made):
        return None
    kinds = {dtype.kind for dtype in given}
    if name in ("reduce_max", "reduce_min") and not all(a.size for a in _avals(eqn.invars)):
        return None
    if (
        name == "convert_element_type"
        and kinds & {*"fc"}
        and not np.can_cast(given[0], made[0], "same_kind")
    ):
        return None
    if name == "bitcast_convert_type" and given[0].itemsize != made[0].itemsize:
        return None
    if name in ELEMENTWISE:
        return ELEMENTWISE[name]
    if name in ON_FLOATS and (
        {*given} == {np.dtype(np.float64)} or (kinds == {"c"} and name == "div")
    ):
        return ON_FLOATS[name]
    if name in STRUCTURED and (name != "dot_general" or {*given} == {*made}):
        return partial(STRUCTURED[name], **eqn.params)
    return None


def _avals(variables: Sequence[Any]) -> list[Any]:
    return [var.aval for var in variables]
