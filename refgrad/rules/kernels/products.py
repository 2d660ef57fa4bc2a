"""`prod` and `cumprod`, whose running values may leave the range although the results do not.

A row in which they do is computed again, with powers of two taken out of its entries.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from refgrad.core import Axis, BoolArray, accumulator
from refgrad.ops.arguments.axes import axes_of, kept_shape, merged, unmerged
from refgrad.ops.formulas.exponentials import masked
from refgrad.rules.numerics import scans
from refgrad.rules.numerics.fallbacks import by_row, repaired
from refgrad.rules.numerics.results import typed_like
from refgrad.rules.numerics.scaling import log_magnitude, moderate, power_of_two, scaled
from refgrad.rules.numerics.scans import last, scanned, shifted
from refgrad.rules.numerics.sums import tally

ZERO_EXPONENT = -4096  # stands for log2(0), below that of every float
ZEROS_THAT_MATTER = 16  # behind this many zeros, only derivatives of a higher order are nonzero

Saved = tuple[Array, Array]  # the products, and the rows in which plain multiplication gave them


def prod(
    a: Array,
    axis: Axis,
    dtype: DTypeLike | None,
    out: None,
    keepdims: bool,
    initial: Array | None,
    where: BoolArray | None,
    promote_integers: bool,
) -> tuple[Array, Saved | None]:
    like = jnp.prod(a, axis, dtype, out, keepdims, initial, where, promote_integers)
    if not jnp.issubdtype(like.dtype, jnp.inexact):
        return like, None
    x, along = _factors(a, axis, like.dtype, initial, where)
    plain = jnp.prod(x, along, keepdims=True)
    in_range = jnp.isfinite(plain) & (jnp.abs(plain) >= jnp.finfo(x.dtype).tiny)

    def rescaled() -> Array:
        level, exponents = _levelled(x, along, lax.cumsum)
        # Only runs of neighbours are level, and a reduction may multiply in any order.
        return scaled(last(lax.cumprod(level, along), along), last(exponents, along))

    product = repaired(in_range, plain, rescaled) if x.size else plain
    return typed_like(product, like), (product, in_range)


def prod_cotangents(
    g: Array, a: Array, axis: Axis, initial: Array | None, where: BoolArray | None, saved: Saved
) -> tuple[Array, Array | None]:
    """`g` times the product of all the other entries."""
    product, in_range = saved
    g, (x, along) = g.reshape(product.shape), _factors(a, axis, product.dtype, initial, where)

    def by_division(g: Array, x: Array, product: Array) -> Array:
        # Splitting off a rough root keeps both g * product and product / x within range.
        root = power_of_two(log_magnitude(product) // 2, x.dtype)
        return g * (product / root) / x * root

    def by_multiplication() -> Array:
        level, exponents = _levelled(x, along)
        before = shifted(scans.cumprod(level, along, False), along, 1)
        after = shifted(scans.cumprod(level, along, True), along, 1, reverse=True)
        own = exponents - shifted(exponents, along, 0)
        return scaled(g * (before * after), last(exponents, along) - own)

    dx = by_row(in_range, by_division, (g, x, product), by_multiplication) if x.size else x * g
    dinitial = None
    if initial is not None:
        dx, dinitial = jnp.split(dx, [x.shape[along] - 1], along)
    return masked(unmerged(dx, a.shape, axes_of(axis, a.ndim)), where, 0), dinitial


def cumprod(
    a: Array, axis: int | None, dtype: DTypeLike | None, out: None
) -> tuple[Array, Saved | None]:
    like = jnp.cumprod(a, axis, dtype, out)
    if not jnp.issubdtype(like.dtype, jnp.inexact):
        return like, None
    x, along = scanned(a, axis, like)
    plain = scans.cumprod(x, along)

    def never_grows() -> Array:
        """Such a product cannot come back from an underflow."""
        return jnp.max(jnp.abs(lax.stop_gradient(x)), along, keepdims=True, initial=0) <= 1

    def rescaled() -> Array:
        level, exponents = _levelled(x, along)
        return scaled(scans.cumprod(level, along), exponents)

    stays_moderate = tally(~moderate(plain), (along,)) == 0
    in_range = repaired(stays_moderate, stays_moderate, never_grows)
    y = repaired(in_range, plain, rescaled)
    return typed_like(y, like), (y, in_range)


def cumprod_cotangent(g: Array, a: Array, axis: int | None, saved: Saved) -> Array:
    """`y[t-1] * s[t]`, where `s[t] = g[t] + x[t+1] * s[t+1]`. Nothing is divided by `x`."""
    (y, in_range), (x, along) = saved, scanned(a, axis, g)

    def plainly(g: Array, x: Array, y: Array) -> Array:
        return shifted(y, along, 1) * scans.recurrence(x, g, along, transposed=True)

    def rescaled() -> Array:
        level, exponents = _levelled(x, along)
        zeros = jnp.minimum(scans.cumsum((x == 0).astype(jnp.float32), along), ZEROS_THAT_MATTER)
        heights = exponents + ZERO_EXPONENT * zeros
        # s[t] is held in units of the largest product of entries that follow t without a gap.
        units = (scans.cumextreme(heights, along, True, True) - heights).astype(jnp.int32)
        ratios = scaled(x, units - shifted(units, along, 0))
        s = scans.recurrence(ratios, scaled(g, -units), along, transposed=True)
        before = shifted(scans.cumprod(level, along, False), along, 1)
        return scaled(before * s, shifted(exponents, along, 0) + units)

    return by_row(in_range, plainly, (g, x, y), rescaled).reshape(a.shape)


def _factors(
    a: Array, axis: Axis, dtype: DTypeLike, initial: Array | None, where: BoolArray | None
) -> tuple[Array, int]:
    """All that a product multiplies along a single axis, with `initial` last, and that axis."""
    x, along = merged(masked(a.astype(accumulator(dtype)), where, 1), axes_of(axis, a.ndim))
    if initial is not None:
        x = jnp.concatenate([x, jnp.full(kept_shape(x.shape, (along,)), initial, x.dtype)], along)
    return x, along


def _levelled(
    x: Array, axis: int, cumsum: Callable[[Array, int], Array] = scans.cumsum
) -> tuple[Array, Array]:
    """`x` scaled so that its running product stays near 1, and the running exponent taken out."""
    exponents = jnp.round(cumsum(log_magnitude(x), axis)).astype(jnp.int32)
    return scaled(x, shifted(exponents, axis, 0) - exponents), exponents
