"""Which entries of an array an indexing op reads or writes."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from numpy.lib.array_utils import normalize_axis_tuple

from refgrad.core import Array, ArrayLike

Mode = str | lax.GatherScatterMode | None


def tuple_index(shape: Sequence[int], indices: Array, batch_dims: int) -> tuple[Array, ...]:
    """`gather_nd`'s indices as a NumPy index."""
    batch = tuple(shape[:batch_dims])
    if indices.ndim == 0 or not 0 < len(indices) <= len(shape) - batch_dims:
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {shape}")
    if batch_dims < 0 or indices.shape[1 : 1 + batch_dims] != batch:
        raise ValueError(f"indices of shape {indices.shape} lack the batch axes {batch}")
    return (*jnp.indices(indices.shape[1:], sparse=True)[:batch_dims], *indices)


def slices(
    shape: Sequence[int],
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int] | None,
    axes: Sequence[int] | None,
    slice_mode: str,
) -> tuple[slice, ...]:
    """`strided_slice`'s options as one slice for each axis."""
    if slice_mode not in ("end", "size"):
        raise ValueError(f"slice_mode must be 'end' or 'size', not {slice_mode!r}")
    strides = [1] * len(begin) if strides is None else strides
    axes = normalize_axis_tuple(range(len(begin)) if axes is None else axes, len(shape))
    if not len(begin) == len(end) == len(strides) == len(axes):
        raise ValueError("begin, end, strides and axes must have one length")
    if slice_mode == "size" and any(stride != 1 for stride in strides):
        raise ValueError("strides must be 1 when slice_mode is 'size'")
    index = [slice(None)] * len(shape)
    for axis, start, stop, stride in zip(axes, begin, end, strides):
        if slice_mode == "size":
            start = slice(start, None).indices(shape[axis])[0]
            stop = shape[axis] if stop < 0 else start + stop
        index[axis] = slice(start, stop, stride)
    return tuple(index)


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
