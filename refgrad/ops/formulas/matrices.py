"""Small operations on batches of matrices, in which the linear algebra is written."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from refgrad.core import Array, accumulator, widened
from refgrad.core.partition import partition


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


def read_hermitian(a: Array, uplo: str | None, symmetrize: bool) -> Array:
    """The Hermitian matrix that `a` stands for: its Hermitian part, or one triangle mirrored."""
    if symmetrize:
        return hermitian_part(a)
    half = lower_half(adjoint(a) if uplo == "U" else a)
    return half + adjoint(half)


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
