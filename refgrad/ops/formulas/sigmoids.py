"""The logistic function and its relatives, accurate in both tails.

Each picks its side of 0 with `where`, not with `abs` or `maximum`. Both sides are then the same
smooth function, so derivatives of any order are right at 0 too. Each quotient is used once, because
XLA on the CPU writes out to memory any that is used twice.
"""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

SATURATED = 1e4  # beyond this, exp(-|x|) is 0 in every dtype


def folded(x: Array) -> Array:
    """Whichever of `x` and `-x` has the smaller real part."""
    return jnp.where(x.real > 0, -x, x)


def magnitude(x: Array) -> Array:
    """`|x|`, capped so that its powers stay finite."""
    size = jnp.where(x.real > 0, x, -x)
    return jnp.where(size.real > SATURATED, SATURATED, size)


def decay(x: Array) -> Array:
    """`exp(-|x|)`."""
    return jnp.exp(folded(x))


def decay_root(x: Array, rate: ArrayLike = 0.5) -> tuple[Array, Array]:
    """`exp(-rate * |x|)` and its square.

    Multiplying by the first twice keeps a product in which the square alone would underflow.
    """
    root = jnp.exp(folded(x) * rate)
    return root, -(-root * root)  # XLA would turn `root * root` into a second exponential


def sigmoid(x: Array) -> Array:
    e = decay(x)
    return jnp.where(x.real > 0, 1, e) / (1 + e)


def times_sigmoid(factor: Array, x: Array) -> Array:
    """`factor * sigmoid(x)`, even where the sigmoid alone underflows."""
    root, e = decay_root(x)
    return jnp.where(x.real > 0, factor, factor * root * root) / (1 + e)


def gated(x: Array, rate: ArrayLike = 0.5, factor: ArrayLike = 1) -> Array:
    """`factor * x * sigmoid(2 * rate * x)`. With the defaults, this is silu."""
    root, e = decay_root(x, rate)
    return jnp.where(x.real > 0, x, -magnitude(x) * root * root) * (factor / (1 + e))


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
