"""The axes of a reduction, and sums along them."""

import math
import operator
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

from refgrad.core import Axis, BoolArray, Shaped

Axes = tuple[int, ...]

LARGE = 4096  # entries from which a tuned formulation repays its compile time
FOLD = 8  # the longest reduction that the compiler reliably unrolls, and so vectorizes across
LANES = 16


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


def count(x: Array | Shaped, axes: Axes, where: BoolArray | None) -> Array:
    """How many entries of `x` each reduction takes in, as a real float."""
    dtype = jnp.finfo(x.dtype).dtype
    if where is None:
        return jnp.asarray(float(math.prod(x.shape[i] for i in axes)), dtype)
    return jnp.sum(jnp.broadcast_to(where, x.shape), axes, keepdims=True).astype(dtype)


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


def sums(terms: Sequence[Array], axes: Axes) -> list[Array]:
    """The sums of one or two arrays of one shape, with the axes kept.

    On the CPU they take a single pass over whatever the terms are computed from.
    """

    def separately(*terms: Array) -> list[Array]:
        return [jnp.sum(term, axes, keepdims=True) for term in terms]

    x = terms[0]
    if x.size < LARGE or not axes or x.dtype not in (jnp.float32, jnp.float64):
        return separately(*terms)
    axis = max(axes, key=lambda i: _foldable(x.shape, i))
    fold = _foldable(x.shape, axis)
    if fold < 4:
        return separately(*terms)
    return lax.platform_dependent(
        *terms, cpu=lambda *terms: _folded_sums(terms, axes, axis, fold), default=separately
    )


def _foldable(shape: Sequence[int], axis: int) -> int:
    """How many slices of `axis` to add at once, each long enough to fill a vector."""
    most = min(FOLD, shape[axis], math.prod(shape[axis:]) // LANES)
    return next((n for n in range(most, most // 2, -1) if shape[axis] % n == 0), most)


def _folded_sums(terms: Sequence[Array], axes: Axes, axis: int, fold: int) -> list[Array]:
    # XLA hands a real sum to a library that first stores any term it cannot compute itself, or
    # that has another use. A complex sum stays in one fused loop, and carries two terms at once.
    z = lax.complex(terms[0], terms[-1])
    whole = z.shape[axis] // fold * fold
    slices = lax.slice_in_dim(z, 0, whole, axis=axis)
    slices = slices.reshape(*z.shape[:axis], fold, -1, *z.shape[axis + 1 :])
    partial = [slices.sum(axis)]
    if whole < z.shape[axis]:
        partial.append(lax.slice_in_dim(z, whole, None, axis=axis))
    # Stacked, so that the library's kernel for the last step does not take in what uses the sums.
    stacked = [jnp.stack([p.real, p.imag]) for p in partial]
    totals = sum(jnp.sum(p, [i + 1 for i in axes], keepdims=True) for p in stacked)
    return list(totals)[: len(terms)]
