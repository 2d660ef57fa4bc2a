"""Inverses and adjugates of triangular matrices, by halving.

Both diagonal blocks of a triangle are handled as one batch, so a matrix of size `n` takes
`log2(n)` steps, each of which is two matrix products.
"""

import functools

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops.support.matrices import (
    identity_like,
    on_diagonal,
    product,
    rows,
    triangles,
)

SMALL = 32  # up to this size, LAPACK's substitution is as fast as halving
HEADROOM = 100  # cofactors above 2**100 are scaled down until they have met the cotangent


def inverse_transpose(a: Array) -> Array:
    factors, _, order = lax.linalg.lu(a)
    lower, upper = triangles(factors)
    return rows(over(upper_inverse(lower.mT), upper.mT, lower=True), jnp.argsort(order))


def cofactors(a: Array) -> tuple[Array, Array]:
    """The cofactor matrix as `(c, exponent)`, which stand for `c * 2**exponent`."""
    n = a.shape[-1]
    if n <= 3:
        return _small_cofactors(a), jnp.zeros_like(a.real, shape=(*a.shape[:-2], 1, 1))
    factors, pivots, order = lax.linalg.lu(a)
    lower, upper = triangles(factors)
    row_exponents = _exponent(abs(upper).max(-1, keepdims=True))
    adjugate, _, exponent = _adjugate(upper * 2.0**-row_exponents)
    exponent = exponent + row_exponents.sum(-2, keepdims=True) - row_exponents
    excess = jnp.maximum(exponent.max(-2, keepdims=True) - HEADROOM, 0)
    swaps = jnp.sum(pivots != jnp.arange(n), -1)[..., None, None]
    scaled = times_power_of_two(jnp.where(swaps % 2, -adjugate, adjugate).mT, exponent - excess)
    return rows(under(lower.mT, scaled), jnp.argsort(order)), excess


def times_power_of_two(x: Array, exponent: Array) -> Array:
    """In two finite steps, so that zero stays zero."""
    limit = -jnp.finfo(exponent.dtype).minexp
    half = jnp.clip(exponent // 2, -limit, limit)
    return x * 2.0**half * 2.0 ** jnp.clip(exponent - half, -limit, limit)


def _small_cofactors(a: Array) -> Array:
    if a.shape[-1] == 3:
        return jnp.cross(jnp.roll(a, -1, -2), jnp.roll(a, -2, -2))
    if a.shape[-1] == 2:
        opposite = jnp.flip(a, (-2, -1))
        return jnp.where(on_diagonal(a), opposite, -opposite)
    return jnp.ones_like(a)


def _adjugate(upper: Array) -> tuple[Array, Array, Array]:
    """The adjugate and determinant of a triangle, over a power of two, and that exponent.

    Nothing is divided by a pivot, so any of them may be zero.
    """
    n = upper.shape[-1]
    if n == 1:
        return jnp.ones_like(upper), upper, jnp.zeros_like(upper.real)
    blocks, corner = _halved(upper)
    (first, second), (first_det, second_det), exponents = _adjugate(blocks)
    adjugate = _joined(second_det * first, -product(first, corner, second), first_det * second, n)
    det = first_det * second_det
    exponent = _exponent(jnp.maximum(abs(adjugate).max((-2, -1), keepdims=True), abs(det)))
    return adjugate * 2.0**-exponent, det * 2.0**-exponent, exponents.sum(0) + exponent


def _exponent(size: Array) -> Array:
    exponent = jnp.floor(jnp.log2(jnp.where(size > 0, size, 1)))
    return jnp.minimum(exponent, -jnp.finfo(size.dtype).minexp)


def upper_inverse(upper: Array) -> Array:
    n = upper.shape[-1]
    if n <= SMALL:
        return _substitute(upper, identity_like(upper), left_side=True)
    blocks, corner = _halved(upper)
    first, second = upper_inverse(blocks)
    return _joined(first, -product(first, corner, second), second, n)


def _halved(upper: Array) -> tuple[Array, Array]:
    """The two diagonal blocks, stacked, and the corner. An odd size gains a row of the identity."""
    half, odd = -(-upper.shape[-1] // 2), upper.shape[-1] % 2
    if odd:
        upper = jnp.pad(upper, [(0, 0)] * (upper.ndim - 2) + [(0, 1)] * 2)
        upper = upper.at[..., -1, -1].set(1)
    return jnp.stack([upper[..., :half, :half], upper[..., half:, half:]]), upper[..., :half, half:]


def _joined(first: Array, corner: Array, second: Array, n: int) -> Array:
    return jnp.block([[first, corner], [jnp.zeros_like(corner), second]])[..., :n, :n]


_substitute = lax.linalg.triangular_solve


def _divided(triangle: Array, b: Array, *, left_side: bool, lower: bool) -> Array:
    def by_inverse(triangle: Array, b: Array) -> Array:
        inverse = upper_inverse(triangle.mT).mT if lower else upper_inverse(triangle)
        return product(inverse, b) if left_side else product(b, inverse)

    by_substitution = functools.partial(_substitute, left_side=left_side, lower=lower)
    if triangle.shape[-1] <= SMALL:
        return by_substitution(triangle, b)
    return lax.platform_dependent(triangle, b, cpu=by_inverse, default=by_substitution)


def under(triangle: Array, b: Array, *, lower: bool = False) -> Array:
    """`triangle**-1 @ b`, for a `b` at least as wide as the triangle."""
    return _divided(triangle, b, left_side=True, lower=lower)


def over(b: Array, triangle: Array, *, lower: bool = False) -> Array:
    """`b @ triangle**-1`, for a `b` at least as tall as the triangle."""
    return _divided(triangle, b, left_side=False, lower=lower)
