"""Pools of `[N, *space, C]` as stencils, and their transposes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refgrad.core import DTypeLike
from refgrad.ops.arguments.sliding_windows import Padding, pool_options, window_options
from refgrad.rules.kernels.sliding_windows import Windows
from refgrad.rules.kernels.stencils import spread

# A larger window is pooled one axis at a time. That saves less if windows do not overlap.
MOST_TAPS_IF_OVERLAPPING = 9
MOST_TAPS_IF_APART = 27


def max_forward(
    x: Array, window_shape: Sequence[int], strides: Sequence[int] | None, padding: Padding
) -> tuple[Array, list[Array]]:
    """The maxima, and the winning taps of each pass."""
    windows = Windows.of(pool_options(x.shape, window_shape, strides, padding))
    if not (x.size and all(windows.counts)):
        return windows.reduce(x, -np.inf, lax.max), []
    y, saved = _batched(x, windows), []
    for part in _passes(windows):
        y, winners = _maxima_and_winners(y, part)
        saved.append(winners)
    return y.reshape(x.shape[: -1 - windows.rank] + y.shape[1:]), saved


def avg_forward(
    x: Array,
    window_shape: Sequence[int],
    strides: Sequence[int] | None,
    padding: Padding,
    count_include_pad: bool,
) -> tuple[Array, None]:
    windows = Windows.of(pool_options(x.shape, window_shape, strides, padding))
    counts = divisor(windows, count_include_pad, x.dtype)
    if not (x.size and all(windows.counts)) or windows.whole:
        return windows.reduce(x, 0, lax.add) / counts, None
    y = _batched(x, windows)
    for part in _passes(windows):
        y = _pooled(y, part, 0, lax.add)
    return (y / counts).reshape(x.shape[: -1 - windows.rank] + y.shape[1:]), None


def spread_to_winners(g: Array, winners: list[Array], windows: Windows) -> Array:
    """Each window's cotangent, added to the entry that won it. The batch axes are merged."""

    def if_won(g: Array, winner: Array, tap: Array) -> Array:
        return jnp.where(winner == tap, g, 0)

    g = _batched(g, windows)
    for part, taps in zip(_passes(windows)[::-1], winners[::-1]):
        g = spread(if_won, part, (g, taps), _tap_numbers(part)[:, None])
    return g


def spread_to_all(g: Array, windows: Windows) -> Array:
    """Each window's cotangent, added to all of its entries. The batch axes are merged."""
    g = _batched(g, windows)
    for part in _passes(windows)[::-1]:
        stencil, natural = (partial(f, windows=part) for f in (_stencil_spread, _natural_spread))
        g = lax.platform_dependent(g, cpu=stencil, default=natural)
    return g


def divisor(windows: Windows, count_include_pad: bool, dtype: DTypeLike) -> np.ndarray | int:
    """What an average divides each window's sum by."""
    if count_include_pad or not np.any(windows.padding):
        return windows.taps
    counts = reduce(np.multiply.outer, [real.sum(1) for real in _real_taps(windows)])
    return np.maximum(counts, 1)[..., None].astype(dtype)


def _real_taps(windows: Windows) -> list[np.ndarray]:
    """Along each axis, whether each tap of each window lies outside the padding."""
    axes = zip(windows.space, windows.shape, windows.strides, windows.padding, windows.counts)
    places = (
        (np.arange(count)[:, None] * stride - low + np.arange(width), size)
        for size, width, stride, (low, _), count in axes
    )
    return [(place >= 0) & (place < size) for place, size in places]


def _batched(x: Array, windows: Windows) -> Array:
    """`x` with exactly one batch axis."""
    return x.reshape(-1, *x.shape[-1 - windows.rank :])


def _passes(windows: Windows) -> list[Windows]:
    """A large window as one pool along each axis, last axis first: `h + w` taps for `h * w`."""
    overlapping = any(np.greater(windows.shape, windows.strides))
    if windows.taps <= (MOST_TAPS_IF_OVERLAPPING if overlapping else MOST_TAPS_IF_APART):
        return [windows]
    return [
        replace(windows.along([axis]), space=windows.space[: axis + 1] + windows.counts[axis + 1 :])
        for axis in reversed(range(windows.rank))
    ]


def _pooled(x: Array, windows: Windows, identity: float, combine: Callable[..., Array]) -> Array:
    def stencil(x: Array) -> Array:
        initial = windows.filled(x, identity)
        return windows.scan(lambda y, tap, _: (combine(y, tap), None), initial, x, fill=identity)[0]

    natural = partial(windows.reduce, identity=identity, combine=combine)
    return lax.platform_dependent(x, cpu=stencil, default=natural)


def _maxima_and_winners(x: Array, windows: Windows) -> tuple[Array, Array]:
    """Each window's maximum, and the first tap that holds it."""
    x = lax.optimization_barrier(x)  # recomputed in another fusion, x may round differently
    y = _pooled(x, windows, -np.inf, lax.max)
    taps = _tap_numbers(windows)

    def earliest(winners: Array, value: Array, tap: Array) -> tuple[Array, None]:
        return jnp.where((value == y) | jnp.isnan(value), tap, winners), None

    initial = windows.filled(x, 0, taps.dtype)
    winners, _ = windows.scan(earliest, initial, x, taps, fill=-np.inf, reverse=True)
    if any(low > 0 for low, _ in windows.padding):  # the padding must not win a tie at -inf
        firsts = np.ix_(*(real.argmax(1) for real in _real_taps(windows)))
        first_real = taps.reshape(windows.shape)[firsts][..., None]
        winners = jnp.where(y == -np.inf, first_real, winners)
    return y, lax.optimization_barrier(winners)


def _stencil_spread(g: Array, windows: Windows) -> Array:
    return spread(jnp.multiply, windows, (g,), np.ones((windows.taps, 1), g.dtype))


def _natural_spread(g: Array, windows: Windows) -> Array:
    """The sums of the windows of the cotangent, spaced out by the strides."""
    gaps = [
        (low, high, s - 1) for (low, high), s in zip(windows.transposed_padding, windows.strides)
    ]
    spaced = lax.pad(g, np.zeros((), g.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
    sliding = Windows.of(window_options(spaced.shape[1:-1], windows.shape, 1, "VALID"))
    return sliding.reduce(spaced, 0, lax.add)


def _tap_numbers(windows: Windows) -> np.ndarray:
    return np.arange(windows.taps, dtype=np.min_scalar_type(-windows.taps))
