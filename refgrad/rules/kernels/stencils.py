"""The transpose of taking windows, with no scatter."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refgrad.rules.kernels.sliding_windows import MOST_UNROLLED, Windows, pad_space, slice_space


def spread(
    term: Callable[..., Array],
    windows: Windows,
    per_window: tuple[Array, ...],
    per_tap: Array,
    *,
    most_unrolled: int = MOST_UNROLLED,
) -> Array:
    """For each position, the sum of `term(*per_window, per_tap)` over the taps that fall on it.

    Space is cut into cells of one stride, so window `i` starts in cell `i` and covers a few more.
    Each of those shifts is one term, broadcast within the cells, whatever the stride.
    """
    shifts, taps = _taps_by_cell(windows)
    cells = [-(-size // stride) for size, stride in zip(windows.space, windows.strides)]
    before = shifts.max(0)
    padding = list(zip(before, cells - shifts.min(0) - windows.counts))
    padded = [pad_space(x, padding) for x in per_window]
    within_cell = tuple(range(2, 2 * windows.rank + 1, 2))
    across_cells = (0, *range(1, 2 * windows.rank, 2))

    def shifted(offset: Array, data: Array, exists: Array) -> Array:
        slices = (slice_space(x, offset, cells, [1] * windows.rank) for x in padded)
        value = term(
            *(jnp.expand_dims(x, within_cell) for x in slices), jnp.expand_dims(data, across_cells)
        )
        channels = range(2 * windows.rank + 1, value.ndim)
        return jnp.where(jnp.expand_dims(exists, (*across_cells, *channels)), value, 0)

    entries: Any = (before - shifts, per_tap[taps], taps >= 0)
    like = jax.eval_shape(lambda entries: shifted(*(x[0] for x in entries)), entries)
    total, _ = lax.scan(
        lambda total, entry: (total + shifted(*entry), None),
        jnp.zeros_like(per_window[0], like.dtype, like.shape),
        entries,
        unroll=len(shifts) <= most_unrolled,
    )
    covered = np.multiply(cells, windows.strides)
    total = total.reshape(len(total), *covered, *total.shape[2 * windows.rank + 1 :])
    return pad_space(total, [(0, missing) for missing in windows.space - covered])


def _taps_by_cell(windows: Windows) -> tuple[np.ndarray, np.ndarray]:
    """The cells that the first window reaches, and its tap at each place in them, or -1."""
    lows = np.array([low for low, _ in windows.padding])
    cell, place = np.divmod(windows.offsets - lows, windows.strides)
    shifts, which = np.unique(cell, axis=0, return_inverse=True)
    taps = np.full((len(shifts), *windows.strides), -1)
    taps[(which.ravel(), *place.T)] = np.arange(windows.taps)
    return shifts, taps
