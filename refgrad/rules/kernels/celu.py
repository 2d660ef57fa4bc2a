"""The slope of `celu` by its parameter."""

import math

import jax.numpy as jnp
from jax import Array

from refgrad.rules.numerics.polynomials import horner

SERIES_RADIUS = 2


def celu_alpha_slope(u: Array) -> Array:
    """`expm1(u) - u * exp(u)`, by the series of `exp(-u) - 1 + u` where that cancels."""
    small = jnp.abs(u) < SERIES_RADIUS
    v = jnp.where(small, -u, 0)
    terms = 24 if u.dtype == jnp.float64 else 14  # enough up to the radius
    series = v * v * horner(tuple(1 / math.factorial(k + 2) for k in range(terms)), v)
    e = jnp.exp(u)
    return jnp.where(small, -e * series, jnp.where(e == 0, 0, 1 - u) * e - 1)
