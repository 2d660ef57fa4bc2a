"""Sums and counts along axes, arranged so that XLA's CPU backend fuses and vectorizes them."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import BoolArray, Shaped
from refgrad.ops.arguments.axes import Axes

LARGE = 4096  # entries from which a tuned formulation repays its compile time
FOLD = 8  # the longest reduction that the compiler reliably unrolls, and so vectorizes across
LANES = 16  # float32 entries in the widest vector register


def count(x: Array | Shaped, axes: Axes, where: BoolArray | None) -> Array:
    """How many entries of `x` each reduction takes in, as a real float."""
    dtype = jnp.finfo(x.dtype).dtype
    if where is None:
        return jnp.asarray(float(math.prod(x.shape[i] for i in axes)), dtype)
    return tally(jnp.broadcast_to(jnp.asarray(where, bool), x.shape), axes).astype(dtype)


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
        # reduce_precision changes no bit, but keeps later operations out of the library's call.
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
