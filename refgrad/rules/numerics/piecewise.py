"""Cotangents of functions that are made of pieces."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def passed(g: Array, blocked: Array, value: Array) -> Array:
    """0 where `blocked`, whatever `g` is there, and elsewhere `g`, or NaN if `value` is NaN."""
    return jnp.where(blocked, 0, g * jnp.where(jnp.isnan(value), value, 1))


def gentlest(left: ArrayLike, right: ArrayLike) -> Array:
    """The minimum-norm subgradient at a kink between two slopes."""
    return jnp.clip(0, jnp.minimum(left, right), jnp.maximum(left, right))


def hinged(x: Array, left: ArrayLike, right: ArrayLike) -> Array:
    """The slope `left` below 0 and `right` above it, the gentlest at 0, and NaN at NaN."""
    slope = jnp.where(x > 0, right, jnp.where(x == 0, gentlest(left, right), left))
    return slope * jnp.where(jnp.isnan(x), x, 1)
