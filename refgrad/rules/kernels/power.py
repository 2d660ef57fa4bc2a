"""`x**y` and its partial derivatives, wherever they are in range."""

import jax.numpy as jnp
from jax import Array, lax


def forward(x1: Array, x2: Array | int) -> tuple[Array, None]:
    return jnp.power(x1 if isinstance(x2, int) else safe_base(x1, x2), x2), None


def safe_base(x: Array, y: Array) -> Array:
    """`x`, with 1 in `0**0`. The power is the same, and autodiff finds its slope of 0."""
    return jnp.where(y == 0, jnp.where(x == 0, 1, x), x)


def whole_slope(x: Array, n: int) -> Array:
    """`n * x**(n - 1)`, in two halves, so that the power cannot underflow before `n` acts."""
    if n == 0:
        return jnp.zeros_like(x)
    half = n // 2
    return n * x**half * x ** (n - 1 - half)


def base_slope(x: Array, y: Array, result: Array) -> Array:
    """`y * x**(y - 1)`. A second power is slow, unless a constant `y` lets XLA simplify it.

    It is taken only if some entry needs it, and used only for those, so no entry affects another.
    """
    if y.size == 1:
        return _base_slope_anywhere(x, y, result)
    return lax.cond(jnp.all(_quotient_holds(x, y, result)), _quotient, _either, x, y, result)


def _quotient(x: Array, y: Array, result: Array) -> Array:
    return y * result / x


def _quotient_holds(x: Array, y: Array, result: Array) -> Array:
    return jnp.isfinite(_quotient(x, y, result)) & (result != 0)


def _either(x: Array, y: Array, result: Array) -> Array:
    holds = _quotient_holds(x, y, result)
    quotient = _quotient(*(jnp.where(holds, operand, 1) for operand in (x, y, result)))
    return jnp.where(holds, quotient, _base_slope_anywhere(x, y, result))


def _base_slope_anywhere(x: Array, y: Array, result: Array) -> Array:
    if jnp.iscomplexobj(result):
        return y * safe_base(safe_base(x, y), y - 1) ** (y - 1)
    # Below 1, rounding y - 1 loses digits, and the power may overflow before y shrinks it.
    regular = (x != 0) & jnp.isfinite(x)
    by_quotient = (y < 1) & regular & (result != 0)
    quotient = y * result / jnp.where(by_quotient, x, 1)
    # Where the power underflows, y may bring it back, so the size of y moves into the base.
    steep = (y > 2) | (y < -1)
    faint = steep & regular & (result == 0)
    stretch = jnp.exp(jnp.log(jnp.where(steep, jnp.abs(y), 1)) / jnp.where(steep, y - 1, 1))
    base = jnp.where(by_quotient, 1, jnp.where(faint, stretch * x, x))
    power = safe_base(safe_base(base, y), y - 1) ** (y - 1)
    slope = jnp.where(by_quotient, quotient, jnp.where(faint, jnp.sign(y), y) * power)
    return jnp.where(jnp.isinf(y) & (result == 0), 0, slope)  # the power falls faster than y grows


def exponent_slope(x: Array, y: Array, result: Array) -> Array:
    """`x**y * log(x)`, and 0 where the base is 0 or the power vanishes at an infinite base."""
    log = jnp.log(jnp.where((x == 0) | (jnp.isinf(x) & (result == 0)), 1, x))
    underflowed = result == 0
    root = jnp.exp(jnp.where(underflowed & (log != 0), y / 2, 0) * log)
    return jnp.where(underflowed, log * root * root, log * jnp.where(x == 0, 0, result))
