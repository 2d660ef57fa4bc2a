"""The longer slopes of activation functions.

Each takes the same exponential as its forward, so that XLA computes that once.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from refgrad.ops.activation import GELU_CUBIC, GELU_LINEAR, gelu_rate
from refgrad.ops.support.polynomials import horner
from refgrad.ops.support.sigmoids import decay_root, magnitude


class Minimum(NamedTuple):
    """An activation is least at `-size`, and has this second derivative there."""

    size: float
    curvature: float


SILU_MINIMUM = Minimum(1.2784645427610737, 0.2178117057198001)
TANH_GELU_MINIMUM = Minimum(0.7524614220710163, 0.4304000910248585)
EXACT_GELU_MINIMUM = Minimum(0.7517915246935645, 0.4314939923140469)
MISH_MINIMUM = Minimum(1.1924312145154952, 0.2669479140495345)

# ndtr(-x) * exp(x**2 / 2) is the ratio of these polynomials, lowest power first. They are a minimax
# fit for 0 <= x <= 14.5, past which float32 underflows, with a relative error of 6e-9.
TAIL_NUMERATOR = (0.5, 0.437595023, 0.182690172, 0.0404418214, 0.00408560259)
TAIL_DENOMINATOR = (1.0, 1.67307489, 1.20029705, 0.468025044, 0.101379191, 0.0102409645)


def sigmoid_slope(x: Array, factor: Array) -> Array:
    root, e = decay_root(x)
    return factor * root * root / (1 + e * (2 + e))


def silu_slope(x: Array, factor: ArrayLike = 1) -> Array:
    return _gated_slope(x, 0.5, magnitude(x), SILU_MINIMUM, factor)


def tanh_gelu_slope(x: Array) -> Array:
    size = magnitude(x)
    stretch = size * (2 * GELU_LINEAR + 6 * GELU_CUBIC * size * size)
    return _gated_slope(x, gelu_rate(x), stretch, TANH_GELU_MINIMUM)


def _gated_slope(
    x: Array, rate: ArrayLike, stretch: Array, minimum: Minimum, factor: ArrayLike = 1
) -> Array:
    """The slope of `gated(x, rate, factor)`. `stretch` is `|x|` times that of `2 * rate * x`."""
    root, e = decay_root(x, rate)
    right = x.real > 0
    numerator = jnp.where(right, 1 + e * (1 + stretch), (1 - stretch + e) * root)
    slope = numerator / (1 + e * (2 + e)) * factor * jnp.where(right, 1, root)
    return _through_minimum(slope, x, minimum, factor)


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
    return _through_minimum(slope, x, EXACT_GELU_MINIMUM)


def _normal_tail(x: Array) -> tuple[Array, Array | int]:
    """`ndtr(-x) * exp(x**2 / 2)` for `x >= 0`, as a fraction."""
    if x.dtype == jnp.float64:
        return jax.scipy.special.erfcx(x * math.sqrt(0.5)), 2
    return horner(TAIL_NUMERATOR, x), horner(TAIL_DENOMINATOR, x)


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
    return _through_minimum(ratio * jnp.where(right, 1, root), x, MISH_MINIMUM)


def _through_minimum(slope: Array, x: Array, minimum: Minimum, factor: ArrayLike = 1) -> Array:
    """`slope`, with its tangent line in its place where it cancels to nothing."""
    dtype = jnp.finfo(x.dtype).dtype
    rounded = float(np.asarray(minimum.size, dtype))
    offset = x + rounded
    line = minimum.curvature * offset + minimum.curvature * (minimum.size - rounded)
    return jnp.where(jnp.abs(offset) < 8 * jnp.finfo(dtype).eps, line * factor, slope)


def celu_alpha_slope(u: Array) -> Array:
    """`expm1(u) - u * exp(u)`, by the series of `exp(-u) - 1 + u` where that cancels."""
    small = jnp.abs(u) < 2
    v = jnp.where(small, -u, 0)
    terms = 24 if u.dtype == jnp.float64 else 14
    series = v * v * horner(tuple(1 / math.factorial(k + 2) for k in range(terms)), v)
    e = jnp.exp(u)
    return jnp.where(small, -e * series, jnp.where(e == 0, 0, 1 - u) * e - 1)
