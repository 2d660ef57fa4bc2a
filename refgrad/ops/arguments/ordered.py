"""A guard for the ops that compare their operands."""

import jax.numpy as jnp

from refgrad.core import Array, ArrayLike


def real_only(x: ArrayLike) -> Array:
    if jnp.iscomplexobj(x):
        raise TypeError("complex numbers have no order, so the operands must be real")
    return jnp.asarray(x)
