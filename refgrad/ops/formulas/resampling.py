"""Resamplings that JAX lacks, or computes with rounded positions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.ndimage import map_coordinates


def nearest_pixels(image: Array, shape: Sequence[int]) -> Array:
    """New pixel `i` of `n` is old pixel `floor((i + 1/2) * m / n)` of `m`."""
    for axis, (m, n) in enumerate(zip(image.shape, shape)):
        if m != n:
            sources = [(2 * i + 1) * m // (2 * n) for i in range(n)]
            image = jnp.take(image, np.array(sources, int), axis)
    return image


def bin_means(x: Array, count: int, axis: int) -> Array:
    """Cuts the axis into `count` equal parts, and averages the pixels that each overlaps."""
    size = x.shape[axis]
    part, pixel = np.ogrid[:count, :size]
    overlaps = (part * size < (pixel + 1) * count) & (pixel * count < (part + 1) * size)
    weights = (overlaps / overlaps.sum(1, keepdims=True)).astype(x.dtype)
    means = jnp.tensordot(x, weights, (axis, 1), precision=lax.Precision.HIGHEST)
    return jnp.moveaxis(means, -1, axis)


def pixel_positions(coordinate: Array, size: int, padding_mode: str, align_corners: bool) -> Array:
    """Coordinates that span an axis from -1 to 1, as fractional indices of its pixels."""
    fraction = (coordinate + 1) / 2
    if padding_mode == "reflection":
        fraction = 1 - abs(fraction % 2 - 1)
    position = fraction * (size - 1) if align_corners else fraction * size - 0.5
    return position.clip(-1, size) if padding_mode == "zeros" else position.clip(0, size - 1)


def interpolated(x: Array, positions: list[Array], mode: str) -> Array:
    """Each image of `[N, *space, C]` at its positions, with zeros around it."""

    def plane(pixels: Array, positions: list[Array]) -> Array:
        if mode == "bilinear":
            return map_coordinates(pixels, positions, order=1)
        # Left to itself, `map_coordinates` rounds halves away from zero, and NaN to zero.
        nearest = map_coordinates(pixels, [jnp.round(p) for p in positions], order=0)
        return jnp.where(jnp.isnan(sum(positions)), jnp.nan, nearest)

    return jax.vmap(jax.vmap(plane, (-1, None), -1))(x, positions)
