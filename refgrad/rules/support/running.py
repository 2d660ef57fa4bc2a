"""Gradients of products and of running log-sums: a quick form each, and one for the whole range."""

import jax.numpy as jnp
from jax import Array, lax

from refgrad.ops.formulas.exponentials import nonzero
from refgrad.rules.kernels.products import last, levelled, shifted
from refgrad.rules.numerics.scaling import log_magnitude, power_of_two, scaled
from refgrad.rules.numerics.scans import cumextreme, cumprod, cumsum, recurrence

ZERO_EXPONENT = -4096  # stands for log2(0), below that of every float
ZEROS_THAT_MATTER = 16  # behind this many zeros, only derivatives of a higher order are nonzero
GROWTH = 2.0**20  # how far a sum of exponentials may outgrow its first term and keep its digits


def product_cotangent(g: Array, x: Array, product: Array, in_range: Array, axis: int) -> Array:
    """`g` times the product of all the other entries."""

    def by_division() -> Array:
        # Splitting off a rough root keeps both g * product and product / x within range.
        root = power_of_two(log_magnitude(product) // 2, x.dtype)
        return g * (product / root) / x * root

    def by_multiplication() -> Array:
        level, exponents = levelled(x, axis, cumsum)
        before = shifted(cumprod(level, axis, False), axis, 1)
        after = shifted(cumprod(level, axis, True), axis, 1, reverse=True)
        own = exponents - shifted(exponents, axis, 0)
        return scaled(g * (before * after), last(exponents, axis) - own)

    return lax.cond(in_range, by_division, by_multiplication) if x.size else x * g


def running_product_cotangent(g: Array, x: Array, y: Array, in_range: Array, axis: int) -> Array:
    """`y[t-1] * s[t]`, where `s[t] = g[t] + x[t+1] * s[t+1]`. Nothing is divided by `x`."""

    def plainly() -> Array:
        return shifted(y, axis, 1) * recurrence(x, g, axis, transposed=True)

    def rescaled() -> Array:
        level, exponents = levelled(x, axis, cumsum)
        zeros = jnp.minimum(cumsum((x == 0).astype(jnp.float32), axis), ZEROS_THAT_MATTER)
        heights = exponents + ZERO_EXPONENT * zeros
        # s[t] is held in units of the largest product of entries that follow t without a gap.
        units = (cumextreme(heights, axis, True, True) - heights).astype(jnp.int32)
        ratios = scaled(x, units - shifted(units, axis, 0))
        s = recurrence(ratios, scaled(g, -units), axis, transposed=True)
        before = shifted(cumprod(level, axis, False), axis, 1)
        return scaled(before * s, shifted(exponents, axis, 0) + units)

    return lax.cond(in_range, plainly, rescaled)


def running_logsumexp(x: Array, axis: int, reverse: bool) -> tuple[Array, tuple[Array, Array]]:
    """The result, the running sum of exponentials, and whether the first entry scales them all."""
    first, totals = _first(x, axis, reverse), cumsum(_weights(x, axis, reverse), axis, reverse)
    in_range = jnp.all(_first(totals, axis, not reverse) < GROWTH)

    def by_running_maximum() -> Array:
        peaks, _, _, totals = _relative_to_peaks(x, axis, reverse)
        return jnp.where(totals == 0, -jnp.inf, peaks + jnp.log(nonzero(totals)))

    y = lax.cond(in_range, lambda: first + jnp.log(totals), by_running_maximum)
    return y, (totals, in_range)


def running_logsumexp_cotangent(
    g: Array, x: Array, totals: Array, in_range: Array, axis: int, reverse: bool
) -> Array:
    """`exp(x[t])` times the sum of `g / exp(y)` from `t` on."""

    def by_first_entry() -> Array:
        return _weights(x, axis, reverse) * cumsum(g / totals, axis, not reverse)

    def by_running_maximum() -> Array:
        _, decays, weights, totals = _relative_to_peaks(x, axis, reverse)
        inflow = jnp.where(totals == 0, 0, g) / nonzero(totals)
        return weights * recurrence(decays, inflow, axis, reverse, transposed=True)

    return lax.cond(in_range, by_first_entry, by_running_maximum)


def _first(x: Array, axis: int, reverse: bool) -> Array:
    return lax.stop_gradient(lax.index_in_dim(x, -1 if reverse else 0, axis)) if x.size else x


def _weights(x: Array, axis: int, reverse: bool) -> Array:
    return jnp.exp(x - _first(x, axis, reverse))


def _relative_to_peaks(x: Array, axis: int, reverse: bool) -> tuple[Array, Array, Array, Array]:
    """The running maximum, how each step shrinks what came before, the terms, and their sum."""
    limit = float(jnp.finfo(x.dtype).max)
    peaks = jnp.clip(cumextreme(lax.stop_gradient(x), axis, reverse, True), -limit, limit)
    decays = jnp.exp(shifted(peaks, axis, -limit, reverse) - peaks)
    weights = jnp.exp(x - peaks)
    return peaks, decays, weights, recurrence(decays, weights, axis, reverse)
