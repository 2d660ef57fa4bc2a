"""The transpose of broadcasting."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from refgrad.core.dtypes import widened


def sum_to(x: Array, shape: Sequence[int]) -> Array:
    """Sum `x` over the axes along which `shape` broadcasts to it, and repeat it along the others.

    Half types are added in float32, and the sum stays there.
    """
    shape = tuple(shape)
    if x.shape == shape:
        return x
    common = jnp.broadcast_shapes(x.shape, shape)
    padded = (1,) * (len(common) - len(shape)) + shape
    x = jnp.broadcast_to(x, common)
    if axes := tuple(axis for axis, size in enumerate(padded) if size != common[axis]):
        x = jnp.sum(widened(x), axes)
    return x.reshape(shape)
