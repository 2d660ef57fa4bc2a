"""Eigenvectors and singular vectors: their canonical form, and what is built from them."""

from typing import Any

import jax
import jax.numpy as jnp

from refgrad.core import Array, ArrayLike
from refgrad.ops.formulas.matrices import adjoint, product


def is_largest(vectors: Array) -> Array:
    """The mask of the first entry of largest magnitude in each column."""
    if not vectors.size:
        return jnp.zeros(vectors.shape, bool)
    return jax.nn.one_hot(jnp.argmax(abs(vectors), -2), vectors.shape[-2], dtype=bool, axis=-2)


def largest_entries(vectors: Array) -> Array:
    return jnp.where(is_largest(vectors), vectors, 0).sum(-2, keepdims=True)


def phases(vectors: Array) -> Array:
    """The sign or phase of each column's largest entry."""
    largest = largest_entries(vectors)
    return largest / abs(largest) if jnp.iscomplexobj(vectors) else jnp.sign(largest)


def completed(vectors: Array) -> Array:
    """Orthonormal columns, followed by the rest of the basis that Householder's QR gives them."""
    m, k = vectors.shape[-2:]
    if m == k:
        return vectors
    return jnp.concatenate([vectors, jnp.linalg.qr(vectors, "complete")[0][..., k:]], -1)


def canonical_svd(a: Array, full_matrices: bool, hermitian: bool) -> Any:
    """JAX's factors, with a positive largest entry in each column of `U`."""
    factors: Any = jnp.linalg.svd(a, full_matrices=False, hermitian=hermitian)
    turn = phases(factors.U)
    u, vh = factors.U * jnp.conj(turn), factors.Vh * turn.mT
    if full_matrices:
        u, vh = completed(u), adjoint(completed(adjoint(vh)))
    return factors._replace(U=u, Vh=vh)


def pseudo_inverse(a: Array, rtol: ArrayLike | None, hermitian: bool) -> Array:
    """JAX's has a derivative that takes the singular values that it cuts off for zeros."""
    u, s, vh = jnp.linalg.svd(a, full_matrices=False, hermitian=hermitian)
    if rtol is None:
        rtol = 10 * max(a.shape[-2:]) * float(jnp.finfo(s.dtype).eps)
    divisors = jnp.where(s > jnp.asarray(rtol)[..., None] * s[..., :1], s, jnp.inf)
    return product(adjoint(vh) * (1 / divisors)[..., None, :], adjoint(u))
