"""Sines and cosines of `pi * x`, which take whole half turns off `x` exactly before scaling it."""

import math

import jax.numpy as jnp
from jax import Array

from refgrad.core.dtypes import is_complex, needs_x64
from refgrad.rules.numerics.polynomials import horner


def fraction(x: Array) -> Array:
    """`x` less the nearest integer. Infinity counts as an integer, as every large float is one."""
    return jnp.where(jnp.isinf(x.real), 0, x - jnp.round(x.real))


def sinc(x: Array) -> Array:
    r = fraction(x)
    central = r == x
    return _parity(x) * _central_sinc(r) * jnp.where(central, 1, r / jnp.where(central, 1, x))


def sin_pi_over_pi(x: Array) -> Array:
    r = fraction(x)
    return _parity(x) * r * _central_sinc(r)


def cos_pi(x: Array) -> Array:
    r = fraction(x)
    complement = 0.5 - jnp.where(r.real < 0, -r, r)
    return _parity(x) * math.pi * complement * _central_sinc(complement)


def pi_cot_pi(x: Array) -> Array:
    r = fraction(x)
    return 1 / r + central_sinc_slope(r) / _central_sinc(r)


def central_sinc_slope(r: Array) -> Array:
    """The slope of `sinc` for `|r| <= 1/2`."""
    series = [2 * k * coefficient for k, coefficient in enumerate(_sinc_series(r))]
    return r * horner(series[1:], r * r)


def _parity(x: Array) -> Array:
    """-1 to the power of the nearest integer."""
    half = jnp.round(x.real) / 2
    return jnp.where(jnp.floor(half) == half, 1, jnp.full_like(x, -1))


def _central_sinc(r: Array) -> Array:
    """`sinc` where the real part is at most 1/2 in size."""
    if not is_complex(r):
        return horner(_sinc_series(r), r * r)
    small = jnp.abs(r) <= 0.5
    angle = math.pi * jnp.where(small, 1, r)
    return jnp.where(small, horner(_sinc_series(r), r * r), jnp.sin(angle) / angle)


def _sinc_series(x: Array) -> list[float]:
    """The Taylor coefficients of `sinc` in `x**2` that the dtype of `x` needs for `|x| <= 1/2`."""
    terms = 12 if needs_x64(x.dtype) else 8
    return [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(terms)]


def sinc_slope(x: Array, value: Array) -> Array:
    small = jnp.abs(x) <= 0.5
    inner, outer = jnp.where(small, x, 0), jnp.where(small, 1, x)
    return jnp.where(small, central_sinc_slope(inner), (cos_pi(x) - value) / outer)
