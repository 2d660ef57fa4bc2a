"""Cotangents of functions that are made of pieces."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def passed(g: Array, active: Array, value: Array) -> Array:
    """`g` where `active`, and 0 elsewhere whatever `g` is there, but NaN where `value` is NaN."""
    undefined = jnp.isnan(value)
    return jnp.where(active | undefined, g * jnp.where(undefined, jnp.nan, 1), 0)


def gentlest(left: ArrayLike, right: ArrayLike) -> Array:
    """The minimum-norm subgradient at a kink between two slopes."""
    return jnp.clip(0, jnp.minimum(left, right), jnp.maximum(left, right))


def hinged(x: Array, left: ArrayLike, right: ArrayLike) -> Array:
    """The slope `left` below 0 and `right` above it, the gentlest at 0, and NaN at NaN."""
    at_kink = jnp.where(x == 0, gentlest(left, right), jnp.nan)
    return jnp.where(x > 0, right, jnp.where(x < 0, left, at_kink))
