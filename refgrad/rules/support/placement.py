"""Puts a cotangent back at the positions that an op read from, among zeros."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, accumulator, widened

WIDE_ROW = 8  # from here on, a row outweighs the integer that keeps track of it


def padded_along(x: Array, axis: int, before: int, after: int) -> Array:
    """`x` with zeros before and after it on one axis."""
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (before, after, 0)
    return lax.pad(x, jnp.zeros_like(x, shape=()), widths)


def on_diagonal(x: Array, rows: int, columns: int, offset: int) -> Array:
    """Matrices that are zero but for the last axis of `x` on one diagonal."""
    first = min(max(offset, 0), columns)
    by_column = padded_along(x, -1, first, columns - first - x.shape[-1])
    return jnp.where(jnp.eye(rows, columns, offset, bool), by_column[..., None, :], 0)


def summed_into(shape: Sequence[int], index: Any, g: Array, **options: Any) -> Array:
    """The transpose of `x.at[index].get(**options)`. Half types are added in float32."""
    g = g if options.get("unique_indices") else widened(g)
    zeros = jnp.zeros_like(g, shape=shape)
    return zeros.at[index].add(g, **options) if zeros.size else zeros


def added_at(g: Array, indices: Array, axis: int, size: int, **options: Any) -> Array:
    """The transpose of taking `indices` along an axis that has this size."""
    before, after, count = g.shape[:axis], g.shape[axis + indices.ndim :], indices.size
    whole = [slice(None)] * axis
    if accumulator(g.dtype) == g.dtype or not 0 < count < size or math.prod(after) < WIDE_ROW:
        return summed_into((*before, size, *after), (*whole, indices), g, **options)
    # Instead of widening the whole table, add each row's hits in the place of the first of them.
    turns = jnp.arange(count, dtype=jnp.int32).reshape(indices.shape)
    first = jnp.full_like(indices, count, jnp.int32, size).at[indices].min(turns, **options)
    places = first.at[indices].get(**options, fill_value=count)
    sums = summed_into((*before, count, *after), (*whole, places), g, mode="drop")
    return jnp.take(sums, first, axis, fill_value=0)


def added_along(g: Array, indices: Array, axis: int, shape: Sequence[int], **options: Any) -> Array:
    """The transpose of `take_along_axis` on an array of this shape."""
    index = list(jnp.indices(shape, sparse=True))
    index[axis] = jnp.broadcast_to(indices, g.shape)
    one_a_line = g.shape[axis] == 1 and g.size * shape[axis] == math.prod(shape)
    return summed_into(shape, tuple(index), g, unique_indices=one_a_line, **options)


def placed(g: Array, positions: Array, axis: int, shape: Sequence[int]) -> Array:
    """`added_along` for positions that are distinct and in range, so that nothing accumulates."""
    axis %= g.ndim
    others = tuple(i for i in range(g.ndim) if i != axis)
    numbers = lax.ScatterDimensionNumbers((), (axis,), (axis,), others, others)
    zeros = jnp.zeros_like(g, shape=shape)
    return lax.scatter(
        zeros, positions[..., None], g, numbers, unique_indices=True, mode="promise_in_bounds"
    )


def spread(g: Array, slices: Sequence[slice], shape: Sequence[int]) -> Array:
    """The transpose of slicing an array of this shape."""
    if g.size == 0:
        return jnp.zeros_like(g, shape=shape)
    for axis, (part, size) in enumerate(zip(slices, shape)):
        taken = range(size)[part]
        if taken.step < 0:
            g, taken = jnp.flip(g, axis), taken[::-1]
        if taken.step > 1 and len(taken) > 1:
            # Not `lax.pad`'s interior padding, which XLA can get wrong on a sharded axis.
            g = padded_along(jnp.expand_dims(g, axis + 1), axis + 1, 0, taken.step - 1)
            g = lax.collapse(g, axis, axis + 2)
        g = padded_along(g, axis, taken.start, size - taken.start - g.shape[axis])
    return g
