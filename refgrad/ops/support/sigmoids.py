"""The logistic function and its relatives, accurate in both tails.

Each picks its side of 0 with `where`, not with `abs` or `maximum`. Both sides are then the same
smooth function, so derivatives of any order are right at 0 too.
"""

import jax.numpy as jnp
from jax import Array

SATURATED = 1e4  # beyond this, exp(-|x|) is 0 in every dtype


def floored(x: Array) -> Array:
    """`x`, held far in the left tail, so that its product with a vanished sigmoid is 0."""
    return jnp.where(x.real < -SATURATED, -SATURATED, x)


def bounded(x: Array) -> Array:
    """`x`, held far in both tails, so that its powers stay finite."""
    return jnp.where(x.real > SATURATED, SATURATED, floored(x))


def decay(x: Array) -> Array:
    """`exp(-|x|)`, where `|x|` is whichever of `x` and `-x` has the larger real part."""
    return jnp.exp(jnp.where(x.real > 0, -x, x))


def sigmoid(x: Array) -> Array:
    e = decay(x)
    return jnp.where(x.real > 0, 1, e) / (1 + e)


def times_sigmoid(factor: Array, x: Array) -> Array:
    """`factor * sigmoid(x)`, even where the sigmoid alone underflows."""
    root = decay(x / 2)
    return jnp.where(x.real > 0, factor, factor * root * root) / (1 + root * root)


def silu(x: Array) -> Array:
    return times_sigmoid(floored(x), x)


def logaddexp(x: Array, y: Array, unit: float = 1.0) -> Array:
    """`log(exp(unit * x) + exp(unit * y)) / unit`, for real `x` and `y`."""
    larger, smaller = jnp.where(x > y, x, y), jnp.where(x > y, y, x)
    gap = jnp.where(jnp.isinf(larger) & (x == y), 0, smaller - larger)
    return larger + jnp.log1p(jnp.exp(unit * gap)) / unit


def softplus(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return jnp.logaddexp(x, 0)
    return jnp.where(x > 0, x, 0) + jnp.log1p(decay(x))
