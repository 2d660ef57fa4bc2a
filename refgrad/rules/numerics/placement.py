"""Puts a cotangent back at the positions that an op read from, among zeros."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, accumulator, widened

WIDE_ROW = 8  # rows this long are worth an integer each that spares widening them


def on_diagonal(x: Array, rows: int, columns: int, offset: int) -> Array:
    """Matrices that are zero but for the last axis of `x` on one diagonal."""
    first = min(max(offset, 0), columns)
    by_column = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(first, columns - first - x.shape[-1])])
    return jnp.where(jnp.eye(rows, columns, offset, bool), by_column[..., None, :], 0)


def summed_into(
    shape: Sequence[int], index: Sequence[Array], g: Array, axis: int = 0, **options: Any
) -> Array:
    """The transpose of `x.at[index].get(**options)`, where the index arrays start at `axis`.

    Repeated hits on a half type are added in float32.
    """
    end, whole = axis + len(index), [slice(None)] * axis
    reads = jnp.broadcast_shapes(*(i.shape for i in index))
    count = math.prod(reads)
    if math.prod(shape) == 0:
        return jnp.zeros_like(g, shape=shape)
    if options.get("unique_indices") or accumulator(g.dtype) == g.dtype:
        return jnp.zeros_like(g, shape=shape).at[*whole, *index].add(g, **options)
    if not 0 < count < math.prod(shape[axis:end]) or math.prod(shape[end:]) < WIDE_ROW:
        return summed_into(shape, index, widened(g), axis, **options)
    # Instead of widening the whole table, add each row's hits in the place of the first of them.
    turns = jnp.arange(count, dtype=jnp.int32).reshape(reads)
    first = jnp.full_like(g, count, jnp.int32, shape[axis:end]).at[*index].min(turns, **options)
    places = first.at[*index].get(**options, fill_value=count)
    compact = (*shape[:axis], count, *shape[end:])
    sums = summed_into(compact, [places], widened(g), axis, mode="drop")
    return jnp.take(sums, first.ravel(), axis, fill_value=0).reshape(shape)


def added_at(g: Array, indices: Array, axis: int, size: int, **options: Any) -> Array:
    """The transpose of taking `indices` along an axis that has this size."""
    shape = (*g.shape[:axis], size, *g.shape[axis + indices.ndim :])
    return summed_into(shape, [indices], g, axis, **options)


def added_along(g: Array, indices: Array, axis: int, shape: Sequence[int], **options: Any) -> Array:
    """The transpose of `take_along_axis` on an array of this shape.

    Axes along which the indices broadcast go last, and are added a row at a time.
    """
    axis %= g.ndim
    varying = [i for i in range(g.ndim) if i == axis or indices.shape[i] != 1]
    order = varying + [i for i in range(g.ndim) if i not in varying]
    index = list(jnp.indices([shape[i] for i in varying], sparse=True))
    index[varying.index(axis)] = indices.reshape([indices.shape[i] for i in varying])
    options["unique_indices"] = g.shape[axis] == 1 and g.size * shape[axis] == math.prod(shape)
    total = summed_into([shape[i] for i in order], index, g.transpose(order), **options)
    return jnp.moveaxis(total, range(g.ndim), order)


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
    margins = []
    for axis, (part, size) in enumerate(zip(slices, shape)):
        taken = range(size)[part]
        if taken.step < 0:
            g, taken = jnp.flip(g, axis), taken[::-1]
        if taken.step > 1 and len(taken) > 1:
            # Not `lax.pad`'s interior padding, which XLA can get wrong on a sharded axis.
            g = jnp.repeat(g, taken.step, axis)
            g = jnp.where(lax.broadcasted_iota(int, g.shape, axis) % taken.step == 0, g, 0)
        margins.append((taken.start, size - taken.start - g.shape[axis], 0))
    return lax.pad(g, jnp.zeros_like(g, shape=()), margins)
