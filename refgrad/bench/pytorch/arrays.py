"""The shape, creation and indexing ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from refgrad.bench.pytorch.common import Axis, Functions, axes_of, like, listed, positions, require

PAD_MODES = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}


def _expand_dims(a: Tensor, axis: int | Sequence[int]) -> Tensor:
    rank = a.ndim + len(listed(axis))
    for place in sorted(place % rank for place in listed(axis)):
        a = a.unsqueeze(place)
    return a


def _concatenate(arrays: Sequence[Tensor], axis: int | None = 0) -> Tensor:
    return torch.cat([x.flatten() if axis is None else x for x in arrays], axis or 0)


def _repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    counts = torch.tensor(repeats) if isinstance(repeats, Sequence) else repeats
    return torch.repeat_interleave(a, counts, axis)


def _roll(a: Tensor, shift: Any, axis: Axis = None) -> Tensor:
    return torch.roll(a, [int(s) for s in listed(shift)], () if axis is None else listed(axis))


def _pad(array: Tensor, pad_width: Any, mode: str = "constant") -> Tensor:
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    flat = widths[::-1].ravel().tolist()
    if mode == "constant":
        return F.pad(array, flat)
    require(mode in PAD_MODES and 1 <= array.ndim <= 3, "this padding mode")
    require(mode == "edge" or (widths.max(1) < array.shape).all(), "a margin wider than the array")
    return F.pad(array[None], flat, PAD_MODES[mode])[0]


def _take(a: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
    if axis is None:
        return torch.take(a, positions(indices, a.numel()))
    axis, indices = axis % a.ndim, positions(indices, a.shape[axis])
    if (axis, a.ndim) == (0, 2) and not a.is_complex():
        return F.embedding(indices, a)
    shape = (*a.shape[:axis], *indices.shape, *a.shape[axis + 1 :])
    return a.index_select(axis, indices.flatten()).reshape(shape)


def _strided_slice(
    data: Tensor,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
) -> Tensor:
    index, strides = [slice(None)] * data.ndim, strides or [1] * len(begin)
    require(all(stride > 0 for stride in strides), "negative strides")
    for axis, *bounds in zip(axes or range(data.ndim), begin, end, strides):
        index[axis] = slice(*bounds)
    return data[tuple(index)]


def _take_along_axis(arr: Tensor, indices: Tensor, axis: int | None = -1) -> Tensor:
    size = arr.numel() if axis is None else arr.shape[axis]
    return torch.take_along_dim(arr, positions(indices, size), axis)


def _block(operand: Tensor, starts: Any, sizes: Sequence[int]) -> tuple[slice, ...]:
    starts = [int(start) + (n if start < 0 else 0) for start, n in zip(starts, operand.shape)]
    starts = np.clip(starts, 0, np.subtract(operand.shape, sizes))
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes))


def _dynamic_update_slice(operand: Tensor, update: Tensor, start_indices: Any) -> Tensor:
    result = operand.clone()
    result[_block(operand, start_indices, update.shape)] = update
    return result


def _scatter_add(operand: Tensor, indices: Tensor, updates: Tensor, numbers: Any) -> Tensor:
    whole_rows = (tuple(range(1, operand.ndim)), (0,), (0,), (), ())
    require(tuple(numbers) == whole_rows and updates.shape[1:] == operand.shape[1:], "windows")
    return operand.index_add(0, positions(indices[:, 0], len(operand), negative=False), updates)


def _segment_sum(data: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
    ids = positions(segment_ids, num_segments, negative=False)
    return data.new_zeros(num_segments, *data.shape[1:]).index_add_(0, ids, data)


def _segment_max(data: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
    ids = positions(segment_ids, num_segments, negative=False)
    ids = ids.reshape(-1, *[1] * (data.ndim - 1)).expand_as(data)
    empty = data.new_full((num_segments, *data.shape[1:]), -math.inf)
    return empty.scatter_reduce(0, ids, data, "amax")


def _sort(
    a: Tensor, axis: int | None = -1, *, stable: bool = True, descending: bool = False
) -> Tensor:
    require(not a.is_complex(), "an order on complex numbers")
    a = a.flatten() if axis is None else a
    return torch.sort(a, dim=axis or 0, stable=stable, descending=descending).values


def _top_k(a: Tensor, k: int, *, axis: int = -1, mode: str = "largest") -> tuple[Tensor, ...]:
    return tuple(torch.topk(a, k, axis, largest=mode == "largest"))


def _triangle(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda m, k=0: function(m, k)


FUNCTIONS: Functions = {
    "reshape": lambda a, shape: a.reshape(listed(shape)),
    "reshape_like": lambda data, shape_like: data.reshape_as(shape_like),
    "batch_flatten": lambda data: data[..., None].flatten(1),
    "squeeze": lambda a, axis=None: a.squeeze() if axis is None else a.squeeze(axis),
    "expand_dims": _expand_dims,
    "transpose": lambda a, axes=None: a.permute(axes_of(a, None)[::-1] if axes is None else axes),
    "broadcast_to": lambda array, shape: array.broadcast_to(listed(shape)),
    "collapse_sum_to": lambda data, shape: data.sum_to_size(shape),
    "collapse_sum_like": lambda data, collapse_type: data.sum_to_size(collapse_type.shape),
    "concatenate": _concatenate,
    "stack": lambda arrays, axis=0: torch.stack(list(arrays), axis),
    "split": lambda ary, indices_or_sections, axis=0: ary.tensor_split(indices_or_sections, axis),
    "triu": _triangle(torch.triu),
    "tril": _triangle(torch.tril),
    "ravel": lambda a: a.ravel(),
    "swapaxes": lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    "moveaxis": lambda a, source, destination: a.moveaxis(source, destination),
    "tile": lambda A, reps: A.tile(listed(reps)),
    "repeat": _repeat,
    "flip": lambda m, axis=None: m.flip(axes_of(m, axis)),
    "roll": _roll,
    "pad": _pad,
    "diag": _triangle(torch.diag),
    "diagonal": lambda a, offset=0, axis1=0, axis2=1: a.diagonal(offset, axis1, axis2),
    "zeros_like": lambda a: torch.zeros_like(a),
    "ones_like": lambda a: torch.ones_like(a),
    "full_like": lambda a, fill_value: like(fill_value, a).expand_as(a).clone(),
    "full": lambda shape, fill_value: fill_value.expand(listed(shape)).clone(),
    "take": _take,
    "gather_nd": lambda data, indices: data[tuple(map(positions, indices, data.shape))],
    "strided_slice": _strided_slice,
    "take_along_axis": _take_along_axis,
    "dynamic_slice": lambda operand, starts, sizes: operand[_block(operand, starts, sizes)],
    "dynamic_update_slice": _dynamic_update_slice,
    "scatter_add": _scatter_add,
    "segment_sum": _segment_sum,
    "segment_max": _segment_max,
    "sort": _sort,
    "top_k": _top_k,
}
