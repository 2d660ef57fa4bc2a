"""The indices and slices of the indexing ops, checked and put in the form that JAX takes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from numpy.lib.array_utils import normalize_axis_tuple

from refgrad.core import Array

Mode = str | lax.GatherScatterMode | None

NARROW = (jnp.int4, jnp.uint4, jnp.int8, jnp.uint8, jnp.int16, jnp.uint16)


def wide(indices: Any) -> Any:
    """Integers of at least 32 bits. JAX compares narrower ones with sizes that they cannot hold."""

    def widen(x: Any) -> Any:
        return jnp.asarray(x, jnp.int32) if jnp.result_type(x) in NARROW else x

    return jax.tree.map(widen, indices)


def tuple_index(shape: Sequence[int], indices: Array, batch_dims: int) -> tuple[Array, ...]:
    """`gather_nd`'s indices as a NumPy index."""
    batch = tuple(shape[:batch_dims])
    if indices.ndim == 0 or not 0 < len(indices) <= len(shape) - batch_dims:
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {shape}")
    if batch_dims < 0 or indices.shape[1 : 1 + batch_dims] != batch:
        raise ValueError(f"indices of shape {indices.shape} lack the batch axes {batch}")
    return (*jnp.indices(indices.shape[1:], sparse=True)[:batch_dims], *wide(indices))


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
