"""Forward mode from a reverse-mode rule."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from refgrad.core.dtypes import as_array, is_inexact
from refgrad.core.partition import partition


def with_jvp[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`function` with the same gradient rule, also usable under `jax.jvp` and `jax.jacfwd`.

    The tangent is the transpose of the backward rule, so that must be linear in the cotangent by
    its structure. JAX raises an error if it is not.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        traced, rebuild = partition((args, kwargs), lambda x: isinstance(x, jax.core.Tracer))

        def call(traced: list[Any]) -> R:
            args, kwargs = rebuild(traced)
            return function(*args, **kwargs)

        differentiable = jax.custom_jvp(call)
        differentiable.defjvp(lambda xs, ts: _push_forward(call, *xs, *ts), symbolic_zeros=True)
        return differentiable(traced)

    return wrapped


def _push_forward(call: Callable[[list], Any], arrays: list, tangents: list) -> tuple[Any, Any]:
    """An argument that does not move is held fixed, since its slope may be NaN."""
    arrays = jax.tree.map(as_array, arrays)
    moved = {
        i: as_array(t)
        for i, t in enumerate(tangents)
        if is_inexact(arrays[i]) and not isinstance(t, SymbolicZero)
    }

    def float_results(moving: dict[int, Any]) -> tuple[list, Any]:
        result = call([moving.get(i, x) for i, x in enumerate(arrays)])
        return partition(result, is_inexact)[0], result

    outputs, pull_back, result = jax.vjp(float_results, {i: arrays[i] for i in moved}, has_aux=True)
    (pushed,) = jax.linear_transpose(pull_back, outputs)((moved,))
    supply = iter(pushed)
    return result, jax.tree.map(
        lambda y: next(supply) if is_inexact(y) else np.zeros(y.shape, jax.dtypes.float0), result
    )
