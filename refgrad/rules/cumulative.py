"""Gradients of scans. Each is a scan in the opposite direction."""

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, Shaped, rule
from refgrad.ops import cumulative as ops
from refgrad.ops.arguments.axes import axis_index
from refgrad.ops.arguments.recurrences import recurrence_operands
from refgrad.rules.kernels import cumlogsumexp as log_sums
from refgrad.rules.kernels import cummax as records
from refgrad.rules.kernels import cumsum as running_sums
from refgrad.rules.kernels import products
from refgrad.rules.numerics import scans


@rule(ops.cumsum, forward=running_sums.forward)
def cumsum(g: Array, a: Shaped, axis: int | None) -> Array:
    return running_sums.cotangent(g, a, axis)


@rule(ops.cumprod, forward=products.cumprod)
def cumprod(g: Array, a: Array, axis: int | None, saved: products.Saved) -> Array:
    return products.cumprod_cotangent(g, a, axis, saved)


@rule(ops.cummax, forward=records.cummax)
def cummax(g: Array, result: Array, axis: int, reverse: bool) -> Array:
    return records.cotangent(g, result, axis, reverse)


@rule(ops.cummin, forward=records.cummin)
def cummin(g: Array, result: Array, axis: int, reverse: bool) -> Array:
    return records.cotangent(g, result, axis, reverse)


@rule(ops.cumlogsumexp, forward=log_sums.forward)
def cumlogsumexp(
    g: Array, operand: Array, axis: int, reverse: bool, saved: log_sums.Saved
) -> Array:
    return log_sums.cotangent(g, operand, axis, reverse, saved)


@rule(ops.diff)
def diff(
    g: Array, a: Shaped, n: int, axis: int, prepend: Shaped | None, append: Shaped | None
) -> tuple[Array | None, Array | None, Array | None]:
    if n == 0:
        return g, None, None
    if g.size == 0:
        return None, None, None
    axis = axis_index(axis, a.ndim)

    def undone(g: Array, start: int, stop: int) -> Array:
        """`g[t-1] - g[t]` for `t` from `start` to `stop`, with zeros beyond the ends of `g`."""

        def window(back: int) -> Array:
            edges = (back - start, stop - back - g.shape[axis], 0)
            padding = [edges if i == axis else (0, 0, 0) for i in range(g.ndim)]
            return lax.pad(g, jnp.zeros((), g.dtype), padding)

        return window(1) - window(0)

    for _ in range(n - 1):
        g = undone(g, 0, g.shape[axis] + 1)
    start = 0 if prepend is None else prepend.shape[axis] if prepend.ndim else 1
    stop = start + a.shape[axis]
    return undone(g, start, stop), undone(g, 0, start), undone(g, stop, g.shape[axis] + 1)


def _linear_recurrence(a: Array, b: Array) -> tuple[Array, None]:
    return scans.recurrence(*recurrence_operands(a, b), axis=0, in_order=True), None


@rule(ops.linear_recurrence, forward=_linear_recurrence)
def linear_recurrence(g: Array, a: Array, result: Array) -> tuple[Array, Array]:
    """`db[t] = g[t] + a[t+1] * db[t+1]`, and `da[t] = db[t] * h[t-1]`."""
    db = scans.recurrence(*recurrence_operands(a, g), axis=0, transposed=True, in_order=True)
    return db * scans.shifted(result, 0, 0), db
