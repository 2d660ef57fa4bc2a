"""Ops that build an array from a shape and a few values."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from refgrad.core import (
    INEXACT,
    REALS,
    Array,
    ArrayLike,
    DTypeLike,
    IntArray,
    accumulator,
    case,
    dim,
    dims,
    integers,
    op,
)
from refgrad.ops.arguments.indices import wide

Shape = int | Sequence[int]

CONSTANTS = [
    case(REALS("m n")).bench(m=4096, n=1024),
    case(REALS("n"), shape=(2, 3)),
    case(REALS("n"), jnp.float32),
    case(REALS("")),
    case(REALS("0 n")),
]


@op(cases=CONSTANTS, dtypes=INEXACT, widen=False)
def zeros_like(a: ArrayLike, dtype: DTypeLike | None = None, shape: Shape | None = None) -> Array:
    """Zeros with the shape and dtype of `a`, whose gradient is zero."""
    return jnp.zeros_like(a, dtype, shape)


@op(cases=CONSTANTS, dtypes=INEXACT, widen=False)
def ones_like(a: ArrayLike, dtype: DTypeLike | None = None, shape: Shape | None = None) -> Array:
    """Ones with the shape and dtype of `a`, whose gradient is zero."""
    return jnp.ones_like(a, dtype, shape)


@op(
    cases=[
        case(REALS("m n"), REALS("")).bench(m=4096, n=1024),
        case(REALS("n n"), REALS("n")),
        case(REALS("n"), REALS("3 1"), shape=(3, 2)),
        case(REALS(""), REALS("")),
        case(REALS("0 n"), REALS("")),
    ],
    dtypes=INEXACT,
    promote=False,
    widen=False,
)
def full_like(
    a: ArrayLike, fill_value: ArrayLike, dtype: DTypeLike | None = None, shape: Shape | None = None
) -> Array:
    """`fill_value` broadcast to the shape of `a` and cast to its dtype. `a` has gradient zero."""
    return jnp.full_like(a, fill_value, dtype, shape)


@op(
    cases=[
        case(dims("m n"), REALS("")).bench(m=4096, n=1024),
        case(dims("n n"), REALS("n")),
        case(5, REALS("1")),
        case((), REALS("")),
        case((0, 2), REALS("")),
    ],
    dtypes=INEXACT,
    widen=False,
)
def full(shape: Shape, fill_value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """`fill_value` broadcast to `shape`."""
    return jnp.full(shape, fill_value, dtype)


@op(
    cases=[
        case(REALS("n"), REALS("n"), 16).bench(n=131072),
        case(REALS(""), REALS("")),
        case(REALS("m 1"), REALS("n"), 4, endpoint=False, axis=-1),
        case(REALS("n"), REALS(""), 3, retstep=True, axis=1),
        case(REALS("n"), REALS("n"), 1),
        case(REALS(""), REALS("n"), 1, endpoint=False, retstep=True),
        case(REALS("n"), REALS("n"), 0),
    ],
    dtypes=INEXACT,
    twin=jnp.linspace,
)
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Any:
    """`num` evenly spaced points from `start` to `stop`, and their spacing too if `retstep`.

    A single point is `start`. Where there is no spacing, it is NaN and has gradient zero.
    """
    if dtype is None or accumulator(dtype) == jnp.dtype(dtype):
        return jnp.linspace(start, stop, num, endpoint, retstep, dtype, axis)
    # A half type cannot count the points.
    points = jnp.linspace(start, stop, num, endpoint, retstep, accumulator(dtype), axis)
    return jax.tree.map(lambda y: y.astype(dtype), points)


@op(
    cases=[
        case(integers(0, "k")("n"), dim("k"), on_value=REALS(""), off_value=REALS("")).bench(
            n=2048, k=1000
        ),
        case(integers(-2, 6)("m n"), 4, on_value=REALS(""), off_value=REALS(""), axis=1),
        case(integers(0, 3)("n"), 3, on_value=REALS("n 1"), off_value=REALS("3")),
        case(integers(0, 3)(""), 3, on_value=REALS("")),
        case(integers(-1, 4)("m n"), 3, axis=0).only("int32"),  # as in JAX: no float operand
        case(integers(0, 3)("0"), 3, off_value=REALS(""), axis=0),
    ],
    dtypes=INEXACT,
    widen=False,
)
def one_hot(
    x: IntArray,
    num_classes: int,
    *,
    dtype: DTypeLike | None = None,
    on_value: ArrayLike = 1.0,
    off_value: ArrayLike = 0.0,
    axis: int = -1,
) -> Array:
    """`on_value` at position `x` of a new axis, and `off_value` elsewhere.

    An index that is negative or too large has no position. Both values are differentiable, as in
    TVM Relay, and give the result their dtype unless `dtype` is set.
    """
    hot = jax.nn.one_hot(wide(x), num_classes, dtype=bool, axis=axis)
    result = jnp.where(hot, on_value, off_value)
    return result.astype(result.dtype if dtype is None else dtype)
