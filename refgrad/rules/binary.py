"""Rules of the elementwise functions of two or three arrays."""

import math

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, Shaped, rule, sum_to
from refgrad.ops import binary as ops
from refgrad.ops.support import sigmoids
from refgrad.rules.support import powers
from refgrad.rules.support.piecewise import passed
from refgrad.rules.support.poles import over, times

Pair = tuple[Array, Array]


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
def divide(g: Array, x2: Array, result: Array) -> Pair:
    return over(g, x2), over(-sum_to(times(g, result), x2.shape), x2)


@rule(ops.power)
def power(g: Array, x1: Array, x2: Array, result: Array) -> Pair:
    x, y = x1.astype(result.dtype), x2.astype(result.dtype)
    by_base, by_exponent = powers.base_slope(x, y, result), powers.exponent_slope(x, y, result)
    return times(g, by_base), times(g, by_exponent)


@rule(ops.maximum)
def maximum(g: Array, x: Array, y: Array) -> tuple[Array, ...]:
    return _shared(g, jnp.maximum(x, y), x >= y, y >= x)


@rule(ops.minimum)
def minimum(g: Array, x: Array, y: Array) -> tuple[Array, ...]:
    return _shared(g, jnp.minimum(x, y), x <= y, y <= x)


@rule(ops.clip)
def clip(g: Array, arr: Array, min: Array | None, max: Array | None) -> tuple[Array, ...]:
    never = jnp.zeros_like(arr, bool)
    raised = arr if min is None else jnp.maximum(arr, min)
    below = ~never if max is None else raised <= max
    return _shared(
        g,
        jnp.clip(arr, min, max),
        below & (arr == raised),
        never if min is None else below & (min == raised),
        never if max is None else raised >= max,
    )


@rule(ops.where)
def where(g: Array, condition: Array) -> Pair:
    return jnp.where(condition, g, 0), jnp.where(condition, 0, g)


@rule(ops.remainder)
def remainder(g: Array, x1: Array, x2: Array, result: Array) -> Pair:
    """The quotient comes from the result: `floor(x1 / x2)` may round across a jump."""
    return g, times(g, jnp.round(result / x2 - x1 / x2))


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
    return g * _weight(x1, x2), g * _weight(x2, x1)


@rule(ops.logaddexp2)
def logaddexp2(g: Array, x1: Array, x2: Array) -> Pair:
    return g * _weight(x1, x2, math.log(2)), g * _weight(x2, x1, math.log(2))


@rule(ops.copysign)
def copysign(g: Array, x1: Array, x2: Array) -> tuple[Array, None]:
    return jnp.where(jnp.signbit(x2), -g, g) * jnp.sign(x1), None


def _shared(g: Array, value: Array, *winners: Array) -> tuple[Array, ...]:
    """`g`, split evenly among the operands that are tied for `value`."""
    count = sum(winner.astype(jnp.int8) for winner in winners)
    share = jnp.where(count == 1, 1, jnp.where(count == 2, 1 / 2, 1 / 3))
    return tuple(passed(g * share, winner, value) for winner in winners)


def _scaled(x1: Array, x2: Array) -> tuple[Array, Array, Array, Array]:
    """The point over its larger coordinate, that point's squared length, and the scale.

    The origin stays where it is, and counts as having length and scale 1.
    """
    largest = lax.stop_gradient(jnp.maximum(jnp.abs(x1), jnp.abs(x2)))
    scale = jnp.where(largest == 0, 1, largest)
    u1, u2 = (jnp.where(jnp.isinf(x), jnp.sign(x), x / scale) for x in (x1, x2))
    return u1, u2, jnp.where(largest == 0, 1, u1 * u1 + u2 * u2), scale


def _weight(x: Array, other: Array, unit: float = 1.0) -> Array:
    """The share of `exp(unit * x)` in its sum with `exp(unit * other)`."""
    both_infinite = jnp.isinf(x) & (x == other)
    gap = jnp.where(both_infinite, jnp.where(x.real > 0, 0, x), x - other)
    return sigmoids.sigmoid(unit * gap)
