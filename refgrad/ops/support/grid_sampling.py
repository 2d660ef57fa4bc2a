"""Where a grid of points falls among the pixels of `[N, *space, C]`."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refgrad.ops.support.sliding_windows import pad_space

MARGIN = (1, 2)  # of zeros around the image, within which every point's neighbours lie


class Neighbours(NamedTuple):
    """Along one axis, the pixels that each point draws on. They are adjacent."""

    first: Array
    weights: list[Array]
    slopes: list[Array]  # of the weights, by the point's coordinate


class Cells(NamedTuple):
    """The box of pixels around each point."""

    axes: list[Neighbours]
    rows: list[Array]  # where each pixel of the cells is, in the result of `with_margin`

    @classmethod
    def around(
        cls, grid: Array, space: Sequence[int], mode: str, padding_mode: str, align_corners: bool
    ) -> Cells:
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


def with_margin(x: Array) -> Array:
    """The pixels of all the images and their margins, as the rows of a matrix."""
    return lax.collapse(pad_space(x, [MARGIN] * (x.ndim - 2)), 0, -1)


def without_margin(pixels: Array, shape: Sequence[int]) -> Array:
    """The inverse of `with_margin`, for images of this shape."""
    batch, *space, channels = shape
    images = pixels.reshape(batch, *(size + sum(MARGIN) for size in space), channels)
    return pad_space(images, [(-MARGIN[0], -MARGIN[1])] * len(space))


def check_grid(x: Sequence[int], grid: Sequence[int], mode: str, padding_mode: str) -> None:
    if len(x) < 3 or len(grid) < 2 or grid[0] != x[0] or grid[-1] != len(x) - 2 or 0 in x[1:-1]:
        raise ValueError(
            f"x must be [N, *space, C] with some pixels, and grid [N, *points, len(space)], "
            f"not {x} and {grid}"
        )
    if mode not in ("bilinear", "nearest"):
        raise ValueError(f"mode must be 'bilinear' or 'nearest', not {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(
            f"padding_mode must be 'zeros', 'border' or 'reflection', not {padding_mode!r}"
        )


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
    place = jnp.where(below, low, jnp.where(above, high, place))
    slope = jnp.where(below | above, 0, slope)
    if mode == "nearest":
        weight = jnp.where(jnp.isnan(place), place, 1)
        return Neighbours(jnp.round(place).astype(np.int32), [weight], [jnp.zeros_like(slope)])
    left = jnp.floor(place)
    return Neighbours(left.astype(np.int32), [left + 1 - place, place - left], [-slope, slope])
