"""Running sums, products and extremes, differences, and the linear recurrence."""

import jax.numpy as jnp
from jax import lax

from refgrad.core import (
    INEXACT,
    NONZERO,
    REALS,
    TIES,
    Array,
    ArrayLike,
    Case,
    Domain,
    DTypeLike,
    between,
    case,
    inexact,
    op,
    values,
)
from refgrad.ops.arguments.recurrences import recurrence_operands

DECAYS = between(-0.95, 0.95)


def scans(domain: Domain, label: str, *more: Case) -> list[Case]:
    """Each place of the axis, followed by `more`. The first is timed under `label`."""
    return [
        case(domain("m n"), axis=1).bench(label, m=1024, n=1024),
        case(domain("n n"), axis=0).bench("leading axis", n=1024),
        case(domain("b m n"), axis=1).bench("middle axis", b=16, m=1024, n=64),
        case(domain("m 0"), axis=1),
        case(domain("67 67"), axis=1),
        *more,
    ]


@op(
    cases=scans(
        REALS,
        "core",
        case(REALS("m n")).bench("flat", m=1024, n=1024),
        case(REALS("m 1"), axis=-1),
        case(REALS("")),
    ),
    dtypes=INEXACT,
)
def cumsum(
    a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
) -> Array:
    """The running sum along `axis`, or along the flattened array."""
    return jnp.cumsum(a, axis, dtype, out)


@op(
    cases=scans(
        between(0.9, 1.1),
        "core",
        case(REALS("m n"), axis=-1).bench("underflowing", m=1024, n=1024),
        case(values([[2.0, 0.0, 3.0, 0.0, 5.0], [1.5, -2.0, 0.5, 3.0, 0.0]]), axis=1),
        case(values([[0.5, 0.0], [-1.0, 0.25]])),
        case(NONZERO("")),
        case(values([[2.0, 0.0, 3.0], [1.5, -2.0, 0.5]]), axis=1),
    ),
    dtypes=INEXACT,
)
def cumprod(
    a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
) -> Array:
    """The running product along `axis`, or along the flattened array.

    The value and the gradient are right at zeros, and where the product leaves the range and
    comes back.
    """
    return jnp.cumprod(a, axis, dtype, out)


def extremes() -> list[Case]:
    return scans(
        REALS,
        "",
        case(REALS("m n"), axis=1, reverse=True),
        case(TIES("n+2")),
        case(TIES("m n+2"), axis=1, reverse=True),
    )


@op(cases=extremes())
def cummax(operand: Array, axis: int = 0, reverse: bool = False) -> Array:
    """The running maximum along `axis`. A tie goes to the entry that is scanned first."""
    return lax.cummax(operand, axis, reverse)


@op(cases=extremes())
def cummin(operand: Array, axis: int = 0, reverse: bool = False) -> Array:
    """The running minimum along `axis`. A tie goes to the entry that is scanned first."""
    return lax.cummin(operand, axis, reverse)


@op(
    cases=scans(
        REALS,
        "core",
        case(REALS("m n"), axis=1, reverse=True),
        case(values([-12.0, -11.0, 8.0, 7.0, 9.0])),
        case(values([[1.0, 9.0, 8.0, -12.0]]), axis=1, reverse=True),
        case(values([[-12.0, 8.0, 7.0], [0.5, -1.0, 1.0]]), axis=1),
    )
)
def cumlogsumexp(operand: Array, axis: int = 0, reverse: bool = False) -> Array:
    """`log(cumsum(exp(operand)))` along `axis`.

    An entry that is `-inf` has gradient 0. Those that are `+inf` share it evenly, from there on.
    """
    return lax.cumlogsumexp(operand, axis, reverse)


@op(
    cases=[
        case(REALS("m n"), prepend=REALS("m 2"), append=REALS("")).bench(m=4096, n=1024),
        case(REALS("m n+1")).bench("plain", m=4096, n=1023),
        case(REALS("n+2 n+2"), 2, 0),
        case(REALS("n"), 3, prepend=REALS(""), append=REALS("2")),
        case(REALS("m n"), 0, prepend=REALS("")),
        case(REALS("m 2"), 3),
    ],
    dtypes=INEXACT,
    promote=False,
)
def diff(
    a: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Array:
    """`a[t+1] - a[t]` along `axis`, taken `n` times, after joining on `prepend` and `append`."""
    return jnp.diff(a, n, axis, prepend, append)


@op(
    cases=[
        case(DECAYS("t n"), REALS("t n")).bench("core", t=1024, n=2048),
        case(DECAYS("n"), REALS("t b n")).bench("constant decay", t=512, b=8, n=256),
        case(DECAYS("n 1"), REALS("n n")),
        case(DECAYS("t n"), REALS("")),
        case(DECAYS("t"), REALS("t")).bench("one lane", t=100_000),
        case(values([3.0, 0.0, -2.0, 1.0]), REALS("4")),
        case(DECAYS("0 n"), REALS("0 n")),
    ],
    dtypes=INEXACT,
)
def linear_recurrence(a: Array, b: Array) -> Array:
    """`h[t] = a[t] * h[t-1] + b[t]` along axis 0, from zero. `a` and `b` broadcast together."""
    a, b = recurrence_operands(inexact(a), inexact(b))

    def step(h: Array, ab: tuple[Array, Array]) -> tuple[Array, Array]:
        h = ab[0] * h + ab[1]
        return h, h

    return lax.scan(step, jnp.zeros_like(b, shape=b.shape[1:]), (a, b))[1]
