"""Checks of the options of `var` and `std`."""

import jax.numpy as jnp

from refgrad.core import ArrayLike, DTypeLike


def check_spread(
    a: ArrayLike, dtype: DTypeLike | None, out: None, ddof: int, correction: float | None
) -> None:
    if out is not None:
        raise NotImplementedError("out is not supported, because JAX arrays are immutable")
    if correction is not None and ddof != 0:
        raise ValueError("give ddof or correction, not both")
    if dtype is None:
        return
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(f"dtype must be a float or complex type, not {jnp.dtype(dtype)}")
    if jnp.iscomplexobj(a) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise ValueError(f"dtype must be complex if a is, not {jnp.dtype(dtype)}")
