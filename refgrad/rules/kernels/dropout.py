"""`dropout`, with a mask that is drawn without making floats."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refgrad.ops import activation as ops

FRACTION_BITS = 23  # a uniform float32 is made of this many of 32 random bits, the top ones


def forward(
    x: Array, key: Array, rate: float, broadcast_dims: tuple[int, ...]
) -> tuple[Array, Array]:
    """The result, and the mask of the entries that are kept."""
    jax.eval_shape(lambda: ops.dropout(x, key, rate, broadcast_dims=broadcast_dims))  # validates
    shape = list(x.shape)
    for axis in np.ravel(broadcast_dims).tolist():
        shape[axis] = 1
    fractions = jax.random.bits(key, shape, jnp.uint32) >> (32 - FRACTION_BITS)
    kept = fractions < math.ceil(np.float32(1 - rate) * 2**FRACTION_BITS)
    return rescaled(x, kept, rate), kept


def rescaled(x: Array, kept: Array, rate: float) -> Array:
    return jnp.where(kept, x / ((1 - rate) or 1), 0)
