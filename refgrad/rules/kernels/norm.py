"""`norm`, right even where the powers of its entries leave the range."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import Axis
from refgrad.ops.arguments.axes import Axes, dropped, kept
from refgrad.ops.arguments.orders import SPECTRAL, Order, is_euclidean, norm_axes
from refgrad.ops.formulas.exponentials import nonzero
from refgrad.rules.numerics.extremes import shared
from refgrad.rules.numerics.fallbacks import repaired
from refgrad.rules.numerics.moments import Moments, Sample, moments
from refgrad.rules.numerics.poles import nan_where
from refgrad.rules.numerics.scaling import moderate
from refgrad.rules.numerics.sums import LARGE, tally


class Powers(NamedTuple):
    """A vector norm, whose slope in `abs(x)` is `(abs(x) / unit)**(ord - 1) * gain`."""

    value: Array
    unit: Array
    gain: Array


Saved = Moments | Powers | Array


def forward(x: Array, ord: Order, axis: Axis, keepdims: bool) -> tuple[Array, Saved]:
    axes = norm_axes(x.ndim, ord, axis)
    if is_euclidean(ord, axes):
        found = moments(x, Sample(axes), centered=False)
        return dropped(found.deviation(1), axes, keepdims), found
    if len(axes) == 1 and isinstance(ord, int | float) and ord not in (0, 1, math.inf, -math.inf):
        powers = _powers(x, ord, *axes)
        return dropped(powers.value, axes, keepdims), powers
    value = jnp.linalg.norm(x, ord, axes, keepdims)
    return value, kept(value, x, axes)


def cotangent(g: Array, x: Array, ord: Order, axis: Axis, saved: Saved) -> Array | None:
    axes = norm_axes(x.ndim, ord, axis)
    g = kept(g, x, axes)
    if ord == 0 or x.size == 0:
        return None
    if isinstance(saved, Moments):
        return _euclidean_cotangent(g, x, saved, axes)
    if len(axes) == 2 and ord in SPECTRAL:
        return _spectral_cotangent(g, x, ord, axes)
    assert isinstance(ord, int | float)
    if isinstance(saved, Powers):
        return _power_cotangent(g, x, saved, ord)
    if len(axes) == 2:
        return _induced_cotangent(g, x, ord, axes)
    if ord == 1:
        return jnp.where(jnp.isnan(x), nan_where(jnp.isnan(saved), g), g * _direction(x))
    # If this were the forward's own abs(x), XLA would store it.
    magnitudes = jnp.abs(x) if jnp.iscomplexobj(x) else jnp.where(x < 0, -x, x)
    return shared(g, magnitudes, saved, axes)[0] * _direction(x)


def _euclidean_cotangent(g: Array, x: Array, found: Moments, axes: Axes) -> Array:
    """`g * x / norm`. Infinite entries count as 1 or -1, and beside them the others as 0."""
    finite = ~jnp.isinf(found.squares)
    squares = repaired(finite, found.squares, lambda: tally(jnp.isinf(x), axes).astype(g.dtype))
    z = jnp.where(jnp.isinf(x), jnp.sign(x), x * jnp.where(finite, found.zoom, 0))
    return jnp.conj(z) * (g * lax.rsqrt(nonzero(squares)))


def _powers(x: Array, ord: float, axis: int) -> Powers:
    """`sum(abs(x)**ord)**(1/ord)`, with its axis kept."""

    def rescaled() -> Powers:
        unit = nonzero(lax.stop_gradient(_extreme(jnp.abs(x), axis, ord > 0)))
        total = jnp.sum(_ratio(x, unit) ** ord, axis, keepdims=True)
        return Powers(unit * total ** (1 / ord), unit, total ** (1 / ord - 1))

    in_range = x.size == 0 or abs(ord) < 1  # a root of an entry can neither overflow nor underflow
    if x.size < LARGE and not in_range:
        return rescaled()
    total = jnp.sum(jnp.abs(x) ** ord, axis, keepdims=True)
    value, one = total ** (1 / ord), jnp.ones_like(total)
    if 0 < ord < 1:  # abs(x) / value could underflow where its negative power is finite
        return Powers(value, one, total ** (1 / ord - 1))
    plain = Powers(value, nonzero(value), one)
    return plain if in_range else repaired(moderate(total), plain, rescaled)


def _power_cotangent(g: Array, x: Array, powers: Powers, ord: float) -> Array:
    flat = (x == 0) | (powers.value == 0)
    ratio = jnp.where(flat, 1, _ratio(x, powers.unit))
    return g * jnp.where(flat, 0, _direction(x) * ratio ** (ord - 1) * powers.gain)


def _induced_cotangent(g: Array, x: Array, ord: float, axes: Axes) -> Array:
    """For the extreme sum of magnitudes over the rows (order 1) or over the columns (order inf)."""
    added, compared = axes if abs(ord) == 1 else axes[::-1]
    totals = jnp.sum(jnp.abs(x), added, keepdims=True)
    return shared(g, totals, _extreme(totals, compared, ord > 0), compared)[0] * _direction(x)


def _spectral_cotangent(g: Array, x: Array, ord: Order, axes: Axes) -> Array:
    """`u @ v.H` over the singular values that the norm adds up."""
    u, s, vh = jnp.linalg.svd(jnp.moveaxis(x, axes, (-2, -1)), full_matrices=False)
    weights = jnp.sign(s)
    if ord != "nuc":
        weights = weights * shared(jnp.ones_like(s[..., :1]), s, _extreme(s, -1, ord == 2), -1)[0]
    slope = jnp.matmul(u * weights[..., None, :], vh, precision="highest")
    return g * jnp.moveaxis(jnp.conj(slope), (-2, -1), axes)


def _ratio(x: Array, unit: Array) -> Array:
    """`abs(x) / unit`, with `inf / inf = 1`."""
    return jnp.where(jnp.isinf(x) & jnp.isinf(unit), 1, jnp.abs(x) / unit)


def _direction(x: Array) -> Array:
    """The cotangent of `abs(x)`, which is 0 at 0."""
    return jnp.conj(x) / nonzero(jnp.abs(x)) if jnp.iscomplexobj(x) else jnp.sign(x)


def _extreme(magnitudes: Array, axis: int, largest: bool) -> Array:
    if largest:
        return jnp.max(magnitudes, axis, keepdims=True, initial=0)
    return jnp.min(magnitudes, axis, keepdims=True)
