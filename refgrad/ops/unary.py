"""Elementwise functions of one array.

Where a slope is infinite, as that of `sqrt` at 0, a zero cotangent still gives zero.
"""

import jax.numpy as jnp
from jax import lax

from refgrad.core import (
    COMPLEX,
    HALF,
    INEXACT,
    NONZERO,
    POSITIVE,
    REALS,
    TIES,
    Array,
    ArrayLike,
    Domain,
    DTypeLike,
    between,
    case,
    inexact,
    op,
    pointwise,
)

UNIT = between(-0.9, 0.9)
WIDE = case(between(-9, 9)("n k"))
KINK = case(TIES("m n"))
BETWEEN_STEPS = Domain(
    "between_steps", lambda rng, s: rng.integers(-6, 6, s) / 2 + rng.uniform(0.1, 0.4, s)
)


@op(cases=pointwise(REALS), dtypes=INEXACT, widen=False)
def negative(x: ArrayLike, /) -> Array:
    """`-x`."""
    return jnp.negative(x)


@op(cases=pointwise(NONZERO, KINK), dtypes=INEXACT, widen=False)
def abs(x: ArrayLike, /) -> Array:
    """`|x|`. The slope at 0 is 0."""
    return jnp.abs(x)


@op(cases=pointwise(NONZERO), dtypes=INEXACT, widen=False, twin=jnp.sign)
def sign(x: ArrayLike, /) -> Array:
    """`x / |x|`, and 0 at 0. The slope is 0 for real `x` and at 0."""
    if not jnp.iscomplexobj(x):
        return jnp.sign(x)
    return jnp.divide(x, jnp.abs(jnp.where(x == 0, 1, x)))


@op(cases=pointwise(REALS), dtypes=INEXACT)
def square(x: ArrayLike, /) -> Array:
    """`x * x`."""
    return jnp.square(x)


@op(cases=pointwise(POSITIVE), dtypes=INEXACT)
def sqrt(x: ArrayLike, /) -> Array:
    """The square root. The slope at 0 is `inf`."""
    return jnp.sqrt(x)


@op(cases=pointwise(POSITIVE), dtypes=INEXACT)
def rsqrt(x: ArrayLike, *, accuracy: lax.Tolerance | lax.AccuracyMode | None = None) -> Array:
    """`1 / sqrt(x)`. The slope at 0 is `-inf`."""
    return lax.rsqrt(x, accuracy=accuracy)


@op(cases=pointwise(NONZERO))
def cbrt(x: ArrayLike, /) -> Array:
    """The real cube root. The slope at 0 is `inf`."""
    return jnp.cbrt(x)


@op(cases=pointwise(NONZERO), dtypes=INEXACT)
def reciprocal(x: ArrayLike, /) -> Array:
    """`1 / x`. The slope at 0 is `-inf`."""
    return jnp.reciprocal(x)


@op(cases=pointwise(REALS), dtypes=INEXACT)
def exp(x: ArrayLike, /) -> Array:
    """`e**x`."""
    return jnp.exp(x)


@op(cases=pointwise(REALS), dtypes=INEXACT)
def exp2(x: ArrayLike, /) -> Array:
    """`2**x`."""
    return jnp.exp2(x)


@op(cases=pointwise(REALS, WIDE), dtypes=INEXACT)
def expm1(x: ArrayLike, /) -> Array:
    """`e**x - 1`, accurate near 0."""
    return jnp.expm1(x)


@op(cases=pointwise(POSITIVE), dtypes=INEXACT)
def log(x: ArrayLike, /) -> Array:
    """The natural logarithm. The slope at 0 is `inf`."""
    return jnp.log(x)


@op(cases=pointwise(POSITIVE), dtypes=INEXACT)
def log2(x: ArrayLike, /) -> Array:
    """The logarithm to base 2. The slope at 0 is `inf`."""
    return jnp.log2(x)


@op(cases=pointwise(POSITIVE), dtypes=INEXACT)
def log10(x: ArrayLike, /) -> Array:
    """The logarithm to base 10. The slope at 0 is `inf`."""
    return jnp.log10(x)


@op(cases=pointwise(between(-0.8, 3)), dtypes=INEXACT)
def log1p(x: ArrayLike, /) -> Array:
    """`log(1 + x)`, accurate near 0. The slope at -1 is `inf`."""
    return jnp.log1p(x)


@op(cases=pointwise(REALS), dtypes=INEXACT)
def sin(x: ArrayLike, /) -> Array:
    """The sine of an angle in radians."""
    return jnp.sin(x)


@op(cases=pointwise(REALS), dtypes=INEXACT)
def cos(x: ArrayLike, /) -> Array:
    """The cosine of an angle in radians."""
    return jnp.cos(x)


@op(cases=pointwise(between(-1.3, 1.3), case(between(1.9, 4.4)("n"))), dtypes=INEXACT)
def tan(x: ArrayLike, /) -> Array:
    """The tangent of an angle in radians."""
    return jnp.tan(x)


@op(cases=pointwise(UNIT), dtypes=INEXACT)
def arcsin(x: ArrayLike, /) -> Array:
    """The inverse of `sin`. The slope at -1 and 1 is `inf`."""
    return jnp.arcsin(x)


@op(cases=pointwise(UNIT), dtypes=INEXACT)
def arccos(x: ArrayLike, /) -> Array:
    """The inverse of `cos`. The slope at -1 and 1 is `-inf`."""
    return jnp.arccos(x)


@op(cases=pointwise(NONZERO), dtypes=INEXACT)
def arctan(x: ArrayLike, /) -> Array:
    """The inverse of `tan`."""
    return jnp.arctan(x)


@op(cases=pointwise(REALS), dtypes=INEXACT)
def sinh(x: ArrayLike, /) -> Array:
    """`(e**x - e**-x) / 2`."""
    return jnp.sinh(x)


@op(cases=pointwise(REALS), dtypes=INEXACT)
def cosh(x: ArrayLike, /) -> Array:
    """`(e**x + e**-x) / 2`."""
    return jnp.cosh(x)


@op(cases=pointwise(between(-1.3, 1.3), case(between(2, 4.4)("n"))), dtypes=INEXACT)
def tanh(x: ArrayLike, /) -> Array:
    """`sinh(x) / cosh(x)`. The slope keeps its digits where the value has rounded to 1."""
    return jnp.tanh(x)


@op(cases=pointwise(NONZERO), dtypes=INEXACT)
def arcsinh(x: ArrayLike, /) -> Array:
    """The inverse of `sinh`."""
    return jnp.arcsinh(x)


@op(cases=pointwise(between(1.2, 5), case(NONZERO("m n")).only(*COMPLEX)), dtypes=INEXACT)
def arccosh(x: ArrayLike, /) -> Array:
    """The inverse of `cosh` whose real part is not negative. The slope at 1 is `inf`."""
    return jnp.arccosh(x)


@op(cases=pointwise(UNIT), dtypes=INEXACT)
def arctanh(x: ArrayLike, /) -> Array:
    """The inverse of `tanh`. The slope at -1 and 1 is `inf`."""
    return jnp.arctanh(x)


@op(cases=pointwise(between(-2.5, 2.5), case(UNIT("n k"))), dtypes=INEXACT, twin=jnp.sinc)
def sinc(x: ArrayLike, /) -> Array:
    """`sin(pi * x) / (pi * x)`, which is 1 at 0 and exactly 0 at every other integer."""
    x = inexact(x)
    n = jnp.round(x.real)  # whole half turns come off exactly, which `pi * x` would round
    scale = jnp.where(n == 0, 1, (1 - 2 * (n % 2)) * (x - n) / jnp.where(n == 0, 1, x))
    return jnp.where(jnp.isinf(n), 0, scale * jnp.sinc(x - n))


@op(cases=pointwise(BETWEEN_STEPS), widen=False)
def floor(x: ArrayLike, /) -> Array:
    """The largest integer not above `x`. The slope is 0, even at a step."""
    return jnp.floor(x)


@op(cases=pointwise(BETWEEN_STEPS), widen=False)
def ceil(x: ArrayLike, /) -> Array:
    """The smallest integer not below `x`. The slope is 0, even at a step."""
    return jnp.ceil(x)


@op(
    cases=pointwise(BETWEEN_STEPS, case(between(0.26, 0.34)("n"), decimals=1)),
    dtypes=INEXACT,
    widen=False,
)
def round(a: ArrayLike, decimals: int = 0, out: None = None) -> Array:
    """The nearest multiple of `10**-decimals`, ties to even. The slope is 0, even at a step."""
    return jnp.round(a, decimals, out)


@op(cases=pointwise(BETWEEN_STEPS), widen=False)
def trunc(x: ArrayLike) -> Array:
    """`x` rounded towards 0. The slope is 0, even at a step."""
    return jnp.trunc(x)


@op(cases=pointwise(REALS), dtypes=INEXACT, widen=False)
def real(val: ArrayLike, /) -> Array:
    """The real part."""
    return jnp.real(val)


@op(cases=pointwise(REALS), dtypes=INEXACT, widen=False)
def imag(val: ArrayLike, /) -> Array:
    """The imaginary part, which is 0 for a real array."""
    return jnp.imag(val)


@op(cases=pointwise(REALS), dtypes=INEXACT, widen=False)
def conj(x: ArrayLike, /) -> Array:
    """The complex conjugate."""
    return jnp.conj(x)


@op(cases=pointwise(NONZERO, case(NONZERO("n"), deg=True)), dtypes=INEXACT, widen=False)
def angle(z: ArrayLike, deg: bool = False) -> Array:
    """The argument of `z`, in radians or degrees. The slope is 0 for real `z` and at 0."""
    return jnp.angle(z, deg)


@op(
    cases=[
        case(REALS("m n"), "float32").bench(m=4096, n=1024).only(*HALF, "float32"),
        case(REALS("m n"), "float64").only("float64"),
        case(REALS("m n"), "complex128", copy=True).only("float64", "complex128"),
        case(REALS(""), "complex64", copy=True).only(*HALF, "float32", "complex64"),
        case(REALS("n"), "bfloat16").only("bfloat16", "float32"),
        case(REALS("0 n"), "float16").only(*HALF, "float32", "float64"),
    ],
    dtypes=INEXACT,
    widen=False,
)
def astype(
    x: ArrayLike, dtype: DTypeLike | None, /, *, copy: bool = False, device: None = None
) -> Array:
    """`x` in another dtype. The slope is 1, or 0 if that is an integer or boolean type.

    `device` is not supported: use `jax.device_put`.
    """
    if device is not None:
        raise NotImplementedError("device is not supported; use jax.device_put")
    return jnp.astype(x, dtype, copy=copy)


@op(cases=pointwise(REALS), dtypes=INEXACT, widen=False)
def copy(a: ArrayLike, order: str | None = None) -> Array:
    """A copy of `a`."""
    return jnp.copy(a, order)
