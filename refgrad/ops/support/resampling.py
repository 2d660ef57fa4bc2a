"""Resampling along an axis: a banded matrix, computed in float64 when the call is traced."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.image import ResizeMethod

from refgrad.core import accumulator
from refgrad.ops.support.platforms import by_platform

WIDEST_UNROLLED = 40
SHORTEST_VECTOR = 8
SPARSEST_MATRIX = 128
MOST_FUSED_GATHERS = 16
LARGEST_MATRIX = 2**20


@dataclass(frozen=True)
class Band:
    """`y[i] = sum(weights[i, t] * x[sources[i, t]] for t)`, for an `x` of length `size`."""

    sources: np.ndarray
    weights: np.ndarray
    size: int

    @classmethod
    def of(
        cls, rows: np.ndarray, sources: np.ndarray, weights: np.ndarray, shape: tuple[int, int]
    ) -> Band:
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
    def averaging(cls, sources: np.ndarray, weights: np.ndarray, size: int) -> Band:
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

    def transposed(self) -> Band:
        return Band.of(self.sources, self.rows, self.weights, self.shape[::-1])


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
        default=partial(by_matrices, bands=bands, precision=precision),
    )


def by_matrices(x: Array, bands: Mapping[int, Band], precision: lax.PrecisionLike) -> Array:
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
    """`jnp.take`, which XLA would compute with `axis` first and then transpose.

    Indices that are repeated over the leading axes avoid that, and pay where each fetches a vector.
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


def resize_bands(
    old: tuple[int, ...], new: tuple[int, ...], method: str | ResizeMethod, antialias: bool
) -> dict[int, Band]:
    """The band of each axis whose size changes."""
    if len(old) != len(new) or any(size < 0 for size in new):
        raise ValueError(f"shape must have a size for each axis of the image {old}, not {new}")
    if any(n and not m for m, n in zip(old, new)):
        raise ValueError(f"an empty axis of the image {old} cannot be resized to {new}")
    name = method_name(method)
    changed = ((axis, m, n) for axis, (m, n) in enumerate(zip(old, new)) if m != n)
    return {axis: _resize_band(m, n, name, antialias) for axis, m, n in changed}


def method_name(method: str | ResizeMethod) -> str:
    return (
        ResizeMethod.from_string(method) if isinstance(method, str) else ResizeMethod(method)
    ).name


def _resize_band(size: int, count: int, method: str, antialias: bool) -> Band:
    rows = np.arange(count)[:, None]
    if method == "NEAREST" or not count:
        return Band((2 * rows + 1) * size // max(2 * count, 1), np.ones((count, 1)), size)
    # Positions are whole numbers, in units of 1 / (2 * count) of an old pixel.
    centres, pixel, new_pixel = (2 * rows + 1) * size, 2 * count, 2 * size
    unit = max(pixel, new_pixel) if antialias or method == "AREA" else pixel
    repeats_edges = method == "CUBIC_PYTORCH" and not antialias
    radius, kernel = (2, partial(_cubic, -0.75)) if repeats_edges else _KERNELS[method]
    reach = radius * unit // pixel + 1
    sources = centres // pixel + np.arange(-reach, reach + 1)
    distances = abs((2 * sources + 1) * count - centres)
    if method == "AREA":
        weights = np.clip(size + count - distances, 0, min(pixel, new_pixel))
    else:
        weights = np.where(distances < radius * unit, kernel(distances / unit), 0)
    return Band.averaging(sources.clip(0, size - 1) if repeats_edges else sources, weights, size)


def _cubic(slope: float, d: np.ndarray) -> np.ndarray:
    """The interpolating cubic with this slope at distance 1."""
    return (d - 1) * np.where(d < 1, (slope + 2) * d**2 - d - 1, slope * (d - 2) ** 2)


def _lanczos(radius: int, d: np.ndarray) -> np.ndarray:
    return np.sinc(d) * np.sinc(d / radius)


_KERNELS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "LINEAR": (1, lambda d: 1 - d),
    "AREA": (1, np.ones_like),
    "CUBIC": (2, partial(_cubic, -0.5)),
    "CUBIC_PYTORCH": (2, partial(_cubic, -0.5)),
    "LANCZOS3": (3, partial(_lanczos, 3)),
    "LANCZOS5": (5, partial(_lanczos, 5)),
}
