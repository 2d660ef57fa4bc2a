"""Determinants and their cofactors, which may be out of range or belong to singular matrices."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops import linalg as ops
from refgrad.ops.arguments.matrices import square_matrices
from refgrad.ops.formulas.matrices import on_diagonal, product
from refgrad.rules.kernels.elimination import inverse_and_pivots, is_large, swapped
from refgrad.rules.kernels.triangles import rows, substituted, triangles

TINY = 4  # the size up to which products are written out, and too short to leave the range
HEADROOM = 100  # cofactors above 2**100 are scaled down until they have met the cotangent

Scaled = tuple[Array, Array]  # `(x, exponent)` stands for `x * 2**exponent`


def det_forward(a: Array, differentiated: bool) -> tuple[Array, Scaled | None]:
    if not differentiated:
        return ops.det(a), None
    return det_and_cofactors(a) if is_large(square_matrices(a)) else (ops.det(a), cofactors(a))


def slogdet_forward(a: Array, method: str | None, differentiated: bool) -> tuple[Any, Any]:
    result: Any = ops.slogdet(a, method=method)
    if not differentiated:
        return result, None
    transposed_inverse, pivots = inverse_and_pivots(a.mT)
    if method != "qr":  # the pivots are at hand, so the compiler drops the second factorisation
        result = result._make(sign_and_log(pivots))
    return result, (result.sign, transposed_inverse)


def sign_and_log(pivots: Array) -> tuple[Array, Array]:
    """The sign and log of the pivots' product. After a zero pivot, the others may be NaN."""
    singular, sizes = jnp.any(pivots == 0, -1), abs(pivots)
    signs = pivots / sizes if jnp.iscomplexobj(pivots) else jnp.sign(pivots)
    sign, log = signs.prod(-1), jnp.log(sizes).sum(-1)
    return jnp.where(singular, 0, sign), jnp.where(singular, -jnp.inf, log)


def det_and_cofactors(a: Array) -> tuple[Array, Scaled]:
    """Through the inverse if that is accurate, since it is faster for a large matrix."""
    inverse, pivots = inverse_and_pivots(a.mT)
    sign, log = sign_and_log(pivots)

    def from_inverse() -> Scaled:
        exponent = jnp.floor(log / math.log(2))
        mantissa = sign * jnp.exp(log - exponent * math.log(2))
        return mantissa[..., None, None] * inverse, exponent[..., None, None]

    def each_its_own_way() -> Scaled:
        choose = functools.partial(jnp.where, accurate[..., None, None])
        return jax.tree.map(choose, from_inverse(), cofactors(a))

    condition = abs(a).max((-2, -1)) * abs(inverse).max((-2, -1))
    accurate = (condition < jnp.finfo(a.dtype).eps ** -0.5) & jnp.isfinite(log)
    return sign * jnp.exp(log), lax.cond(accurate.all(), from_inverse, each_its_own_way)


def cofactors(a: Array) -> Scaled:
    n = a.shape[-1]
    if n <= 3:
        return _small_cofactors(a), jnp.zeros_like(a.real, shape=(*a.shape[:-2], 1, 1))
    factors, swaps, order = lax.linalg.lu(a)
    lower, upper = triangles(factors)
    row_exponents = _exponent(abs(upper).max(-1, keepdims=True))
    adjugate, _, exponent = _adjugate(upper * 2.0**-row_exponents)
    exponent = exponent + row_exponents.sum(-2, keepdims=True) - row_exponents
    excess = jnp.maximum(exponent.max(-2, keepdims=True) - HEADROOM, 0)
    odd = swapped(swaps).sum(-1)[..., None, None] % 2
    scaled = times_power_of_two(jnp.where(odd, -adjugate, adjugate).mT, exponent - excess)
    return rows(
        substituted(lower, scaled, lower=True, transpose_a=True), jnp.argsort(order)
    ), excess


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

    Nothing is divided by a pivot, so any of them may be zero. The two diagonal blocks are handled
    as one batch, so there are `log2(n)` steps.
    """
    n = upper.shape[-1]
    if n == 1:
        return jnp.ones_like(upper), upper, jnp.zeros_like(upper.real)
    blocks, corner = _halved(upper)
    (first, second), (first_det, second_det), exponents = _adjugate(blocks)
    top = [second_det * first, -_times(_times(first, corner), second)]
    adjugate = jnp.block([top, [jnp.zeros_like(corner), first_det * second]])[..., :n, :n]
    det = first_det * second_det
    if n <= TINY:
        return adjugate, det, exponents.sum(0)
    exponent = _exponent(jnp.maximum(abs(adjugate).max((-2, -1), keepdims=True), abs(det)))
    return adjugate * 2.0**-exponent, det * 2.0**-exponent, exponents.sum(0) + exponent


def _times(a: Array, b: Array) -> Array:
    """XLA's matrix product has an overhead for each matrix, which tiny ones do not repay."""
    if a.shape[-1] > TINY:
        return product(a, b)
    return (a[..., :, :, None] * b[..., None, :, :]).sum(-2)


def _exponent(size: Array) -> Array:
    exponent = jnp.floor(jnp.log2(jnp.where(size > 0, size, 1)))
    return jnp.minimum(exponent, -jnp.finfo(size.dtype).minexp)


def _halved(upper: Array) -> tuple[Array, Array]:
    """The two diagonal blocks, stacked, and the corner. An odd size gains a row of the identity."""
    half, odd = -(-upper.shape[-1] // 2), upper.shape[-1] % 2
    if odd:
        upper = jnp.pad(upper, [(0, 0)] * (upper.ndim - 2) + [(0, 1)] * 2)
        upper = upper.at[..., -1, -1].set(1)
    return jnp.stack([upper[..., :half, :half], upper[..., half:, half:]]), upper[..., :half, half:]
