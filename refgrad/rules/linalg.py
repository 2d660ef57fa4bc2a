"""Gradients of the linear algebra ops."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, Shaped, rule
from refgrad.ops import linalg as ops
from refgrad.ops.formulas.matrices import (
    adjoint,
    diagonal_of,
    hermitian_part,
    matrices,
    product,
    rows,
    solved,
    square_matrices,
    substituted,
    triangles,
    undone,
    unpacked,
)
from refgrad.ops.formulas.matrix_functions import Element, exponential
from refgrad.ops.formulas.spectra import Factors, pseudo_inverse, singular_factors
from refgrad.rules.kernels.det import (
    cofactors,
    det_and_cofactors,
    sign_and_log,
    times_power_of_two,
)
from refgrad.rules.kernels.eigh_svd import eigh_cotangent, svd_cotangent
from refgrad.rules.kernels.elimination import (
    cholesky_cotangent,
    inverse_and_pivots,
    is_large,
    lu_factors,
)
from refgrad.rules.kernels.factorizations import (
    complement_cotangent,
    lu_cotangent,
    outer_sum,
    qr_cotangent,
    read_hermitian_cotangent,
)
from refgrad.rules.kernels.pinv import Spectrum, as_function_of, pinv_derivative

Pair = tuple[Array, Array]


def _inv_forward(a: Array) -> tuple[Array, None]:
    return inverse_and_pivots(square_matrices(a))[0], None


@rule(ops.inv, forward=_inv_forward)
def inv(g: Array, result: Array) -> Array:
    return -product(result.mT, g, result.mT)


def _solve_forward(a: Array, b: Array) -> tuple[Array, Pair]:
    return solved(a, b, lu_factors)


@rule(ops.solve, forward=_solve_forward)
def solve(g: Array, a: Shaped, b: Shaped, result: Array, saved: Pair) -> Pair:
    factors, order = saved
    g, x = (g[..., None], result[..., None]) if b.ndim == 1 else (g, result)
    g = substituted(factors, g, lower=False, transpose_a=True)
    g = substituted(factors, g, lower=True, transpose_a=True, unit_diagonal=True)
    g = rows(g, undone(order))
    return outer_sum(-g, x, a.shape), g[..., 0] if b.ndim == 1 else g


@rule(ops.solve_triangular)
def solve_triangular(
    g: Array, a: Array, result: Array, trans: int | str, lower: bool, unit_diagonal: bool
) -> Pair:
    vector, plain, conjugated = result.ndim < a.ndim, trans in (0, "N"), trans in (2, "C")
    g, x = (g[..., None], result[..., None]) if vector else (g, result)
    g = substituted(
        a, g, lower=lower, unit_diagonal=unit_diagonal, transpose_a=plain, conjugate_a=conjugated
    )
    g_a = outer_sum(-g, x, a.shape) if plain else outer_sum(x, -g, a.shape)
    g_a = jnp.tril(g_a, -int(unit_diagonal)) if lower else jnp.triu(g_a, int(unit_diagonal))
    return jnp.conj(g_a) if conjugated else g_a, g[..., 0] if vector else g


@rule(ops.cholesky)
def cholesky(g: Array, result: Array, upper: bool, symmetrize_input: bool) -> Array:
    lower, g = (result.mT, adjoint(g)) if upper else (jnp.conj(result), g)
    return read_hermitian_cotangent(cholesky_cotangent(lower, g), "L", symmetrize_input)


def _det_forward(a: Array) -> tuple[Array, Pair]:
    return det_and_cofactors(a) if is_large(square_matrices(a)) else (ops.det(a), cofactors(a))


@rule(ops.det, forward=_det_forward)
def det(g: Array, saved: Pair) -> Array:
    scaled, exponent = saved
    return times_power_of_two(g[..., None, None] * scaled, exponent)


def _slogdet_forward(a: Array, method: str | None) -> tuple[Any, Pair]:
    transposed_inverse, pivots = inverse_and_pivots(square_matrices(a).mT)
    result: Any = ops.slogdet(a, method=method)
    if method != "qr":  # the pivots are at hand, so the compiler drops the second factorisation
        result = result._make(sign_and_log(pivots))
    return result, (result.sign, transposed_inverse)


@rule(ops.slogdet, forward=_slogdet_forward)
def slogdet(g: Pair, saved: Pair) -> Array:
    """The real and imaginary parts of `log(det(a))` are `logabsdet` and the angle of `sign`."""
    (g_sign, g_log), (sign, transposed_inverse) = g, saved
    if jnp.iscomplexobj(sign):
        g_log = g_log + 1j * (g_sign * sign).imag
    return g_log[..., None, None] * transposed_inverse


def _qr_forward(a: Array, mode: str) -> tuple[Any, Pair]:
    factors = ops.qr(a, "reduced" if mode == "r" else mode)
    return factors[1] if mode == "r" else factors, factors


@rule(ops.qr, forward=_qr_forward)
def qr(g: Any, saved: Pair, mode: str) -> Array:
    q, r = map(jnp.conj, saved)
    if mode == "r":
        return qr_cotangent(q, r, None, g)
    (g_q, g_r), k = g, r.shape[-1]
    if q.shape[-1] > k:
        g_q = g_q[..., :k] + complement_cotangent(q, g_q[..., k:], householder=True)
    return qr_cotangent(q[..., :k], r[..., :k, :], g_q, g_r[..., :k, :])


def _lu_forward(a: Array, permute_l: bool) -> tuple[tuple[Array, ...], Pair]:
    factors, _, order = lu_factors(matrices(a))
    return unpacked(factors, order, permute_l), (factors, order)


@rule(ops.lu, forward=_lu_forward)
def lu(g: tuple[Array, ...], saved: Pair, permute_l: bool) -> Array:
    (factors, order), (*_, g_lower, g_upper) = saved, g
    g_lower = rows(g_lower, order) if permute_l else g_lower
    return rows(lu_cotangent(*triangles(factors), g_lower, g_upper), undone(order))


@rule(ops.eigh)
def eigh(g: Pair, result: Pair, UPLO: str | None, symmetrize_input: bool, canonical: bool) -> Array:
    w, v = result
    g_a = eigh_cotangent(w, jnp.conj(v), *g, canonical)
    return read_hermitian_cotangent(g_a, UPLO, symmetrize_input)


def _eigvalsh_forward(a: Array, UPLO: str | None, symmetrize_input: bool) -> Pair:
    return ops.eigh(a, UPLO, symmetrize_input)


@rule(ops.eigvalsh, forward=_eigvalsh_forward)
def eigvalsh(g: Array, saved: Array, UPLO: str | None, symmetrize_input: bool) -> Array:
    g_a = hermitian_part(product(jnp.conj(saved) * g[..., None, :], saved.mT))
    return read_hermitian_cotangent(g_a, UPLO, symmetrize_input)


def _svd_forward(
    a: Array,
    full_matrices: bool,
    compute_uv: bool,
    hermitian: bool,
    subset_by_index: tuple[int, int] | None,
    canonical: bool,
) -> tuple[Any, Factors]:
    full_matrices = full_matrices and compute_uv
    factors = ops.svd(a, full_matrices, True, hermitian, subset_by_index, canonical=canonical)
    return factors if compute_uv else factors[1], factors


@rule(ops.svd, forward=_svd_forward)
def svd(g: Any, saved: Factors, compute_uv: bool, hermitian: bool, canonical: bool) -> Array:
    if not compute_uv:
        g_a = _from_singular_values(g, saved)
        return hermitian_part(g_a) if hermitian else g_a
    (u, s, vh), (g_u, g_s, g_vh) = saved, g
    if not hermitian:
        return svd_cotangent(jnp.conj(u), s, vh.mT, g_u, g_s, adjoint(g_vh), canonical)
    signs = jnp.sign(diagonal_of(product(vh, u)).real)
    g_u = g_u + adjoint(g_vh) * signs[..., None, :]
    return eigh_cotangent(s * signs, jnp.conj(u), g_s * signs, g_u, canonical)


def _svdvals_forward(x: Array) -> tuple[Array, Factors]:
    factors = singular_factors(matrices(x), False, False, False)
    return factors[1], factors


@rule(ops.svdvals, forward=_svdvals_forward)
def svdvals(g: Array, saved: Factors) -> Array:
    return _from_singular_values(g, saved)


def _from_singular_values(g: Array, factors: Factors) -> Array:
    u, s, vh = factors
    return jnp.conj(product(u * jnp.where(s == 0, 0, g)[..., None, :], vh))


def _pinv_forward(
    a: Array, rtol: Array | None, hermitian: bool, rcond: Array | None
) -> tuple[Array, tuple[Array, Spectrum]]:
    a, rtol, rcond = matrices(a), *lax.stop_gradient((rtol, rcond))
    p, spectrum = pseudo_inverse(lax.stop_gradient(a), rtol, hermitian, rcond)
    a = hermitian_part(a) if hermitian else a
    return as_function_of(a, p, spectrum), (a, spectrum)


@rule(ops.pinv, forward=_pinv_forward)
def pinv(
    g: Array, result: Array, saved: tuple[Array, Spectrum], hermitian: bool
) -> tuple[Array, None, None]:
    a, spectrum = saved
    g_a = pinv_derivative(a, result, spectrum, g.mT).mT
    return hermitian_part(g_a) if hermitian else g_a, None, None


@rule(ops.expm)
def expm(g: Array, A: Array, upper_triangular: bool, max_squarings: int) -> Array:
    """`exp(A + e g^T)` has the transposed cotangent as its coefficient of `e`, where `e**2 = 0`."""
    A = jnp.triu(A) if upper_triangular else A
    g_a = exponential((A, g.mT), _dual_product, max_squarings)[1].mT
    return jnp.triu(g_a) if upper_triangular else g_a


def _dual_product(x: Element, y: Element) -> Element:
    return product(x[0], y[0]), product(x[0], y[1]) + product(x[1], y[0])
