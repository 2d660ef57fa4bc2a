"""A square root for lengths and deviations, which have a kink at 0."""

import jax.numpy as jnp
from jax import Array


def root(squares: Array) -> Array:
    """`sqrt(squares)`, with slope 0 at 0, where JAX's is infinite."""
    zero = squares == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squares)))
