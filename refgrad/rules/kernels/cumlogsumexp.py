"""`cumlogsumexp`: a plain running sum of exponentials, relative to the row's first entry.

A row that outgrows its first entry is summed relative to its running maximum instead.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from refgrad.ops.formulas.exponentials import below, nonzero
from refgrad.rules.numerics.fallbacks import by_row
from refgrad.rules.numerics.results import typed_like
from refgrad.rules.numerics.scans import cumextreme, cumsum, recurrence, shifted

GROWTH = 2.0**20  # how far a sum of exponentials may outgrow its first term and keep its digits

Saved = tuple[Array, Array]  # the running sums, and the rows in which they stay below GROWTH


def forward(operand: Array, axis: int, reverse: bool) -> tuple[Array, Saved]:
    x, like = operand, jax.eval_shape(lambda x: lax.cumlogsumexp(x, axis, reverse), operand)
    totals = cumsum(_weights(x, axis, reverse), axis, reverse)
    in_range = _first(totals, axis, not reverse) < GROWTH

    def by_first_entry(first: Array, totals: Array) -> Array:
        return first + jnp.log(totals)

    def by_running_maximum() -> Array:
        peaks, _, _, totals = _relative_to_peaks(x, axis, reverse)
        return jnp.where(totals == 0, -jnp.inf, peaks + jnp.log(nonzero(totals)))

    y = by_row(in_range, by_first_entry, (_first(x, axis, reverse), totals), by_running_maximum)
    return typed_like(y, like), (totals, in_range)


def cotangent(g: Array, x: Array, axis: int, reverse: bool, saved: Saved) -> Array:
    """`exp(x[t])` times the sum of `g / exp(y)` from `t` on."""

    def by_first_entry(g: Array, x: Array, totals: Array) -> Array:
        return _weights(x, axis, reverse) * cumsum(g / totals, axis, not reverse)

    def by_running_maximum() -> Array:
        _, decays, weights, totals = _relative_to_peaks(x, axis, reverse)
        inflow = jnp.where(totals == 0, 0, g) / nonzero(totals)
        return weights * recurrence(decays, inflow, axis, reverse, transposed=True)

    totals, in_range = saved
    return by_row(in_range, by_first_entry, (g, x, totals), by_running_maximum)


def _first(x: Array, axis: int, reverse: bool) -> Array:
    return lax.stop_gradient(lax.index_in_dim(x, -1 if reverse else 0, axis)) if x.size else x


def _weights(x: Array, axis: int, reverse: bool) -> Array:
    return jnp.exp(x - _first(x, axis, reverse))


def _relative_to_peaks(x: Array, axis: int, reverse: bool) -> tuple[Array, Array, Array, Array]:
    """The running maximum, how each step shrinks what came before, the terms, and their sum."""
    lowest = float(jnp.finfo(x.dtype).min)
    peaks = jnp.maximum(cumextreme(lax.stop_gradient(x), axis, reverse, True), lowest)
    decays = jnp.exp(below(shifted(peaks, axis, lowest, reverse), peaks))
    weights = jnp.exp(below(x, peaks))
    return peaks, decays, weights, recurrence(decays, weights, axis, reverse)
