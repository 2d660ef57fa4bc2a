"""The operands of a linear recurrence."""

import jax.numpy as jnp
from jax import Array


def recurrence_operands(a: Array, b: Array) -> tuple[Array, Array]:
    """`a` and `b` in their common shape and dtype."""
    if a.ndim == b.ndim == 0:
        raise ValueError("a or b must have an axis to run along")
    a, b = (x.astype(jnp.result_type(a, b)) for x in jnp.broadcast_arrays(a, b))
    return a, b
