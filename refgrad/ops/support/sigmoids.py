"""The logistic function and its relatives, accurate in both tails.

Each picks its side of 0 with `where`, not with `abs` or `maximum`. Both sides are then the same
smooth function, so derivatives of any order are right at 0 too. Each quotient is used once, because
XLA on the CPU writes out to memory any that is used twice.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

SATURATED = 1e4  # beyond this, exp(-|x|) is 0 in every dtype


def magnitude(x: Array) -> Array:
    """Whichever of `x` and `-x` has the larger real part, capped so that powers stay finite."""
    size = jnp.where(x.real > 0, x, -x)
    return jnp.where(size.real > SATURATED, SATURATED, size)


def decay(x: Array) -> Array:
    """`exp(-|x|)`."""
    return jnp.exp(jnp.where(x.real > 0, -x, x))


def half_decay(size: Array) -> Array:
    """`exp(-size / 2)`: multiplying by it twice keeps products in which `exp(-size)` underflows."""
    # The `where` keeps XLA from turning the square of this into a second exponential.
    return jnp.where(size.real >= SATURATED, 0, jnp.exp(size * -0.5))


def sigmoid(x: Array) -> Array:
    e = decay(x)
    return jnp.where(x.real > 0, 1, e) / (1 + e)


def times_sigmoid(factor: Array, x: Array) -> Array:
    """`factor * sigmoid(x)`, even where the sigmoid alone underflows."""
    root = half_decay(magnitude(x))
    return jnp.where(x.real > 0, factor, factor * root * root) / (1 + root * root)


def gated(x: Array, logit: Array, factor: ArrayLike = 1) -> Array:
    """`factor * x * sigmoid(z(x))` for an odd, rising `z`, given `logit = z(magnitude(x))`."""
    root, right = half_decay(logit), x.real > 0
    share = factor / (1 + root * root)
    return jnp.where(right, x, -magnitude(x) * root) * share * jnp.where(right, 1, root)


def silu(x: Array, factor: ArrayLike = 1) -> Array:
    return gated(x, magnitude(x), factor)


def logaddexp(x: Array, y: Array, unit: float = 1.0) -> Array:
    """`log(exp(unit * x) + exp(unit * y)) / unit`, for real `x` and `y`."""
    larger, smaller = jnp.where(x > y, x, y), jnp.where(x > y, y, x)
    gap = jnp.where(jnp.isinf(larger) & (x == y), 0, smaller - larger)
    return larger + jnp.log1p(jnp.exp(unit * gap)) / unit


def softplus(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return jnp.logaddexp(x, 0)
    return jnp.where(x > 0, x, 0) + jnp.log1p(decay(x))
