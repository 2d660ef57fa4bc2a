"""The table of a piecewise linear function, and where points fall in it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, ArrayLike, inexact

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
        x, start, stop = self.x, self.xp[i], self.xp[i + 1]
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


def table(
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
