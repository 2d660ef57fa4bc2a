"""Subgradients of extremes and of norms."""

import math

import jax.numpy as jnp
from jax import Array

from refgrad.core import Axis, BoolArray
from refgrad.ops.arguments.axes import Axes, axes_of, kept, tally
from refgrad.ops.formulas.exponentials import nonzero
from refgrad.rules.kernels.norm import extreme


def shared(
    g: Array,
    x: Array,
    value: Array,
    axis: Axis,
    initial: Array | None = None,
    where: BoolArray | None = None,
) -> tuple[Array, Array | None]:
    """`g` shared evenly among the entries of `x`, and `initial`, that equal `value`.

    If `value` is NaN, they all get NaN.
    """
    g, value = kept(g, x, axis), kept(value, x, axis)

    def tied(x: Array) -> Array:
        return (x.astype(value.dtype) == value) | jnp.isnan(value)

    winners = tied(x) if where is None else tied(x) & jnp.asarray(where, bool)
    ties = tally(winners, axes_of(axis, x.ndim))
    if initial is not None:
        ties += tied(initial)
    share = jnp.where(jnp.isnan(value), jnp.nan, 1) * g / nonzero(ties).astype(g.dtype)
    dinitial = None if initial is None else jnp.where(tied(initial), share, 0)
    return jnp.where(winners, share, 0), dinitial


def direction(x: Array) -> Array:
    """The cotangent of `abs(x)`, which is 0 at 0."""
    return jnp.conj(x) / nonzero(jnp.abs(x)) if jnp.iscomplexobj(x) else jnp.sign(x)


def vector_norm_cotangent(g: Array, x: Array, value: Array, ord: float, axis: int) -> Array:
    if ord == 1:
        return g * direction(x)
    if math.isinf(ord):
        # If this were the forward's own abs(x), XLA would store it.
        magnitudes = jnp.abs(x) if jnp.iscomplexobj(x) else jnp.where(x < 0, -x, x)
        return shared(g, magnitudes, value, axis)[0] * direction(x)
    flat = (x == 0) | (value == 0)
    ratio = jnp.where(flat, 1, jnp.abs(x) / nonzero(value))
    return g * jnp.where(flat, 0, direction(x) * ratio ** (ord - 1))


def induced_norm_cotangent(g: Array, x: Array, ord: float, axes: Axes) -> Array:
    """For the extreme sum of magnitudes over the rows (order 1) or over the columns (order inf)."""
    added, compared = axes if abs(ord) == 1 else axes[::-1]
    totals = jnp.sum(jnp.abs(x), added, keepdims=True)
    return shared(g, totals, extreme(totals, compared, ord > 0), compared)[0] * direction(x)


def spectral_norm_cotangent(g: Array, x: Array, ord: int | float | str, axes: Axes) -> Array:
    """`u @ v.H` over the singular values that the norm adds up."""
    u, s, vh = jnp.linalg.svd(jnp.moveaxis(x, axes, (-2, -1)), full_matrices=False)
    weights = jnp.sign(s)
    if ord != "nuc":
        weights = weights * shared(jnp.ones_like(s[..., :1]), s, extreme(s, -1, ord == 2), -1)[0]
    slope = jnp.matmul(u * weights[..., None, :], vh, precision="highest")
    return g * jnp.moveaxis(jnp.conj(slope), (-2, -1), axes)
