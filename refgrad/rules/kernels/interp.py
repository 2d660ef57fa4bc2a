"""The slope of a piecewise linear function."""

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops.formulas.knots import End, Table


def times_slope(g: Array, table: Table, i: Array) -> Array:
    """`g` times the slope at each point of interval `i`. On a knot, the least subgradient."""
    x, xp, fp = table.x, table.xp, table.fp
    is_level = (xp[1:] == xp[:-1]) | jnp.isinf(fp[1:]) | jnp.isinf(fp[:-1])
    rises, widths = jnp.where(is_level, 0, jnp.diff(fp)), jnp.where(is_level, 1, jnp.diff(xp))
    slopes = rises / widths

    sides = [_past(table.left, slopes[:1]), slopes, _past(table.right, slopes[-1:])]
    finite = jnp.nan_to_num(jnp.concatenate(sides), nan=jnp.nan)
    on_knots = _nearest_zero(finite[:-1], finite[1:])

    # A slope that overflows is applied as a product and then a quotient, so that 0 stays 0.
    overflows = jnp.isinf(slopes)
    factors = jnp.concatenate([jnp.where(overflows, rises, slopes), on_knots])
    divisors = jnp.concatenate([jnp.where(overflows, widths, 1), jnp.ones_like(xp)])
    entry = jnp.where(x == xp[-1], -1, jnp.where(x == xp[i], len(slopes) + i, i))
    factor = jnp.where(jnp.isnan(x), jnp.nan, factors[entry])
    return jnp.where(jnp.logical_or(*table.beyond()), 0, g * factor / divisors[entry])


def _past(end: End, inner_slope: Array) -> Array:
    """The slope on the far side of an end knot. A jump to a given value is not a slope."""
    return jnp.zeros_like(inner_slope) if end is None else inner_slope


def _nearest_zero(a: Array, b: Array) -> Array:
    """The point of the segment from `a` to `b`, real or complex, that is nearest to zero."""
    direction = jnp.sign(lax.stop_gradient(b - a))
    along_a, along_b = jnp.real(a * direction.conj()), jnp.real(b * direction.conj())
    return jnp.where(along_a >= 0, a, jnp.where(along_b <= 0, b, a - along_a * direction))
