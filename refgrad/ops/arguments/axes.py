"""The axes of a reduction, and sums along them."""

import functools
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
    return tally(jnp.broadcast_to(jnp.asarray(where, bool), x.shape), axes).astype(dtype)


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

    On the CPU they take a single pass over whatever the terms are computed from. XLA hands a real
    sum to a library, after storing any term that has another use or that the library cannot
    compute. A complex sum stays in one fused loop, and carries two terms at once.
    """

    def separately(*terms: Array) -> list[Array]:
        return [jnp.sum(term, axes, keepdims=True) for term in terms]

    def together(*terms: Array) -> list[Array]:
        pairs = lax.complex(terms[0], terms[-1])
        stacks = (jnp.stack([z.real, z.imag][: len(terms)]) for z in _folded(pairs, axes))
        totals = (jnp.sum(stack, [i + 1 for i in axes], keepdims=True) for stack in stacks)
        # A rounding that changes nothing keeps the library from taking in what follows.
        info = jnp.finfo(terms[0].dtype)
        return list(lax.reduce_precision(functools.reduce(jnp.add, totals), info.nexp, info.nmant))

    if terms[0].dtype in (jnp.float32, jnp.float64) and _folding_pays(terms[0], axes):
        return lax.platform_dependent(*terms, cpu=together, default=separately)
    return separately(*terms)


def tally(mask: Array, axes: Axes) -> Array:
    """How many entries along `axes` are true, with the axes kept."""

    def plainly(mask: Array) -> Array:
        return jnp.sum(mask, axes, keepdims=True, dtype=jnp.int32)

    def by_folding(mask: Array) -> Array:
        return functools.reduce(jnp.add, map(plainly, _folded(mask.astype(jnp.int16), axes)))

    if _folding_pays(mask, axes):
        return lax.platform_dependent(mask, cpu=by_folding, default=plainly)
    return plainly(mask)


def _folding_pays(x: Array, axes: Axes) -> bool:
    return x.size >= LARGE and any(_fold(x.shape, axis) >= FOLD // 2 for axis in axes)


def _fold(shape: Sequence[int], axis: int) -> int:
    """How many slices of `axis` to add at once, each long enough to fill a vector."""
    most = min(FOLD, shape[axis], math.prod(shape[axis:]) // LANES)
    return next((n for n in range(most, most // 2, -1) if shape[axis] % n == 0), most)


def _folded(x: Array, axes: Axes) -> list[Array]:
    """Smaller arrays that together have the same sum along `axes`."""
    axis = max(axes, key=lambda i: _fold(x.shape, i))
    fold = _fold(x.shape, axis)
    whole = x.shape[axis] // fold * fold
    slices = lax.slice_in_dim(x, 0, whole, axis=axis)
    slices = slices.reshape(*x.shape[:axis], fold, -1, *x.shape[axis + 1 :])
    rest = [lax.slice_in_dim(x, whole, None, axis=axis)] if whole < x.shape[axis] else []
    return [slices.sum(axis, x.dtype), *rest]
