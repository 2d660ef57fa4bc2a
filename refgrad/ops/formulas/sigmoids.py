"""The logistic function and its relatives, accurate in both tails.

Each picks its side of 0 with `where`, not with `abs` or `maximum`. Both sides are then the same
smooth function, so derivatives of any order are right at 0 too.
"""

import math

import jax.numpy as jnp
from jax import Array


def folded(x: Array) -> Array:
    """Whichever of `x` and `-x` has the smaller real part."""
    return jnp.where(x.real > 0, -x, x)


def decay(x: Array) -> Array:
    """`exp(-|x|)`."""
    return jnp.exp(folded(x))


def sigmoid(x: Array) -> Array:
    e = decay(x)
    return jnp.where(x.real > 0, 1, e) / (1 + e)


def lead(x: Array, y: Array) -> Array:
    """`x - y`, and 0 between equal infinities."""
    return jnp.where(jnp.isnan(x - y), jnp.where(x == y, 0, x - y), x - y)


def logaddexp(x: Array, y: Array, unit: float = 1.0) -> Array:
    """`log(exp(unit * x) + exp(unit * y)) / unit`."""
    larger = jnp.where(x.real > y.real, x, y)
    return _principal(larger + jnp.log1p(decay(unit * lead(x, y))) / unit, unit)


def softplus(x: Array) -> Array:
    return _principal(jnp.where(x.real > 0, x, 0) + jnp.log1p(decay(x)))


def _principal(log: Array, unit: float = 1.0) -> Array:
    """A logarithm, moved to its principal branch if it is complex."""
    if not jnp.iscomplexobj(log):
        return log
    turn = 2 * math.pi / unit
    return log - 1j * turn * jnp.round(log.imag / turn)
