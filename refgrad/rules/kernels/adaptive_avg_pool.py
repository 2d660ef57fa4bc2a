"""`adaptive_avg_pool` as a band for each spatial axis."""

from collections.abc import Sequence

import numpy as np
from jax import Array, lax

from refgrad.ops.arguments.resampling import bin_counts
from refgrad.rules.kernels.resampling import Band, resample


def forward(x: Array, output_shape: Sequence[int]) -> tuple[Array, None]:
    return resample(x, bands(x.shape, output_shape), lax.Precision.HIGHEST), None


def bands(x: Sequence[int], output_shape: Sequence[int]) -> dict[int, Band]:
    """By axis, the means over bins that give an array of the shape `x` these spatial sizes."""
    return {axis: _bins(x[axis], count) for axis, count in bin_counts(x, output_shape).items()}


def _bins(size: int, count: int) -> Band:
    bins = np.arange(count)[:, None]
    starts, stops = bins * size // count, -(-(bins + 1) * size // count)
    sources = starts + np.arange((stops - starts).max())
    return Band.averaging(sources, sources < stops, size)
