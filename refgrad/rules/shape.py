"""Gradients of the shape ops: each entry of the cotangent goes back to where it came from."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from refgrad.core import Array, Axis, Shaped, rule, sum_to
from refgrad.ops import shape as ops
from refgrad.rules.kernels import pad as padding
from refgrad.rules.numerics.placement import added_at, on_diagonal


@rule(ops.reshape)
def reshape(g: Array, a: Shaped, order: str) -> Array:
    return jnp.reshape(g, a.shape, order)


@rule(ops.reshape_like)
def reshape_like(g: Array, data: Shaped) -> tuple[Array, None]:
    return g.reshape(data.shape), None


@rule(ops.batch_flatten)
def batch_flatten(g: Array, data: Shaped) -> Array:
    return g.reshape(data.shape)


@rule(ops.squeeze)
def squeeze(g: Array, a: Shaped) -> Array:
    return g.reshape(a.shape)


@rule(ops.expand_dims)
def expand_dims(g: Array, a: Shaped) -> Array:
    return g.reshape(a.shape)


@rule(ops.transpose)
def transpose(g: Array, axes: Sequence[int] | None) -> Array:
    return g.T if axes is None else jnp.moveaxis(g, range(g.ndim), axes)


@rule(ops.broadcast_to)
def broadcast_to(g: Array, array: Shaped) -> Array:
    return sum_to(g, array.shape)


@rule(ops.collapse_sum_to)
def collapse_sum_to(g: Array, data: Shaped) -> Array:
    return jnp.broadcast_to(g, data.shape)


@rule(ops.collapse_sum_like)
def collapse_sum_like(g: Array, data: Shaped) -> tuple[Array, None]:
    return jnp.broadcast_to(g, data.shape), None


@rule(ops.concatenate)
def concatenate(
    g: Array, arrays: Shaped | Sequence[Shaped], axis: int | None
) -> Array | Sequence[Array]:
    if isinstance(arrays, Shaped):
        (count, *part), position = arrays.shape, (axis or 0) % g.ndim
        part.insert(position, count)
        return jnp.moveaxis(g.reshape(part), position, 0)
    if axis is None:
        parts = lax.split(g, [x.size for x in arrays])
        return [part.reshape(x.shape) for part, x in zip(parts, arrays)]
    return lax.split(g, [x.shape[axis] for x in arrays], axis % g.ndim)


@rule(ops.stack)
def stack(g: Array, arrays: Shaped | Sequence[Shaped], axis: int) -> Array | Sequence[Array]:
    return jnp.moveaxis(g, axis, 0) if isinstance(arrays, Shaped) else jnp.unstack(g, axis=axis)


@rule(ops.split)
def split(g: list[Array], axis: int) -> Array:
    return jnp.concatenate(g, axis)


@rule(ops.triu)
def triu(g: Array, k: int) -> Array:
    return jnp.triu(g, k)


@rule(ops.tril)
def tril(g: Array, k: int) -> Array:
    return jnp.tril(g, k)


@rule(ops.ravel)
def ravel(g: Array, a: Shaped, order: str) -> Array:
    return jnp.reshape(g, a.shape, order)


@rule(ops.swapaxes)
def swapaxes(g: Array, axis1: int, axis2: int) -> Array:
    return jnp.swapaxes(g, axis1, axis2)


@rule(ops.moveaxis)
def moveaxis(g: Array, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    return jnp.moveaxis(g, destination, source)


@rule(ops.tile)
def tile(g: Array, A: Shaped, reps: int | Sequence[int]) -> Array:
    counts = (1,) * (g.ndim - np.size(reps)) + tuple(np.ravel(reps))
    sizes = (1,) * (g.ndim - A.ndim) + A.shape
    copies = g.reshape([n for pair in zip(counts, sizes) for n in pair])
    return sum_to(copies, [n for size in sizes for n in (1, size)]).reshape(A.shape)


@rule(ops.repeat)
def repeat(
    g: Array,
    a: Shaped,
    repeats: Any,
    axis: int | None,
    total_repeat_length: int | None,
) -> Array:
    size, axis = (a.size, 0) if axis is None else (a.shape[axis], axis % a.ndim)
    if isinstance(repeats, int) and total_repeat_length is None:
        before, after = g.shape[:axis], g.shape[axis + 1 :]
        copies = g.reshape(*before, size, repeats, *after)
        return sum_to(copies, (*before, size, 1, *after)).reshape(a.shape)
    sources = ops.repeat(jnp.arange(size), repeats, total_repeat_length=total_repeat_length)
    return added_at(g, sources, axis, size).reshape(a.shape)


@rule(ops.flip)
def flip(g: Array, axis: Axis) -> Array:
    return jnp.flip(g, axis)


@rule(ops.roll)
def roll(g: Array, shift: Any, axis: Axis) -> Array:
    back = jax.tree.map(lambda n: -n if isinstance(n, int) else -jnp.asarray(n, int), shift)
    return jnp.roll(g, back, axis)


def _pad_and_save(
    array: Array,
    pad_width: ops.Widths,
    mode: str,
    constant_values: Any,
    stat_length: ops.Widths | None,
    end_values: Any,
    reflect_type: str | None,
) -> tuple[Array, Array | None]:
    result = ops.pad(
        array,
        pad_width,
        mode,
        constant_values=constant_values,
        stat_length=stat_length,
        end_values=end_values,
        reflect_type=reflect_type,
    )
    return result, result if mode in padding.ORDER_STATISTICS else None


@rule(ops.pad, forward=_pad_and_save)
def pad(
    g: Array,
    saved: Array | None,
    pad_width: ops.Widths,
    mode: str,
    constant_values: Any,
    stat_length: ops.Widths | None,
    reflect_type: str | None,
) -> tuple[Array, Array | None]:
    if mode in ("constant", "empty"):
        return padding.cropped(g, pad_width), padding.margin_sums(g, pad_width, constant_values)
    return padding.folded(g, saved, pad_width, mode, stat_length, reflect_type == "odd"), None


@rule(ops.diag)
def diag(g: Array, v: Shaped, k: int) -> Array:
    return jnp.diagonal(g, k) if v.ndim == 1 else on_diagonal(g, v.shape[0], v.shape[1], k)


@rule(ops.diagonal)
def diagonal(g: Array, a: Shaped, offset: int, axis1: int, axis2: int) -> Array:
    matrices = on_diagonal(g, a.shape[axis1], a.shape[axis2], offset)
    return jnp.moveaxis(matrices, (-2, -1), (axis1, axis2))
