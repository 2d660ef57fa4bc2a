"""Logarithms that are weighted by a factor which may be 0."""

import jax.numpy as jnp
from jax import Array

from refgrad.core.dtypes import is_complex

DISTANT = 2**12  # a ratio beyond this is taken between square roots


def unless_masked(weight: Array, y: Array, pole: float) -> Array:
    """`y`, or `pole + 1` where the weight is 0 and `log(y - pole)` is not finite. NaN stays."""
    outside = (y == pole if is_complex(y) else y <= pole) | jnp.isinf(y)
    return jnp.where((weight == 0) & outside, pole + 1, y)


def positive_pair(p: Array, q: Array) -> tuple[Array, Array, Array]:
    """Where neither is 0 or less (so also where one is NaN), and both with 1 elsewhere."""
    inside = ((p > 0) & (q > 0)) | jnp.isnan(p) | jnp.isnan(q)
    return inside, jnp.where(inside, p, 1), jnp.where(inside, q, 1)


def log_ratio(p: Array, q: Array) -> Array:
    """`log(p / q)` for positive numbers, however close or far apart they are."""
    low, high = jnp.where(p < q, p, q), jnp.where(p < q, q, p)
    # The ratio of two roots cannot overflow, and the scaled difference cannot underflow.
    distant = high > low * DISTANT
    scale = jnp.where(high < 1, 1 / float(jnp.finfo(p.dtype).eps), jnp.ones_like(p))
    top = jnp.where(distant, jnp.sqrt(high), high * scale)
    bottom = jnp.where(distant, jnp.sqrt(low), low * scale)
    size = jnp.log1p((top - bottom) / bottom)
    size = jnp.where(distant, 2 * size, size)
    return jnp.where(p < q, -size, size)
