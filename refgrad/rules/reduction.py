"""Gradients of reductions."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from refgrad.core import Array, Axis, BoolArray, DTypeLike, IntArray, Shaped, rule, widened
from refgrad.ops import reduction as ops
from refgrad.ops.arguments.axes import axes_of, kept, kept_shape, other_axes
from refgrad.ops.arguments.orders import Order
from refgrad.ops.formulas.exponentials import masked, nonzero
from refgrad.rules.kernels import logsumexp as log_sums
from refgrad.rules.kernels import median as medians
from refgrad.rules.kernels import norm as norms
from refgrad.rules.kernels import products, spreads
from refgrad.rules.numerics.extremes import shared
from refgrad.rules.numerics.sums import count, sums


@rule(ops.sum)
def sum(g: Array, a: Shaped, axis: Axis, where: BoolArray | None) -> tuple[Array, Array]:
    return masked(kept(g, a, axis), where, 0), g


@rule(ops.mean)
def mean(g: Array, a: Shaped, axis: Axis, where: BoolArray | None) -> Array:
    return masked(kept(g, a, axis) / nonzero(count(a, axes_of(axis, a.ndim), where)), where, 0)


@rule(ops.var, forward=spreads.var)
def var(
    g: Array,
    a: Array,
    axis: Axis,
    dtype: DTypeLike | None,
    where: BoolArray | None,
    mean: Array | None,
    saved: spreads.Spread,
) -> tuple[Array, Array]:
    """`2 * (a - mean) / (n - ddof)`."""
    deviations = spreads.deviations(a, dtype, where, mean, saved)
    da = deviations * (kept(g.real, a, axis) * (2 * saved.weight / saved.moments.zoom))
    return da, -da


@rule(ops.max)
def max(
    g: Array, a: Array, axis: Axis, initial: Array | None, where: BoolArray | None, result: Array
) -> tuple[Array, Array | None]:
    return shared(g, a, result, axis, initial, where)


@rule(ops.min)
def min(
    g: Array, a: Array, axis: Axis, initial: Array | None, where: BoolArray | None, result: Array
) -> tuple[Array, Array | None]:
    return shared(g, a, result, axis, initial, where)


@rule(ops.prod, forward=products.prod)
def prod(
    g: Array,
    a: Array,
    axis: Axis,
    initial: Array | None,
    where: BoolArray | None,
    saved: products.Saved,
) -> tuple[Array, Array | None]:
    return products.prod_cotangents(g, a, axis, initial, where, saved)


@rule(ops.std, forward=spreads.std)
def std(
    g: Array,
    a: Array,
    axis: Axis,
    dtype: DTypeLike | None,
    where: BoolArray | None,
    mean: Array | None,
    saved: spreads.Spread,
) -> tuple[Array, Array]:
    """`(a - mean) / (std * (n - ddof))`, in which the scale of `a` cancels."""
    deviations = spreads.deviations(a, dtype, where, mean, saved)
    slope = jnp.sqrt(saved.weight) * lax.rsqrt(nonzero(saved.moments.squares))
    da = deviations * (kept(g.real, a, axis) * slope)
    return da, -da


@rule(ops.logsumexp, forward=log_sums.forward)
def logsumexp(
    g: Array | tuple[Array, Array], a: Array, axis: Axis, b: Array | None, where: BoolArray | None
) -> tuple[Array, Array]:
    return log_sums.cotangents(g, a, axis, b, where)


@rule(ops.norm, forward=norms.forward)
def norm(g: Array, x: Array, ord: Order, axis: Axis, saved: norms.Saved) -> Array | None:
    return norms.cotangent(g, x, ord, axis, saved)


@rule(ops.median, forward=medians.forward)
def median(g: Array, a: Array, axis: Axis, saved: list[Array]) -> Array:
    low, high = (shared(widened(g) / 2, a, middle, axis)[0] for middle in saved)
    return low + high


@rule(ops.average)
def average(
    g: Array | tuple[Array, Array],
    a: Array,
    axis: Axis,
    weights: Array | None,
    result: Array | tuple[Array, Array],
) -> tuple[Array, Array | None]:
    axes = axes_of(axis, a.ndim)
    g, dtotal = g if isinstance(g, tuple) else (g, jnp.zeros_like(g))
    g, dtotal = kept(g, a, axes), kept(dtotal, a, axes)
    if weights is None:
        return g / count(a, axes, None), None
    along_axes = weights.shape != a.shape
    w, rest = weights, other_axes(axes, a.ndim)
    if along_axes:
        order = np.argsort(np.atleast_1d(axis) % a.ndim)
        w = weights.transpose(order).reshape(kept_shape(a.shape, rest))
    total = jnp.sum(w, axes, keepdims=True)
    deviations = a - kept(result[0] if isinstance(result, tuple) else result, a, axes)
    deviations -= sums([deviations * w], axes)[0] / total  # what rounding the result has lost
    dw = deviations * (g / total) + dtotal
    if along_axes:
        dw = sums([dw], rest)[0].squeeze(rest).transpose(np.argsort(order))
    return w * (g / total), dw


@rule(ops.trace)
def trace(g: Array, a: Shaped, offset: IntArray, axis1: int, axis2: int) -> Array:
    rows, columns = (
        jnp.expand_dims(jnp.arange(a.shape[i]), other_axes(axes_of(i, a.ndim), a.ndim))
        for i in (axis1, axis2)
    )
    return jnp.where(columns - rows == offset, kept(g, a, (axis1, axis2)), 0)
