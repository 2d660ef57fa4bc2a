"""Triangular factors and the order of rows, which the linear algebra kernels share."""

import functools

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops.formulas.matrices import adjoint, lower_half, on_diagonal


def rows(a: Array, order: Array) -> Array:
    """The rows of each matrix in the given order."""
    return jnp.vectorize(lambda a, order: a[order], signature="(m,k),(n)->(n,k)")(a, order)


def undone(order: Array) -> Array:
    """The inverse permutation. Comparing all pairs is faster than sorting, at a matrix's sizes."""
    places = jnp.arange(order.shape[-1], dtype=order.dtype)
    return jnp.where(order[..., None, :] == places[:, None], places, 0).sum(-1)


def substituted(triangle: Array, b: Array, *, lower: bool, **options: bool) -> Array:
    """`triangle**-1 @ b` by substitution, with broadcast batches.

    LAPACK stores columns, so it solves the transposed system without a copy of either matrix.
    """
    one = functools.partial(lax.linalg.triangular_solve, lower=not lower, **options)
    return jnp.vectorize(one, signature="(n,n),(k,n)->(k,n)")(triangle.mT, b.mT).mT


def over(b: Array, triangle: Array, *, lower: bool) -> Array:
    """`b @ triangle**-1`, transposed for LAPACK as in `substituted`."""
    return lax.linalg.triangular_solve(triangle.mT, b.mT, left_side=True, lower=not lower).mT


def lu_solved(factors: Array, order: Array, b: Array) -> Array:
    b = substituted(factors, rows(b, order), lower=True, unit_diagonal=True)
    return substituted(factors, b, lower=False)


def triangles(factors: Array) -> tuple[Array, Array]:
    """The two triangles of packed LU factors."""
    k = min(factors.shape[-2:])
    left, top = factors[..., :k], factors[..., :k, :]
    return jnp.where(on_diagonal(left), 1, jnp.tril(left)), jnp.triu(top)


def without_last_pivot(triangle: Array) -> Array:
    """For a division in which the last pivot only meets zeros, so that it may be zero too."""
    n = triangle.shape[-1]
    return jnp.where(on_diagonal(triangle) & (jnp.arange(n) == n - 1), 1, triangle)


def padded_like(x: Array, like: Array) -> Array:
    return jnp.pad(x, [(0, wanted - size) for size, wanted in zip(x.shape, like.shape)])


def read_hermitian_cotangent(g: Array, uplo: str | None, symmetrize: bool) -> Array:
    """The cotangent of the triangle that was read, given the Hermitian one of the matrix."""
    if symmetrize:
        return g
    return adjoint(lower_half(2 * g)) if uplo == "U" else lower_half(2 * g)
