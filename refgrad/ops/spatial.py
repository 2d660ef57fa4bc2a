"""Convolutions, pools and resampling. Channels come last."""

from collections.abc import Sequence
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.image import ResizeMethod

from refgrad.core import (
    INEXACT,
    REALS,
    TIES,
    Array,
    ArrayLike,
    Domain,
    DTypeLike,
    accumulator,
    between,
    case,
    dims,
    inexact,
    op,
)
from refgrad.ops.support.convolution import conv_windows, convolve, natural_conv
from refgrad.ops.support.grid_sampling import Cells, check_grid, with_margin
from refgrad.ops.support.pooling import adaptive_bands, divisor, pool_windows
from refgrad.ops.support.resampling import by_matrices, method_name, resample, resize_bands, take
from refgrad.ops.support.sliding_windows import Ints, Padding


def _lax_conv(
    x: Array,
    w: Array,
    *,
    strides: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
) -> Array:
    windows = conv_windows(x.shape, w.shape, strides, padding, dilation, groups)
    return natural_conv(x, w, windows, groups)


@op(
    cases=[
        case(REALS("b h w c"), REALS("3 3 c k")).bench("core: 3x3", b=16, h=32, w=32, c=64, k=64),
        case(REALS("b h w c"), REALS("3 3 c k"), strides=2)
        .at(h=4, w=5)
        .bench("core: stride 2", b=16, h=32, w=32, c=64, k=128),
        case(REALS("b h w 128"), REALS("3 3 1 128"), groups=128)
        .at(b=1, w=2)
        .bench("core: depthwise", b=4, h=28, w=28),
        case(REALS("b h w 8*c"), REALS("3 3 c 8*k"), groups=8)
        .at(b=1, h=2, w=2, c=4)
        .bench("core: 8 groups", b=4, h=14, w=14, c=16, k=16),
        case(REALS("b n+16 16"), REALS("3 2 24"), strides=2, dilation=3, padding=2, groups=8)
        .at(b=1, n=18)
        .bench("narrow groups", b=16, n=4096),
        case(REALS("b n 27"), REALS("2 3 54"), padding="SAME_LOWER", groups=9),
        case(REALS("1 h w 3"), REALS("8 7 1 3"), groups=3).at(h=5, w=4),
        case(
            REALS("b h+2 w+3 n 2"),
            REALS("2 2 1 1 2"),
            strides=(1, 3, 2),
            padding=((2, -1), (-1, 0), (0, 3)),
            dilation=(2, 1, 1),
            groups=2,
        ),
        case(
            REALS("b h+2 w+3 n 2*c"),
            REALS("2 2 1 c 2*k"),
            strides=(1, 3, 2),
            padding=((2, -1), (-1, 0), (0, 3)),
            dilation=(2, 1, 1),
            groups=2,
        ).at(h=1, n=2, c=2, k=1),
        case(
            REALS("b h w+2 16"),
            REALS("2 3 8 2*k"),
            padding=((1, 0), (3, -1)),
            dilation=(1, 2),
            groups=2,
        ).at(b=1, w=1, k=1),
        case(REALS("b n c+7"), REALS("2 c+7 k"), strides=2).at(c=1, k=2),
        case(REALS("0 n c"), REALS("1 c k"), padding="VALID"),
    ],
    dtypes=INEXACT,
    twin=_lax_conv,
    widen=False,
)
def conv(
    x: Array,
    w: Array,
    *,
    strides: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
) -> Array:
    """Convolution of `x`, `[N, *space, C]`, with the kernel `w`, `[*window, C // groups, O]`.

    `y[n, i, o]` is the sum over taps `t` and the channels `c` of `o`'s group of
    `x[n, i * strides + t * dilation - low, c] * w[t, c, o]`: the kernel is not reversed. `padding`
    is `"SAME"`, `"SAME_LOWER"`, `"VALID"`, a number, or a number or `(low, high)` for each axis. It
    adds zeros, or crops if negative. With `groups=C` the convolution is depthwise.
    """
    windows = conv_windows(x.shape, w.shape, strides, padding, dilation, groups)
    dtype = jnp.result_type(x, w)
    return convolve(x.astype(dtype), w.astype(dtype), windows, groups)


@op(
    cases=[
        case(REALS("b h w c"), REALS("3 3 c k"), (2, 2), "SAME").bench(
            b=16, h=16, w=16, c=128, k=64
        ),
        case(REALS("b n c"), REALS("2 c k"), (3,), "VALID", (2,)),
        case(REALS("b n c"), REALS("2 k c"), (3,), "SAME", transpose_kernel=True),
        case(
            REALS("b c h+1 w"),
            REALS("k c 2 3"),
            (2, 1),
            ((2, 0), (1, 3)),
            dimension_numbers=("NCHW", "OIHW", "HNWC"),
            precision="highest",
        ),
        case(
            REALS("1 h w+1 n c"),
            REALS("2 3 1 c 2"),
            (1, 2, 2),
            ((0, 1), (2, 1), (0, 0)),
            use_consistent_padding=True,
        ),
        case(REALS("b n 1"), REALS("4 1 1"), (2,), "SAME"),
        case(REALS("0 n c"), REALS("2 c k"), (2,), "VALID"),
    ],
    dtypes=INEXACT,
    twin=lax.conv_transpose,
    widen=False,
)
def conv_transpose(
    lhs: Array,
    rhs: Array,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    use_consistent_padding: bool = False,
) -> Array:
    """Convolution of `lhs`, spaced out by `strides`, with the kernel `rhs`.

    The options are those of `jax.lax.conv_transpose`. With `transpose_kernel=True` this is the
    gradient of `conv` by its input.
    """
    if lhs.ndim != rhs.ndim or lhs.ndim != len(strides) + 2:
        raise ValueError(
            f"lhs {lhs.shape} and rhs {rhs.shape} need two axes besides those of strides {strides}"
        )

    def natural(lhs: Array, rhs: Array, dtype: DTypeLike | None = preferred_element_type) -> Array:
        options = (rhs_dilation, dimension_numbers, transpose_kernel, precision, dtype)
        return lax.conv_transpose(lhs, rhs, strides, padding, *options, use_consistent_padding)

    def summed_wide(lhs: Array, rhs: Array) -> Array:
        dtype = jax.eval_shape(natural, lhs, rhs).dtype
        wide = accumulator(dtype)
        return natural(lhs.astype(wide), rhs.astype(wide), None).astype(dtype)

    return lax.platform_dependent(lhs, rhs, cpu=summed_wide, default=natural)


def _distinct(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Values that lie far enough apart for no window to have a tie, even in half precision."""
    ranks = rng.permutation(prod(shape)).reshape(shape) - prod(shape) // 2
    return np.sign(ranks) * 1.02 ** (abs(ranks) % 400 - 100.0)


DISTINCT = Domain("distinct", _distinct)
IMAGES = {"b": 16, "h": 55, "w": 55, "c": 64}


@op(
    cases=[
        case(DISTINCT("b h+1 w+1 c"), (2, 2), (2, 2)).at(w=4).bench("core: 2x2/2", **IMAGES),
        case(DISTINCT("b h+2 w+2 c"), (3, 3), (2, 2))
        .at(w=4)
        .bench("core: 3x3/2", b=16, h=54, w=54, c=64),
        case(DISTINCT("b h w c"), (5, 4), None, "SAME")
        .at(w=5)
        .bench("5x4/1", b=4, h=40, w=40, c=64),
        case(DISTINCT("h+1 w n+2 c"), (2, 1, 3), (1, 3, 2), ((1, 0), (0, 0), (2, 1))),
        case(DISTINCT("2 1 n+129 1"), (130,), (60,), ((70, 0),)),
        case(TIES("b h+1 w+1 c"), (2, 2)),
        case(TIES("b h w c"), (4, 3), (2, 1), "SAME"),
        case(REALS("0 n c"), (1,)),
    ]
)
def max_pool(
    x: Array,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
) -> Array:
    """The maximum of each window of `x`, `[*batch, *space, C]`.

    As in flax, `strides` default to 1. A tie goes to the window's first entry in row-major order,
    and never to the padding. A NaN wins its windows.
    """
    windows = pool_windows(x.shape, window_shape, strides, padding)
    lowest = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf
    return windows.reduce(x, False if x.dtype == bool else lowest, lax.max)


@op(
    cases=[
        case(REALS("b h+1 w+1 c"), (2, 2), (2, 2)).at(w=4).bench("core: 2x2/2", **IMAGES),
        case(REALS("b h w c"), (3, 3), (2, 2), "SAME", False).at(w=4).bench("3x3/2", **IMAGES),
        case(REALS("b h w c"), (5, 4), None, "SAME").at(w=5),
        case(REALS("h+1 w n+2 c"), (2, 1, 3), (1, 3, 2), ((1, 0), (0, 0), (2, 1)), False),
        case(REALS("2 1 n+59 1"), (60,)),
        case(REALS("b m n c"), dims("m n")),
        case(REALS("0 n c"), (1,)),
    ],
    dtypes=INEXACT,
)
def avg_pool(
    x: Array,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window of `x`, `[*batch, *space, C]`.

    As in flax, `strides` default to 1. The padding counts as zeros, or with
    `count_include_pad=False` does not count. A window of nothing but padding gives 0.
    """
    x = inexact(x)
    windows = pool_windows(x.shape, window_shape, strides, padding)
    return windows.reduce(x, 0, lax.add) / divisor(windows, count_include_pad, x.dtype)


@op(
    cases=[
        case(REALS("b h w c")).bench(b=16, h=56, w=56, c=64),
        case(REALS("b n c")),
        case(REALS("1 h 1 n c")),
        case(REALS("0 n c")),
    ],
    dtypes=INEXACT,
)
def global_avg_pool(x: Array) -> Array:
    """The mean over all of space: `[N, *space, C]` gives `[N, C]`."""
    if x.ndim < 3:
        raise ValueError(f"x must be [N, *space, C], not {x.shape}")
    return jnp.mean(x, range(1, x.ndim - 1))


def _adaptive_avg_pool_by_matrices(x: Array, output_shape: Sequence[int]) -> Array:
    return by_matrices(x, adaptive_bands(x.shape, output_shape), lax.Precision.HIGHEST)


@op(
    cases=[
        case(REALS("b h w c"), (7, 7)).at(b=1, h=9, w=8, c=2).bench(b=16, h=56, w=56, c=64),
        case(REALS("n c"), (2,)),
        case(REALS("b 2 h w c"), (2, 1, 4)),
        case(REALS("1 n+50 1"), (2,)),
        case(REALS("0 n c"), (2,)),
    ],
    dtypes=INEXACT,
    twin=_adaptive_avg_pool_by_matrices,
)
def adaptive_avg_pool(x: Array, output_shape: Sequence[int]) -> Array:
    """Means over bins that turn `[*batch, *space, C]` into `[*batch, *output_shape, C]`.

    As in PyTorch, bin `i` of `n` along an axis of size `m` runs from `floor(i * m / n)` up to
    `ceil((i + 1) * m / n)`, so that neighbours may overlap.
    """
    return resample(inexact(x), adaptive_bands(x.shape, output_shape), lax.Precision.HIGHEST)


@op(
    cases=[
        case(REALS("b h w c"), dims("b 2*h 2*w c"), "bilinear")
        .at(w=4, c=2)
        .bench("core: bilinear x2", b=8, h=64, w=64, c=32),
        case(REALS("m n"), dims("k h"), "nearest").at(m=2, n=7),
        case(REALS("b h w c"), dims("b m n c"), "cubic")
        .at(b=1, h=8, c=1)
        .bench("cubic", b=4, h=256, w=256, c=3, m=224, n=224),
        case(REALS("m n"), dims("k h"), "cubic-pytorch", False),
        case(REALS("m n"), dims("k h"), "lanczos3", False),
        case(REALS("n+20"), (2,), ResizeMethod.LANCZOS5),
        case(REALS("m n"), dims("k h"), "area"),
        case(REALS("m n"), dims("m n"), "linear"),
        case(REALS("m n"), (0, 2), "linear"),
    ],
    dtypes=INEXACT,
    twin=jax.image.resize,
    widen=False,
)
def resize(
    image: ArrayLike,
    shape: Sequence[int],
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
) -> Array:
    """The image resampled to `shape`, with the methods of `jax.image.resize`.

    Pixels are centred at half-integers, and near an edge the weights of those that exist are scaled
    to sum to 1. `antialias` widens the filter when shrinking. Positions are exact, so `"nearest"`
    takes the later of two equally near pixels, where JAX's choice depends on rounding.
    """
    image = jnp.asarray(image)
    bands = resize_bands(image.shape, tuple(shape), method, antialias)
    if method_name(method) != "NEAREST":
        return resample(inexact(image), bands, precision)
    for axis, band in bands.items():
        image = take(image, band.sources[:, 0], axis)
    return image


def _off_pixels(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Coordinates that keep clear of every pixel's centre and edge, along axes of 4 pixels."""
    return (rng.integers(-7, 7, shape) + rng.uniform(0.45, 0.55, shape)) / 4


GRID = Domain("grid", _off_pixels)


@op(
    cases=[
        case(REALS("b 4 4 c"), GRID("b m n 2")),
        case(REALS("b 5 3 c"), GRID("b m n 2"), padding_mode="border", align_corners=True),
        case(REALS("b 2 4 2 c"), GRID("b n 3"), padding_mode="reflection"),
        case(REALS("b 4 c"), GRID("b m n 1"), mode="nearest"),
        case(REALS("b 1 4 c"), GRID("b 0 2")),
        case(REALS("b h w c"), between(-1.1, 1.1)("b h w 2"))
        .only("float32", "float64")
        .bench(b=8, h=64, w=64, c=32),
    ]
)
def grid_sample(
    x: Array,
    grid: Array,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Array:
    """`x`, `[N, *space, C]`, interpolated at the points of `grid`, `[N, *points, len(space)]`.

    As in PyTorch, a point lists its coordinates last axis first, and -1 and 1 are the outer edges
    of the image, or with `align_corners` the centres of its outer pixels. `mode` is `"bilinear"`
    (linear along every axis) or `"nearest"`. Outside the image, `padding_mode` gives `"zeros"`, the
    `"border"` or a `"reflection"`. On a pixel's centre the slope is that towards the next pixel,
    and it is 0 from where the padding is constant.
    """
    check_grid(x.shape, grid.shape, mode, padding_mode)
    x, grid = inexact(x), inexact(grid)
    cells = Cells.around(grid, x.shape[1:-1], mode, padding_mode, align_corners)
    return cells.mix(with_margin(x))
