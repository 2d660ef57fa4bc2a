"""The transpose of each padding mode. The last axis is padded last, so it is undone first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from refgrad.core import Array, sum_to, widened
from refgrad.ops.shape import Widths
from refgrad.rules.numerics.poles import nan_where

ORDER_STATISTICS = ("maximum", "minimum", "median")


@dataclass(frozen=True)
class Side:
    """One end of an axis. Distances are counted from it, inwards."""

    axis: int
    is_start: bool

    def cut(self, x: Array, length: int) -> Sequence[Array]:
        """The outermost `length` entries of `x`, and the others."""
        sizes, step = [length, x.shape[self.axis] - length], 1 if self.is_start else -1
        return lax.split(x, sizes[::step], self.axis)[::step]

    def add(self, x: Array, part: Array, distance: int = 0) -> Array:
        """Adds in place, so that the cost is that of `part`."""
        length = part.shape[self.axis]
        start = distance if self.is_start else x.shape[self.axis] - length - distance
        total = lax.slice_in_dim(x, start, start + length, axis=self.axis) + part
        return lax.dynamic_update_slice_in_dim(x, total, start, self.axis)

    def total(self, x: Array) -> Array:
        return jnp.sum(x, self.axis, keepdims=True)


def cropped(x: Array, pad_width: Widths, first_axis: int = 0) -> Array:
    """`x` without its margins on this axis and the later ones."""
    kept = [slice(a, n - b) for n, (a, b) in zip(x.shape, _pairs(pad_width, x.ndim))]
    return x[(..., *kept[first_axis:])]


def margin_sums(g: Array, pad_width: Widths, constant_values: Any) -> Array | None:
    """The cotangent of `constant_values`. A corner belongs to the later axis."""
    if constant_values is None or g.ndim == 0:
        return None
    sums = [
        widened(side.cut(cropped(g, pad_width, axis + 1), width)[0]).sum()
        for axis, widths in enumerate(_pairs(pad_width, g.ndim))
        for side, width in zip(_sides(axis), widths)
    ]
    return sum_to(jnp.stack(sums).reshape(-1, 2), jnp.asarray(constant_values).shape)


def folded(
    g: Array,
    result: Array | None,
    pad_width: Widths,
    mode: str,
    stat_length: Widths | None,
    odd: bool,
) -> Array:
    """The cotangent of an array whose margins were made from its own entries."""
    g = widened(g)
    for axis, widths in reversed(list(enumerate(_pairs(pad_width, g.ndim)))):
        size = g.shape[axis] - sum(widths)
        lengths = (size, size) if stat_length is None else _pairs(stat_length, g.ndim)[axis]
        margins = []
        for side, width, length in zip(_sides(axis), widths, lengths):
            if width:
                margin, g = side.cut(g, width)
                margins.append((side, margin, min(length, size)))
        for side, margin, length in margins:
            if mode == "edge" or (size == 1 and mode != "linear_ramp"):
                g = side.add(g, side.total(margin))
            elif mode == "linear_ramp":
                g = side.add(g, side.total(margin * _ramp(margin, side)))
            elif mode in ("wrap", "reflect", "symmetric"):
                g = _fold_copies(g, margin, side, mode, odd)
            elif result is None:
                mean = side.total(margin) / length
                g = side.add(g, jnp.repeat(mean, length, axis))
            else:
                window, _ = side.cut(cropped(result, pad_width, axis), length)
                g = side.add(g, _shared(side.total(margin), window, axis, mode))
    return g


def _fold_copies(g: Array, margin: Array, side: Side, mode: str, odd: bool) -> Array:
    """Adds a margin made of copies of the array, each taken from its inner neighbour."""
    skipped = int(mode == "reflect")
    period, width = g.shape[side.axis] - skipped, margin.shape[side.axis]
    if width > period:
        g = jnp.concatenate([margin, g] if side.is_start else [g, margin], side.axis)
    for remaining in reversed(range(0, width, period)):
        length = min(period, width - remaining)
        copy, g = side.cut(g, length) if width > period else (margin, g)
        if mode == "wrap":
            g = side.add(g, copy, period - length)
        elif odd:
            g = side.add(side.add(g, 2 * side.total(copy)), -jnp.flip(copy, side.axis), skipped)
        else:
            g = side.add(g, jnp.flip(copy, side.axis), skipped)
    return g


def _ramp(margin: Array, side: Side) -> Array:
    """How much of the edge is in each entry of a linear ramp."""
    width = margin.shape[side.axis]
    steps = lax.broadcasted_iota(jnp.finfo(margin.dtype).dtype, margin.shape, side.axis)
    return (steps if side.is_start else width - 1 - steps) / width


def _shared(g: Array, window: Array, axis: int, mode: str) -> Array:
    """The cotangent of an order statistic, divided among the entries that decide it."""
    if mode == "median":
        rank, size = jnp.argsort(jnp.argsort(window, axis), axis), window.shape[axis]
        chosen = (rank == size // 2) | (rank == (size - 1) // 2)
    else:
        extreme = jnp.max if mode == "maximum" else jnp.min
        chosen = window == extreme(window, axis, keepdims=True)
    undefined = jnp.isnan(window)
    count = jnp.maximum(jnp.sum(chosen, axis, keepdims=True), 1).astype(g.dtype)
    return jnp.where(chosen | undefined, nan_where(undefined, g / count), 0)


def _pairs(widths: Widths, ndim: int) -> list[list[int]]:
    return np.broadcast_to(widths, (ndim, 2)).tolist()


def _sides(axis: int) -> tuple[Side, Side]:
    return Side(axis, is_start=True), Side(axis, is_start=False)
