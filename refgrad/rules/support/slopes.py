"""The slope of a piecewise linear function."""

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops.support.knots import End, Table


def slopes_at(table: Table, i: Array) -> Array:
    """The slope at each point, which lies in interval `i`. On a knot, the least subgradient."""
    x, xp = table.x, table.xp
    widths, rises = jnp.diff(xp), jnp.diff(table.fp)
    slopes = jnp.where(widths == 0, 0, rises / jnp.where(widths == 0, 1, widths))
    sides = jnp.concatenate(
        [_past(table.left, slopes[:1]), slopes, _past(table.right, slopes[-1:])]
    )
    on_knots = _nearest_zero(sides[:-1], sides[1:])
    slope = jnp.where(x == xp[i], on_knots[i], jnp.where(x == xp[-1], on_knots[-1], slopes[i]))
    before, after = table.beyond()
    return jnp.where(before | after, 0, jnp.where(jnp.isnan(x), jnp.nan, slope))


def _past(end: End, inner_slope: Array) -> Array:
    """The slope on the far side of an end knot. A jump to a given value is not a slope."""
    return jnp.zeros_like(inner_slope) if end is None else inner_slope


def _nearest_zero(a: Array, b: Array) -> Array:
    """The point of the segment from `a` to `b`, real or complex, that is nearest to zero."""
    direction = jnp.sign(lax.stop_gradient(b - a))
    along_a, along_b = jnp.real(a * direction.conj()), jnp.real(b * direction.conj())
    return jnp.where(along_a >= 0, a, jnp.where(along_b <= 0, b, a - along_a * direction))
