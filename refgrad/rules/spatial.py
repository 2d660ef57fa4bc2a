"""Gradients of the convolutions, pools and resampling."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.image import ResizeMethod

from refgrad.core import Array, Shaped, rule
from refgrad.ops import spatial as ops
from refgrad.ops.support.convolution import conv_windows, convolve
from refgrad.ops.support.grid_sampling import Cells, with_margin, without_margin
from refgrad.ops.support.pooling import adaptive_bands, divisor, pool_windows
from refgrad.ops.support.resampling import Band, resample, resize_bands
from refgrad.ops.support.sliding_windows import Ints, Padding
from refgrad.rules.kernels import pools
from refgrad.rules.kernels.conv import (
    input_gradient,
    kernel_gradient,
    transposed_layout,
    transposed_windows,
)


@rule(ops.conv)
def conv(
    g: Array, x: Array, w: Array, strides: Ints, padding: Padding, dilation: Ints, groups: int
) -> tuple[Array | None, Array | None]:
    if not (g.size and x.size):
        return None, None
    windows = conv_windows(x.shape, w.shape, strides, padding, dilation, groups)
    return input_gradient(g, w, windows, groups), kernel_gradient(g, x, windows, groups)


@rule(ops.conv_transpose)
def conv_transpose(
    g: Array,
    lhs: Array,
    rhs: Array,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    rhs_dilation: Sequence[int] | None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers,
    transpose_kernel: bool,
    precision: lax.PrecisionLike,
    use_consistent_padding: bool,
) -> tuple[Array | None, Array | None]:
    """The op is the transpose of a convolution, so its own transpose is that convolution."""
    if not (g.size and lhs.size):
        return None, None
    x_axes, w_axes, y_axes = transposed_layout(lhs.ndim, dimension_numbers, transpose_kernel)
    flipped = () if transpose_kernel else range(len(strides))
    x, w = (
        lhs.transpose(x_axes).astype(g.dtype),
        jnp.flip(rhs.transpose(w_axes), flipped).astype(g.dtype),
    )
    g = g.transpose(y_axes)
    windows = transposed_windows(
        g.shape[1:-1],
        x.shape[1:-1],
        w.shape[:-2],
        strides,
        padding,
        rhs_dilation,
        use_consistent_padding,
    )
    dx = convolve(g, w, windows, 1, precision)
    dw = jnp.flip(kernel_gradient(x, g, windows, 1, precision), flipped)
    return jnp.moveaxis(dx, range(dx.ndim), x_axes), jnp.moveaxis(dw, range(dw.ndim), w_axes)


def _max_pool_forward(
    x: Array, window_shape: Sequence[int], strides: Sequence[int] | None, padding: Padding
) -> tuple[Array, list[Array]]:
    windows = pool_windows(x.shape, window_shape, strides, padding)
    if not (x.size and all(windows.counts)):
        return ops.max_pool(x, window_shape, strides, padding), []
    y, saved = pools.batched(x, windows), []
    for part in pools.passes(windows):
        y, winners = pools.maxima_and_winners(y, part)
        saved.append(winners)
    return y.reshape(x.shape[: -1 - windows.rank] + y.shape[1:]), saved


@rule(ops.max_pool, forward=_max_pool_forward)
def max_pool(
    g: Array,
    saved: list[Array],
    x: Shaped,
    window_shape: Sequence[int],
    strides: Sequence[int] | None,
    padding: Padding,
) -> Array | None:
    """Only the winning taps are saved, a byte for each window."""
    if not saved:
        return None
    windows = pool_windows(x.shape, window_shape, strides, padding)
    g = pools.batched(g, windows)
    for part, winners in zip(pools.passes(windows)[::-1], saved[::-1]):
        g = pools.spread_to_winners(g, winners, part)
    return g.reshape(x.shape)


def _avg_pool_forward(
    x: Array,
    window_shape: Sequence[int],
    strides: Sequence[int] | None,
    padding: Padding,
    count_include_pad: bool,
) -> tuple[Array, None]:
    windows = pool_windows(x.shape, window_shape, strides, padding)
    if not (x.size and all(windows.counts)) or windows.whole:
        return ops.avg_pool(x, window_shape, strides, padding, count_include_pad), None
    y = pools.batched(x, windows)
    for part in pools.passes(windows):
        y = pools.pooled(y, part, 0, lax.add)
    y /= divisor(windows, count_include_pad, x.dtype)
    return y.reshape(x.shape[: -1 - windows.rank] + y.shape[1:]), None


@rule(ops.avg_pool, forward=_avg_pool_forward)
def avg_pool(
    g: Array,
    x: Shaped,
    window_shape: Sequence[int],
    strides: Sequence[int] | None,
    padding: Padding,
    count_include_pad: bool,
) -> Array | None:
    if not (g.size and x.size):
        return None
    windows = pool_windows(x.shape, window_shape, strides, padding)
    g /= divisor(windows, count_include_pad, g.dtype)
    if windows.whole:
        return g
    g = pools.batched(g, windows)
    for part in pools.passes(windows)[::-1]:
        g = pools.spread_to_all(g, part)
    return g.reshape(x.shape)


@rule(ops.global_avg_pool)
def global_avg_pool(g: Array, x: Shaped) -> Array:
    return jnp.expand_dims(g, range(1, x.ndim - 1)) / math.prod(x.shape[1:-1])


def _transposed(bands: dict[int, Band]) -> dict[int, Band]:
    return {axis: band.transposed() for axis, band in bands.items()}


@rule(ops.adaptive_avg_pool)
def adaptive_avg_pool(g: Array, x: Shaped, output_shape: Sequence[int]) -> Array:
    return resample(g, _transposed(adaptive_bands(x.shape, output_shape)), lax.Precision.HIGHEST)


@rule(ops.resize)
def resize(
    g: Array,
    image: Shaped,
    method: str | ResizeMethod,
    antialias: bool,
    precision: lax.PrecisionLike,
) -> Array:
    return resample(
        g, _transposed(resize_bands(image.shape, g.shape, method, antialias)), precision
    )


@rule(ops.grid_sample)
def grid_sample(
    g: Array, x: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Array, Array]:
    cells = Cells.around(grid, x.shape[1:-1], mode, padding_mode, align_corners)
    pixels = with_margin(x)
    dx = jnp.zeros_like(pixels)
    for weight, row in zip(cells.weights(), cells.rows):
        dx = dx.at[row].add(weight * g, mode="clip")
    # The barriers fuse each axis's gathers into one pass. Shared or summed, they are written out.
    copies = lax.optimization_barrier([pixels] * len(cells.axes))
    products = [lax.optimization_barrier(g * cells.mix(p, axis)) for axis, p in enumerate(copies)]
    return without_margin(dx, x.shape), jnp.stack([p.sum(-1) for p in products[::-1]], -1)
