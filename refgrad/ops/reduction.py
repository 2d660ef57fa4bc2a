"""Reductions along axes. An entry that `where` leaves out has gradient 0."""

import math

import jax
import jax.numpy as jnp

from refgrad.core import (
    COMPLEX,
    FLOATS,
    INEXACT,
    MASK,
    NONZERO,
    POSITIVE,
    REALS,
    TIES,
    Array,
    ArrayLike,
    Axis,
    BoolArray,
    Case,
    Domain,
    DTypeLike,
    IntArray,
    between,
    case,
    inexact,
    op,
    values,
)
from refgrad.ops.arguments.orders import is_euclidean, norm_axes
from refgrad.ops.arguments.spreads import check_spread
from refgrad.ops.domains.rows import ONE_FAR
from refgrad.ops.formulas.logsumexp import weighted_logsumexp
from refgrad.ops.formulas.roots import root

NEAR_ONE = between(0.9, 1.1)
SOME_OF_FOUR = values([True, False, True, True])
LAPACK_TYPES = ("float32", "float64", *COMPLEX)


def reductions(domain: Domain, label: str, *more: Case) -> list[Case]:
    """The ways to choose axes, followed by `more`. The first is timed under `label`."""
    return [
        case(domain("m n+1"), axis=-1).bench(label, m=4096, n=1023),
        case(domain("n+1 n+1"), axis=0, keepdims=True).bench("leading axis", n=2047),
        case(domain("b m n+1"), axis=(2, 0)),
        case(domain("m n+1")).bench("all axes", m=4096, n=1023),
        case(domain("0 n+1"), axis=1),
        *more,
    ]


@op(
    cases=reductions(
        REALS,
        "",
        case(REALS("m n"), axis=0, initial=REALS(""), where=MASK("n")),
        case(REALS("m 0"), axis=1),
        case(REALS("")),
        case(REALS("m 1"), axis=()),
    ),
    dtypes=INEXACT,
    promote=False,
)
def sum(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: BoolArray | None = None,
    promote_integers: bool = True,
) -> Array:
    """The sum along `axis`, plus `initial`."""
    return jnp.sum(a, axis, dtype, out, keepdims, initial, where, promote_integers)


@op(
    cases=reductions(REALS, "", case(REALS("m 4"), axis=1, where=SOME_OF_FOUR), case(REALS(""))),
    dtypes=INEXACT,
)
def mean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: BoolArray | None = None,
) -> Array:
    """The mean along `axis`. The mean of no entries is NaN, with gradient 0."""
    return jnp.mean(a, axis, dtype, out, keepdims, where=where)


SPREADS = reductions(
    REALS,
    "core",
    case(between(20, 24)("m 4"), axis=1, ddof=1, where=SOME_OF_FOUR),
    case(REALS("m n"), axis=1, mean=REALS("m 1"), correction=0.5),
    case(REALS("67 67"), axis=1),
    case(values([[2.0, 2.0, 2.0], [1.0, 0.0, 0.0]], smooth=False), axis=1),
    case(ONE_FAR("64 64"), axis=1),
)


@op(cases=SPREADS, dtypes=INEXACT, promote=False)
def var(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: BoolArray | None = None,
    mean: ArrayLike | None = None,
    correction: int | float | None = None,
) -> Array:
    """`sum(abs(a - mean)**2) / (n - ddof)` along `axis`, accurate at a large mean.

    Where `n - ddof` is not positive it is NaN, with gradient 0.
    """
    check_spread(a, dtype, out, ddof, correction)
    return jnp.var(  # type: ignore[call-arg]
        a, axis, dtype, out, ddof, keepdims, where=where, mean=mean, correction=correction
    )


def extremes(label: str) -> list[Case]:
    return reductions(
        REALS,
        label,
        case(REALS("m n"), axis=1, initial=REALS(""), where=MASK("m n")),
        case(TIES("m n+2"), axis=1),
        case(TIES("m n"), axis=0, initial=TIES("")),
        case(REALS("m 0"), axis=1, initial=REALS("")),
        case(REALS("")),
    )


@op(cases=extremes("core"), promote=False)
def max(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: BoolArray | None = None,
) -> Array:
    """The largest entry along `axis`. Tied maxima, `initial` among them, share evenly."""
    return jnp.max(a, axis, out, keepdims, initial, where)


@op(cases=extremes(""), promote=False)
def min(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: BoolArray | None = None,
) -> Array:
    """The smallest entry along `axis`. Tied minima, `initial` among them, share evenly."""
    return jnp.min(a, axis, out, keepdims, initial, where)


@op(
    cases=[
        case(NEAR_ONE("m n"), axis=-1).bench("core", m=1024, n=1024),
        case(NEAR_ONE("n n"), axis=0, keepdims=True).bench("leading axis", n=1024),
        case(REALS("m n"), axis=1).bench("underflowing", m=1024, n=1024),
        case(NONZERO("2 m 2"), axis=(2, 0), initial=NONZERO(""), where=MASK("m 1")),
        case(values([[2.0, 0.0, 3.0], [0.0, 0.5, 0.0], [1.5, -2.0, 3.0]]), axis=1),
        case(values([[2.0, 0.0], [-3.0, 0.5]]), initial=NONZERO("")),
        case(REALS("m 0"), axis=1),
        case(REALS("")),
    ],
    dtypes=INEXACT,
    promote=False,
)
def prod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: BoolArray | None = None,
    promote_integers: bool = True,
) -> Array:
    """The product along `axis`, times `initial`.

    The value and the gradient are right at zeros, and where a partial product leaves the range.
    """
    return jnp.prod(a, axis, dtype, out, keepdims, initial, where, promote_integers)


@op(cases=SPREADS, dtypes=INEXACT, twin=jnp.std, promote=False)
def std(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: BoolArray | None = None,
    mean: ArrayLike | None = None,
    correction: int | float | None = None,
) -> Array:
    """The square root of `var`, right even where the variance overflows or underflows.

    The gradient at constant entries is 0.
    """
    return root(
        var(a, axis, dtype, out, ddof, keepdims, where=where, mean=mean, correction=correction)
    )


@op(
    cases=[
        *reductions(between(-1, 1), "core", case(REALS("m 4"), axis=1, where=SOME_OF_FOUR)),
        case(REALS("m n"), axis=1, b=POSITIVE("n")).only(*FLOATS),
        case(between(0, 0.5)("3"), b=values([[3.0, 0.0, -1.0], [0.5, -4.0, 1.0]]), axis=1,
             return_sign=True),
        case(REALS("")),
    ],
    dtypes=INEXACT,
    twin=jax.nn.logsumexp,
)  # fmt: skip
def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: BoolArray | None = None,
) -> Array | tuple[Array, Array]:
    """`log(sum(b * exp(a)))` along `axis`, or with `return_sign` `(log(abs(sum)), sign(sum))`.

    A row in which every entry is `-inf` or left out gives `-inf`, with gradient 0. The gradient by
    `b` is right where `b` is 0. An entry that is `+inf` takes the whole gradient. Several share it
    evenly, or with `b` get NaN.
    """
    if b is None:
        return jax.nn.logsumexp(a, axis, None, keepdims, return_sign, where)
    return weighted_logsumexp(inexact(a), axis, inexact(b), keepdims, return_sign, where)


@op(
    cases=[
        case(REALS("m n"), axis=-1).bench(m=4096, n=1024),
        case(REALS("b m n"), keepdims=True).bench("all axes", b=4, m=1024, n=1024),
        case(NONZERO("m n"), 1, axis=0).bench("order 1", m=4096, n=1024),
        case(NONZERO("m n"), 3, axis=1).bench("order 3", m=1024, n=1024),
        case(NONZERO("n"), -1.5),
        case(NONZERO("m n"), math.inf, axis=1).bench("order inf", m=4096, n=1024),
        case(NONZERO("b m n"), 1, axis=(2, 0)),
        case(NONZERO("m n"), -math.inf),
        case(REALS("m b n"), 2, axis=(2, 0)).only(*LAPACK_TYPES),
        case(REALS("n+2 n"), "nuc", keepdims=True).only(*LAPACK_TYPES),
        case(values([[0.0, 0.0], [3.0, 0.0]], smooth=False), axis=1),
        case(REALS("m 0"), axis=1),
        case(NONZERO("m n"), 0.5, axis=1),
        case(NONZERO("m n"), -0.5, axis=0),
    ],
    dtypes=INEXACT,
    twin=jnp.linalg.norm,
)
def norm(
    x: ArrayLike, ord: int | str | float | None = None, axis: Axis = None, keepdims: bool = False
) -> Array:
    """The vector or matrix norm of order `ord`, right even where powers of `x` leave the range.

    A zero vector, a zero entry and a zero singular value have gradient 0. Tied maxima or minima
    share evenly, and so do infinite entries in an order above 1.
    """
    x = inexact(x)
    axes = norm_axes(x.ndim, ord, axis)
    if is_euclidean(ord, axes):
        return root(jnp.sum(jnp.real(x * jnp.conj(x)), axes, keepdims=keepdims))
    return jnp.linalg.norm(x, ord, axes, keepdims)


@op(
    cases=[
        case(REALS("m 2*n"), axis=-1).bench(m=128, n=512),
        case(REALS("2*n+1 m"), axis=0, keepdims=True),
        case(REALS("b m n"), axis=(2, 0)),
        case(REALS("m n")),
        case(TIES("m 2*n"), axis=1),
        case(REALS("m 1"), axis=1),
    ],
    widen=False,
)
def median(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """The middle entry along `axis`, or the mean of the middle two. Tied entries share evenly."""
    return jnp.median(a, axis, out, overwrite_input, keepdims)  # type: ignore[arg-type]


@op(
    cases=[
        case(REALS("m n"), axis=-1, weights=POSITIVE("n")).bench(m=4096, n=1024),
        case(REALS("n n"), axis=0, weights=POSITIVE("n"), returned=True),
        case(REALS("b m n"), axis=(2, 0), weights=POSITIVE("n b"), keepdims=True),
        case(REALS("m n"), axis=0, weights=POSITIVE("m n"), returned=True),
        case(REALS("m n"), weights=POSITIVE("m n")),
        case(REALS("m n"), axis=1, returned=True),
        case(REALS("0 n"), axis=1, weights=POSITIVE("n")),
    ],
    dtypes=INEXACT,
)
def average(
    a: ArrayLike,
    axis: Axis = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    keepdims: bool = False,
) -> Array | tuple[Array, Array]:
    """`sum(a * weights) / sum(weights)` along `axis`, and with `returned` also that divisor.

    The gradient by the weights is accurate at a large mean.
    """
    return jnp.average(a, axis, weights, returned, keepdims)


@op(
    cases=[
        case(REALS("n n")).bench(n=2048),
        case(REALS("m n"), 1),
        case(REALS("m b n"), -1, 2, 0),
        case(REALS("b m n"), values(1), axis1=-2, axis2=-1),
        case(REALS("0 n")),
    ],
    dtypes=INEXACT,
)
def trace(
    a: ArrayLike,
    offset: IntArray = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DTypeLike | None = None,
    out: None = None,
) -> Array:
    """The sum of the entries whose index on `axis2` is that on `axis1` plus `offset`."""
    if jnp.result_type(offset) in (jnp.int8, jnp.uint8, jnp.int16, jnp.uint16):
        offset = jnp.int32(offset)  # JAX would count the rows in the offset's dtype
    return jnp.trace(a, offset, axis1, axis2, dtype, out)
