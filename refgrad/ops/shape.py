"""Ops that move, copy or drop entries without arithmetic, and the sums that undo broadcasting."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from refgrad.core import (
    FLOATS,
    INEXACT,
    REALS,
    TIES,
    Array,
    ArrayLike,
    Axis,
    DTypeLike,
    IntArray,
    Static,
    case,
    dims,
    integers,
    op,
    sum_to,
)
from refgrad.ops.arguments.indices import wide

Widths = int | Sequence[int] | Sequence[Sequence[int]]

movement = functools.partial(op, dtypes=INEXACT, promote=False, widen=False)


def _is_traced(counts: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(counts))


def _check_whole(name: str, counts: Any) -> None:
    """Refuses what JAX would truncate: a fraction, or a traced float, which may be one."""
    for n in jax.tree.leaves(counts):
        if jnp.issubdtype(jnp.result_type(n), jnp.inexact) and (_is_traced(n) or np.any(n % 1)):
            raise TypeError(f"{name} must be made of integers, not {n}")


def _static_unless_traced(name: str) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Keeps known counts out of the trace, where they fix a shape or allow plain slices."""

    def prepare(arguments: dict[str, Any]) -> dict[str, Any]:
        if _is_traced(arguments[name]):
            return {}
        counts = np.asarray(arguments[name])
        return {name: Static(tuple(counts.ravel().tolist()) if counts.ndim else counts.item())}

    return prepare


@movement(
    cases=[
        case(REALS("m 2*n"), (-1, 2)).bench(m=4096, n=512),
        case(REALS("b m 2*n"), (2, -1), order="F"),
        case(REALS("m n"), -1),
        case(REALS(""), (1, 1)),
        case(REALS("0 n"), (2, 0)),
    ]
)
def reshape(
    a: ArrayLike, shape: int | Sequence[int], order: str = "C", *, copy: bool | None = None
) -> Array:
    """The entries of `a` in a new shape, read and written in C or Fortran order."""
    return jnp.reshape(a, shape, order, copy=copy)


@movement(
    cases=[
        case(REALS("m 2*n"), REALS("n 2 m")).bench(m=4096, n=512),
        case(REALS("b m n"), REALS("k n m"), lhs_begin=1, rhs_begin=-2),
        case(REALS("m*n k"), REALS("m n b"), lhs_end=1, rhs_end=2),
        case(REALS(""), REALS("1 1")),
        case(REALS("0 n"), REALS("m 0")),
    ]
)
def reshape_like(
    data: ArrayLike,
    shape_like: ArrayLike,
    lhs_begin: int = 0,
    lhs_end: int | None = None,
    rhs_begin: int = 0,
    rhs_end: int | None = None,
) -> Array:
    """`data` in the shape of `shape_like`, as in TVM Relay.

    The axes `lhs_begin:lhs_end` of `data` are replaced by the axes `rhs_begin:rhs_end` of
    `shape_like`, whose gradient is zero.
    """
    shape = list(jnp.shape(data))
    shape[lhs_begin:lhs_end] = jnp.shape(shape_like)[rhs_begin:rhs_end]
    return jnp.reshape(data, shape)


@movement(
    cases=[
        case(REALS("b m n")).bench(b=64, m=64, n=1024),
        case(REALS("b m")),
        case(REALS("b")),
        case(REALS("0 m n")),
        case(REALS("b 0 1")),
    ]
)
def batch_flatten(data: ArrayLike) -> Array:
    """`data` as a matrix with one row for each entry of its first axis, as in TVM Relay."""
    shape = jnp.shape(data)
    if not shape:
        raise ValueError("a scalar has no batch axis")
    return jnp.reshape(data, (shape[0], math.prod(shape[1:])))


@movement(
    cases=[
        case(REALS("m 1 n"), 1).bench(m=4096, n=1024),
        case(REALS("1 m 1")),
        case(REALS("1 n 1"), (0, -1)),
        case(REALS("1")),
        case(REALS("0 1"), -1),
    ]
)
def squeeze(a: ArrayLike, axis: Axis = None) -> Array:
    """`a` without the given axes of size 1, or without all of them."""
    return jnp.squeeze(a, axis)


@movement(
    cases=[
        case(REALS("m n"), 1).bench(m=4096, n=1024),
        case(REALS("n n"), -1),
        case(REALS("m n"), (-1, 0)),
        case(REALS(""), 0),
        case(REALS("0 n"), 0),
    ]
)
def expand_dims(a: ArrayLike, axis: int | Sequence[int]) -> Array:
    """`a` with new axes of size 1, at these positions of the result."""
    return jnp.expand_dims(a, axis)


@movement(
    cases=[
        case(REALS("b m n"), (1, 2, 0)).bench(b=16, m=256, n=512),
        case(REALS("n n n"), (-1, 0, -2)),
        case(REALS("m n")).bench("matrix", m=2048, n=1024),
        case(REALS("")),
        case(REALS("0 1 n")),
    ]
)
def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """`a` with its axes in the given order, or reversed."""
    return jnp.transpose(a, axes)


@movement(
    cases=[
        case(REALS("m 1"), dims("b m n")).bench(b=8, m=512, n=1024),
        case(REALS("n"), dims("n n")),
        case(REALS("m n"), dims("m n")),
        case(REALS(""), 5),
        case(REALS("1 3"), (0, 3)),
    ]
)
def broadcast_to(array: ArrayLike, shape: int | Sequence[int]) -> Array:
    """`array` repeated along new leading axes and along its axes of size 1."""
    return jnp.broadcast_to(array, shape)


@op(
    cases=[
        case(REALS("b m n"), dims("m 1")).bench(b=8, m=512, n=1024),
        case(REALS("n n"), dims("n")),
        case(REALS("m n"), dims("m n")),
        case(REALS("m n"), ()),
        case(REALS("0 3"), (1, 3)),
    ],
    dtypes=INEXACT,
)
def collapse_sum_to(data: ArrayLike, shape: Sequence[int]) -> Array:
    """`data` summed down to a shape that broadcasts to its own, as in TVM Relay."""
    data, shape = jnp.asarray(data), tuple(shape)
    if jnp.broadcast_shapes(data.shape, shape) != data.shape:
        raise ValueError(f"shape {shape} does not broadcast to {data.shape}")
    return sum_to(data, shape).astype(data.dtype)


@op(
    cases=[
        case(REALS("m n"), REALS("n")).bench(m=4096, n=1024),
        case(REALS("n n"), REALS("n 1")),
        case(REALS("b m n"), REALS("m 1")),
        case(REALS("m n"), REALS("m n")),
        case(REALS("m n"), REALS("")),
        case(REALS("0 n"), REALS("1 n")),
    ],
    dtypes=INEXACT,
    promote=False,
)
def collapse_sum_like(data: ArrayLike, collapse_type: ArrayLike) -> Array:
    """`data` summed down to the shape of `collapse_type`, as in TVM Relay.

    The gradient of `collapse_type` is zero.
    """
    return collapse_sum_to(data, jnp.shape(collapse_type))


@movement(
    cases=[
        case([REALS("m n"), REALS("k n"), REALS("1 n")]).bench(m=2048, k=2048, n=1024),
        case((REALS("n n"), REALS("n n")), axis=-1).bench("last axis", n=1024),
        case([REALS("m n"), REALS(""), REALS("k")], axis=None),
        case([REALS("m 0"), REALS("m n")], axis=1),
        case([REALS("n")]),
        case(REALS("b m n"), axis=1),
    ]
)
def concatenate(
    arrays: Array | Sequence[ArrayLike], axis: int | None = 0, dtype: DTypeLike | None = None
) -> Array:
    """The arrays joined along an axis that they have, or flattened and joined if it is `None`."""
    return jnp.concatenate(arrays, axis, dtype)


@movement(
    cases=[
        case([REALS("m n"), REALS("m n"), REALS("m n")]).bench(m=1024, n=1024),
        case((REALS("2 2"), REALS("2 2")), axis=-1),
        case([REALS(""), REALS("")]),
        case([REALS("0 n")], axis=1),
        case(REALS("b m n"), axis=-2),
    ]
)
def stack(
    arrays: Array | Sequence[ArrayLike],
    axis: int = 0,
    out: None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Arrays of one shape joined along a new axis."""
    return jnp.stack(arrays, axis, out, dtype)


@movement(
    cases=[
        case(REALS("m 3*n"), 3, axis=-1).bench(m=4096, n=256),
        case(REALS("m+3 n"), (1, 3)),
        case(REALS("n n+2"), (0, -1, 100), axis=1),
        case(REALS("n"), 1),
        case(REALS("2 0"), 2),
    ]
)
def split(ary: ArrayLike, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """`ary` cut along an axis, into so many equal parts or before the given positions."""
    _check_whole("indices_or_sections", indices_or_sections)
    return jnp.split(ary, indices_or_sections, axis)


TRIANGLES = [
    case(REALS("m n")).bench(m=2048, n=2048),
    case(REALS("n n"), 1),
    case(REALS("b n m"), k=-1),
    case(REALS("m n"), k=20),
    case(REALS("0 n")),
]


@movement(cases=TRIANGLES)
def triu(m: ArrayLike, k: int = 0) -> Array:
    """`m` with zeros below its `k`-th diagonal, over the last two axes."""
    return jnp.triu(m, k)


@movement(cases=TRIANGLES)
def tril(m: ArrayLike, k: int = 0) -> Array:
    """`m` with zeros above its `k`-th diagonal, over the last two axes."""
    return jnp.tril(m, k)


@movement(
    cases=[
        case(REALS("m n")).bench(m=4096, n=1024),
        case(REALS("b m n"), "F"),
        case(REALS("n n"), order="F"),
        case(REALS("")),
        case(REALS("0 n")),
    ]
)
def ravel(a: ArrayLike, order: str = "C") -> Array:
    """The entries of `a` as a vector, in C or Fortran order."""
    return jnp.ravel(a, order)


@movement(
    cases=[
        case(REALS("b m n"), 0, 1).bench(b=64, m=64, n=1024),
        case(REALS("n n n"), -1, 0),
        case(REALS("m n"), 1, -1),
        case(REALS("m 1"), 1, 0),
        case(REALS("0 n"), 0, 1),
    ]
)
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Array:
    """`a` with two axes exchanged."""
    return jnp.swapaxes(a, axis1, axis2)


@movement(
    cases=[
        case(REALS("b m n"), 0, -1).bench(b=16, m=256, n=512),
        case(REALS("n n n"), 2, 0),
        case(REALS("b m n k"), (0, -1), (2, 1)),
        case(REALS("m n"), 1, 1),
        case(REALS("0 1 n"), 0, 1),
    ]
)
def moveaxis(a: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    """`a` with some axes moved to new positions, and the others in their old order."""
    return jnp.moveaxis(a, source, destination)


@movement(
    cases=[
        case(REALS("m n"), (2, 3)).bench(m=1024, n=512),
        case(REALS("n n"), 2),
        case(REALS("n"), (3, 1, 2)),
        case(REALS("m n"), (20, 1)),
        case(REALS(""), 3),
        case(REALS("m n"), (0, 2)),
    ]
)
def tile(A: ArrayLike, reps: int | Sequence[int]) -> Array:
    """`A` laid side by side, `reps[i]` times along axis `i`."""
    return jnp.tile(A, reps)


@movement(
    cases=[
        case(REALS("m n"), 3, axis=0).bench(m=1024, n=1024),
        case(REALS("n n"), 2, axis=-1).bench("last axis", n=1024),
        case(REALS("m n"), 20),
        case(REALS("m 3"), (2, 0, 3), axis=1),
        case(REALS("3 n"), (1, 2, 1), axis=0, total_repeat_length=6),
        case(REALS("m n"), integers(0, 3)("n"), axis=1, total_repeat_length=5),
        case(REALS("n"), 2, total_repeat_length=3),
        case(REALS(""), 2),
        case(REALS("m n"), 0, axis=1),
    ],
    prepare=_static_unless_traced("repeats"),
)
def repeat(
    a: ArrayLike,
    repeats: IntArray | Sequence[int],
    axis: int | None = None,
    *,
    total_repeat_length: int | None = None,
) -> Array:
    """Each entry of `a` repeated in place, along an axis or after flattening.

    `total_repeat_length` cuts the result short, or extends it with the last entry. Only with it
    can `repeats` be traced.
    """
    if total_repeat_length is None and _is_traced(repeats):
        raise TypeError("total_repeat_length must be given when repeats is traced")
    counts = np.asarray(repeats) if total_repeat_length is None else wide(jnp.asarray(repeats))
    return jnp.repeat(a, counts, axis, total_repeat_length=total_repeat_length)


@movement(
    cases=[
        case(REALS("m n"), -1).bench(m=4096, n=1024),
        case(REALS("n n")),
        case(REALS("b m n"), axis=(0, 2)),
        case(REALS("")),
        case(REALS("0 n"), 0),
    ]
)
def flip(m: ArrayLike, axis: Axis = None) -> Array:
    """`m` reversed along the given axes, or along all."""
    return jnp.flip(m, axis)


@movement(
    cases=[
        case(REALS("m n"), 1, axis=1).bench(m=4096, n=1024),
        case(REALS("m n"), -2),
        case(REALS("n n"), (1, 11), axis=(0, -1)),
        case(REALS("m n"), (1, 2), axis=(0, 0)),
        case(REALS("m n"), integers(-9, 9)(""), axis=0),
        case(REALS(""), 1),
        case(REALS("0 n"), 1, axis=0),
    ],
    prepare=_static_unless_traced("shift"),
)
def roll(a: ArrayLike, shift: IntArray | Sequence[int], axis: Axis = None) -> Array:
    """`a` shifted cyclically along the given axes, or as if it were flat."""
    _check_whole("shift", shift)
    return jnp.roll(a, wide(shift), axis)


@movement(
    cases=[
        case(REALS("m n"), ((1, 2), (0, 3)), constant_values=REALS("")).bench(m=2048, n=1024),
        case(REALS("m n"), (1, 2), constant_values=REALS("2 2")),
        case(REALS("0 n"), 1),
        case(REALS("m n"), (2, 1), "edge"),
        case(REALS("m n"), ((1, 2), (11, 0)), "wrap"),
        case(REALS("m n"), (2, 3), "reflect").bench("reflect", m=2048, n=1024),
        case(REALS("n 1"), (7, 10), "reflect", reflect_type="odd"),
        case(REALS("n"), (10, 2), "symmetric"),
        case(REALS("m n"), (3, 1), "linear_ramp", end_values=(1, -2)),
        case(REALS("m n"), (1, 2), "mean", stat_length=(2, 3)),
        case(TIES("m n"), 2, "maximum"),
        case(REALS("n"), (1, 2), "median", stat_length=(3, 4)).only(*FLOATS),
    ]
)
def pad(
    array: ArrayLike,
    pad_width: Widths,
    mode: str = "constant",
    *,
    constant_values: ArrayLike | Sequence[Any] | None = None,
    stat_length: Widths | None = None,
    end_values: float | Sequence[Any] | None = None,
    reflect_type: str | None = None,
) -> Array:
    """`array` with a margin on both sides of each axis, filled as `mode` says.

    The modes are NumPy's: "constant", "empty", "edge", "wrap", "reflect", "symmetric",
    "linear_ramp", "mean", "median", "maximum" and "minimum". `constant_values` has a gradient too.
    Tied maxima or minima share evenly, and a tied median goes by position, as in `sort`.
    """
    if not isinstance(mode, str):
        raise NotImplementedError("mode must be a name: a padding function has no gradient rule")
    if reflect_type not in (None, "even", "odd"):
        raise ValueError(f"reflect_type must be 'even' or 'odd', not {reflect_type!r}")
    options = {
        "constant_values": constant_values,
        "stat_length": jax.tree.map(operator.index, stat_length),  # JAX negates even a uint8
        "end_values": end_values,
        "reflect_type": reflect_type,
    }
    return jnp.pad(array, pad_width, mode, **{k: v for k, v in options.items() if v is not None})


@movement(
    cases=[
        case(REALS("n")).bench(n=2048),
        case(REALS("n"), -2),
        case(REALS("n n")),
        case(REALS("m n"), k=1),
        case(REALS("n m"), k=-1),
        case(REALS("0"), 1),
    ]
)
def diag(v: ArrayLike, k: int = 0) -> Array:
    """The matrix whose `k`-th diagonal is the vector `v`, or that diagonal of the matrix `v`."""
    return jnp.diag(v, k)


@movement(
    cases=[
        case(REALS("m n")).bench(m=2048, n=2048),
        case(REALS("n n"), -1),
        case(REALS("m b n"), 1, axis1=-1, axis2=0),
        case(REALS("n n n"), axis1=1, axis2=2),
        case(REALS("m n"), 20),
        case(REALS("0 n")),
    ]
)
def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The entries at `i` on `axis1` and `i + offset` on `axis2`, along a new last axis."""
    return jnp.diagonal(a, offset, axis1, axis2)
