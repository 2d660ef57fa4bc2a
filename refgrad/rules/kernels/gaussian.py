"""Slopes that come from the standard normal distribution."""

import math

import jax.numpy as jnp
from jax import Array, lax

from refgrad.ops.formulas.gaussian import SQRT_2PI, hazard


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
