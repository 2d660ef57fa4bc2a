"""`cumsum`, whose gradient is the same sum from the other end."""

import jax.numpy as jnp

from refgrad.core import Array, DTypeLike, Shaped
from refgrad.rules.numerics import scans
from refgrad.rules.numerics.results import typed_like


def forward(a: Array, axis: int | None, dtype: DTypeLike | None, out: None) -> tuple[Array, None]:
    plain = jnp.cumsum(a, axis, dtype, out)
    if not jnp.issubdtype(plain.dtype, jnp.inexact):
        return plain, None
    return typed_like(scans.cumsum(*scans.scanned(a, axis, plain)), plain), None


def cotangent(g: Array, a: Shaped, axis: int | None) -> Array:
    return scans.cumsum(*scans.scanned(g, axis, g), reverse=True).reshape(a.shape)
