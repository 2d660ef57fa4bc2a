"""Ops that read or write at given positions, or choose positions by value.

Updates that land on one entry are added in float32 if they are of a half type.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import ScatterDimensionNumbers

from refgrad.core import (
    INEXACT,
    REALS,
    TIES,
    Array,
    ArrayLike,
    Case,
    Domain,
    IntArray,
    Static,
    between,
    case,
    dim,
    dims,
    integers,
    op,
    values,
    widened,
)
from refgrad.ops.arguments.indices import Mode, slices, tuple_index, wide

selection = functools.partial(op, dtypes=INEXACT, promote=False, widen=False)

SEGMENTS = Domain(
    "segments",
    lambda rng, shape, count: rng.permutation(np.arange(*shape, dtype=np.int32) % count),
    ("k",),
)
KNOTS = Domain(
    "knots", lambda rng, shape: (np.arange(*shape) + rng.uniform(0.3, 0.7, shape)) / shape[0]
)


@selection(
    cases=[
        case(REALS("m n"), integers(0, "m")("k"), axis=0).bench("core", m=16384, n=256, k=8192),
        case(REALS("b n"), integers("-n", "n")("m k"), -1).bench(
            "last axis", b=256, n=2048, m=32, k=32
        ),
        case(REALS("n n"), integers("-n*n", "n*n")("k")),
        case(REALS("b m n"), integers("-3*m", "3*m")("k"), 1, fill_value=0.5),
        case(REALS("m n"), integers("-3*m", "3*m")("k"), 0, mode="clip"),
        case(REALS("m n"), integers("-3*m", "3*m")("k"), 0, mode="wrap"),
        case(REALS("4 n"), values([0, 2]), 0, unique_indices=True, indices_are_sorted=True),
        case(REALS("k+1 8"), integers(-2, 2)("k"), 0),
        case(REALS("m 1"), integers(0, "m")(""), 0),
        case(REALS("m n"), integers(0, "m")("0"), 0),
    ]
)
def take(
    a: ArrayLike,
    indices: IntArray,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: complex | None = None,
) -> Array:
    """The entries of `a` at `indices`, along an axis or after flattening.

    By default a negative index counts from the end, and one out of range gives `fill_value` (NaN)
    and no gradient. With "clip" or "wrap", the gradient goes to the entry that was read.
    """
    indices = wide(indices)
    return jnp.take(a, indices, axis, out, mode, unique_indices, indices_are_sorted, fill_value)


@selection(
    cases=[
        case(REALS("m m n"), integers(0, "m")("2 k")).bench(m=128, n=256, k=8192),
        case(REALS("n n"), integers("-n", "n")("2 b k")),
        case(REALS("b m n"), integers(0, "m")("1 b k"), batch_dims=1),
        case(REALS("b m n n"), integers(0, "n")("2 b m"), 2),
        case(REALS("m n"), integers("-3*m", "3*m")("1 k"), fill_value=0.5),
        case(REALS("m n"), integers("-3*m", "3*m")("1 k"), mode="clip"),
        case(REALS("n n"), integers(0, "n")("2")),
        case(REALS("m n"), integers(0, "m")("1 0")),
    ]
)
def gather_nd(
    data: ArrayLike,
    indices: IntArray,
    batch_dims: int = 0,
    *,
    mode: Mode = "fill",
    fill_value: complex | None = None,
) -> Array:
    """`data[*indices]`, as in TVM Relay: the first axis of `indices` holds each index tuple.

    The first `batch_dims` axes of `data` pair up with the next axes of `indices`. A negative index
    counts from the end, and `mode` treats one out of range as JAX's indexing does.
    """
    data = jnp.asarray(data)
    index = tuple_index(data.shape, jnp.asarray(indices), batch_dims)
    return data.at[index].get(mode=mode, fill_value=fill_value)  # type: ignore[arg-type]


@selection(
    cases=[
        case(REALS("m+1 n+1"), (1, 0), (dim("m+1"), -1), (2, 1)).bench(m=4095, n=1023),
        case(REALS("m+2 n"), (1,), (-1,)),
        case(REALS("m n+3"), (-1, 20), (-20, 0), (-1, -3)),
        case(REALS("b n n"), (0,), dims("n"), (3,), axes=(-2,)).bench("middle axis", b=4, n=1024),
        case(REALS("m+2 n+1"), (-2, 1), (1, -1), slice_mode="size"),
        case(REALS("m n"), (2,), (1,)),
        case(REALS(""), (), ()),
    ]
)
def strided_slice(
    data: ArrayLike,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    slice_mode: str = "end",
) -> Array:
    """`data[begin:end:strides]` along `axes`, or along the leading axes, as in TVM Relay.

    Bounds are clipped as Python clips them. With `slice_mode="size"`, `end` holds lengths, and -1
    means all the rest.
    """
    data = jnp.asarray(data)
    return data[slices(data.shape, begin, end, strides, axes, slice_mode)]


@selection(
    cases=[
        case(REALS("m n"), integers(0, "n")("m k")).bench(m=4096, n=1024, k=64),
        case(REALS("n n"), integers("-n", "n")("n n"), 0),
        case(REALS("b m n"), integers(0, "m")("1 k 1"), 1),
        case(REALS("b m n"), integers(0, "m")("b k 1"), 1).bench("rows", b=8, m=1024, n=256, k=512),
        case(REALS("1 n"), integers(0, "n")("m k"), axis=1),
        case(REALS("m n"), integers(0, "n")("m 1")).bench("labels", m=4096, n=1024),
        case(REALS("m n"), integers(0, "m*n")("k"), None),
        case(REALS("m n"), integers("-3*n", "3*n")("m k"), fill_value=0.5),
        case(REALS("m n"), integers("-3*n", "3*n")("m k"), mode="clip"),
        case(REALS("m n"), integers("-n", "n")("m k"), fill_value=0, wrap_negative_indices=False),
        case(REALS("m n"), integers(0, "n")("m 0")),
    ]
)
def take_along_axis(
    arr: ArrayLike,
    indices: IntArray,
    axis: int | None = -1,
    mode: Mode = None,
    fill_value: complex | None = None,
    *,
    wrap_negative_indices: bool = True,
) -> Array:
    """From each line of `arr` along `axis`, the entries at the same line of `indices`.

    The other axes broadcast. By default an index out of range gives `fill_value` (NaN) and no
    gradient. With "clip", the gradient goes to the entry that was read.
    """
    return jnp.take_along_axis(
        arr, wide(indices), axis, mode, fill_value, wrap_negative_indices=wrap_negative_indices
    )


@selection(
    cases=[
        case(REALS("m+k n+1"), integers(0, "m")("2"), dims("k n")).bench(m=3072, k=1024, n=1023),
        case(REALS("n+2"), [integers("-n", 0)("")], (2,)),
        case(REALS("m+1 n+2"), (100, -100), (1, 2)),
        case(REALS("n+2"), integers(0, "2*n")("1"), (2,), allow_negative_indices=False),
        case(REALS("m n"), (0, 1), (1, 0)),
        case(REALS(""), (), ()),
    ]
)
def dynamic_slice(
    operand: ArrayLike,
    start_indices: IntArray | Sequence[IntArray],
    slice_sizes: Sequence[int],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Array:
    """A block of `operand` whose start may be traced. The block is moved until it fits."""
    return lax.dynamic_slice(
        jnp.asarray(operand),
        wide(start_indices),
        slice_sizes,
        allow_negative_indices=allow_negative_indices,
    )


@selection(
    cases=[
        case(REALS("m+k n"), REALS("k n"), integers(0, "m")("2")).bench(m=3072, k=1024, n=1024),
        case(REALS("n+2"), REALS("2"), [integers("-n", 0)("")]),
        case(REALS("m+1 n+2"), REALS("m 1"), (100, -100)),
        case(REALS("n+2"), REALS("2"), integers(0, "2*n")("1"), allow_negative_indices=False),
        case(REALS("m n"), REALS("1 0"), (0, 1)),
        case(REALS(""), REALS(""), ()),
    ]
)
def dynamic_update_slice(
    operand: ArrayLike,
    update: ArrayLike,
    start_indices: IntArray | Sequence[IntArray],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Array:
    """`operand` with a block replaced by `update`. The block is moved until it fits."""
    return lax.dynamic_update_slice(
        jnp.asarray(operand),
        update,
        wide(start_indices),
        allow_negative_indices=allow_negative_indices,
    )


ROWS = ScatterDimensionNumbers((1,), (0,), (0,))
POINTS = ScatterDimensionNumbers((), (0, 1), (1, 0))
BLOCKS = ScatterDimensionNumbers((0, 2), (), (0, 1))
WITHIN_ROWS = ScatterDimensionNumbers((), (1,), (1,), (0,), (0,))
SCATTERS = [
    case(REALS("m n"), integers(0, "m")("k 1"), REALS("k n"), ROWS).bench(m=16384, n=256, k=8192),
    case(REALS("n n"), integers(0, "n")("b k 2"), REALS("b k"), POINTS),
    case(REALS("n+2 n+2"), integers(0, "n+1")("k 2"), REALS("2 k 2"), BLOCKS),
    case(REALS("m n"), integers(0, "n")("m k 1"), REALS("m k"), WITHIN_ROWS),
    case(REALS("m n+1"), integers("-m", "2*m")("k 1"), REALS("k n"), ROWS),
    case(REALS("m n"), integers("-m", "2*m")("k 1"), REALS("k n"), ROWS, mode="clip"),
    case(REALS("4 n"), values([[3], [1]]), REALS("2 n"), ROWS, unique_indices=True),
    case(REALS("m n"), integers(0, "m")("0 1"), REALS("0 n"), ROWS),
]


def _check_updates(operand: Array, updates: Array) -> None:
    if operand.dtype != updates.dtype:
        raise TypeError(f"updates of {updates.dtype} do not fit an array of {operand.dtype}")


@selection(cases=SCATTERS, twin=lax.scatter_add)
def scatter_add(
    operand: ArrayLike,
    scatter_indices: IntArray,
    updates: ArrayLike,
    dimension_numbers: ScatterDimensionNumbers,
    *,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    mode: Mode = None,
) -> Array:
    """`operand` plus windows of `updates` at `scatter_indices`, as `jax.lax.scatter_add`.

    By default a window that does not fit, or has a negative index, is dropped and has no gradient.
    """
    operand, updates = jnp.asarray(operand), jnp.asarray(updates)
    _check_updates(operand, updates)
    total = lax.scatter_add(
        operand if unique_indices else widened(operand),
        wide(scatter_indices),
        updates if unique_indices else widened(updates),
        dimension_numbers,
        indices_are_sorted=indices_are_sorted,
        unique_indices=unique_indices,
        mode=mode,
    )
    return total if total.dtype == operand.dtype else total.astype(operand.dtype)


@selection(cases=SCATTERS, twin=lax.scatter)
def scatter_set(
    operand: ArrayLike,
    scatter_indices: IntArray,
    updates: ArrayLike,
    dimension_numbers: ScatterDimensionNumbers,
    *,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    mode: Mode = None,
) -> Array:
    """`operand` with windows replaced by `updates`. The arguments are those of `scatter_add`.

    Where windows overlap, the last in the row-major order of `scatter_indices` wins on every
    backend, and it alone gets the gradient.
    """
    operand, indices, updates = map(jnp.asarray, (operand, wide(scatter_indices), updates))
    _check_updates(operand, updates)
    # Number the entries of the updates window by window, and read the highest that lands.
    window_axes = dimension_numbers.update_window_dims
    last_axes = range(updates.ndim - len(window_axes), updates.ndim)
    in_order = jnp.moveaxis(updates, window_axes, last_axes)
    numbers = jnp.arange(updates.size, dtype=jnp.int32).reshape(in_order.shape)
    numbers = jnp.moveaxis(numbers, last_axes, window_axes)
    never = jnp.full_like(operand, -1, jnp.int32)
    last = lax.scatter_max(never, indices, numbers, dimension_numbers, mode=mode)
    return jnp.where(last >= 0, in_order.ravel()[last], operand) if updates.size else operand


def _segments(*more: Case) -> list[Case]:
    return [
        case(REALS("m+k n"), SEGMENTS("m+k"), dim("k")).bench(m=7168, k=1024, n=256),
        case(REALS("m+k"), SEGMENTS("m+k"), dim("k"), bucket_size=3),
        case(REALS("5 b n"), values([-1, 1, 2, 0, 1]), 2),
        case(REALS("5 n"), values([-1, 1, 3, 0, 1]), 2, mode="clip"),
        case(REALS("3 n"), values([0, 1, 2]), 3, indices_are_sorted=True, unique_indices=True),
        case(REALS("m 0"), integers(0, 2)("m"), 2),
        *more,
    ]


def _count_segments(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments.get("num_segments") is not None:
        return {}
    if isinstance(arguments["segment_ids"], jax.core.Tracer):
        raise TypeError("num_segments must be given when segment_ids is traced")
    return {"num_segments": int(np.max(np.asarray(arguments["segment_ids"]))) + 1}


@op(
    cases=_segments(case(REALS("m n"), integers(0, 20)("m"), 20)),
    dtypes=INEXACT,
    prepare=_count_segments,
)
def segment_sum(
    data: ArrayLike,
    segment_ids: IntArray,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode = None,
) -> Array:
    """For each id, the sum of the rows of `data` that have it.

    By default a row whose id is negative or too large is dropped, and has no gradient.
    """
    return jax.ops.segment_sum(
        data, wide(segment_ids), num_segments, indices_are_sorted, unique_indices, bucket_size, mode
    )


@op(cases=_segments(case(TIES("m+k n"), SEGMENTS("m+k"), dim("k"))), prepare=_count_segments)
def segment_max(
    data: ArrayLike,
    segment_ids: IntArray,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode = None,
) -> Array:
    """For each id, the maximum of the rows of `data` that have it, or -inf if none has.

    Tied maxima share the gradient evenly. An entry masked with -inf gets none, and by default
    neither does a row whose id is negative or too large.
    """
    return jax.ops.segment_max(
        data, wide(segment_ids), num_segments, indices_are_sorted, unique_indices, bucket_size, mode
    )


@selection(
    cases=[
        case(REALS("m n")).bench("core", m=256, n=1024),
        case(REALS("b n n"), 1, descending=True).bench("middle axis", b=4, n=256),
        case(REALS("m n"), None),
        case(TIES("m n")),
        case(TIES("m n"), axis=0, descending=True),
        case(REALS("m 1"), stable=False),
        case(REALS("m 0")),
    ]
)
def sort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
) -> Array:
    """`a` in ascending order along an axis, with NaN last, or the reverse of that.

    Equal entries, -0 and 0 among them, keep their order when ascending, and each gets the
    cotangent of the place that it takes.
    """
    return jnp.sort(a, axis, kind=kind, order=order, stable=stable, descending=descending)


@op(
    cases=[
        case(REALS("m n+7"), 8).bench("core", m=4096, n=1017),
        case(REALS("b n+1 m"), 2, axis=1, mode="smallest"),
        case(REALS("3"), 3),
        case(TIES("m n+1"), 2),
        case(REALS("m n"), 1),
        case(REALS("m n"), 0),
        case(REALS("0 n"), 1),
    ],
    widen=False,
)
def top_k(
    operand: ArrayLike, k: int, *, axis: int = -1, mode: str = "largest", sorted: bool = True
) -> tuple[Array, Array]:
    """The `k` largest or smallest entries along an axis, best first, and their positions.

    Of equal entries the earlier is chosen, and it alone gets the gradient. The result is in order
    whether or not `sorted` asks for that.
    """
    if mode not in ("largest", "smallest"):
        raise ValueError(f"mode must be 'largest' or 'smallest', not {mode!r}")
    a = jnp.asarray(operand)
    reverse = jnp.negative if jnp.issubdtype(a.dtype, jnp.inexact) else jnp.invert
    best, positions = lax.top_k(a if mode == "largest" else reverse(a), k, axis=axis)
    return best if mode == "largest" else reverse(best), positions


def _interp_case(x: Domain, shape: str, count: str, *more: object, **options: object) -> Case:
    xp = KNOTS(count).astype("real")
    return case(x(shape).astype("real"), xp, REALS(count), *more, **options)


@op(
    cases=[
        _interp_case(between(-0.2, 1.2), "m n", "k+1", REALS(""), REALS("")).bench(
            m=512, n=512, k=255
        ),
        _interp_case(between(-0.5, 1.5), "n", "n"),
        _interp_case(between(0, 1), "n", "k+32").only("float32", "float64"),
        _interp_case(between(-3, 3), "m n", "k", period=between(1.1, 1.4)("").astype("real")),
        _interp_case(between(-1, 2), "n", "k+1", "extrapolate", "extrapolate"),
        _interp_case(between(0, 1), "", "1", right=REALS("")),
        _interp_case(between(0, 1), "0", "2"),
        case(values([0.0, 1, 2, 3, 4], smooth=False), values([0.0, 1, 2, 3, 4]), REALS("5")).only(
            "float32", "float64"
        ),
    ],
    dtypes=INEXACT,
    prepare=lambda arguments: {n: Static(x) for n, x in arguments.items() if isinstance(x, str)},
    promote=False,
)
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | str | None = None,
    right: ArrayLike | str | None = None,
    period: ArrayLike | None = None,
) -> Array:
    """The piecewise linear function through the points `(xp, fp)`, with `xp` ascending, at `x`.

    Beyond the ends it is `left` and `right`: by default the end values, or "extrapolate". With a
    `period` there are no ends, and `xp` may be in any order. On a knot, the slope is the one
    nearest to zero between those on its two sides.
    """
    if jnp.ndim(xp) != 1 or jnp.shape(xp) != jnp.shape(fp) or jnp.size(xp) == 0:
        raise ValueError("xp and fp must be vectors of one length, and not empty")
    if jnp.iscomplexobj(x) or jnp.iscomplexobj(xp):
        raise ValueError("x and xp must be real")
    if period is not None and jnp.ndim(period) != 0:
        raise ValueError("period must be a scalar")
    if any(isinstance(end, str) and end != "extrapolate" for end in (left, right)):
        raise ValueError("the only string that left and right can be is 'extrapolate'")
    return jnp.interp(x, xp, fp, left, right, period)
