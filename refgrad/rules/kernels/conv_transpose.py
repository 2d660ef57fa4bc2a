"""`lax.conv_transpose`, and the convolution whose transpose it is."""

from collections.abc import Sequence

import jax
from jax import Array, lax

from refgrad.core import DTypeLike, accumulator
from refgrad.ops.arguments.sliding_windows import Pairs, conv_transpose_options
from refgrad.rules.kernels.conv import channels_last
from refgrad.rules.kernels.sliding_windows import Windows, extents, named_padding


def forward(
    lhs: Array,
    rhs: Array,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    rhs_dilation: Sequence[int] | None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers,
    transpose_kernel: bool,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    use_consistent_padding: bool,
) -> tuple[Array, None]:
    """Accelerators add half types in float32 by themselves. The CPU needs them widened."""
    strides, padding, rhs_dilation = conv_transpose_options(
        lhs.shape, rhs.shape, strides, padding, rhs_dilation
    )

    def natural(lhs: Array, rhs: Array, dtype: DTypeLike | None = preferred_element_type) -> Array:
        options = (rhs_dilation, dimension_numbers, transpose_kernel, precision, dtype)
        return lax.conv_transpose(lhs, rhs, strides, padding, *options, use_consistent_padding)

    def summed_wide(lhs: Array, rhs: Array) -> Array:
        dtype = jax.eval_shape(natural, lhs, rhs).dtype
        wide = accumulator(dtype)
        return natural(lhs.astype(wide), rhs.astype(wide), None).astype(dtype)

    return lax.platform_dependent(lhs, rhs, cpu=summed_wide, default=natural), None


def layout(
    ndim: int, dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers, transpose_kernel: bool
) -> list[tuple[int, ...]]:
    """The axes of `lhs`, `rhs` and the result, in the order that `conv` would have them."""
    x, w, y = lax.conv_dimension_numbers(
        (1,) * ndim, (1,) * ndim, dimension_numbers or channels_last(ndim)
    )
    channels = (w[1], w[0]) if transpose_kernel else (w[0], w[1])
    return [(x[0], *x[2:], x[1]), (*w[2:], *channels), (y[0], *y[2:], y[1])]


def windows(
    space: Sequence[int],
    counts: Sequence[int],
    shape: Sequence[int],
    strides: tuple[int, ...],
    padding: str | Pairs,
    dilation: tuple[int, ...],
    consistent: bool,
) -> Windows:
    """The convolution from `space` to `counts` whose transpose `lax.conv_transpose` computes."""
    spans = extents(shape, dilation)
    if padding in ("SAME", "VALID"):
        lows = [max(0, e - s) // 2 * (padding == "SAME") for e, s in zip(spans, strides)]
    else:
        pairs = (
            named_padding(padding, counts, spans, strides) if isinstance(padding, str) else padding
        )
        lows = [low if consistent else e - 1 - low for e, (low, _) in zip(spans, pairs)]
    axes = zip(space, extents(counts, strides), spans, lows)
    pairs = tuple((low, reach + e - 1 - size - low) for size, reach, e, low in axes)
    return Windows(tuple(space), tuple(shape), strides, dilation, pairs)
