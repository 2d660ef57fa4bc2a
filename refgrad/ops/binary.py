"""Elementwise functions of two or three arrays, which broadcast against each other."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from refgrad.core import (
    FLOATS,
    INEXACT,
    MASK,
    NONZERO,
    POSITIVE,
    REALS,
    TIES,
    Array,
    ArrayLike,
    BoolArray,
    Case,
    Domain,
    Static,
    between,
    broadcasts,
    case,
    inexact,
    integers,
    op,
    values,
)
from refgrad.ops.formulas import sigmoids

TIED = case(TIES("m n"), TIES("n"))
MIXED = case(REALS("m n").astype("real"), NONZERO("n")).only("complex64", "complex128")


def _pairs(left: Domain, right: Domain, *more: Case) -> list[Case]:
    """A few of the ways to broadcast, for ops that leave all of it to the engine."""
    return [
        case(left("m n"), right("m n")).bench(m=4096, n=1024),
        case(left("b 1 n"), right("m 1")),
        case(left(""), right("0 n")),
        *more,
    ]


def _whole_exponent(arguments: dict[str, Any]) -> dict[str, Static]:
    """An exponent that is a known integer stays one, so that the power is a few products."""
    exponent = arguments["x2"]
    return {"x2": Static(int(exponent))} if isinstance(exponent, int | np.integer) else {}


@op(broadcasts(REALS, REALS, MIXED), dtypes=INEXACT, widen=False)
def add(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x + y`."""
    return jnp.add(x, y)


@op(broadcasts(REALS, REALS), dtypes=INEXACT, widen=False)
def subtract(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x - y`."""
    return jnp.subtract(x, y)


@op(broadcasts(REALS, REALS, MIXED), dtypes=INEXACT)
def multiply(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x * y`."""
    return jnp.multiply(x, y)


@op(broadcasts(REALS, NONZERO), dtypes=INEXACT)
def divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 / x2`.

    The denominator is never squared, so both partials are right wherever they are in range.
    """
    return jnp.divide(x1, x2)


@op(
    _pairs(
        POSITIVE,
        between(-2.5, 2.5),
        case(REALS("m n"), 2).bench("square", m=4096, n=1024),
        case(NONZERO("m n"), -3),
        case(POSITIVE("m n"), 1.7).bench("scalar", m=4096, n=1024),
        case(NONZERO("m n"), integers(-3, 4)("n")),
        case(values([0.0, 0.0, 0.0]), values([0, 1, 2])).only(*FLOATS),
    ),
    dtypes=INEXACT,
    prepare=_whole_exponent,
    promote=False,  # a half type cannot hold the parity of a large integer exponent
)
def power(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2`.

    At a base of 0, the partial by the base is that of the polynomial if the exponent is 0, 1, 2
    and so on, and the partial by the exponent is 0. At a negative real base the latter is NaN.
    """
    return jnp.power(x1, x2)


@op(broadcasts(REALS, REALS, TIED), widen=False)
def maximum(x: ArrayLike, y: ArrayLike, /) -> Array:
    """The larger of `x` and `y`. A tie splits the gradient evenly."""
    return jnp.maximum(x, y)


@op(_pairs(REALS, REALS, TIED), widen=False)
def minimum(x: ArrayLike, y: ArrayLike, /) -> Array:
    """The smaller of `x` and `y`. A tie splits the gradient evenly."""
    return jnp.minimum(x, y)


@op(
    [
        case(REALS("m n"), between(-1, -0.2)("n"), between(0.2, 1)("m 1")),
        case(REALS("m n"), -0.5, 0.5).bench(m=4096, n=1024),
        case(REALS("n"), min=REALS("m n")),
        case(REALS(""), max=REALS("0 n")),
        case(REALS("m n"), REALS("m n"), REALS("m n")),
        case(TIES("m n"), TIES("m n"), TIES("m n")),
    ]
)
def clip(
    arr: ArrayLike | None = None, /, min: ArrayLike | None = None, max: ArrayLike | None = None
) -> Array:
    """`minimum(maximum(arr, min), max)`. A bound of `None` is left out.

    The operands that are tied for the result share its gradient evenly, so `arr` has slope 1/2
    on a bound.
    """
    return jnp.clip(arr, min, max)


@op(
    [
        case(MASK("m n"), REALS("m n"), REALS("m n")).bench(m=4096, n=1024),
        case(MASK("n"), REALS("m 1"), REALS("")),
        case(MASK("b m n"), REALS("n"), 0.0),
        case(MASK(""), REALS("n n"), REALS("n")),
        case(MASK("0 n"), REALS("n"), REALS("1")),
    ],
    dtypes=INEXACT,
    widen=False,
)
def where(
    condition: BoolArray,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    /,
    *,
    size: int | None = None,
    fill_value: Any = None,
) -> Array:
    """`x` where `condition` holds, and `y` elsewhere.

    The entry that is not chosen gets gradient 0. The form with one argument, which finds
    indices and has no gradient, is not supported.
    """
    if x is None or y is None or size is not None or fill_value is not None:
        raise ValueError("only the form where(condition, x, y) is supported")
    return jnp.where(condition, x, y)


@op(_pairs(between(-8, 8), NONZERO))
def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 - x2 * floor(x1 / x2)`, which has the sign of `x2`.

    At a jump, the partials are those of the piece that the result lies on.
    """
    return jnp.remainder(x1, x2)


@op(_pairs(NONZERO, NONZERO, case(values([0.0, 1.0]), values([1.0, 0.0])).only(*FLOATS)))
def arctan2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The angle of the point with ordinate `x1` and abscissa `x2`.

    Both partials are 0 at the origin, and at infinity.
    """
    return jnp.arctan2(x1, x2)


@op(_pairs(NONZERO, REALS, TIED))
def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`sqrt(x1**2 + x2**2)`, without overflow or underflow. Both partials are 0 at the origin."""
    return jnp.hypot(x1, x2)


EQUAL = case(values([0.0, -3.0, 50.0]), values([0.0, -3.0, 50.0]))


@op(_pairs(REALS, REALS, EQUAL), dtypes=INEXACT, twin=jnp.logaddexp)
def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`log(exp(x1) + exp(x2))`.

    Equal operands share the gradient evenly, however large. An operand of `-inf` is masked, and
    gets gradient 0 even if the other is `-inf` too.
    """
    return sigmoids.logaddexp(*_inexact_pair(x1, x2))


@op(_pairs(REALS, REALS, EQUAL), dtypes=INEXACT, twin=jnp.logaddexp2)
def logaddexp2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`log2(2**x1 + 2**x2)`, with the conventions of `logaddexp`."""
    return sigmoids.logaddexp(*_inexact_pair(x1, x2), math.log(2))


@op(_pairs(NONZERO, NONZERO, case(TIES("m n"), NONZERO("n"))), widen=False)
def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The size of `x1` with the sign of `x2`. The slope is 0 at `x1 = 0`, and always by `x2`."""
    return jnp.copysign(x1, x2)


def _inexact_pair(x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    """Both in their common float type: `where` promotes them and keeps a weak type weak."""
    return inexact(jnp.where(True, x, y)), inexact(jnp.where(False, x, y))
