"""Rules of the elementwise functions of two or three arrays."""

import math

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, Shaped, rule, sum_to
from refgrad.ops import binary as ops
from refgrad.ops.formulas import sigmoids
from refgrad.rules.kernels import power as powers
from refgrad.rules.numerics.piecewise import passed
from refgrad.rules.numerics.poles import nan_where, over, times

Pair = tuple[Array, Array]

HEADROOM = 8  # the reciprocal of a number within this factor of the largest may underflow


@rule(ops.add)
def add(g: Array) -> Pair:
    return g, g


@rule(ops.subtract)
def subtract(g: Array, y: Shaped) -> Pair:
    return g, -sum_to(g, y.shape)


@rule(ops.multiply)
def multiply(g: Array, x: Array, y: Array) -> Pair:
    return g * y, g * x


@rule(ops.divide)
def divide(g: Array, x1: Array, x2: Array) -> Pair:
    """`g` is divided first, so that 0 stays 0 even at `0 / 0`."""
    lift = jnp.where(jnp.abs(x2) > jnp.finfo(x2.dtype).max / HEADROOM, HEADROOM, 1)
    weighted = sum_to(over(g, x2 / lift) * x1, x2.shape)
    return over(g, x2), over(-weighted, x2) / lift


@rule(ops.power, forward=powers.forward)
def power(g: Array, x1: Array, x2: Array | int, result: Array) -> tuple[Array, Array | None]:
    if isinstance(x2, int):
        return times(g, powers.whole_slope(x1, x2)), None
    x, y = jnp.astype(x1, result.dtype), jnp.astype(x2, result.dtype)
    by_base, by_exponent = powers.base_slope(x, y, result), powers.exponent_slope(x, y, result)
    return times(g, by_base), times(g, by_exponent)


@rule(ops.maximum)
def maximum(g: Array, x: Array, y: Array) -> Pair:
    g = nan_where(jnp.isnan(x) | jnp.isnan(y), g)
    return _if_larger(g, x, y), _if_larger(g, y, x)


@rule(ops.minimum)
def minimum(g: Array, x: Array, y: Array) -> Pair:
    g = nan_where(jnp.isnan(x) | jnp.isnan(y), g)
    return _if_larger(g, y, x), _if_larger(g, x, y)


@rule(ops.clip)
def clip(g: Array, arr: Array, min: Array | None, max: Array | None) -> tuple[Array, ...]:
    always = jnp.ones_like(arr, bool)
    raised = arr if min is None else jnp.maximum(arr, min)
    capped = ~always if max is None else raised > max
    return _shared(
        g,
        jnp.clip(arr, min, max),
        capped | (arr < raised),
        always if min is None else capped | (min < raised),
        always if max is None else raised < max,
    )


@rule(ops.where)
def where(g: Array, condition: Array) -> Pair:
    return jnp.where(condition, g, 0), jnp.where(condition, 0, g)


@rule(ops.remainder)
def remainder(g: Array, x1: Array, x2: Array, result: Array) -> Pair:
    """The quotient comes from the result: `floor(x1 / x2)` may round across a jump."""
    fraction = jnp.where(result == x2, 1, result / x2)  # both may be infinite
    return g, times(g, jnp.round(fraction - x1 / x2))


@rule(ops.arctan2)
def arctan2(g: Array, x1: Array, x2: Array) -> Pair:
    u1, u2, square, scale = _scaled(x1, x2)
    return g * u2 / (square * scale), -g * u1 / (square * scale)


@rule(ops.hypot)
def hypot(g: Array, x1: Array, x2: Array) -> Pair:
    u1, u2, square, _ = _scaled(x1, x2)
    return g * (u1 / jnp.sqrt(square)), g * (u2 / jnp.sqrt(square))


@rule(ops.logaddexp)
def logaddexp(g: Array, x1: Array, x2: Array) -> Pair:
    return _exponential_shares(g, x1, x2, 1.0)


@rule(ops.logaddexp2)
def logaddexp2(g: Array, x1: Array, x2: Array) -> Pair:
    return _exponential_shares(g, x1, x2, math.log(2))


@rule(ops.copysign)
def copysign(g: Array, x1: Array, x2: Array) -> tuple[Array, None]:
    g = nan_where(jnp.isnan(x1), jnp.where(jnp.signbit(x2), -g, g))
    return g * jnp.where(x1 < 0, -1, jnp.where(x1 > 0, 1, 0)), None


def _if_larger(g: Array, x: Array, y: Array) -> Array:
    """`g` where `x > y`, half of it in a tie, and 0 where `x < y`."""
    return jnp.where(x < y, 0, g * jnp.where(x > y, 1, 1 / 2))


def _shared(g: Array, value: Array, *beaten: Array) -> tuple[Array, ...]:
    """`g`, split evenly among the operands that are tied for `value`."""
    tied = len(beaten) - sum(lost.astype(jnp.int32) for lost in beaten)
    share = jnp.where(tied == 1, 1, jnp.where(tied == 2, 1 / 2, 1 / 3))
    return tuple(passed(g * share, lost, value) for lost in beaten)


def _scaled(x1: Array, x2: Array) -> tuple[Array, Array, Array, Array]:
    """The point over its larger coordinate, that point's squared length, and the scale.

    The origin stays where it is, and counts as having length and scale 1.
    """
    largest = lax.stop_gradient(jnp.maximum(jnp.abs(x1), jnp.abs(x2)))
    scale = jnp.where(largest == 0, 1, largest)
    u1, u2 = (jnp.where(jnp.isinf(x), jnp.sign(x), x / scale) for x in (x1, x2))
    return u1, u2, jnp.where(largest == 0, 1, u1 * u1 + u2 * u2), scale


def _exponential_shares(g: Array, x: Array, y: Array, unit: float) -> Pair:
    """`g`, split in the ratio of `exp(unit * x)` to `exp(unit * y)`."""
    lead = unit * sigmoids.lead(x, y)
    e = sigmoids.decay(lead)
    g = jnp.where(jnp.maximum(x.real, y.real) == -jnp.inf, 0, g)
    by_x, by_y = jnp.where(lead.real > 0, 1, e), jnp.where(lead.real > 0, e, 1)
    return g * by_x / (1 + e), g * by_y / (1 + e)
