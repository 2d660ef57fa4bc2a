"""The longer slopes of activation functions."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from refgrad.ops.support import sigmoids

# (1 - ndtr(x)) * exp(x**2 / 2) is (1 - v) times this polynomial in v = x / (3 + x), lowest power
# first. A least-squares fit for 0 <= x <= 14.5, with relative error 2e-9.
NORMAL_TAIL = (
    0.5, -0.696826841, 0.356348724, 0.068965034, -0.0858312211, -0.0451108939, 0.0358078194,
    -0.0335875261, 0.0836894433, -0.0686519726, 0.0181795719,
)  # fmt: skip


def times_sigmoid_slope(factor: Array, x: Array) -> Array:
    """`factor * sigmoid(x) * sigmoid(-x)`, even where the slope alone underflows."""
    root = sigmoids.decay(x / 2)
    return factor * root * root / jnp.square(1 + root * root)


def gated_slope(logit: Array, stretch: Array, factor: Array | float = 1) -> Array:
    """The slope of `factor * x * sigmoid(logit)`. `stretch` is `x` times the slope of `logit`."""
    root = sigmoids.decay(logit / 2)
    e = root * root
    right = logit.real > 0
    ratio = (1 + e + jnp.where(right, stretch * e, stretch)) / jnp.square(1 + e)
    return jnp.where(right, ratio * factor, ratio * root * factor * root)


def silu_slope(x: Array, factor: Array | float = 1) -> Array:
    return gated_slope(x, sigmoids.bounded(x), factor)


def exact_gelu_slope(x: Array) -> Array:
    """`ndtr(x) + x * pdf(x)`, with the Gaussian factored out so that neither term underflows."""
    size = sigmoids.bounded(jnp.where(x > 0, x, -x))
    root = jnp.exp(-size * size / 4)
    left = (_scaled_normal_tail(size) - size / math.sqrt(2 * math.pi)) * root * root
    return jnp.where(x > 0, 1 - left, left)


def _scaled_normal_tail(x: Array) -> Array:
    """`(1 - ndtr(x)) * exp(x**2 / 2)` for `x >= 0`."""
    if x.dtype == jnp.float64:
        return jax.scipy.special.erfcx(x * math.sqrt(0.5)) / 2
    v = x / (3 + x)
    return (1 - v) * _polynomial(NORMAL_TAIL, v)


def celu_alpha_slope(u: Array) -> Array:
    """`expm1(u) - u * exp(u)`, by the series of `exp(-u) - 1 + u` where that cancels."""
    small = jnp.abs(u) < 2
    v, u = jnp.where(small, -u, 0), sigmoids.floored(u)
    terms = 24 if u.dtype == jnp.float64 else 14
    series = v * v * _polynomial(tuple(1 / math.factorial(k + 2) for k in range(terms)), v)
    return jnp.where(small, -jnp.exp(u) * series, (1 - u) * jnp.exp(u) - 1)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
