"""A convolution's kernel gradient as one matrix product for each group.

Shifted copies of the input stand side by side. Where it can, the cotangent takes the shifts along
the last axis instead, so that a 3x3 window needs 3 + 3 copies and not 9.
"""

from dataclasses import replace
from math import prod

import jax.numpy as jnp
from jax import Array, lax

from refgrad.rules.kernels.sliding_windows import Windows
from refgrad.rules.numerics.platforms import largest_divisor

MOST_COPIES = 9  # of either operand; more cost more than the product saves
FEWEST_CHANNELS = 8  # in a group, for the product to fill a vector
MOST_TAPS_PER_STRIDE = 3  # where XLA's own convolution is slow: with groups, or in three dimensions
PIXELS_IN_CACHE = 2048  # images are taken in chunks of at most this many windows


def shifts_cotangent(windows: Windows) -> bool:
    return windows.strides[-1] == 1 and 1 < windows.shape[-1] < windows.taps


def pay(windows: Windows, channels: int, groups: int) -> bool:
    """Whether the product beats XLA's convolution, for groups of this many input channels."""
    few_copies = max(side.taps for side in _sides(windows)) <= MOST_COPIES
    if groups > 1 or windows.rank > 2:
        pays = shifts_cotangent(windows) or windows.taps <= MOST_TAPS_PER_STRIDE * prod(
            windows.strides
        )
    else:
        pays = windows.taps <= prod(windows.strides)
    return channels >= FEWEST_CHANNELS and few_copies and pays


def kernel_gradient(
    g: Array, x: Array, windows: Windows, groups: int, precision: lax.PrecisionLike
) -> Array:
    x_side, g_side = _sides(windows)

    def add_product(total: Array, chunk: list[Array]) -> tuple[Array, None]:
        g, x = chunk
        left, right = _side_by_side(x, x_side, 1), _side_by_side(g, g_side, -1)
        return total + lax.dot_general(left, right, (([1], [1]), ([0], [0])), precision), None

    images = largest_divisor(len(x), PIXELS_IN_CACHE // prod(windows.counts))
    inputs, outputs = x.shape[-1] // groups, g.shape[-1] // groups
    zeros = jnp.zeros_like(x, shape=(groups, x_side.taps * inputs, g_side.taps * outputs))
    chunks = [a.reshape(len(a) // images, images, *a.shape[1:-1], groups, -1) for a in (g, x)]
    total, _ = lax.scan(add_product, zeros, chunks)
    total = total.reshape(groups, x_side.taps, inputs, g_side.taps, outputs)
    return total.transpose(1, 3, 2, 0, 4).reshape(*windows.shape, inputs, groups * outputs)


def _sides(windows: Windows) -> tuple[Windows, Windows]:
    """The windows whose taps are the shifts of the input, and of the cotangent."""
    split = windows.rank - shifts_cotangent(windows)
    backwards = replace(windows, space=windows.counts, padding=windows.transposed_padding)
    return windows.along(range(split)), backwards.along(range(split, windows.rank))


def _side_by_side(a: Array, windows: Windows, step: int) -> Array:
    """`[N, *space, groups, c]` as `[groups, pixels, taps * c]`, with the taps in this direction."""
    by_group = jnp.moveaxis(a, -2, 0)
    copies = jnp.concatenate(windows.slices(lax.collapse(by_group, 0, 2))[::step], -1)
    return lax.optimization_barrier(copies.reshape(len(by_group), -1, copies.shape[-1]))
