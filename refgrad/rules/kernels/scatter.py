"""Which entries a scatter writes, for `scatter_set` and the gradients of both scatters."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, ArrayLike
from refgrad.ops.arguments.indices import Mode


def overwritten(
    operand: Array,
    indices: Array,
    updates: Array,
    numbers: lax.ScatterDimensionNumbers,
    mode: Mode,
    indices_are_sorted: bool,
    unique_indices: bool,
) -> Array:
    """Adds the winning updates to -0, which changes no value and does not depend on their order."""
    written, wins = last_writers(operand.shape, indices, updates.shape, numbers, mode)
    return lax.scatter_add(
        jnp.where(written, jnp.full_like(operand, -0.0), operand),
        indices,
        jnp.where(wins, updates, jnp.full_like(updates, -0.0)),
        numbers,
        mode=mode,
        indices_are_sorted=indices_are_sorted,
        unique_indices=unique_indices,
    )


def read_back(
    x: Array,
    indices: ArrayLike,
    updates_shape: Sequence[int],
    numbers: lax.ScatterDimensionNumbers,
    mode: Mode,
    fill_value: int,
) -> Array:
    """The entries of `x` on which a scatter's updates land, and `fill_value` for a dropped one."""
    sizes = [1] * x.ndim
    for axis, update_axis in _window_axes(x.ndim, numbers):
        sizes[axis] = updates_shape[update_axis]
    gather_numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(numbers.update_window_dims),
        collapsed_slice_dims=tuple(numbers.inserted_window_dims),
        start_index_map=tuple(numbers.scatter_dims_to_operand_dims),
        operand_batching_dims=tuple(numbers.operand_batching_dims),
        start_indices_batching_dims=tuple(numbers.scatter_indices_batching_dims),
    )
    return lax.gather(x, indices, gather_numbers, sizes, mode=mode or "fill", fill_value=fill_value)


def last_writers(
    operand_shape: Sequence[int],
    indices: Array,
    updates_shape: Sequence[int],
    numbers: lax.ScatterDimensionNumbers,
    mode: Mode,
) -> tuple[Array, Array]:
    """Masks of the operand's entries that are written, and of the updates that are written last.

    Both have size 1 along an axis that the windows cover whole.
    """
    operand_shape, updates_shape = list(operand_shape), list(updates_shape)
    for axis, update_axis in _window_axes(len(operand_shape), numbers):
        if operand_shape[axis] == updates_shape[update_axis] > 1:
            operand_shape[axis] = updates_shape[update_axis] = 1
    turns = jnp.arange(indices[..., 0].size, dtype=jnp.int32).reshape(indices.shape[:-1])
    turns = jnp.broadcast_to(jnp.expand_dims(turns, numbers.update_window_dims), updates_shape)
    never = jnp.full_like(indices, -1, jnp.int32, operand_shape)
    last = lax.scatter_max(never, indices, turns, numbers, mode=mode)
    return last >= 0, read_back(last, indices, turns.shape, numbers, mode, -1) == turns


def _window_axes(ndim: int, numbers: lax.ScatterDimensionNumbers) -> list[tuple[int, int]]:
    """Each axis of the operand along which windows extend, and the same axis of the updates."""
    flat = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    return list(zip((axis for axis in range(ndim) if axis not in flat), numbers.update_window_dims))
