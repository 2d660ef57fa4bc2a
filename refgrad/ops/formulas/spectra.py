"""Eigenvectors and singular vectors: their canonical form, and what is built from them."""

import functools

import jax
import jax.numpy as jnp

from refgrad.core import Array, ArrayLike
from refgrad.ops.formulas.matrices import adjoint, matrices, product, square_matrices

Factors = tuple[Array, Array, Array]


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


def singular_factors(a: Array, full_matrices: bool, hermitian: bool, canonical: bool) -> Factors:
    """The factors `u, s, vh`, in JAX's named tuple."""
    svd = functools.partial(jnp.linalg.svd, full_matrices=full_matrices and not canonical)
    u, s, vh = _hermitian_factors(a) if hermitian else svd(a)
    if canonical:
        turn = phases(u)
        u, vh = u * jnp.conj(turn), vh * turn.mT
        if full_matrices:
            u, vh = completed(u), adjoint(completed(adjoint(vh)))
    return jax.eval_shape(svd, a)._make((u, s, vh))


def _hermitian_factors(a: Array) -> Factors:
    w, v = jnp.linalg.eigh(square_matrices(a))
    order = jnp.flip(jnp.argsort(abs(w), -1), -1)
    w, u = jnp.take_along_axis(w, order, -1), jnp.take_along_axis(v, order[..., None, :], -1)
    return u, abs(w), adjoint(jnp.where(w[..., None, :] < 0, -u, u))


def pseudo_inverse(
    a: ArrayLike, rtol: ArrayLike | None, hermitian: bool, rcond: ArrayLike | None
) -> tuple[Array, tuple[Array, Array]]:
    """The pseudo-inverse, with the singular values and the mask of those that it inverts."""
    if rtol is not None and rcond is not None:
        raise ValueError("rcond is another name for rtol, so only one of them may be given")
    u, s, vh = singular_factors(matrices(a), False, hermitian, False)
    rtol = rcond if rtol is None else rtol
    if rtol is None:
        eps = min(jnp.finfo(s.dtype).eps, jnp.finfo(jnp.float32).eps)
        rtol = 10 * max(jnp.shape(a)[-2:]) * float(eps)
    kept = s > jnp.asarray(rtol)[..., None] * s[..., :1]
    return product(adjoint(vh) * reciprocal(s, kept)[..., None, :], adjoint(u)), (s, kept)


def reciprocal(x: Array, where: Array) -> Array:
    """`1 / x` at these entries, and zero at the others."""
    return jnp.where(where, 1 / jnp.where(where, x, 1), 0)
