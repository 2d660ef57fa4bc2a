"""Convolutions, pools and resampling. Channels come last."""

from collections.abc import Callable, Sequence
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
    between,
    case,
    dims,
    inexact,
    op,
)
from refgrad.ops.arguments.resampling import (
    bin_counts,
    check_grid,
    float_image_if_interpolated,
    resize_method,
    resized_shape,
)
from refgrad.ops.arguments.sliding_windows import (
    Ints,
    Padding,
    WindowOptions,
    conv_options,
    conv_transpose_options,
    pool_options,
)
from refgrad.ops.formulas.resampling import bin_means, interpolated, nearest_pixels, pixel_positions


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
        case(REALS("1 n+33 2"), REALS("10 1 2"), groups=2),
        # At these sizes the amount to pad is odd, so the three names give different results.
        case(REALS("b 2*n c"), REALS("2 c k"), strides=2, dilation=2, padding="SAME"),
        case(REALS("b 2*n c"), REALS("2 c k"), strides=2, dilation=2, padding="SAME_LOWER"),
        case(REALS("b 2*n+2 c"), REALS("2 c k"), strides=2, dilation=2, padding="VALID"),
    ],
    dtypes=INEXACT,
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
    windows, groups = conv_options(x.shape, w.shape, strides, padding, dilation, groups)
    dtype, last = jnp.result_type(x, w), x.ndim - 1
    image_axes, kernel_axes = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    return lax.conv_general_dilated(
        x.astype(dtype),
        w.astype(dtype),
        windows.strides,
        windows.padding,
        rhs_dilation=windows.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(image_axes, kernel_axes, image_axes),
        feature_group_count=groups,
    )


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
        case(REALS("b n c"), REALS("4 c k"), (1,), "SAME_LOWER"),
        case(REALS("b n c"), REALS("4 c k"), (2,), "VALID"),
    ],
    dtypes=INEXACT,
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
    strides, padding, rhs_dilation = conv_transpose_options(
        lhs.shape, rhs.shape, strides, padding, rhs_dilation
    )
    options = (dimension_numbers, transpose_kernel, precision, preferred_element_type)
    return lax.conv_transpose(
        lhs, rhs, strides, padding, rhs_dilation, *options, use_consistent_padding
    )


def _reduce_windows(
    x: Array, identity: float, combine: Callable[[Array, Array], Array], windows: WindowOptions
) -> Array:
    """`lax.reduce_window` over the spatial axes of `[*batch, *space, C]`."""
    batch, padding = x.ndim - len(windows.space) - 1, windows.padding
    shape, strides = ((1,) * batch + sizes + (1,) for sizes in (windows.shape, windows.strides))
    if not isinstance(padding, str):
        padding = ((0, 0),) * batch + padding + ((0, 0),)
    return lax.reduce_window(x, np.array(identity, x.dtype), combine, shape, strides, padding)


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
        case(DISTINCT("b h 2*w c"), (2, 3), (1, 2), "SAME_LOWER"),
        case(DISTINCT("1 n+59 1"), (60,)),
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
    windows = pool_options(x.shape, window_shape, strides, padding)
    lowest = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf
    return _reduce_windows(x, False if x.dtype == bool else lowest, lax.max, windows)


@op(
    cases=[
        case(REALS("b h+1 w+1 c"), (2, 2), (2, 2)).at(w=4).bench("core: 2x2/2", **IMAGES),
        case(REALS("b h w c"), (3, 3), (2, 2), "SAME", False).at(w=4).bench("3x3/2", **IMAGES),
        case(REALS("b h w c"), (5, 4), None, "SAME").at(w=5),
        case(REALS("h+1 w n+2 c"), (2, 1, 3), (1, 3, 2), ((1, 0), (0, 0), (2, 1)), False),
        case(REALS("2 1 n+59 1"), (60,)),
        case(REALS("b m n c"), dims("m n")),
        case(REALS("0 n c"), (1,)),
        case(REALS("b h 2*w c"), (2, 3), (1, 2), "SAME_LOWER", False),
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
    windows = pool_options(x.shape, window_shape, strides, padding)
    sums = _reduce_windows(x, 0, lax.add, windows)
    if count_include_pad:
        return sums / prod(windows.shape)
    counts = _reduce_windows(jnp.ones((*windows.space, 1), x.dtype), 0, lax.add, windows)
    return sums / jnp.maximum(counts, 1)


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


@op(
    cases=[
        case(REALS("b h w c"), (7, 7)).at(b=1, h=9, w=8, c=2).bench(b=16, h=56, w=56, c=64),
        case(REALS("n c"), (2,)),
        case(REALS("b 2 h w c"), (2, 1, 4)),
        case(REALS("1 n+50 1"), (2,)),
        case(REALS("0 n c"), (2,)),
    ],
    dtypes=INEXACT,
)
def adaptive_avg_pool(x: Array, output_shape: Sequence[int]) -> Array:
    """Means over bins that turn `[*batch, *space, C]` into `[*batch, *output_shape, C]`.

    As in PyTorch, bin `i` of `n` along an axis of size `m` runs from `floor(i * m / n)` up to
    `ceil((i + 1) * m / n)`, so that neighbours may overlap.
    """
    x = inexact(x)
    for axis, count in bin_counts(x.shape, output_shape).items():
        x = bin_means(x, count, axis)
    return x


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
        case(REALS("n+60 2"), (2, 2), "linear"),
        case(REALS("m n"), dims("k h"), "area", False),
    ],
    dtypes=INEXACT,
    widen=False,
    prepare=float_image_if_interpolated,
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
    shape, method = resized_shape(image.shape, shape), resize_method(method)
    if method is ResizeMethod.NEAREST:
        return nearest_pixels(image, shape)
    return jax.image.resize(image, shape, method, antialias, precision)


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
    dtype = jnp.result_type(inexact(x), inexact(grid))
    axes = zip(jnp.unstack(grid.astype(dtype), axis=-1)[::-1], x.shape[1:-1])
    positions = [pixel_positions(along, size, padding_mode, align_corners) for along, size in axes]
    return interpolated(x.astype(dtype), positions, mode)
