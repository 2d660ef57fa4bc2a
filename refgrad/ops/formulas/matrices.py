"""Small operations on batches of matrices, which the linear algebra ops and their rules share."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, ArrayLike, accumulator, inexact, widened
from refgrad.core.partition import partition

LU = tuple[Array, Array, Array]  # the packed triangles, LAPACK's row swaps, and the rows' order


def matrices(a: ArrayLike) -> Array:
    """`a` as a batch of float matrices."""
    a = inexact(a)
    if a.ndim < 2:
        raise ValueError(f"expected matrices of shape [..., m, n], got {a.shape}")
    return a


def square_matrices(a: ArrayLike) -> Array:
    a = matrices(a)
    if a.shape[-2] != a.shape[-1]:
        raise ValueError(f"expected square matrices of shape [..., n, n], got {a.shape}")
    return a


def product(*factors: Array) -> Array:
    """The matrix product from left to right, at the full precision of the dtype on any device."""
    return functools.reduce(functools.partial(jnp.matmul, precision="highest"), factors)


def adjoint(a: Array) -> Array:
    return jnp.conj(a.mT)


def diagonal_of(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def on_diagonal(a: Array) -> Array:
    """The mask of the diagonal of `a`."""
    return jnp.broadcast_to(jnp.eye(a.shape[-2], a.shape[-1], dtype=bool), a.shape)


def identity_like(a: Array) -> Array:
    return jnp.where(on_diagonal(a), 1, jnp.zeros_like(a))


def hermitian_part(a: Array) -> Array:
    return (a + adjoint(a)) / 2


def skew_part(a: Array) -> Array:
    return (a - adjoint(a)) / 2


def lower_half(a: Array) -> Array:
    """The lower triangle, with half of the diagonal."""
    return jnp.where(on_diagonal(a), a / 2, jnp.tril(a))


def read_hermitian(a: ArrayLike, uplo: str | None, symmetrize: bool) -> Array:
    """The Hermitian matrix that `a` stands for: its Hermitian part, or one triangle mirrored."""
    a = square_matrices(a)
    if uplo not in (None, "L", "U"):
        raise ValueError(f"UPLO must be None, 'L' or 'U', got {uplo!r}")
    if symmetrize:
        return hermitian_part(a)
    half = lower_half(adjoint(a) if uplo == "U" else a)
    return half + adjoint(half)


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


def lu_solved(factors: Array, order: Array, b: Array) -> Array:
    b = substituted(factors, rows(b, order), lower=True, unit_diagonal=True)
    return substituted(factors, b, lower=False)


def solved(
    a: ArrayLike, b: ArrayLike, factor: Callable[[Array], LU] = lax.linalg.lu
) -> tuple[Array, tuple[Array, Array]]:
    """The solution of `a @ x = b`, and the LU factors and row order of `a`."""
    dtype = inexact(jnp.zeros((), jnp.result_type(a, b))).dtype
    a, b = square_matrices(jnp.asarray(a, dtype)), jnp.asarray(b, dtype)
    columns = b[:, None] if b.ndim == 1 else b
    if b.ndim == 0 or columns.shape[-2] != a.shape[-1]:
        raise ValueError(f"b must have shape [n] or [..., n, k] for a of {a.shape}, got {b.shape}")
    factors, _, order = factor(a)
    x = lu_solved(factors, order, columns)
    return x[..., 0] if b.ndim == 1 else x, (factors, order)


def triangles(factors: Array) -> tuple[Array, Array]:
    """The two triangles of packed LU factors."""
    k = min(factors.shape[-2:])
    left, top = factors[..., :k], factors[..., :k, :]
    return jnp.where(on_diagonal(left), 1, jnp.tril(left)), jnp.triu(top)


def unpacked(factors: Array, order: Array, permute_l: bool) -> tuple[Array, ...]:
    """LU factors as SciPy returns them."""
    lower, upper = triangles(factors)
    if permute_l:
        return rows(lower, undone(order)), upper
    return jax.nn.one_hot(order, order.shape[-1], dtype=factors.real.dtype, axis=-2), lower, upper


def in_float32[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`function`, also for half types, in which JAX has no factorisations."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        arrays, rebuild = partition((args, kwargs))
        dtype = jnp.result_type(bool, *arrays)
        if accumulator(dtype) == dtype:
            return function(*args, **kwargs)
        wide_args, wide_kwargs = rebuild([widened(x) for x in arrays])
        return jax.tree.map(lambda y: y.astype(dtype), function(*wide_args, **wide_kwargs))

    return wrapped
