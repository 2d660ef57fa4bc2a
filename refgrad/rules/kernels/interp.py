"""`interp`: the table of a piecewise linear function, where points fall in it, and its slopes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, ArrayLike, inexact
from refgrad.ops import indexing as ops
from refgrad.rules.numerics.placement import added_at
from refgrad.rules.numerics.poles import nan_where

End = ArrayLike | str | None  # the value beyond an end, "extrapolate", or the end's own value

FEW_KNOTS = 32  # up to here, comparing with all of them is quicker than bisection


class Table(NamedTuple):
    """At least two knots in order. With a period, one period of them and a neighbour each side."""

    x: Array
    xp: Array
    fp: Array
    sources: Array  # for each knot, its position among those that were given
    left: End
    right: End

    def intervals(self) -> Array:
        """For each point, the knot that starts its interval, or the nearest interval."""
        x, last = self.x, len(self.xp) - 2
        if last < FEW_KNOTS:
            return jnp.sum(self.xp[1:-1] <= x[..., None], -1, jnp.int32)

        def advance(i: Array, step: Array) -> tuple[Array, None]:
            ahead = jnp.minimum(i + step, last)
            return jnp.where(self.xp[ahead] <= x, ahead, i), None

        steps = 1 << jnp.arange(last.bit_length(), dtype=jnp.int32)
        return lax.scan(advance, jnp.zeros_like(x, jnp.int32), steps, reverse=True)[0]

    def beyond(self) -> tuple[Array, Array]:
        """Which points are past the left and the right end, where the function is constant."""
        return (
            (self.x < self.xp[0]) & (not isinstance(self.left, str)),
            (self.x > self.xp[-1]) & (not isinstance(self.right, str)),
        )

    def weights(self, i: Array) -> tuple[Array, Array]:
        """Each point's weights on knots `i` and `i + 1`."""
        scale = _magnification(self.xp[i], self.xp[i + 1])
        x, start, stop = scale * self.x, scale * self.xp[i], scale * self.xp[i + 1]
        (before, after), is_step = self.beyond(), start == stop
        before, after = before | is_step & (x < stop), after | is_step & (x >= stop)
        x, width = jnp.where(before | after, start, x), jnp.where(is_step, 1, stop - start)
        return (
            jnp.where(before, 1, jnp.where(after, 0, (stop - x) / width)),
            jnp.where(after, 1, (x - start) / width),
        )

    def evaluate(self, i: Array) -> Array:
        """Starts from the nearer knot, so that knots and level stretches come out exactly."""
        (u, v), f0, f1 = self.weights(i), self.fp[i], self.fp[i + 1]
        near, far, t = jnp.where(v < u, f0, f1), jnp.where(v < u, f1, f0), jnp.where(v < u, v, u)
        blend = jnp.where(t == 0, near, (1 - t) * near + t * far)
        y = jnp.where(jnp.isfinite(far - near), near + t * (far - near), blend)
        for outside, end in zip(self.beyond(), (self.left, self.right)):
            if end is not None and not isinstance(end, str):
                y = jnp.where(outside, end, y)
        return y


def forward(
    x: Array, xp: Array, fp: Array, left: End, right: End, period: Array | None
) -> tuple[Array, Array]:
    """The result, and each point's interval."""
    jax.eval_shape(lambda: ops.interp(x, xp, fp, left, right, period))  # raises on bad arguments
    table = _table(x, xp, fp, left, right, period)
    intervals = table.intervals()
    return table.evaluate(intervals), intervals


def backward(
    g: Array,
    x: Array,
    xp: Array,
    fp: Array,
    left: End,
    right: End,
    period: Array | None,
    intervals: Array,
) -> tuple[Array | None, ...]:
    """A point's two knots share its cotangent by their weights.

    Moving both knots changes the result as moving `x` the other way does.
    """
    table = _table(x, xp, fp, left, right, period)
    weights = jnp.stack(table.weights(intervals), -1)

    def to_knots(g: Array) -> Array:
        sums = added_at(g[..., None] * weights, intervals, 0, len(table.xp) - 1)
        return jnp.pad(sums[:, 0], (0, 1)) + jnp.pad(sums[:, 1], (1, 0))

    g_ends = []
    for outside, end in zip(table.beyond(), (table.left, table.right)):
        is_given = end is not None and not isinstance(end, str)
        g_ends.append(jnp.where(outside, g, 0) if is_given else None)
        g = jnp.where(outside, 0, g) if is_given else g
    g_x = jnp.real(_times_slope(g, table, intervals))
    g_knots = -to_knots(g_x)
    g_period = None
    if period is not None:
        turns_x = jnp.round((table.x - x) / period)
        turns_knots = jnp.round((table.xp - xp[table.sources]) / period)
        g_period = jnp.sum(g_x * turns_x) + jnp.sum(g_knots * turns_knots)
    g_xp, g_fp = (added_at(c, table.sources, 0, len(xp)) for c in (g_knots, to_knots(g)))
    return g_x, g_xp, g_fp, *g_ends, g_period


def _table(
    x: ArrayLike, xp: ArrayLike, fp: ArrayLike, left: End, right: End, period: ArrayLike | None
) -> Table:
    """The table that `interp`'s arguments describe."""
    one = jnp.ones_like(x, shape=()) * jnp.ones_like(xp, shape=())  # of their common type
    x, xp, fp = inexact(one * x), inexact(one * xp), inexact(fp)
    if period is not None:
        period = jnp.abs(inexact(one) * period)
        x, xp = x % period, xp % period
        sources = jnp.pad(jnp.argsort(xp), 1, "wrap")
        xp = xp[sources].at[0].add(-period).at[-1].add(period)
        return Table(x, xp, fp[sources], sources, "extrapolate", "extrapolate")
    if len(xp) == 1:
        return Table(x, jnp.tile(xp, 2), jnp.tile(fp, 2), jnp.zeros(2, int), left, right)
    return Table(x, xp, fp, jnp.arange(len(xp)), left, right)


def _times_slope(g: Array, table: Table, i: Array) -> Array:
    """`g` times the slope at each point of interval `i`. On a knot, the least subgradient."""
    x, xp, fp = table.x, table.xp, table.fp
    scale = _magnification(xp[:-1], xp[1:])
    starts, stops = scale * xp[:-1], scale * xp[1:]
    is_level = (starts == stops) | jnp.isinf(fp[1:]) | jnp.isinf(fp[:-1])
    rises = scale * jnp.where(is_level, 0, jnp.diff(fp))
    widths = jnp.where(is_level, 1, stops - starts)
    slopes = rises / widths

    sides = [_past(table.left, slopes[:1]), slopes, _past(table.right, slopes[-1:])]
    finite = jnp.nan_to_num(jnp.concatenate(sides), nan=jnp.nan)
    on_knots = _nearest_zero(finite[:-1], finite[1:])

    # A slope that overflows is applied as a product and then a quotient, so that 0 stays 0.
    overflows = jnp.isinf(slopes)
    factors = jnp.concatenate([jnp.where(overflows, jnp.nan_to_num(rises), slopes), on_knots])
    divisors = jnp.concatenate([jnp.where(overflows, widths, 1), jnp.ones_like(xp)])
    entry = jnp.where(x == xp[-1], -1, jnp.where(x == xp[i], len(slopes) + i, i))
    g = nan_where(jnp.isnan(x), g)
    return jnp.where(jnp.logical_or(*table.beyond()), 0, g * factors[entry] / divisors[entry])


def _magnification(start: Array, stop: Array) -> Array:
    """A power of 2 for knots so near 0 that their difference could underflow, and 1 for others."""
    limits = jnp.finfo(start.dtype)
    close = jnp.maximum(jnp.abs(start), jnp.abs(stop)) < limits.tiny / limits.eps
    return jnp.where(close, 1 / limits.eps, 1)


def _past(end: End, inner_slope: Array) -> Array:
    """The slope on the far side of an end knot. A jump to a given value is not a slope."""
    return jnp.zeros_like(inner_slope) if end is None else inner_slope


def _nearest_zero(a: Array, b: Array) -> Array:
    """The point of the segment from `a` to `b`, real or complex, that is nearest to zero."""
    direction = jnp.sign(lax.stop_gradient(b - a))
    along_a, along_b = jnp.real(a * direction.conj()), jnp.real(b * direction.conj())
    return jnp.where(along_a >= 0, a, jnp.where(along_b <= 0, b, a - along_a * direction))
