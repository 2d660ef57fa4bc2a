"""The axes of a reduction, and the shapes that go with them."""

import math
import operator
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from numpy.lib.array_utils import normalize_axis_tuple

from refgrad.core import Axis, Shaped

Axes = tuple[int, ...]


def axis_index(axis: int, ndim: int) -> int:
    (index,) = axes_of(operator.index(axis), ndim)
    return index


def axes_of(axis: Axis, ndim: int) -> Axes:
    """`axis` as sorted, non-negative indices. `None` stands for all axes."""
    return tuple(range(ndim) if axis is None else sorted(normalize_axis_tuple(axis, ndim)))


def other_axes(axes: Axes, ndim: int) -> Axes:
    return tuple(i for i in range(ndim) if i not in axes)


def kept_shape(shape: Sequence[int], axes: Axes) -> tuple[int, ...]:
    """The shape of a reduction that keeps its axes."""
    return tuple(1 if i in axes else size for i, size in enumerate(shape))


def kept(y: Array, x: Array | Shaped, axis: Axis) -> Array:
    """A reduction of `x`, or its cotangent, in the shape that broadcasts against `x`."""
    return y.reshape(kept_shape(x.shape, axes_of(axis, x.ndim)))


def dropped(y: Array, axes: Axes, keepdims: bool) -> Array:
    return y if keepdims else jnp.squeeze(y, axes)


def merged(x: Array, axes: Axes) -> tuple[Array, int]:
    """`x` with `axes` made into one axis, and that axis. Adjacent axes move no data."""
    first = axes[0] if axes else 0
    x = jnp.moveaxis(x, axes, range(first, first + len(axes)))
    before, within, after = x.shape[:first], x.shape[first:], x.shape[first + len(axes) :]
    return x.reshape(*before, math.prod(within[: len(axes)]), *after), first


def unmerged(x: Array, shape: Sequence[int], axes: Axes) -> Array:
    """The inverse of `merged`, for an array that had `shape`."""
    first = axes[0] if axes else 0
    rest = [shape[i] for i in other_axes(axes, len(shape))]
    x = x.reshape(*rest[:first], *(shape[i] for i in axes), *rest[first:])
    return jnp.moveaxis(x, range(first, first + len(axes)), axes)
