"""Vectors as a direction and a length, without overflow or underflow."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

from refgrad.core import ArrayLike, Axis, BoolArray, inexact
from refgrad.ops.formulas.exponentials import masked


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
    shrink = lax.stop_gradient(1 / jnp.clip(size, limits.tiny, limits.max / 8))
    scaled = x * shrink
    square, least = jnp.sum(scaled * scaled, axis, keepdims=True), floor * shrink * shrink
    floored = square < least
    square = jnp.where(floored, least, square)
    inverse = jnp.where(square == 0, 0, lax.rsqrt(jnp.where(square == 0, 1, square)))
    return Direction(scaled, shrink, inverse, floored)


def directions(
    a: ArrayLike, b: ArrayLike, floor: ArrayLike, axis: Axis, where: BoolArray | None
) -> tuple[Direction, Direction]:
    """Of two arrays of vectors that broadcast against each other, in one dtype and rank."""
    dtype = jnp.result_type(inexact(a), b, floor)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"the vectors must be real, not {dtype}")
    a, b = (masked(jnp.asarray(x, dtype), where, 0) for x in (a, b))
    rank = max(a.ndim, b.ndim)
    a, b = (lax.broadcast_to_rank(x, rank) for x in (a, b))
    axes = range(rank) if axis is None else normalize_axis_tuple(axis, rank)
    if any(a.shape[i] != b.shape[i] for i in axes):
        raise ValueError(f"the shapes {a.shape} and {b.shape} differ along axis {axis}")
    floor = jnp.asarray(floor, dtype)
    return direction(a, floor, axis), direction(b, floor, axis)


def cosine(a: Direction, b: Direction, axis: Axis) -> Array:
    """With the reduced axes kept."""
    return jnp.sum(a.scaled * b.scaled, axis, keepdims=True) * a.inverse * b.inverse
