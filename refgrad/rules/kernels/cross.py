"""The cross product along the last axis."""

import jax.numpy as jnp
from jax import Array


def fused_cross(u: Array, v: Array) -> Array:
    """`jnp.cross` as one loop, without its transposed temporary."""
    (u0, u1, u2), (v0, v1, v2), i = jnp.split(u, 3, -1), jnp.split(v, 3, -1), jnp.arange(3)
    return jnp.where(
        i == 0, u1 * v2 - u2 * v1, jnp.where(i == 1, u2 * v0 - u0 * v2, u0 * v1 - u1 * v0)
    )
