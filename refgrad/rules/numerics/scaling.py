"""Exact scaling by powers of two, which keeps squares and products within range."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

MODERATE = 3 / 8  # of the largest exponent: a square takes 3/4, which leaves room for a sum


def log_magnitude(x: Array) -> Array:
    """`log2(abs(x))` as a constant, and 0 where that is not finite."""
    logarithm = jnp.log2(jnp.abs(lax.stop_gradient(x)))
    return jnp.where(jnp.isfinite(logarithm), logarithm, 0)


def power_of_two(exponent: Array, dtype: DTypeLike) -> Array:
    """`2**exponent` for a whole exponent, clipped so that it and its reciprocal are normal."""
    info = jnp.finfo(dtype)
    rough = jnp.exp2(jnp.clip(exponent, info.minexp + 1, -info.minexp - 1).astype(info.dtype))
    return lax.reduce_precision(rough, exponent_bits=info.nexp, mantissa_bits=1)


def scaled(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent`, even where that power is itself out of range."""
    root = power_of_two(exponent >> 1, x.dtype)
    return x * root * (root * (1 + (exponent & 1)).astype(root.dtype))


def moderate(x: Array) -> Array:
    """Whether `x` is far enough from both ends of the range to be squared."""
    bound = 2.0 ** (jnp.finfo(x.dtype).maxexp * MODERATE)
    return (jnp.abs(x) < bound) & (jnp.abs(x) > 1 / bound)
