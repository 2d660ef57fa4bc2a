"""Gradients of the convolutions, pools and resampling."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.image import ResizeMethod

from refgrad.core import Array, Shaped, rule
from refgrad.ops import spatial as ops
from refgrad.ops.arguments.sliding_windows import (
    Ints,
    Padding,
    conv_options,
    conv_transpose_options,
    pool_options,
)
from refgrad.rules.kernels import adaptive_avg_pool as adaptive
from refgrad.rules.kernels import conv as convolution
from refgrad.rules.kernels import conv_transpose as transposition
from refgrad.rules.kernels import grid_sample as sampling
from refgrad.rules.kernels import pools
from refgrad.rules.kernels import resize as resizing
from refgrad.rules.kernels.conv import convolve, input_gradient, kernel_gradient
from refgrad.rules.kernels.resampling import resample, transposed
from refgrad.rules.kernels.sliding_windows import Windows


@rule(ops.conv, forward=convolution.forward)
def conv(
    g: Array, x: Array, w: Array, strides: Ints, padding: Padding, dilation: Ints, groups: int
) -> tuple[Array | None, Array | None]:
    if not (g.size and x.size):
        return None, None
    options, groups = conv_options(x.shape, w.shape, strides, padding, dilation, groups)
    windows = Windows.of(options)
    return input_gradient(g, w, windows, groups), kernel_gradient(g, x, windows, groups)


@rule(ops.conv_transpose, forward=transposition.forward)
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
    x_axes, w_axes, y_axes = transposition.layout(lhs.ndim, dimension_numbers, transpose_kernel)
    flipped = () if transpose_kernel else range(len(strides))
    x, w = (
        lhs.transpose(x_axes).astype(g.dtype),
        jnp.flip(rhs.transpose(w_axes), flipped).astype(g.dtype),
    )
    g = g.transpose(y_axes)
    options = conv_transpose_options(lhs.shape, rhs.shape, strides, padding, rhs_dilation)
    windows = transposition.windows(
        g.shape[1:-1], x.shape[1:-1], w.shape[:-2], *options, use_consistent_padding
    )
    dx = convolve(g, w, windows, 1, precision)
    dw = jnp.flip(kernel_gradient(x, g, windows, 1, precision), flipped)
    return jnp.moveaxis(dx, range(dx.ndim), x_axes), jnp.moveaxis(dw, range(dw.ndim), w_axes)


@rule(ops.max_pool, forward=pools.max_forward)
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
    windows = Windows.of(pool_options(x.shape, window_shape, strides, padding))
    return pools.spread_to_winners(g, saved, windows).reshape(x.shape)


@rule(ops.avg_pool, forward=pools.avg_forward)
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
    windows = Windows.of(pool_options(x.shape, window_shape, strides, padding))
    g /= pools.divisor(windows, count_include_pad, g.dtype)
    return g if windows.whole else pools.spread_to_all(g, windows).reshape(x.shape)


@rule(ops.global_avg_pool)
def global_avg_pool(g: Array, x: Shaped) -> Array:
    return jnp.expand_dims(g, range(1, x.ndim - 1)) / math.prod(x.shape[1:-1])


@rule(ops.adaptive_avg_pool, forward=adaptive.forward)
def adaptive_avg_pool(g: Array, x: Shaped, output_shape: Sequence[int]) -> Array:
    return resample(g, transposed(adaptive.bands(x.shape, output_shape)), lax.Precision.HIGHEST)


@rule(ops.resize, forward=resizing.forward)
def resize(
    g: Array,
    image: Shaped,
    method: str | ResizeMethod,
    antialias: bool,
    precision: lax.PrecisionLike,
) -> Array:
    bands = resizing.bands(image.shape, g.shape, method, antialias)
    return resample(g, transposed(bands), precision)


@rule(ops.grid_sample, forward=sampling.forward)
def grid_sample(
    g: Array, x: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Array, Array | None]:
    cells = sampling.Cells.around(grid, x.shape[1:-1], mode, padding_mode, align_corners)
    dx = sampling.image_gradient(g, x, cells)
    return dx, None if mode == "nearest" else sampling.grid_gradient(g, x, cells)
