"""Resampling along an axis: a banded matrix, computed in float64 when the call is traced."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refgrad.core import accumulator
from refgrad.rules.numerics.platforms import by_platform

WIDEST_UNROLLED = 40  # a wider band is one gather and a sum, to keep compiling quick
SHORTEST_VECTOR = 8  # entries that one index must fetch, for repeating the indices to pay
SPARSEST_MATRIX = 128  # columns per band entry, up to which a product beats last-axis gathers
MOST_FUSED_GATHERS = 16  # for each entry of the result, before an axis's result is written out
LARGEST_MATRIX = 2**20  # entries


@dataclass(frozen=True)
class Band:
    """`y[i] = sum(weights[i, t] * x[sources[i, t]] for t)`, for an `x` of length `size`."""

    sources: np.ndarray
    weights: np.ndarray
    size: int

    @classmethod
    def of(
        cls, rows: np.ndarray, sources: np.ndarray, weights: np.ndarray, shape: tuple[int, int]
    ) -> Self:
        """The matrix of this shape with these entries."""
        rows, sources, weights = (
            x[weights != 0] for x in np.broadcast_arrays(rows, sources, weights)
        )
        order = np.argsort(rows, kind="stable")
        rows, sources, weights = rows[order], sources[order], weights[order]
        slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
        packed = (shape[0], slots.max(initial=0) + 1)
        band = cls(np.zeros(packed, np.int32), np.zeros(packed), shape[1])
        band.sources[rows, slots], band.weights[rows, slots] = sources, weights
        return band

    @classmethod
    def averaging(cls, sources: np.ndarray, weights: np.ndarray, size: int) -> Self:
        """The weighted means of those of each row's `sources` that exist."""
        weights = np.where((sources >= 0) & (sources < size), weights, 0)
        rows = np.arange(len(sources))[:, None]
        return cls.of(rows, sources, weights / weights.sum(1, keepdims=True), (len(sources), size))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.sources), self.size

    @property
    def width(self) -> int:
        return self.sources.shape[1]

    @property
    def rows(self) -> np.ndarray:
        return np.arange(len(self.sources))[:, None]

    @property
    def suits_matrix(self) -> bool:
        """Whether the dense matrix is small, and does more than copy entries, which is exact."""
        return prod(self.shape) <= LARGEST_MATRIX and not np.isin(self.weights, (0, 1)).all()

    def transposed(self) -> Self:
        return self.of(self.sources, self.rows, self.weights, self.shape[::-1])


def resample(x: Array, bands: Mapping[int, Band], precision: lax.PrecisionLike) -> Array:
    """`x` with each band applied along its axis."""
    if not bands:
        return x
    shape = [bands[axis].shape[0] if axis in bands else n for axis, n in enumerate(x.shape)]
    if not (x.size and all(shape)):
        return jnp.zeros_like(x, shape=shape)
    return by_platform(
        x,
        cpu=partial(_by_gathers, bands=bands, precision=precision),
        default=partial(_by_matrices, bands=bands, precision=precision),
    )


def transposed(bands: Mapping[int, Band]) -> dict[int, Band]:
    return {axis: band.transposed() for axis, band in bands.items()}


def _by_matrices(x: Array, bands: Mapping[int, Band], precision: lax.PrecisionLike) -> Array:
    for axis, band in bands.items():
        x = _multiplied(x, band, axis, precision) if band.suits_matrix else _gathered(x, band, axis)
    return x


def _by_gathers(x: Array, bands: Mapping[int, Band], precision: lax.PrecisionLike) -> Array:
    """Narrow bands fuse into one pass, whose work is the product of their widths.

    Later axes cost more to gather along, so they are taken while the array is at its smallest.
    """
    shrinking = [axis for axis in sorted(bands) if bands[axis].shape[0] < bands[axis].size]
    fused = 1
    for axis in shrinking + sorted(bands.keys() - shrinking, reverse=True):
        band = bands[axis]
        if axis == x.ndim - 1 and band.suits_matrix and band.size <= SPARSEST_MATRIX * band.width:
            x, fused = _multiplied(x, band, axis, precision), 1
            continue
        if fused > 1 and fused * band.width > MOST_FUSED_GATHERS:
            x, fused = lax.optimization_barrier(x), 1
        x, fused = _gathered(x, band, axis), fused * band.width
    return x


def _gathered(x: Array, band: Band, axis: int) -> Array:
    def terms(sources: np.ndarray, weights: np.ndarray) -> Array:
        weights = weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1))
        products = take(x, sources, axis) * weights.astype(accumulator(x.dtype))
        return products if weights.all() else jnp.where(weights == 0, 0, products)

    if band.width > WIDEST_UNROLLED:
        return terms(band.sources, band.weights).sum(axis + 1).astype(x.dtype)
    first, *rest = map(terms, band.sources.T, band.weights.T)
    return sum(rest, first).astype(x.dtype)


def take(x: Array, indices: np.ndarray, axis: int) -> Array:
    """`jnp.take`, without XLA's habit of putting `axis` first and transposing afterwards.

    Repeating the indices over the leading axes avoids that, and pays if each fetches a vector.
    """
    if prod(x.shape[axis + 1 :]) < SHORTEST_VECTOR:
        return jnp.take(x, indices, axis, mode="clip")
    gather = partial(jnp.take, axis=0, mode="clip")
    for _ in range(axis):
        gather = jax.vmap(gather)
    return gather(x, jnp.broadcast_to(indices, x.shape[:axis] + indices.shape))


def _multiplied(x: Array, band: Band, axis: int, precision: lax.PrecisionLike) -> Array:
    weights = band.weights.astype(x.dtype)
    matrix = jnp.zeros(band.shape, x.dtype).at[band.rows, band.sources].add(weights)
    return jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 1), precision=precision), -1, axis)
