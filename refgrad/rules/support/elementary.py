"""Pieces of the elementary functions' slopes that the textbook formula overflows or cancels in."""

import jax.numpy as jnp
from jax import Array

from refgrad.core.dtypes import is_complex
from refgrad.ops.support.half_turns import cos_pi, sinc_series
from refgrad.ops.support.polynomials import horner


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
    large = jnp.abs(x) > 2.0**30  # the 1 is lost even in float64
    return jnp.where(large, jnp.abs(x), jnp.sqrt(1 + jnp.square(jnp.where(large, 0, x))))


def sinc_slope(x: Array, sinc: Array) -> Array:
    small = jnp.abs(x) <= 0.5
    inner, outer = jnp.where(small, x, 0), jnp.where(small, 1, x)
    series = [2 * k * coefficient for k, coefficient in enumerate(sinc_series(x))][1:]
    return jnp.where(small, inner * horner(series, inner * inner), (cos_pi(x) - sinc) / outer)
