"""Gradients of scans. Each is a scan in the opposite direction."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, DTypeLike, Shaped, rule
from refgrad.ops import cumulative as ops
from refgrad.ops.arguments.axes import axis_index
from refgrad.ops.arguments.recurrences import recurrence_operands
from refgrad.rules.kernels import products
from refgrad.rules.kernels.products import scanned, shifted, typed_like
from refgrad.rules.numerics import scans
from refgrad.rules.support import running


def _cumsum(a: Array, axis: int | None, dtype: DTypeLike | None, out: None) -> tuple[Array, None]:
    plain = ops.cumsum(a, axis, dtype, out)
    if not jnp.issubdtype(plain.dtype, jnp.inexact):
        return plain, None
    return typed_like(scans.cumsum(*scanned(a, axis, plain)), plain), None


@rule(ops.cumsum, forward=_cumsum)
def cumsum(g: Array, a: Shaped, axis: int | None) -> Array:
    return scans.cumsum(*scanned(g, axis, g), reverse=True).reshape(a.shape)


@rule(
    ops.cumprod, forward=functools.partial(products.cumulative_product, scans.cumprod, scans.cumsum)
)
def cumprod(g: Array, a: Array, axis: int | None, saved: tuple[Array, Array]) -> Array:
    x, along = scanned(a, axis, g)
    return running.running_product_cotangent(g, x, *saved, along).reshape(a.shape)


def _running_extreme(largest: bool, operand: Array, axis: int, reverse: bool) -> tuple[Array, None]:
    like = jax.eval_shape(lambda x: ops.cummax(x, axis, reverse), operand)
    return typed_like(scans.cumextreme(operand, axis, reverse, largest), like), None


def _to_records(g: Array, result: Array, axis: int, reverse: bool) -> Array:
    """An entry that sets a new record collects `g` for as long as the record stands."""
    held = scans.unchanged(result, axis, reverse)
    collected = scans.recurrence(held, g, axis, reverse, transposed=True)
    return jnp.where(held, 0, collected) * jnp.where(jnp.isnan(result), jnp.nan, 1)


@rule(ops.cummax, forward=functools.partial(_running_extreme, True))
def cummax(g: Array, result: Array, axis: int, reverse: bool) -> Array:
    return _to_records(g, result, axis, reverse)


@rule(ops.cummin, forward=functools.partial(_running_extreme, False))
def cummin(g: Array, result: Array, axis: int, reverse: bool) -> Array:
    return _to_records(g, result, axis, reverse)


def _cumlogsumexp(operand: Array, axis: int, reverse: bool) -> tuple[Array, tuple[Array, Array]]:
    like = jax.eval_shape(lambda x: ops.cumlogsumexp(x, axis, reverse), operand)
    y, saved = running.running_logsumexp(operand, axis, reverse)
    return typed_like(y, like), saved


@rule(ops.cumlogsumexp, forward=_cumlogsumexp)
def cumlogsumexp(
    g: Array, operand: Array, axis: int, reverse: bool, saved: tuple[Array, Array]
) -> Array:
    return running.running_logsumexp_cotangent(g, operand, *saved, axis, reverse)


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
    return db * shifted(result, 0, 0), db
