"""The windows of the pools."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from refgrad.core import DTypeLike
from refgrad.ops.support.resampling import Band
from refgrad.ops.support.sliding_windows import Padding, Windows, per_axis


def pool_windows(
    x: Sequence[int], window_shape: Sequence[int], strides: Sequence[int] | None, padding: Padding
) -> Windows:
    """The windows of a pool of an array with the shape `x`."""
    if not isinstance(window_shape, Sequence):
        raise TypeError(f"window_shape must have one size for each axis, not {window_shape}")
    if not 0 < len(window_shape) < len(x):
        raise ValueError(f"x must be [*batch, *space, C] for the window {window_shape}, not {x}")
    return Windows.over(x[-1 - len(window_shape) : -1], window_shape, strides or 1, padding)


def real_taps(windows: Windows) -> list[np.ndarray]:
    """Along each axis, whether each tap of each window lies outside the padding."""
    axes = zip(windows.space, windows.shape, windows.strides, windows.padding, windows.counts)
    places = (
        (np.arange(count)[:, None] * stride - low + np.arange(width), size)
        for size, width, stride, (low, _), count in axes
    )
    return [(place >= 0) & (place < size) for place, size in places]


def divisor(windows: Windows, count_include_pad: bool, dtype: DTypeLike) -> np.ndarray | int:
    """What an average divides each window's sum by."""
    if count_include_pad or not np.any(windows.padding):
        return windows.taps
    counts = reduce(np.multiply.outer, [real.sum(1) for real in real_taps(windows)])
    return np.maximum(counts, 1)[..., None].astype(dtype)


def adaptive_bands(x: Sequence[int], output_shape: Sequence[int]) -> dict[int, Band]:
    """By axis, the means over bins that give an array of the shape `x` these spatial sizes."""
    if not isinstance(output_shape, Sequence):
        raise TypeError(f"output_shape must have one size for each axis, not {output_shape}")
    first = len(x) - 1 - len(output_shape)
    if first < 0 or 0 in x[first:-1]:
        raise ValueError(
            f"x must be [*batch, *space, C], with pixels to pool to {output_shape}, not {x}"
        )
    counts = per_axis("output_shape", output_shape, len(output_shape))
    return {axis: _bins(x[axis], count) for axis, count in enumerate(counts, first)}


def _bins(size: int, count: int) -> Band:
    bins = np.arange(count)[:, None]
    starts, stops = bins * size // count, -(-(bins + 1) * size // count)
    sources = starts + np.arange((stops - starts).max())
    return Band.averaging(sources, sources < stops, size)
