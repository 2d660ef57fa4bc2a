"""Elementwise functions of one array."""

import jax.numpy as jnp

from refgrad.core import INEXACT, REALS, Array, ArrayLike, op, pointwise


@op(cases=pointwise(REALS), dtypes=INEXACT)
def exp(x: ArrayLike, /) -> Array:
    """`e**x`."""
    return jnp.exp(x)
