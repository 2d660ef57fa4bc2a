"""Cotangents through the triangular factorisations.

JAX's cotangent is the conjugate of the gradient that textbooks derive, so it is their formula
evaluated at the conjugated factors. Those are what the functions here take.
"""

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops.formulas.matrices import (
    adjoint,
    identity_like,
    lower_half,
    lu_solved,
    on_diagonal,
    product,
    skew_part,
    substituted,
)
from refgrad.rules.kernels.elimination import over


def read_hermitian_cotangent(g: Array, uplo: str | None, symmetrize: bool) -> Array:
    """For a Hermitian `g`."""
    if symmetrize:
        return g
    return adjoint(lower_half(2 * g)) if uplo == "U" else lower_half(2 * g)


def outer_sum(left: Array, right: Array, shape: tuple[int, ...]) -> Array:
    """`left @ right^T`, summed over the batch axes along which `shape` was broadcast."""
    batch = left.shape[:-2]
    sizes = (1,) * (left.ndim - len(shape)) + shape[:-2]
    kept = [axis for axis, size in enumerate(sizes) if size == batch[axis]]
    summed = [axis for axis in range(len(batch)) if axis not in kept] + [left.ndim - 1]
    dimensions = ((summed, summed), (kept, kept))
    return lax.dot_general(left, right, dimensions, precision="highest").reshape(shape)


def qr_cotangent(q: Array, r: Array, g_q: Array | None, g_r: Array) -> Array:
    """For the reduced factors of a matrix of any shape."""
    m, k = q.shape[-2:]
    g_r, triangle = jnp.triu(g_r), r[..., :k]
    overlap = 0 if g_q is None else product(adjoint(q), g_q)
    turn = lower_half(2 * skew_part(overlap - product(g_r, adjoint(r))))
    if m > k and g_q is not None:
        return over(product(q, turn - overlap) + g_q, adjoint(triangle), lower=True) + product(
            q, g_r
        )
    if not jnp.iscomplexobj(r):
        triangle = _without_last_pivot(triangle)
    return product(q, g_r + _widened_to(over(turn, adjoint(triangle), lower=True), g_r))


def complement_cotangent(q: Array, g_rest: Array, *, householder: bool) -> Array:
    """The cotangent of the last columns of a unitary `q`, moved to its first ones.

    The last columns must stay orthogonal to the first. They do not turn among themselves, unless
    they are Householder's: then `q - I` has the range of its first columns `w`, which makes the
    others `w @ weights`.
    """
    k = q.shape[-1] - g_rest.shape[-1]
    first, rest = q[..., :k], q[..., k:]
    forced = -product(rest, product(adjoint(g_rest), first))
    if not householder:
        return forced
    g_turn = product(rest, skew_part(product(adjoint(rest), g_rest)))
    w = first - identity_like(first)
    top, bottom = w[..., :k, :], w[..., k:, :]
    weights = _solved_if_possible(adjoint(top), adjoint(bottom))
    g_bottom = adjoint(_solved_if_possible(top, product(adjoint(w), g_turn)))
    g_blocks = jnp.concatenate([-product(weights, g_bottom), g_bottom], -2)
    return forced + product(g_turn, adjoint(weights)) + g_blocks


def _solved_if_possible(a: Array, b: Array) -> Array:
    """Stays finite at a column that needs no reflection, where Householder's basis jumps."""
    factors, _, order = lax.linalg.lu(a)
    return lu_solved(jnp.where(on_diagonal(factors) & (factors == 0), 1, factors), order, b)


def lu_cotangent(lower: Array, upper: Array, g_lower: Array, g_upper: Array) -> Array:
    """The cotangent of `lower @ upper`. It is holomorphic, so the factors are not conjugated."""
    m, k = lower.shape[-2:]
    g_lower, g_upper, triangle = jnp.tril(g_lower, -1), jnp.triu(g_upper), upper[..., :k]
    if m > k:
        g_below = over(g_lower[..., k:, :], triangle.mT, lower=True)
        g_upper = g_upper - product(lower[..., k:, :].mT, g_below)
        g_top = lu_cotangent(lower[..., :k, :], upper, g_lower[..., :k, :], g_upper)
        return jnp.concatenate([g_top, g_below], -2)
    strict = jnp.tril(product(lower.mT, g_lower) - product(g_upper, upper.mT), -1)
    strict = over(strict, _without_last_pivot(triangle).mT, lower=True)
    return substituted(lower, g_upper + _widened_to(strict, g_upper), lower=True, transpose_a=True)


def _without_last_pivot(triangle: Array) -> Array:
    """For a division in which the last pivot only meets zeros, so that it may be zero too."""
    n = triangle.shape[-1]
    return jnp.where(on_diagonal(triangle) & (jnp.arange(n) == n - 1), 1, triangle)


def _widened_to(x: Array, like: Array) -> Array:
    return jnp.pad(x, [(0, wanted - size) for size, wanted in zip(x.shape, like.shape)])
