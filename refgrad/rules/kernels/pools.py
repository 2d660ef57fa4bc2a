"""Pools of `[N, *space, C]` as stencils, and their transposes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refgrad.ops.support.pooling import real_taps
from refgrad.ops.support.sliding_windows import Windows
from refgrad.rules.kernels.stencils import spread

MOST_TAPS_IN_ONE_PASS = 9


def batched(x: Array, windows: Windows) -> Array:
    """`x` with exactly one batch axis."""
    return x.reshape(-1, *x.shape[-1 - windows.rank :])


def passes(windows: Windows) -> list[Windows]:
    """A large window as one pool along each axis, the last first, so that its taps add up."""
    overlapping = any(np.greater(windows.shape, windows.strides))
    if windows.taps <= MOST_TAPS_IN_ONE_PASS * (1 if overlapping else 3):
        return [windows]
    return [
        replace(windows.along([axis]), space=windows.space[: axis + 1] + windows.counts[axis + 1 :])
        for axis in reversed(range(windows.rank))
    ]


def pooled(x: Array, windows: Windows, identity: float, combine: Callable[..., Array]) -> Array:
    def stencil(x: Array) -> Array:
        initial = windows.filled(x, identity)
        return windows.scan(lambda y, tap, _: (combine(y, tap), None), initial, x, fill=identity)[0]

    natural = partial(windows.reduce, identity=identity, combine=combine)
    return lax.platform_dependent(x, cpu=stencil, default=natural)


def maxima_and_winners(x: Array, windows: Windows) -> tuple[Array, Array]:
    """Each window's maximum, and the first tap that holds it."""
    x = lax.optimization_barrier(x)  # recomputed in another fusion, x may round differently
    y = pooled(x, windows, -np.inf, lax.max)
    taps = _tap_numbers(windows)
    bar = jnp.where(jnp.isnan(y), np.inf, y)  # only a NaN, or an infinity, is not below it

    def earliest(winners: Array, value: Array, tap: Array) -> tuple[Array, None]:
        return jnp.where(value < bar, winners, tap), None

    initial = windows.filled(x, 0, taps.dtype)
    winners, _ = windows.scan(earliest, initial, x, taps, fill=-np.inf, reverse=True)
    if any(low > 0 for low, _ in windows.padding):  # the padding must not win a tie at -inf
        firsts = np.ix_(*(real.argmax(1) for real in real_taps(windows)))
        first_real = taps.reshape(windows.shape)[firsts][..., None]
        winners = jnp.where(y == -np.inf, first_real, winners)
    return y, lax.optimization_barrier(winners)


def spread_to_winners(g: Array, winners: Array, windows: Windows) -> Array:
    def if_won(g: Array, winner: Array, tap: Array) -> Array:
        return jnp.where(winner == tap, g, 0)

    return spread(if_won, windows, (g, winners), _tap_numbers(windows)[:, None])


def spread_to_all(g: Array, windows: Windows) -> Array:
    def stencil(g: Array) -> Array:
        return spread(jnp.multiply, windows, (g,), np.ones((windows.taps, 1), g.dtype))

    return lax.platform_dependent(g, cpu=stencil, default=partial(natural_spread, windows=windows))


def natural_spread(g: Array, windows: Windows) -> Array:
    """The sums of the windows of the cotangent, spaced out by the strides."""
    gaps = [
        (low, high, s - 1) for (low, high), s in zip(windows.transposed_padding, windows.strides)
    ]
    spaced = lax.pad(g, np.zeros((), g.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
    return Windows.over(spaced.shape[1:-1], windows.shape, 1, "VALID").reduce(spaced, 0, lax.add)


def _tap_numbers(windows: Windows) -> np.ndarray:
    return np.arange(windows.taps, dtype=np.min_scalar_type(-windows.taps))
