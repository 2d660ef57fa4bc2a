"""The cosine of two vectors, each as a direction and a length so that nothing overflows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import Axis
from refgrad.ops.arguments.loss import vectors
from refgrad.ops.formulas.exponentials import masked

HEADROOM = 8  # keeps the reciprocal of the largest float from being flushed to 0


class Direction(NamedTuple):
    """A vector is `scaled / shrink`, and counts as having length `1 / (shrink * inverse)`."""

    scaled: Array
    shrink: Array
    inverse: Array  # 0 for a length of 0
    floored: Array  # whether the floor has taken the place of the length


def direction(x: Array, floor: Array, axis: Axis) -> Direction:
    """`x` over its length along `axis`, or over `sqrt(floor)` if that is larger."""
    limits = jnp.finfo(x.dtype)
    largest = jnp.max(jnp.abs(x), axis, keepdims=True, initial=0)
    size = jnp.maximum(largest, jnp.sqrt(jnp.maximum(lax.stop_gradient(floor), 0)))
    shrink = lax.stop_gradient(1 / jnp.clip(size, limits.tiny, limits.max / HEADROOM))
    scaled = x * shrink
    square, least = jnp.sum(scaled * scaled, axis, keepdims=True), floor * shrink * shrink
    floored = square < least
    square = jnp.where(floored, least, square)
    inverse = jnp.where(square == 0, 0, lax.rsqrt(jnp.where(square == 0, 1, square)))
    return Direction(scaled, shrink, inverse, floored)


def directions(
    a: Array, b: Array, floor: Array, axis: Axis, where: Array | None
) -> tuple[Direction, Direction]:
    a, b, floor = vectors(a, b, floor, axis, where)
    return direction(masked(a, where, 0), floor, axis), direction(masked(b, where, 0), floor, axis)


def cosine(a: Direction, b: Direction, axis: Axis) -> Array:
    """With the reduced axes kept."""
    return jnp.sum(a.scaled * b.scaled, axis, keepdims=True) * a.inverse * b.inverse


def forward(
    predictions: Array, targets: Array, epsilon: Array, axis: Axis, where: Array | None
) -> tuple[Array, None]:
    a, b = directions(predictions, targets, epsilon, axis, where)
    return jnp.squeeze(cosine(a, b, axis), axis), None
