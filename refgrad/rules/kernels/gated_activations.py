"""The activations that multiply by a gate: `silu`, `gelu`, `mish`, `glu` and `swiglu`.

A slope takes the same exponential as its forward, so that XLA computes that once. Each quotient is
used once, because XLA on the CPU writes out to memory any that is used twice.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from refgrad.ops.formulas.sigmoids import folded
from refgrad.rules.numerics.polynomials import horner

SATURATED = 1e4  # beyond this, exp(-|x|) is 0 in every dtype
GELU_LINEAR = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


class Valley(NamedTuple):
    """An activation's slope around its minimum, where the terms of the formula cancel.

    From `start` to 0 the slope is `x - minimum` times a polynomial in `x - centre`, lowest
    power first. That is a least-squares fit, with a relative error below 5e-8.
    """

    minimum: float
    start: float
    centre: float
    coefficients: tuple[float, ...]


# `scripts/activation_fits.py` makes the tables in this file.
SILU_VALLEY = Valley(-1.2784645427610737, -3.0, -1.5, (
    0.186399749, 0.136331068, 0.0270594631, -0.009463051, -0.00623532209, -0.000727577413,
    0.0004810232, 0.00021212776, 7.0209093e-06, -1.99717843e-05, -5.02882661e-06, 7.84683508e-07,
    3.81971692e-07,
))  # fmt: skip
TANH_GELU_VALLEY = Valley(-0.7524614220710163, -2.0, -1.25, (
    0.246197253, 0.331665334, 0.111312033, -0.0485102729, -0.0401510342, -0.00126240627,
    0.00637762198, 0.00151719932, -0.000621292223, -0.00028187707, 4.49267563e-05, 1.95646443e-05,
))  # fmt: skip
EXACT_GELU_VALLEY = Valley(-0.7517915246935645, -2.0, -1.25, (
    0.246205322, 0.333788705, 0.111468503, -0.050982718, -0.0402078464, 8.50532545e-05,
    0.00642916652, 0.00106597338, -0.000662675105, -0.00017502226, 6.36269593e-05,
))  # fmt: skip
MISH_VALLEY = Valley(-1.1924312145154952, -3.25, -2.03125, (
    0.130385062, 0.119754861, 0.0479327279, 0.00759400955, -0.00220941688, -0.00187090254,
    -0.000616200227, -8.0639841e-05, 2.3544923e-05, 1.61433302e-05, 8.94754106e-06, 3.23556552e-06,
    -1.3048891e-06, -6.40661525e-07, 1.56729136e-07,
))  # fmt: skip

# ndtr(-x) * exp(x**2 / 2) is the ratio of these polynomials, lowest power first. They are a fit for
# 0 <= x <= 14.5, past which float32 underflows, with a relative error below 1e-8.
TAIL_NUMERATOR = (0.5, 0.439858709, 0.184403772, 0.0410294705, 0.00417539786)
TAIL_DENOMINATOR = (1.0, 1.67760234, 1.20733578, 0.472556115, 0.102851636, 0.0104660606)


def magnitude(x: Array) -> Array:
    """`|x|`, capped so that its powers stay finite."""
    size = jnp.where(x.real > 0, x, -x)
    return jnp.where(size.real > SATURATED, SATURATED, size)


def decay_root(x: Array, rate: ArrayLike = 0.5) -> tuple[Array, Array]:
    """`exp(-rate * |x|)` and its square.

    Multiplying by the first twice keeps a product in which the square alone would underflow.
    """
    root = jnp.exp(folded(x) * rate)
    return root, -(-root * root)  # XLA would turn `root * root` into a second exponential


def times_sigmoid(factor: Array, x: Array) -> Array:
    """`factor * sigmoid(x)`, even where the sigmoid alone underflows."""
    root, e = decay_root(x)
    return jnp.where(x.real > 0, factor, factor * root * root) / (1 + e)


def gated(x: Array, rate: ArrayLike = 0.5, factor: ArrayLike = 1) -> Array:
    """`factor * x * sigmoid(2 * rate * x)`. With the defaults, this is silu."""
    root, e = decay_root(x, rate)
    return jnp.where(x.real > 0, x, -magnitude(x) * root * root) * (factor / (1 + e))


def sigmoid_slope(x: Array, factor: Array) -> Array:
    root, e = decay_root(x)
    return factor * root * root / (1 + e * (2 + e))


def silu_slope(x: Array, factor: ArrayLike = 1) -> Array:
    return _gated_slope(x, 0.5, magnitude(x), SILU_VALLEY, factor)


def tanh_gelu(x: Array) -> Array:
    return gated(x, _gelu_rate(x))


def tanh_gelu_slope(x: Array) -> Array:
    size = magnitude(x)
    stretch = size * (2 * GELU_LINEAR + 6 * GELU_CUBIC * size * size)
    return _gated_slope(x, _gelu_rate(x), stretch, TANH_GELU_VALLEY)


def _gelu_rate(x: Array) -> Array:
    """The tanh form of gelu is `x * sigmoid(2 * _gelu_rate(x) * x)`."""
    return GELU_LINEAR + GELU_CUBIC * (x * x)


def _gated_slope(
    x: Array, rate: ArrayLike, stretch: Array, valley: Valley, factor: ArrayLike = 1
) -> Array:
    """The slope of `gated(x, rate, factor)`. `stretch` is `|x|` times the logit's slope."""
    root, e = decay_root(x, rate)
    right = x.real > 0
    numerator = jnp.where(right, 1 + e * (1 + stretch), (1 - stretch + e) * root)
    slope = numerator / (1 + e * (2 + e)) * factor * jnp.where(right, 1, root)
    return _across_valley(slope, x, valley, factor)


def exact_gelu(x: Array) -> Array:
    """`x * ndtr(x)`, sharing its exponential with the slope."""
    size = magnitude(x)
    root = jnp.exp(x * x / -4)
    numerator, denominator = _normal_tail(size)
    return jnp.where(x > 0, x, 0) - size * numerator / denominator * root * root


def exact_gelu_slope(x: Array) -> Array:
    """`ndtr(x) + x * pdf(x)`, with the Gaussian factored out so that neither term underflows."""
    size = magnitude(x)
    root = jnp.exp(x * x / -4)
    numerator, denominator = _normal_tail(size)
    left = (numerator - size / math.sqrt(2 * math.pi) * denominator) / denominator * root * root
    slope = jnp.where(x > 0, 1, 0) + jnp.where(x > 0, -1, 1) * left
    return _across_valley(slope, x, EXACT_GELU_VALLEY)


def _normal_tail(x: Array) -> tuple[Array, Array | int]:
    """`ndtr(-x) * exp(x**2 / 2)` for `x >= 0`, as a fraction."""
    if x.dtype == jnp.float64:
        return jax.scipy.special.erfcx(x * math.sqrt(0.5)), 2
    return horner(TAIL_NUMERATOR, x), horner(TAIL_DENOMINATOR, x)


def mish(x: Array) -> Array:
    """`tanh(softplus(x))` is a rational function of `e = exp(-|x|)` on either side of 0."""
    size, right = magnitude(x), x.real > 0
    root, e = decay_root(x)
    numerator = jnp.where(right, x * (1 + 2 * e), -size * (2 + e) * root * root)
    return numerator / jnp.where(right, 1 + 2 * e * (1 + e), 2 + e * (2 + e))


def mish_slope(x: Array) -> Array:
    """A rational function of `x` and `e = exp(-|x|)` on either side of 0."""
    size, right = magnitude(x), x.real > 0
    root, e = decay_root(x)
    right_numerator = 1 + e * (4 + e * (4 * size + 6 + e * (4 * size + 4)))
    left_numerator = 4 * (1 - size) + e * (6 - 4 * size + e * (4 + e))
    right_denominator = horner((1, 4, 8, 8, 4), e)
    left_denominator = horner((4, 8, 8, 4, 1), e)
    numerator = jnp.where(right, right_numerator, left_numerator * root)
    ratio = numerator / jnp.where(right, right_denominator, left_denominator)
    return _across_valley(ratio * jnp.where(right, 1, root), x, MISH_VALLEY)


def _across_valley(slope: Array, x: Array, valley: Valley, factor: ArrayLike = 1) -> Array:
    """`slope`, with the fit in its place in float32."""
    if x.dtype != jnp.float32:
        return slope
    inside = (x > valley.start) & (x < 0)
    quotient = horner(valley.coefficients, jnp.where(inside, x - valley.centre, 0))
    rounded = float(np.float32(valley.minimum))
    fit = (x - rounded) * quotient + (rounded - valley.minimum) * quotient
    return jnp.where(inside, fit * factor, slope)
