"""Polynomials with constant coefficients, lowest power first."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from numpy.polynomial import chebyshev

SAFETY = 64  # a dropped term is this many times smaller than the rounding error of the first


def horner(coefficients: Sequence[float], x: Array) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def divided_difference(coefficients: Sequence[float], x: Array, y: Array) -> Array:
    """`(p(x) - p(y)) / (x - y)`, without the subtractions."""
    at_x = quotient = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[1:-1]):
        at_x = at_x * x + coefficient
        quotient = quotient * y + at_x
    return quotient


def chebyshev_series(coefficients: Sequence[float], t: Array) -> Array:
    """The sum of a Chebyshev series on [-1, 1], without the terms that are lost in rounding."""
    negligible = float(jnp.finfo(t.dtype).eps) * abs(coefficients[0]) / SAFETY
    kept = chebyshev.chebtrim(coefficients, negligible)
    return horner(chebyshev.cheb2poly(kept).tolist(), t)
