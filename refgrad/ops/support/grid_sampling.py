"""Where a grid of points falls among the pixels of `[N, *space, C]`."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Neighbour(NamedTuple):
    """Along one axis, a pixel that each point draws on."""

    index: Array
    weight: Array
    slope: Array  # of the weight, by the point's coordinate


class Corner(NamedTuple):
    """A neighbour along each axis."""

    neighbours: tuple[Neighbour, ...]
    row: Array  # among the `N * prod(space)` pixels; past them all if outside the image

    def weight(self) -> Array:
        first, *rest = (neighbour.weight for neighbour in self.neighbours)
        return prod(rest, start=first)

    def slopes(self) -> Array:
        """The gradient of the weight by the point."""
        partials = [
            prod((other.weight for other in self.neighbours if other is not one), start=one.slope)
            for one in self.neighbours
        ]
        return jnp.stack(partials[::-1], -1)

    def pixels(self, x: Array) -> Array:
        return (
            lax.collapse(x, 0, -1)
            .at[self.row]
            .get(mode="fill", fill_value=0, wrap_negative_indices=False)
        )


def corners(
    shape: Sequence[int], grid: Array, mode: str, padding_mode: str, align_corners: bool
) -> Iterator[Corner]:
    """The pixels around the points of `grid`, in an array of this shape."""
    batch, *space, _ = shape
    axes = [
        _neighbours(grid[..., -1 - axis], size, mode, padding_mode, align_corners)
        for axis, size in enumerate(space)
    ]
    for neighbours in product(*axes):
        row, rows, inside = jnp.arange(batch).reshape(batch, *[1] * (grid.ndim - 2)), batch, True
        for size, (index, _, _) in zip(space, neighbours):
            row, rows, inside = (
                row * size + index,
                rows * size,
                inside & (index >= 0) & (index < size),
            )
        yield Corner(neighbours, jnp.where(inside, row, rows))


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
) -> list[Neighbour]:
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
        return [Neighbour(jnp.round(place).astype(jnp.int32), weight, jnp.zeros_like(slope))]
    left = jnp.floor(place)
    index = left.astype(jnp.int32)
    return [Neighbour(index, left + 1 - place, -slope), Neighbour(index + 1, place - left, slope)]
