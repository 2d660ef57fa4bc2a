"""Exact scaling by powers of two, which keeps squares and products within range."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


def log_magnitude(x: Array) -> Array:
    """`log2(abs(x))` as a constant, and 0 where that is not finite."""
    logarithm = jnp.log2(jnp.abs(lax.stop_gradient(x)))
    return jnp.where(jnp.isfinite(logarithm), logarithm, 0)


def power_of_two(exponent: Array, dtype: DTypeLike) -> Array:
    """`2**exponent`, clipped so that both it and its reciprocal are normal numbers.

    It comes from a table because `exp2` rounds.
    """
    info = jnp.finfo(dtype)
    table = np.ldexp(1.0, np.arange(info.minexp, 1 - info.minexp)).astype(info.dtype)
    return jnp.take(table, exponent.astype(jnp.int32) - info.minexp, mode="clip")


def scaled(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent`, even where that power is itself out of range."""
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def moderate(x: Array) -> Array:
    """Whether `x` is far enough from both ends of the range to be squared."""
    bound = 2.0 ** (jnp.finfo(x.dtype).maxexp * 3 // 8)
    return (jnp.abs(x) < bound) & (jnp.abs(x) > 1 / bound)
