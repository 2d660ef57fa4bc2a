"""Gradients of the indexing ops: a read's is a write, and a write's is a read."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import ScatterDimensionNumbers

from refgrad.core import Array, Shaped, rule
from refgrad.ops import indexing as ops
from refgrad.ops.arguments.indices import Mode, slices, tuple_index, wide
from refgrad.rules.kernels import interp as interpolation
from refgrad.rules.kernels import ranking, scatter
from refgrad.rules.kernels.interp import End
from refgrad.rules.numerics.placement import added_along, added_at, placed, spread, summed_into
from refgrad.rules.numerics.poles import nan_where


@rule(ops.take)
def take(
    g: Array, a: Shaped, indices: Array, axis: int | None, mode: str | None, unique_indices: bool
) -> Array:
    size, axis = (a.size, 0) if axis is None else (a.shape[axis], axis % a.ndim)
    indices = wide(indices)
    return added_at(
        g,
        indices % max(size, 1) if mode == "wrap" else indices,
        axis,
        size,
        mode="clip" if mode == "clip" else "drop",
        wrap_negative_indices=mode != "clip",
        unique_indices=unique_indices and mode in (None, "fill"),
    ).reshape(a.shape)


@rule(ops.gather_nd)
def gather_nd(g: Array, data: Shaped, indices: Array, batch_dims: int, mode: Mode) -> Array:
    index = tuple_index(data.shape, indices, batch_dims)
    return summed_into(data.shape, index, g, mode=mode)


@rule(ops.strided_slice)
def strided_slice(
    g: Array,
    data: Shaped,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int] | None,
    axes: Sequence[int] | None,
    slice_mode: str,
) -> Array:
    return spread(g, slices(data.shape, begin, end, strides, axes, slice_mode), data.shape)


@rule(ops.take_along_axis)
def take_along_axis(
    g: Array, arr: Shaped, indices: Array, axis: int | None, mode: Mode, wrap_negative_indices: bool
) -> Array:
    shape, axis = ((arr.size,), 0) if axis is None else (arr.shape, axis)
    mode = "drop" if mode == "one_hot" else mode
    return added_along(
        g, wide(indices), axis, shape, mode=mode, wrap_negative_indices=wrap_negative_indices
    ).reshape(arr.shape)


@rule(ops.dynamic_slice)
def dynamic_slice(
    g: Array, operand: Shaped, start_indices: Any, allow_negative_indices: Any
) -> Array:
    zeros = jnp.zeros_like(g, shape=operand.shape)
    return lax.dynamic_update_slice(
        zeros, g, wide(start_indices), allow_negative_indices=allow_negative_indices
    )


@rule(ops.dynamic_update_slice)
def dynamic_update_slice(
    g: Array, update: Shaped, start_indices: Any, allow_negative_indices: Any
) -> tuple[Array, Array]:
    block = {"start_indices": wide(start_indices), "allow_negative_indices": allow_negative_indices}
    return (
        lax.dynamic_update_slice(g, jnp.zeros_like(g, shape=update.shape), **block),
        lax.dynamic_slice(g, slice_sizes=update.shape, **block),
    )


@rule(ops.scatter_add)
def scatter_add(
    g: Array,
    scatter_indices: Array,
    updates: Shaped,
    dimension_numbers: ScatterDimensionNumbers,
    mode: Mode,
) -> tuple[Array, Array]:
    layout = wide(scatter_indices), updates.shape, dimension_numbers, mode
    return g, scatter.read_back(g, *layout, 0)


def _scatter_set_kernel(
    operand: Array,
    scatter_indices: Array,
    updates: Array,
    dimension_numbers: ScatterDimensionNumbers,
    indices_are_sorted: bool,
    unique_indices: bool,
    mode: Mode,
) -> tuple[Array, None]:
    arguments = operand, wide(scatter_indices), updates, dimension_numbers
    jax.eval_shape(lambda: ops.scatter_set(*arguments, mode=mode))  # raises on bad arguments
    return scatter.overwritten(*arguments, mode, indices_are_sorted, unique_indices), None


@rule(ops.scatter_set, forward=_scatter_set_kernel)
def scatter_set(
    g: Array,
    scatter_indices: Array,
    updates: Shaped,
    dimension_numbers: ScatterDimensionNumbers,
    mode: Mode,
) -> tuple[Array, Array]:
    layout = wide(scatter_indices), updates.shape, dimension_numbers, mode
    written, wins = scatter.last_writers(g.shape, *layout)
    return jnp.where(written, 0, g), jnp.where(wins, scatter.read_back(g, *layout, 0), 0)


def _of_segments(x: Array, segment_ids: Array, mode: Mode) -> Array:
    """For each id its segment's row of `x`, and zeros if it was dropped."""
    if x.size == 0:
        return jnp.zeros_like(x, shape=segment_ids.shape + x.shape[1:])
    options: dict[str, Any] = {"mode": mode or "fill", "wrap_negative_indices": False}
    return x.at[wide(segment_ids)].get(**options, fill_value=0)


@rule(ops.segment_sum)
def segment_sum(g: Array, segment_ids: Array, mode: Mode) -> Array:
    return _of_segments(g, segment_ids, mode)


@rule(ops.segment_max)
def segment_max(g: Array, data: Array, result: Array, segment_ids: Array, mode: Mode) -> Array:
    is_top = (data == _of_segments(result, segment_ids, mode)) & (data > -jnp.inf)
    count = ops.segment_sum(is_top.astype(g.dtype), segment_ids, len(result), mode=mode)
    share = nan_where(jnp.isnan(result), g / jnp.maximum(count, 1))
    return jnp.where(is_top | jnp.isnan(data), _of_segments(share, segment_ids, mode), 0)


def _sort_and_save(
    a: Array, axis: int | None, kind: None, order: None, descending: bool
) -> tuple[Array, Array]:
    jax.eval_shape(lambda: ops.sort(a, axis, kind=kind, order=order))  # raises on a bad option
    lines = a.ravel() if axis is None else jnp.moveaxis(a, axis, -1)
    sources = ranking.ascending(lines)
    sources = jnp.flip(sources, -1) if descending else sources
    return jnp.moveaxis(ranking.picked(lines, sources), -1, axis or 0), sources


@rule(ops.sort, forward=_sort_and_save)
def sort(g: Array, a: Shaped, axis: int | None, saved: Array) -> Array:
    lines = placed(jnp.moveaxis(g, axis or 0, -1), saved, -1, saved.shape)
    return jnp.moveaxis(lines, -1, axis or 0).reshape(a.shape)


def _top_k_and_save(
    operand: Array, k: int, axis: int, mode: str
) -> tuple[tuple[Array, Array], Array]:
    jax.eval_shape(lambda: ops.top_k(operand, k, axis=axis, mode=mode))  # raises on a bad option
    lines = jnp.moveaxis(operand, axis, -1)
    chosen = ranking.largest(lines if mode == "largest" else -lines, k)
    best, positions = (jnp.moveaxis(x, -1, axis) for x in (ranking.picked(lines, chosen), chosen))
    return (best, positions), positions


@rule(ops.top_k, forward=_top_k_and_save)
def top_k(g: tuple[Array, Any], operand: Shaped, axis: int, saved: Array) -> Array:
    return placed(g[0], saved, axis, operand.shape)


@rule(ops.interp, forward=interpolation.forward)
def interp(
    g: Array, x: Array, xp: Array, fp: Array, left: End, right: End, period: Any, saved: Array
) -> tuple[Array | None, ...]:
    return interpolation.backward(g, x, xp, fp, left, right, period, saved)
