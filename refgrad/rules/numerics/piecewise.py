"""Cotangents of functions that are made of pieces."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from refgrad.rules.numerics.poles import nan_where


def passed(g: Array, blocked: Array, value: Array) -> Array:
    """0 where `blocked`, whatever `g` is there, and elsewhere `g`, times NaN if `value` is NaN."""
    return jnp.where(blocked, 0, nan_where(jnp.isnan(value), g))


def gentlest(left: ArrayLike, right: ArrayLike) -> Array:
    """The minimum-norm subgradient at a kink between two slopes."""
    return jnp.clip(0, jnp.minimum(left, right), jnp.maximum(left, right))


def hinged(x: Array, left: ArrayLike, right: ArrayLike) -> Array:
    """The slope `left` below 0, `right` above it, and the gentlest at 0."""
    return jnp.where(x > 0, right, jnp.where(x == 0, gentlest(left, right), left))
