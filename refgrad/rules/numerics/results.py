"""Gives a kernel's result the type that JAX's function has."""

from jax import Array

from refgrad.core import Shaped
from refgrad.core.dtypes import converted


def typed_like(x: Array, like: Array | Shaped) -> Array:
    """`x` in the shape, dtype and weak type of `like`."""
    return converted(x.reshape(like.shape), like.dtype, like.weak_type)
