"""The partial derivatives of `x**y`, wherever they are in range."""

import math

import jax.numpy as jnp
from jax import Array


def base_slope(x: Array, y: Array, result: Array) -> Array:
    """`y * x**(y - 1)`. The exponent depends on `y` alone, so a constant one still folds."""
    exponent = jnp.where((y == 0) | ((y == 1) & (x == 0)), 0, y - 1)
    if jnp.iscomplexobj(result):
        return y * x**exponent
    # For a small y, rounding y - 1 loses digits, and the power may overflow before y shrinks it.
    by_quotient = (jnp.abs(y) < 1) & (x != 0) & jnp.isfinite(x)
    quotient = y * result / jnp.where(by_quotient, x, 1)
    factor, base = _rescued(jnp.where(by_quotient, 1, x), y)
    return jnp.where(by_quotient, quotient, factor * base**exponent)


def _rescued(x: Array, y: Array) -> tuple[Array, Array]:
    """`y` and `x`, with the size of `y` moved into the base where `x**(y - 1)` would underflow."""
    large = jnp.abs(y) > 1
    root = 1 / (jnp.where(large, y, 2) - 1)
    edge = jnp.exp(math.log(2 * jnp.finfo(x.dtype).tiny) * root)
    faint = large & (x != 0) & jnp.where(y > 0, jnp.abs(x) < edge, jnp.abs(x) > edge)
    stretch = jnp.exp(jnp.log(jnp.where(large, jnp.abs(y), 1)) * root)
    return jnp.where(faint, jnp.sign(y), y), jnp.where(faint, stretch * x, x)


def exponent_slope(x: Array, y: Array, result: Array) -> Array:
    """`x**y * log(x)`, and 0 where the base is 0 or the power vanishes at an infinite base."""
    log = jnp.log(jnp.where((x == 0) | (jnp.isinf(x) & (result == 0)), 1, x))
    underflowed = result == 0
    root = jnp.exp(jnp.where(underflowed & (log != 0), y / 2, 0) * log)
    return jnp.where(underflowed, log * root * root, log * result)
