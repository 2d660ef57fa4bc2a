"""The positions that sorting and `top_k` choose."""

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array


def ascending(x: Array) -> Array:
    """The stable order of the last axis."""
    return jnp.argsort(lax.stop_gradient(x), dtype=jnp.int32)
