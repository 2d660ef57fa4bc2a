"""Polynomials with constant coefficients, lowest power first."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from numpy.polynomial import chebyshev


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
    """The sum of a Chebyshev series on [-1, 1], cut where the dtype of `t` stops seeing it."""
    invisible = float(jnp.finfo(t.dtype).eps) * abs(coefficients[0]) / 64
    visible = chebyshev.chebtrim(coefficients, invisible)
    return horner(chebyshev.cheb2poly(visible).tolist(), t)
