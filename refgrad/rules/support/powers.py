"""The partial derivatives of `x**y`, wherever they are in range."""

import jax.numpy as jnp
from jax import Array, lax


def base_slope(x: Array, y: Array, result: Array) -> Array:
    """`y * x**(y - 1)`. A second power is slow, unless a constant `y` lets XLA simplify it."""
    if y.size == 1:
        return _base_slope_anywhere(x, y, result)
    in_range = jnp.all(jnp.isfinite(y * result / x) & (result != 0))
    return lax.cond(
        in_range, lambda x, y, result: y * result / x, _base_slope_anywhere, x, y, result
    )


def _base_slope_anywhere(x: Array, y: Array, result: Array) -> Array:
    exponent = jnp.where((y == 0) | ((y == 1) & (x == 0)), 0, y - 1)
    if jnp.iscomplexobj(result):
        return y * x**exponent
    # Below 1, rounding y - 1 loses digits, and the power may overflow before y shrinks it.
    regular = (x != 0) & jnp.isfinite(x)
    by_quotient = (y < 1) & regular & (result != 0)
    quotient = y * result / jnp.where(by_quotient, x, 1)
    # Where the power underflows, y may bring it back, so the size of y moves into the base.
    steep = (y > 2) | (y < -1)
    faint = steep & regular & (result == 0)
    stretch = jnp.exp(jnp.log(jnp.where(steep, jnp.abs(y), 1)) / jnp.where(steep, y - 1, 1))
    base = jnp.where(by_quotient, 1, jnp.where(faint, stretch * x, x))
    return jnp.where(by_quotient, quotient, jnp.where(faint, jnp.sign(y), y) * base**exponent)


def exponent_slope(x: Array, y: Array, result: Array) -> Array:
    """`x**y * log(x)`, and 0 where the base is 0 or the power vanishes at an infinite base."""
    log = jnp.log(jnp.where((x == 0) | (jnp.isinf(x) & (result == 0)), 1, x))
    underflowed = result == 0
    root = jnp.exp(jnp.where(underflowed & (log != 0), y / 2, 0) * log)
    return jnp.where(underflowed, log * root * root, log * result)
