"""Convolution of `[N, *space, C]` with `[*window, C // groups, O]`, and its two transposes.

XLA's CPU backend is quick only at ungrouped convolutions in this very layout. So many narrow groups
become a stencil of multiply-adds, and wider ones become one dense convolution each. Accelerators
get the `natural` functions, which are one XLA convolution each.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from refgrad.ops.arguments.sliding_windows import Ints, Padding, conv_options
from refgrad.rules.kernels import conv_patches, conv_stencils
from refgrad.rules.kernels.sliding_windows import Windows
from refgrad.rules.kernels.stencils import spread
from refgrad.rules.numerics.platforms import by_platform

MOST_UNROLLED_GROUPS = 8  # past this many, a loop keeps compiling quick


def forward(
    x: Array, w: Array, strides: Ints, padding: Padding, dilation: Ints, groups: int
) -> tuple[Array, None]:
    options, groups = conv_options(x.shape, w.shape, strides, padding, dilation, groups)
    return convolve(x, w, Windows.of(options), groups), None


def convolve(
    x: Array, w: Array, windows: Windows, groups: int, precision: lax.PrecisionLike = None
) -> Array:
    natural = partial(natural_conv, windows=windows, precision=precision)
    if not (x.size and w.size and all(windows.counts)):
        return jnp.zeros_like(x, shape=(len(x), *windows.counts, w.shape[-1]))
    stencil = partial(conv_stencils.convolve, windows=windows, groups=groups)
    on_cpu = stencil if conv_stencils.pay(w.shape, groups) else each_group(natural, groups)
    return by_platform(x, w, cpu=on_cpu, default=partial(natural, groups=groups))


def input_gradient(g: Array, w: Array, windows: Windows, groups: int) -> Array:
    natural = partial(natural_input_gradient, windows=windows)

    def on_cpu(g: Array, w: Array) -> Array:
        if conv_stencils.pay(w.shape, groups):
            return conv_stencils.input_gradient(g, w, windows, groups)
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
        if not windows.rank:  # `conv_transpose` takes arrays with no spatial axes
            return dense(g, x)
        if conv_stencils.pay((channels, g.shape[-1]), groups):
            return conv_stencils.kernel_gradient(g, x, windows, groups)
        if not conv_patches.pay(windows, channels, groups):
            return dense(g, x)
        product = partial(
            conv_patches.kernel_gradient, windows=windows, groups=groups, precision=precision
        )
        if not conv_patches.shifts_cotangent(windows):
            return product(g, x)
        # The shifted cotangent is padded with zeros, which an infinity in x would turn into NaN.
        return lax.cond(jnp.isfinite(x.sum()), product, dense, g, x)

    return by_platform(g, x, cpu=on_cpu, default=partial(natural, groups=groups))


def natural_conv(
    x: Array, w: Array, windows: Windows, groups: int = 1, precision: lax.PrecisionLike = None
) -> Array:
    return lax.conv_general_dilated(
        x,
        w,
        windows.strides,
        windows.padding,
        rhs_dilation=windows.dilation,
        dimension_numbers=channels_last(x.ndim),
        feature_group_count=groups,
        precision=precision,
    )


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


def channels_last(ndim: int) -> lax.ConvDimensionNumbers:
    image = (0, ndim - 1, *range(1, ndim - 1))
    return lax.ConvDimensionNumbers(image, (ndim - 1, ndim - 2, *range(ndim - 2)), image)


def each_group(dense: Callable[[Array, Array], Array], groups: int) -> Callable[..., Array]:
    """`dense` on each group of the last axis of two arrays, with the results joined along it."""

    def unrolled(a: Array, b: Array) -> Array:
        parts = map(dense, jnp.split(a, groups, -1), jnp.split(b, groups, -1))
        return jnp.concatenate(list(parts), -1)

    def looped(a: Array, b: Array) -> Array:
        pair = [jnp.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 0) for x in (a, b)]
        return lax.collapse(jnp.moveaxis(lax.map(lambda pair: dense(*pair), pair), 0, -2), -2)

    return unrolled if groups <= MOST_UNROLLED_GROUPS else looped
