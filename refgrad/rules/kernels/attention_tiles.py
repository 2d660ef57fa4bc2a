"""Cuts a score matrix into tiles, each of a few queries and all the keys that they can see.

Axes are named by letters: batch `b`, key heads `k`, query heads in a group `g`, queries `t`, keys
`s` and features `h`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from jax import Array, lax

from refgrad.core import sum_to
from refgrad.rules.numerics.platforms import largest_divisor

TILED = "bkts"
SHORT_SCORES = 2**21  # the least room in a tile, for sequences of up to two tiles' rows
WIDTHS = 4  # each width of tile is compiled apart, so widths are rounded up to this many


@dataclass(frozen=True)
class Tile:
    starts: Mapping[str, Array]
    sizes: Mapping[str, int]

    def positions(self, axis: str) -> Array:
        return self.starts[axis] + lax.iota(np.int32, self.sizes[axis])

    def cut(self, x: Array, axes: str) -> Array:
        """This tile's part of `x`, whose axes of size 1 broadcast."""
        return lax.dynamic_slice(x, *self._place(x, axes), allow_negative_indices=False)

    def add(self, total: Array, part: Array, axes: str) -> Array:
        starts, sizes = self._place(total, axes)
        updated = self.cut(total, axes) + sum_to(part, sizes)
        return lax.dynamic_update_slice(total, updated, starts, allow_negative_indices=False)

    def _place(self, x: Array, axes: str) -> tuple[tuple, tuple]:
        places = (
            (self.starts[axis], self.sizes[axis]) if axis in TILED and n > 1 else (np.int32(0), n)
            for axis, n in zip(axes, x.shape)
        )
        starts, sizes = zip(*places)
        return starts, sizes


@dataclass(frozen=True)
class Tiling:
    rows: int  # queries in a tile
    scores: int  # heads and sequences share a tile while it holds no more scores than this

    def add_up(
        self,
        parts: Callable[[Tile], Sequence[Any]],
        totals: Sequence[Any],
        axes: Sequence[str],
        sizes: Mapping[str, int],
        reach: tuple[int, int],
    ) -> list[Any]:
        """`totals`, which have these `axes`, plus the `parts` of every tile. `None` is skipped."""
        totals = list(totals)
        for shape, corners in self._tiles(sizes, reach):

            def visit(totals: list, corner: Array, shape: tuple = shape) -> tuple[list, None]:
                tile = Tile(dict(zip(TILED, corner)), dict(zip(TILED, shape)))
                added = zip(totals, parts(tile), axes)
                return [x if x is None else tile.add(x, part, a) for x, part, a in added], None

            totals, _ = lax.scan(visit, totals, corners)
        return totals

    def _tiles(
        self, sizes: Mapping[str, int], reach: tuple[int, int]
    ) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
        """Each shape of tile, with the corners of the tiles of that shape."""
        if not all(sizes[axis] for axis in "bkgts"):
            return
        # Short sequences make small products, which keep the threads busy only in large batches.
        short = max(sizes["t"], sizes["s"]) <= 2 * self.rows
        scores = max(self.scores, SHORT_SCORES) if short else self.scores
        for (rows, width), corners in self._bands(sizes["t"], sizes["s"], reach).items():
            room = scores // (sizes["g"] * rows * width)
            heads = largest_divisor(sizes["k"], room)
            batch = largest_divisor(sizes["b"], room // heads)
            grid = product(range(0, sizes["b"], batch), range(0, sizes["k"], heads), corners)
            yield (batch, heads, rows, width), np.array([(b, k, *c) for b, k, c in grid], np.int32)

    def _bands(self, queries: int, keys: int, reach: tuple[int, int]) -> dict[tuple, list[tuple]]:
        """By shape, the corners of the parts of one head's matrix that are not wholly masked."""
        before, after = reach
        tops = np.arange(0, queries, self.rows)
        rows = np.minimum(self.rows, queries - tops)
        firsts = np.maximum(tops - before, 0)
        widths = np.minimum(tops + rows + after, keys) - firsts
        step = self.rows * max(1, -(-widths.max() // (WIDTHS * self.rows)))
        widths = np.minimum(-(-widths // step) * step, widths.max())
        bands = defaultdict(list)
        for top, height, first, width in np.transpose([tops, rows, firsts, widths]).tolist():
            if width > 0:
                bands[height, width].append((top, min(first, keys - width)))
        return bands


IN_CACHE = Tiling(rows=128, scores=2**18)
ON_ACCELERATOR = Tiling(rows=1024, scores=2**27)
