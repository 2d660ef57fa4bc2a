"""`grid_sample` as gathers of whole pixels from `[N, *space, C]`, within a margin of zeros."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refgrad.ops.arguments.resampling import check_grid
from refgrad.rules.kernels.sliding_windows import pad_space

MARGIN = (1, 2)  # of zeros around the image, within which every point's neighbours lie


class Neighbours(NamedTuple):
    """Along one axis, the pixels that each point draws on. They are adjacent."""

    first: Array
    weights: list[Array]
    slopes: list[Array]  # of the weights, by the point's coordinate


class Cells(NamedTuple):
    """The box of pixels around each point."""

    axes: list[Neighbours]
    rows: list[Array]  # where each pixel of the cells is, in the result of `_with_margin`

    @classmethod
    def around(
        cls, grid: Array, space: Sequence[int], mode: str, padding_mode: str, align_corners: bool
    ) -> Self:
        axes, rows = [], [lax.broadcasted_iota(np.int32, grid.shape[:-1], 0)]
        for size, coordinate in zip(space, jnp.unstack(grid, axis=-1)[::-1]):
            axis = _neighbours(coordinate, size, mode, padding_mode, align_corners)
            starts = (row * (size + sum(MARGIN)) + MARGIN[0] + axis.first for row in rows)
            rows = [start + step for start in starts for step in range(len(axis.weights))]
            axes.append(axis)
        return cls(axes, rows)

    def weights(self, differentiated: int | None = None) -> list[Array]:
        """The weight of each pixel of the cells, or its derivative along one axis."""
        factors = (a.slopes if i == differentiated else a.weights for i, a in enumerate(self.axes))
        return [reduce(jnp.multiply, each)[..., None] for each in product(*factors)]

    def mix(self, pixels: Array, differentiated: int | None = None) -> Array:
        """The interpolated pixels, or their derivative along one axis."""
        terms = zip(self.weights(differentiated), self.rows)
        return reduce(jnp.add, (w * jnp.take(pixels, row, 0, mode="clip") for w, row in terms))


def forward(
    x: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Array, None]:
    check_grid(x.shape, grid.shape, mode, padding_mode)
    cells = Cells.around(grid, x.shape[1:-1], mode, padding_mode, align_corners)
    return cells.mix(_with_margin(x)), None


def image_gradient(g: Array, x: Array, cells: Cells) -> Array:
    dx = jnp.zeros_like(_with_margin(x))
    for weight, row in zip(cells.weights(), cells.rows):
        dx = dx.at[row].add(weight * g, mode="clip")
    return _without_margin(dx, x.shape)


def grid_gradient(g: Array, x: Array, cells: Cells) -> Array:
    # The barriers keep each axis's gathers in one fused pass. Without them, XLA stores the pixels
    # that the axes share.
    copies = lax.optimization_barrier([_with_margin(x)] * len(cells.axes))
    products = [lax.optimization_barrier(g * cells.mix(p, axis)) for axis, p in enumerate(copies)]
    return jnp.stack([p.sum(-1) for p in products[::-1]], -1)


def _with_margin(x: Array) -> Array:
    """The pixels of all the images and their margins, as the rows of a matrix."""
    return lax.collapse(pad_space(x, [MARGIN] * (x.ndim - 2)), 0, -1)


def _without_margin(pixels: Array, shape: Sequence[int]) -> Array:
    """The inverse of `_with_margin`, for images of this shape."""
    batch, *space, channels = shape
    images = pixels.reshape(batch, *(size + sum(MARGIN) for size in space), channels)
    return pad_space(images, [(-MARGIN[0], -MARGIN[1])] * len(space))


def _neighbours(
    coordinate: Array, size: int, mode: str, padding_mode: str, align_corners: bool
) -> Neighbours:
    scale = (size - 1 if align_corners else size) / 2
    slope = jnp.full_like(coordinate, scale)
    if padding_mode == "reflection":
        phase = coordinate - 4 * jnp.round(coordinate / 4)
        mirrored = abs(phase) > 1
        coordinate = jnp.where(mirrored, 2 * jnp.sign(phase) - phase, phase)
        slope = jnp.where(mirrored, -slope, slope)
    place = coordinate * scale + (size - 1) / 2
    low, high = (-1, size) if padding_mode == "zeros" else (0, size - 1)
    below, above = place <= low, place >= high
    # From `size` on both neighbours are zeros, so a point outside meets no pixel, not even a NaN.
    place = jnp.where(below, size if padding_mode == "zeros" else 0, jnp.where(above, high, place))
    slope = jnp.where(below | above, 0, slope)
    if mode == "nearest":
        nowhere = jnp.isnan(place)
        nearest = jnp.where(nowhere, size, jnp.round(place)).astype(np.int32)
        return Neighbours(nearest, [jnp.where(nowhere, place, 1)], slopes=[])
    left = jnp.floor(place)
    return Neighbours(left.astype(np.int32), [left + 1 - place, place - left], [-slope, slope])
