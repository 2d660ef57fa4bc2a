"""The two transposes of a convolution."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from refgrad.ops.support.convolution import (
    channels_last,
    each_group,
    groups_last,
    groups_merged,
    is_narrow,
    mix_channels,
)
from refgrad.ops.support.sliding_windows import MOST_UNROLLED, Windows, extents, per_axis
from refgrad.rules.kernels import conv_patches
from refgrad.rules.kernels.stencils import spread
from refgrad.rules.numerics.platforms import by_platform

ROWS_ADDED_AT_ONCE = 16
MOST_UNROLLED_SUMS = 9


def input_gradient(g: Array, w: Array, windows: Windows, groups: int) -> Array:
    natural = partial(natural_input_gradient, windows=windows)

    def on_cpu(g: Array, w: Array) -> Array:
        if is_narrow(w.shape, groups):
            return _stencil_input_gradient(g, w, windows, groups)
        if groups == 1 and windows.extents == windows.strides:  # the windows tile the input
            product = partial(jnp.einsum, "...o,...co->...c")
            return spread(product, windows, (g,), lax.collapse(w, 0, windows.rank))
        return each_group(natural, groups)(g, w)

    return by_platform(g, w, cpu=on_cpu, default=partial(natural, groups=groups))


def kernel_gradient(
    g: Array, x: Array, windows: Windows, groups: int, precision: lax.PrecisionLike = None
) -> Array:
    natural = partial(natural_kernel_gradient, windows=windows, precision=precision)
    dense = each_group(partial(natural, transpose_first=True), groups)

    def on_cpu(g: Array, x: Array) -> Array:
        channels = x.shape[-1] // groups
        if is_narrow((channels, g.shape[-1]), groups):
            return _stencil_kernel_gradient(g, x, windows, groups)
        if not conv_patches.suit(windows, channels, groups):
            return dense(g, x)
        product = partial(
            conv_patches.kernel_gradient, windows=windows, groups=groups, precision=precision
        )
        if not conv_patches.shifts_cotangent(windows):
            return product(g, x)
        # The shifted cotangent is padded with zeros, which an infinity in x would turn into NaN.
        return lax.cond(jnp.isfinite(x.sum()), product, dense, g, x)

    return by_platform(g, x, cpu=on_cpu, default=partial(natural, groups=groups))


def natural_input_gradient(g: Array, w: Array, windows: Windows, groups: int = 1) -> Array:
    """The cotangent, spaced out by the strides, convolved with the reversed kernel."""
    grouped = w.reshape(*w.shape[:-1], groups, -1)
    reversed_w = jnp.flip(
        lax.collapse(jnp.moveaxis(grouped, (-3, -1), (-1, -3)), -2), range(windows.rank)
    )
    return lax.conv_general_dilated(
        g,
        reversed_w,
        (1,) * windows.rank,
        windows.transposed_padding,
        lhs_dilation=windows.strides,
        rhs_dilation=windows.dilation,
        dimension_numbers=channels_last(g.ndim),
        feature_group_count=groups,
    )


def natural_kernel_gradient(
    g: Array,
    x: Array,
    windows: Windows,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
    transpose_first: bool = False,
) -> Array:
    """The input convolved with the cotangent, with the roles of batch and channels exchanged.

    Inside a loop the CPU runs only channels-last convolutions quickly, hence `transpose_first`.
    """
    last, space = x.ndim - 1, range(1, x.ndim - 1)
    exchanged = (last, 0, *space)
    layout = lax.ConvDimensionNumbers(exchanged, exchanged, (last - 1, last, *range(last - 1)))
    if transpose_first:
        x, g, layout = x.swapaxes(0, -1), jnp.moveaxis(g, 0, -2), channels_last(x.ndim)
    axes = zip(windows.padding, windows.extents, windows.transposed_padding)
    dw = lax.conv_general_dilated(
        x,
        g,
        windows.dilation,
        [(low, extent - 1 - uncovered) for (low, _), extent, (_, uncovered) in axes],
        rhs_dilation=windows.strides,
        dimension_numbers=layout,
        batch_group_count=groups,
        precision=precision,
    )
    return jnp.moveaxis(dw, 0, -2) if transpose_first else dw


def transposed_layout(
    ndim: int, dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers, transpose_kernel: bool
) -> list[tuple[int, ...]]:
    """The axes of `conv_transpose`'s operands and result, as the convolution back orders them."""
    x, w, y = lax.conv_dimension_numbers(
        (1,) * ndim, (1,) * ndim, dimension_numbers or channels_last(ndim)
    )
    channels = (w[1], w[0]) if transpose_kernel else (w[0], w[1])
    return [(x[0], *x[2:], x[1]), (*w[2:], *channels), (y[0], *y[2:], y[1])]


def transposed_windows(
    space: Sequence[int],
    counts: Sequence[int],
    shape: Sequence[int],
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    dilation: Sequence[int] | None,
    consistent: bool,
) -> Windows:
    """The convolution from `space` to `counts` whose transpose `lax.conv_transpose` computes."""
    dilation = per_axis("rhs_dilation", dilation or 1, len(space))
    spans = extents(shape, dilation)
    if padding in ("SAME", "VALID"):
        lows = [max(0, e - s) // 2 * (padding == "SAME") for e, s in zip(spans, strides)]
    else:
        pairs = (
            Windows.over(counts, shape, 1, padding, dilation).padding
            if isinstance(padding, str)
            else padding
        )
        lows = [low if consistent else e - 1 - low for e, (low, _) in zip(spans, pairs)]
    axes = zip(space, extents(counts, strides), spans, lows)
    pairs = tuple((low, reach + e - 1 - size - low) for size, reach, e, low in axes)
    return Windows(tuple(space), tuple(shape), tuple(strides), dilation, pairs)


def _stencil_input_gradient(g: Array, w: Array, windows: Windows, groups: int) -> Array:
    g, w = groups_last(g, groups), groups_last(lax.collapse(w, 0, windows.rank), groups)
    most = MOST_UNROLLED // g.shape[-2]
    return groups_merged(spread(mix_channels, windows, (g,), w.swapaxes(1, 2), most_unrolled=most))


def _stencil_kernel_gradient(g: Array, x: Array, windows: Windows, groups: int) -> Array:
    """A sum for each tap. A large window loops over its rows, and unrolls within each."""
    g = groups_last(g, groups)[..., None, :, :]
    split = windows.rank - 1 if windows.taps > MOST_UNROLLED_SUMS else 0
    rows = windows.along(range(split))
    within = replace(windows.along(range(split, windows.rank)), space=rows.counts)

    def row_sums(row: Array) -> Array:
        return _each_tap(
            lambda tap: _sum_of_products(tap[..., None, :], g), row, within, MOST_UNROLLED_SUMS
        )

    dw = groups_merged(_each_tap(row_sums, groups_last(x, groups), rows, 1))
    return dw.reshape(*windows.shape, *dw.shape[-2:])


def _each_tap(f: Callable[[Array], Array], x: Array, windows: Windows, most_unrolled: int) -> Array:
    """`f` of each tap, stacked. A loop copies its tap out first, or `f` would not be vectorised."""
    ready = lax.optimization_barrier if windows.taps > most_unrolled else jnp.asarray
    return windows.scan(
        lambda _, tap, __: (None, f(ready(tap))), None, x, most_unrolled=most_unrolled
    )[1]


def _sum_of_products(a: Array, b: Array) -> Array:
    """The sum of `a * b` over all but the last three axes.

    The CPU writes out whatever it reduces, so bands of rows are first added in one fused pass.
    """
    rows = a.shape[1]
    band = -(-rows // ROWS_ADDED_AT_ONCE)
    whole = rows - rows % band
    first, *rest = (a[:, i : i + band] * b[:, i : i + band] for i in range(0, whole, band))
    axes = range(a.ndim - 3)
    return jnp.sum(lax.optimization_barrier(sum(rest, first)), axes) + jnp.sum(
        a[:, whole:] * b[:, whole:], axes
    )
