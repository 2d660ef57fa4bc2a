"""Convolution of `[N, *space, C]` with `[*window, C // groups, O]`.

XLA's CPU backend is quick only at ungrouped convolutions in this very layout. So many narrow groups
become a stencil of multiply-adds, and wider ones become one dense convolution each.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from refgrad.ops.support.platforms import by_platform
from refgrad.ops.support.sliding_windows import MOST_UNROLLED, Padding, Windows

MOST_UNROLLED_GROUPS = 8


def conv_windows(
    x: Sequence[int],
    w: Sequence[int],
    strides: int | Sequence[int],
    padding: Padding,
    dilation: int | Sequence[int],
    groups: int,
) -> Windows:
    """The windows of a convolution of arrays with the shapes `x` and `w`."""
    if len(x) < 3 or len(w) != len(x):
        raise ValueError(f"x must be [N, *space, C] and w [*window, C // groups, O], not {x}, {w}")
    if groups < 1 or x[-1] != groups * w[-2] or w[-1] % groups:
        raise ValueError(
            f"with groups={groups}, the {x[-1]} channels of x must be groups times the {w[-2]} "
            f"inputs of w, and its {w[-1]} outputs a multiple of groups"
        )
    return Windows.over(x[1:-1], w[:-2], strides, padding, dilation)


def convolve(
    x: Array, w: Array, windows: Windows, groups: int, precision: lax.PrecisionLike = None
) -> Array:
    natural = partial(natural_conv, windows=windows, precision=precision)
    if not (x.size and w.size and all(windows.counts)):
        return jnp.zeros_like(x, shape=(len(x), *windows.counts, w.shape[-1]))
    stencil = partial(_stencil, windows=windows, groups=groups)
    on_cpu = stencil if is_narrow(w.shape, groups) else each_group(natural, groups)
    return by_platform(x, w, cpu=on_cpu, default=partial(natural, groups=groups))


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


def channels_last(ndim: int) -> lax.ConvDimensionNumbers:
    image = (0, ndim - 1, *range(1, ndim - 1))
    return lax.ConvDimensionNumbers(image, (ndim - 1, ndim - 2, *range(ndim - 2)), image)


def is_narrow(kernel: Sequence[int], groups: int) -> bool:
    """Whether a stencil, whose vectors run across the groups, beats a convolution for each."""
    products = kernel[-2] * kernel[-1] // groups
    return products == 1 or (products <= 16 and groups >= 8)


def each_group(dense: Callable[[Array, Array], Array], groups: int) -> Callable[..., Array]:
    """`dense` on each group of the last axis of two arrays, with the results joined along it."""

    def unrolled(a: Array, b: Array) -> Array:
        parts = map(dense, jnp.split(a, groups, -1), jnp.split(b, groups, -1))
        return jnp.concatenate(list(parts), -1)

    def looped(a: Array, b: Array) -> Array:
        pair = [jnp.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 0) for x in (a, b)]
        return lax.collapse(jnp.moveaxis(lax.map(lambda pair: dense(*pair), pair), 0, -2), -2)

    return unrolled if groups <= MOST_UNROLLED_GROUPS else looped


def groups_last(x: Array, groups: int) -> Array:
    """`[..., groups * c]` as `[..., c, groups]`."""
    return _transposed(x.reshape(*x.shape[:-1], groups, -1))


def groups_merged(x: Array) -> Array:
    """The inverse of `groups_last`."""
    return lax.collapse(_transposed(x), -2)


def mix_channels(x: Array, w: Array) -> Array:
    """`[..., c, groups]` times `[..., c, o, groups]`, summed over `c` in a way that fuses."""
    first, *rest = (x[..., c, None, :] * w[..., c, :, :] for c in range(x.shape[-2]))
    return sum(rest, first)


def _transposed(x: Array) -> Array:
    """The last two axes swapped, in a pass of its own: fused into a stencil, it is far slower."""
    return x.mT if 1 in x.shape[-2:] else lax.optimization_barrier(lax.optimization_barrier(x).mT)


def _stencil(x: Array, w: Array, windows: Windows, groups: int) -> Array:
    x, w = groups_last(x, groups), groups_last(lax.collapse(w, 0, windows.rank), groups)
    y, _ = windows.scan(
        lambda y, tap, weights: (y + mix_channels(tap, weights), None),
        jnp.zeros_like(x, shape=(len(x), *windows.counts, *w.shape[-2:])),
        x,
        w,
        most_unrolled=MOST_UNROLLED // x.shape[-2],
    )
    return groups_merged(y)
