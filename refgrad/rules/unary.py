"""Gradients of the elementwise functions of one array."""

import math

import jax.numpy as jnp

from refgrad.core import Array, Shaped, rule
from refgrad.core.dtypes import is_complex, is_inexact
from refgrad.ops import unary as ops
from refgrad.rules.numerics import half_turns
from refgrad.rules.numerics.elementary import (
    sech_squared,
    sqrt_one_minus_square,
    sqrt_one_plus_square,
)
from refgrad.rules.numerics.poles import nan_where, over, times


@rule(ops.negative)
def negative(g: Array) -> Array:
    return -g


@rule(ops.abs)
def abs(g: Array, x: Array) -> Array:
    """The real sign is spelt out because `jnp.sign` is slow in bfloat16."""
    if is_complex(x):
        return g * jnp.conj(ops.sign(x))
    return nan_where(jnp.isnan(x), g) * jnp.where(x < 0, -1, jnp.where(x > 0, 1, 0))


@rule(ops.sign)
def sign(g: Array, x: Array) -> Array | None:
    """A complex sign turns with the angle of `x`."""
    return _angle_cotangent(-jnp.imag(g * ops.sign(x)), x) if is_complex(x) else None


@rule(ops.square)
def square(g: Array, x: Array) -> Array:
    return 2 * times(g, x)


@rule(ops.sqrt)
def sqrt(g: Array, result: Array) -> Array:
    return over(g, 2 * result)


@rule(ops.rsqrt)
def rsqrt(g: Array, x: Array, result: Array) -> Array:
    return over(times(g, -0.5 * result), x)


@rule(ops.cbrt)
def cbrt(g: Array, x: Array, result: Array) -> Array:
    """`x / result` is `result**2` with half the rounding error."""
    return over(g, 3 * jnp.abs(x / jnp.where((x == 0) | jnp.isinf(x), 1, result)))


@rule(ops.reciprocal)
def reciprocal(g: Array, result: Array) -> Array:
    """One factor at a time, since their product may leave the range when the gradient does not."""
    return -times(times(g, result), result)


@rule(ops.exp)
def exp(g: Array, result: Array) -> Array:
    return times(g, result)


@rule(ops.exp2)
def exp2(g: Array, result: Array) -> Array:
    return times(g, math.log(2) * result)


@rule(ops.expm1)
def expm1(g: Array, x: Array) -> Array:
    """Taken from `x`: `result + 1` loses every digit on the left."""
    return times(g, jnp.exp(x))


@rule(ops.log)
def log(g: Array, x: Array) -> Array:
    return over(g, x)


@rule(ops.log2)
def log2(g: Array, x: Array) -> Array:
    return over(g / math.log(2), x)


@rule(ops.log10)
def log10(g: Array, x: Array) -> Array:
    return over(g / math.log(10), x)


@rule(ops.log1p)
def log1p(g: Array, x: Array) -> Array:
    return over(g, 1 + x)


@rule(ops.sin)
def sin(g: Array, x: Array) -> Array:
    return g * jnp.cos(x)


@rule(ops.cos)
def cos(g: Array, x: Array) -> Array:
    return -g * jnp.sin(x)


def _tan_and_slope(x: Array) -> tuple[Array, Array]:
    """On the CPU a sine and a cosine together cost less than a tangent."""
    if is_complex(x):  # both overflow far from the real axis, where `1 + tan(x)**2` cancels
        return jnp.tan(x), sech_squared(1j * x)
    secant = 1 / jnp.cos(x)
    return jnp.sin(x) * secant, secant * secant


@rule(ops.tan, forward=_tan_and_slope)
def tan(g: Array, saved: Array) -> Array:
    return g * saved


@rule(ops.arcsin)
def arcsin(g: Array, x: Array) -> Array:
    return over(g, sqrt_one_minus_square(x))


@rule(ops.arccos)
def arccos(g: Array, x: Array) -> Array:
    return over(-g, sqrt_one_minus_square(x))


@rule(ops.arctan)
def arctan(g: Array, x: Array) -> Array:
    return g / ((1 - 1j * x) * (1 + 1j * x) if is_complex(x) else 1 + x * x)


@rule(ops.sinh)
def sinh(g: Array, x: Array) -> Array:
    return times(g, jnp.cosh(x))


@rule(ops.cosh)
def cosh(g: Array, x: Array) -> Array:
    return times(g, jnp.sinh(x))


@rule(ops.tanh)
def tanh(g: Array, x: Array) -> Array:
    """Taken from `x`: `1 - result**2` loses every digit in the tails."""
    return g * sech_squared(x)


@rule(ops.arcsinh)
def arcsinh(g: Array, x: Array) -> Array:
    return g / sqrt_one_plus_square(x)


@rule(ops.arccosh)
def arccosh(g: Array, x: Array) -> Array:
    return over(g, jnp.sqrt(x - 1) * jnp.sqrt(x + 1))


@rule(ops.arctanh)
def arctanh(g: Array, x: Array) -> Array:
    return over(g, (1 - x) * (1 + x))


def _sinc_kernel(x: Array) -> tuple[Array, None]:
    return half_turns.sinc(x), None


@rule(ops.sinc, forward=_sinc_kernel)
def sinc(g: Array, x: Array, result: Array) -> Array:
    return g * half_turns.sinc_slope(x, result)


@rule(ops.floor)
def floor(g: Array) -> None:
    return None


@rule(ops.ceil)
def ceil(g: Array) -> None:
    return None


@rule(ops.round)
def round(g: Array) -> None:
    return None


@rule(ops.trunc)
def trunc(g: Array) -> None:
    return None


@rule(ops.real)
def real(g: Array) -> Array:
    return g


@rule(ops.imag)
def imag(g: Array, val: Shaped) -> Array | None:
    return -1j * g if is_complex(val) else None


@rule(ops.conj)
def conj(g: Array) -> Array:
    return jnp.conj(g)


@rule(ops.angle)
def angle(g: Array, z: Array, deg: bool) -> Array | None:
    return _angle_cotangent(jnp.degrees(g) if deg else g, z) if is_complex(z) else None


@rule(ops.astype)
def astype(g: Array) -> Array | None:
    return g if is_inexact(g) else None


@rule(ops.copy)
def copy(g: Array) -> Array:
    return g


def _angle_cotangent(g: Array, z: Array) -> Array:
    return jnp.where(z == 0, 0, -1j * g / jnp.where(z == 0, 1, z))
