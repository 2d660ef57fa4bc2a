"""A convolution of narrow groups as multiply-adds, with vectors that run across the groups."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from refgrad.rules.kernels.sliding_windows import MOST_UNROLLED, Windows
from refgrad.rules.kernels.stencils import spread

MOST_PRODUCTS = 16  # inputs times outputs of one group
FEWEST_GROUPS = 8  # that fill a vector
MOST_UNROLLED_SUMS = 9  # each is a pass of its own, and so slow to compile
ROWS_ADDED_AT_ONCE = 16


def pay(kernel: Sequence[int], groups: int) -> bool:
    """Whether a stencil beats a convolution for each group, for a kernel of this shape."""
    products = kernel[-2] * kernel[-1] // groups
    return products == 1 or (products <= MOST_PRODUCTS and groups >= FEWEST_GROUPS)


def convolve(x: Array, w: Array, windows: Windows, groups: int) -> Array:
    x, w = _groups_last(x, groups), _groups_last(lax.collapse(w, 0, windows.rank), groups)
    y, _ = windows.scan(
        lambda y, tap, weights: (y + _mix_channels(tap, weights), None),
        jnp.zeros_like(x, shape=(len(x), *windows.counts, *w.shape[-2:])),
        x,
        w,
        most_unrolled=MOST_UNROLLED // x.shape[-2],
    )
    return _groups_merged(y)


def input_gradient(g: Array, w: Array, windows: Windows, groups: int) -> Array:
    g, w = _groups_last(g, groups), _groups_last(lax.collapse(w, 0, windows.rank), groups)
    most = MOST_UNROLLED // g.shape[-2]
    return _groups_merged(
        spread(_mix_channels, windows, (g,), w.swapaxes(1, 2), most_unrolled=most)
    )


def kernel_gradient(g: Array, x: Array, windows: Windows, groups: int) -> Array:
    """A sum for each tap. A large window loops over its rows, and unrolls within each."""
    g = _groups_last(g, groups)[..., None, :, :]
    split = windows.rank - 1 if windows.taps > MOST_UNROLLED_SUMS else 0
    rows = windows.along(range(split))
    within = replace(windows.along(range(split, windows.rank)), space=rows.counts)

    def row_sums(row: Array) -> Array:
        return _each_tap(
            lambda tap: _sum_of_products(tap[..., None, :], g), row, within, MOST_UNROLLED_SUMS
        )

    dw = _groups_merged(_each_tap(row_sums, _groups_last(x, groups), rows, 1))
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


def _groups_last(x: Array, groups: int) -> Array:
    """`[..., groups * c]` as `[..., c, groups]`."""
    return _transposed(x.reshape(*x.shape[:-1], groups, -1))


def _groups_merged(x: Array) -> Array:
    """The inverse of `_groups_last`."""
    return lax.collapse(_transposed(x), -2)


def _mix_channels(x: Array, w: Array) -> Array:
    """`[..., c, groups]` times `[..., c, o, groups]`, summed over `c` in a way that fuses."""
    first, *rest = (x[..., c, None, :] * w[..., c, :, :] for c in range(x.shape[-2]))
    return sum(rest, first)


def _transposed(x: Array) -> Array:
    """The last two axes swapped, in a pass of its own: fused into a stencil, it is far slower."""
    return x.mT if 1 in x.shape[-2:] else lax.optimization_barrier(lax.optimization_barrier(x).mT)
