"""`log_ndtr`, and the slopes of the other functions of the standard normal distribution."""

import math

import jax.numpy as jnp
from jax import Array, lax

from refgrad.rules.numerics.polynomials import chebyshev_series

SQRT_2PI = math.sqrt(2 * math.pi)
FAR_TAIL = -10  # the distribution function is still a normal float32 here

# The Chebyshev series of `(hazard(x) - x) * (x + 3.5)` in `t = 1 - 7 / (x + 3.5)`, made by
# `scripts/chebyshev_series.py`.
HAZARD = (
    1.8359042457837316, -0.9273830664437862, 0.06766320775055595, 0.032202143645103674,
    -0.007840966309181867, -0.0011503792667749606, 0.0006131596214936544, 3.36417861294458e-05,
    -4.46363401752884e-05, -2.602882452008e-07, 3.1806458368984e-06, -6.74670791395e-08,
    -2.243681268624e-07, 7.0407399687e-09, 1.5614247906e-08, -4.235997262e-10, -1.0577267882e-09,
    1.17521533e-11, 6.82111827e-11, 8.980845e-13, -4.0553035e-12, -1.649677e-13, 2.122273e-13,
    1.29604e-14, -9.1377e-15, -3.537e-16, 3.057e-16, -5.92e-17, -1.28e-17, 1.1e-17,
)  # fmt: skip


def hazard(x: Array) -> Array:
    """The density over the upper tail's mass, for `x >= 0`, even where both underflow."""
    u = 1 / (x + 3.5)
    return x + u * chebyshev_series(HAZARD, 1 - 7 * u)


def log_ndtr(x: Array) -> Array:
    upper, far = x > 0, x < FAR_TAIL
    tail = lax.erfc(jnp.where(upper, x, -x) * math.sqrt(0.5)) / 2
    depth = jnp.where(far, -x, 0)
    lower = jnp.log(jnp.where(far, 1 / (SQRT_2PI * hazard(depth)), jnp.where(upper, 1, tail)))
    return jnp.where(upper, jnp.log1p(-tail), lower - depth * (depth / 2))


def erf_slope(x: Array) -> Array:
    """The constant is inside the exponential, which would otherwise underflow before the slope."""
    return jnp.exp(math.log(2 / math.sqrt(math.pi)) - x * x)


def log_ndtr_slope(x: Array) -> Array:
    """The density over the distribution function."""
    upper = math.sqrt(2 / math.pi) * jnp.exp(-0.5 * x * x) / (1 + lax.erf(_above(x) * 0.5**0.5))
    return jnp.where(x < 0, hazard(_above(-x)), upper)


def quantile_slope(z: Array, tail: Array, scale: float = 1.0) -> Array:
    """`scale` over the density at the point `z >= 0` that has the mass `tail` above it.

    The density magnifies the rounding error of `z` by `z**2`. A Newton step towards the exact
    quantile takes that out again.
    """
    slope = scale * SQRT_2PI * jnp.exp(0.5 * z * z)
    newton_step = 1 / hazard(z) - tail / scale * slope
    return jnp.where(tail == 0, jnp.inf, slope + slope * (z * newton_step))


def _above(x: Array) -> Array:
    return jnp.where(x < 0, 0, x)
