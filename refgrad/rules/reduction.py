"""Gradients of reductions."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from refgrad.core import Array, Axis, BoolArray, DTypeLike, IntArray, Shaped, rule, widened
from refgrad.ops import reduction as ops
from refgrad.ops.arguments.axes import (
    axes_of,
    count,
    dropped,
    kept,
    kept_shape,
    merged,
    other_axes,
    sums,
    unmerged,
)
from refgrad.ops.arguments.orders import SPECTRAL, Order, is_euclidean, norm_axes
from refgrad.ops.formulas.exponentials import masked, nonzero
from refgrad.rules.kernels import norm as norms
from refgrad.rules.kernels import products
from refgrad.rules.kernels import spreads as statistics
from refgrad.rules.kernels.spreads import Spread
from refgrad.rules.numerics.moments import Moments
from refgrad.rules.support.norms import (
    induced_norm_cotangent,
    shared,
    spectral_norm_cotangent,
    vector_norm_cotangent,
)
from refgrad.rules.support.running import product_cotangent


@rule(ops.sum)
def sum(g: Array, a: Shaped, axis: Axis, where: BoolArray | None) -> tuple[Array, Array]:
    return masked(kept(g, a, axis), where, 0), g


@rule(ops.mean)
def mean(g: Array, a: Shaped, axis: Axis, where: BoolArray | None) -> Array:
    return masked(kept(g, a, axis) / nonzero(count(a, axes_of(axis, a.ndim), where)), where, 0)


@rule(ops.var, forward=statistics.variance)
def var(
    g: Array,
    a: Array,
    axis: Axis,
    dtype: DTypeLike | None,
    where: BoolArray | None,
    mean: Array | None,
    saved: Spread,
) -> tuple[Array, Array]:
    """`2 * (a - mean) / (n - ddof)`."""
    deviations = masked(saved.moments.deviations(statistics.observations(a, dtype, mean)), where, 0)
    da = jnp.conj(deviations) * (kept(g.real, a, axis) * (2 * saved.weight / saved.moments.zoom))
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


@rule(ops.prod, forward=products.reduced_product)
def prod(
    g: Array,
    a: Array,
    axis: Axis,
    initial: Array | None,
    where: BoolArray | None,
    saved: tuple[Array, Array],
) -> tuple[Array, Array | None]:
    product, in_range = saved
    x, along = products.factors(a, axis, product.dtype, initial, where)
    dx, dinitial = product_cotangent(g.reshape(product.shape), x, product, in_range, along), None
    if initial is not None:
        dx, dinitial = jnp.split(dx, [x.shape[along] - 1], along)
    return masked(unmerged(dx, a.shape, axes_of(axis, a.ndim)), where, 0), dinitial


@rule(ops.std, forward=statistics.deviation)
def std(
    g: Array,
    a: Array,
    axis: Axis,
    dtype: DTypeLike | None,
    where: BoolArray | None,
    mean: Array | None,
    saved: Spread,
) -> tuple[Array, Array]:
    """`(a - mean) / (std * (n - ddof))`, in which the scale of `a` cancels."""
    deviations = masked(saved.moments.deviations(statistics.observations(a, dtype, mean)), where, 0)
    slope = jnp.sqrt(saved.weight) * lax.rsqrt(nonzero(saved.moments.squares))
    da = jnp.conj(deviations) * (kept(g.real, a, axis) * slope)
    return da, -da


@rule(ops.logsumexp)
def logsumexp(
    g: Array | tuple[Array, Array], a: Array, axis: Axis, b: Array | None, where: BoolArray | None
) -> tuple[Array, Array]:
    """The softmax, taken from `a`: `exp(a - result)` rounds away at large entries."""
    shift, terms, total = statistics.exponential_sum(a, b, axis, where)
    if isinstance(g, tuple):
        g, dsign = g
        if jnp.iscomplexobj(total):
            g = g + 1j * (dsign * (total / nonzero(jnp.abs(total))).reshape(g.shape)).imag
    share = g.reshape(total.shape) / nonzero(total)
    return terms * share, jnp.exp(masked(a, where) - shift) * share


def _norm(x: Array, ord: Order, axis: Axis, keepdims: bool) -> tuple[Array, Moments | Array]:
    axes = norm_axes(x.ndim, ord, axis)
    if is_euclidean(ord, axes):
        return norms.euclidean_norm(x, axes, keepdims)
    if len(axes) == 1 and isinstance(ord, int | float) and ord not in (0, 1, np.inf, -np.inf):
        value = dropped(norms.power_norm(x, ord, *axes), axes, keepdims)
    else:
        value = ops.norm(x, ord, axis, keepdims)
    return value, kept(value, x, axes)


@rule(ops.norm, forward=_norm)
def norm(g: Array, x: Array, ord: Order, axis: Axis, saved: Moments | Array) -> Array | None:
    axes = norm_axes(x.ndim, ord, axis)
    g = kept(g, x, axes)
    if ord == 0 or x.size == 0:
        return None
    if isinstance(saved, Moments):
        return jnp.conj(x * saved.zoom) * (g * lax.rsqrt(nonzero(saved.squares)))
    if ord in SPECTRAL and len(axes) == 2:
        return spectral_norm_cotangent(g, x, ord, axes)
    if len(axes) == 2:
        return induced_norm_cotangent(g, x, float(ord), axes)  # type: ignore[arg-type]
    return vector_norm_cotangent(g, x, saved, float(ord), *axes)  # type: ignore[arg-type]


def _median(a: Array, axis: Axis, out: None, keepdims: bool) -> tuple[Array, list[Array]]:
    """Sorts the values alone, and saves the middle two."""
    like = jax.eval_shape(lambda a: ops.median(a, axis, out, keepdims=keepdims), a)
    rows, along = merged(a, axes_of(axis, a.ndim))
    ordered, n = jnp.sort(rows, along, stable=False), rows.shape[along]
    undefined = jnp.isnan(products.last(ordered, along))
    low, high = (
        jnp.where(undefined, jnp.nan, lax.index_in_dim(ordered, i, along))
        for i in ((n - 1) // 2, n // 2)
    )
    return products.typed_like((widened(low) + high) / 2, like), [low, high]


@rule(ops.median, forward=_median)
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
