"""Pieces of the elementary functions' slopes that the textbook formula overflows or cancels in."""

import math

import jax.numpy as jnp
from jax import Array

from refgrad.core.dtypes import is_complex
from refgrad.rules.numerics.polynomials import horner

NEAR_INVERSE_E = 0.3678794503211975  # a float32, so that subtracting it is exact
SERIES_RADIUS = 2**-18  # within this, three terms of `log1p` are exact in float64
SWAMPS_ONE = 2.0**30  # beside the square of this, 1 is lost even in float64


def sech_squared(x: Array) -> Array:
    decay = jnp.exp(jnp.where(x.real < 0, x, -x))
    doubled = decay + decay
    sech = doubled / (1 + 0.5 * doubled * decay)
    return sech * sech


def sqrt_one_minus_square(x: Array) -> Array:
    if is_complex(x):  # the product could overflow
        return jnp.sqrt(1 - x) * jnp.sqrt(1 + x)
    return jnp.sqrt((1 - x) * (1 + x))


def sqrt_one_plus_square(x: Array) -> Array:
    if is_complex(x):
        return sqrt_one_minus_square(1j * x)
    large = jnp.abs(x) > SWAMPS_ONE
    return jnp.where(large, jnp.abs(x), jnp.sqrt(1 + jnp.square(jnp.where(large, 0, x))))


def one_plus_log(x: Array, log: Array) -> Array:
    """`1 + log`, given `log(x)`. Next to `1 / e`, where that sum rounds to 0, it is a series."""
    offset = (x - NEAR_INVERSE_E) * math.e + (NEAR_INVERSE_E * math.e - 1)
    close = jnp.abs(offset) < SERIES_RADIUS
    return jnp.where(close, horner([0, 1, -1 / 2, 1 / 3], jnp.where(close, offset, 0)), 1 + log)
