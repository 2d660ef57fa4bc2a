"""Gradients of the linear algebra ops."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from refgrad.core import Array, Shaped, rule
from refgrad.ops import linalg as ops
from refgrad.ops.arguments.matrices import square_matrices
from refgrad.ops.formulas.matrices import adjoint, hermitian_part, product
from refgrad.rules.kernels import cholesky as _cholesky
from refgrad.rules.kernels import det as _det
from refgrad.rules.kernels import (
    eigh_svd,
    sqrtm_logm,
)
from refgrad.rules.kernels import expm as _expm
from refgrad.rules.kernels import hermitian_function as _hermitian_function
from refgrad.rules.kernels import lu as _lu
from refgrad.rules.kernels import pinv as _pinv
from refgrad.rules.kernels import polar as _polar
from refgrad.rules.kernels import qr as _qr
from refgrad.rules.kernels import solve as _solve
from refgrad.rules.kernels.elimination import inverse_and_pivots
from refgrad.rules.kernels.triangles import (
    read_hermitian_cotangent,
    rows,
    substituted,
    triangles,
    undone,
)

Pair = tuple[Array, Array]


def _inv_forward(a: Array) -> tuple[Array, None]:
    return inverse_and_pivots(square_matrices(a))[0], None


@rule(ops.inv, forward=_inv_forward)
def inv(g: Array, result: Array) -> Array:
    return -product(result.mT, g, result.mT)


@rule(ops.solve, forward=_solve.forward)
def solve(g: Array, a: Shaped, b: Shaped, result: Array, saved: Pair) -> Pair:
    g, x = (g[..., None], result[..., None]) if b.ndim == 1 else (g, result)
    g = _solve.transposed(*saved, g)
    return _solve.outer_sum(-g, x, a.shape), g[..., 0] if b.ndim == 1 else g


@rule(ops.solve_triangular)
def solve_triangular(
    g: Array, a: Array, result: Array, trans: int | str, lower: bool, unit_diagonal: bool
) -> Pair:
    vector, plain, conjugated = result.ndim < a.ndim, trans in (0, "N"), trans in (2, "C")
    g, x = (g[..., None], result[..., None]) if vector else (g, result)
    g = substituted(
        a, g, lower=lower, unit_diagonal=unit_diagonal, transpose_a=plain, conjugate_a=conjugated
    )
    g_a = _solve.outer_sum(-g, x, a.shape) if plain else _solve.outer_sum(x, -g, a.shape)
    g_a = jnp.tril(g_a, -int(unit_diagonal)) if lower else jnp.triu(g_a, int(unit_diagonal))
    return jnp.conj(g_a) if conjugated else g_a, g[..., 0] if vector else g


@rule(ops.cholesky)
def cholesky(g: Array, result: Array, upper: bool, symmetrize_input: bool) -> Array:
    lower, g = (result.mT, adjoint(g)) if upper else (jnp.conj(result), g)
    return read_hermitian_cotangent(_cholesky.cotangent(lower, g), "L", symmetrize_input)


@rule(ops.det, forward=_det.det_forward)
def det(g: Array, saved: Pair) -> Array:
    scaled, exponent = saved
    return _det.times_power_of_two(g[..., None, None] * scaled, exponent)


@rule(ops.slogdet, forward=_det.slogdet_forward)
def slogdet(g: Pair, saved: Pair) -> Array:
    """The real and imaginary parts of `log(det(a))` are `logabsdet` and the angle of `sign`."""
    (g_sign, g_log), (sign, transposed_inverse) = g, saved
    if jnp.iscomplexobj(sign):
        g_log = g_log + 1j * (g_sign * sign).imag
    return g_log[..., None, None] * transposed_inverse


@rule(ops.qr, forward=_qr.forward)
def qr(g: Any, saved: tuple[Array, Array, Array], mode: str) -> Array:
    q, r, signs = saved
    q, r = jnp.conj(q), jnp.conj(r)
    if mode == "r":
        return _qr.cotangent(q, r, None, g)
    (g_q, g_r), k = g, r.shape[-1]
    if q.shape[-1] > k:
        g_q = g_q[..., :k] + _qr.complement_cotangent(q, signs, g_q[..., k:])
    return _qr.cotangent(q[..., :k], r[..., :k, :], g_q, g_r[..., :k, :])


@rule(ops.lu, forward=_lu.forward)
def lu(g: tuple[Array, ...], saved: Pair, permute_l: bool) -> Array:
    (factors, order), (*_, g_lower, g_upper) = saved, g
    g_lower = rows(g_lower, order) if permute_l else g_lower
    return rows(_lu.cotangent(*triangles(factors), g_lower, g_upper), undone(order))


@rule(ops.eigh, symbolic_zeros=True)
def eigh(g: Pair, result: Pair, UPLO: str | None, symmetrize_input: bool, canonical: bool) -> Array:
    w, v = result
    g_a = eigh_svd.eigh_cotangent(w, jnp.conj(v), *g, canonical)
    return read_hermitian_cotangent(g_a, UPLO, symmetrize_input)


@rule(ops.eigvalsh, forward=eigh_svd.eigvalsh_forward)
def eigvalsh(g: Array, saved: Array, UPLO: str | None, symmetrize_input: bool) -> Array:
    g_a = hermitian_part(product(jnp.conj(saved) * g[..., None, :], saved.mT))
    return read_hermitian_cotangent(g_a, UPLO, symmetrize_input)


@rule(ops.svd, forward=eigh_svd.svd_forward, symbolic_zeros=True)
def svd(
    g: Any, saved: eigh_svd.Factors, compute_uv: bool, hermitian: bool, canonical: bool
) -> Array:
    if not compute_uv:
        g_a = eigh_svd.svdvals_cotangent(saved, g)
        return hermitian_part(g_a) if hermitian else g_a
    u, s, vh = saved
    cotangent = eigh_svd.hermitian_svd_cotangent if hermitian else eigh_svd.svd_cotangent
    return cotangent(jnp.conj(u), s, vh.mT, g, canonical)


@rule(ops.svdvals, forward=eigh_svd.svdvals_forward)
def svdvals(g: Array, saved: eigh_svd.Factors) -> Array:
    return eigh_svd.svdvals_cotangent(saved, g)


@rule(ops.pinv, forward=_pinv.forward)
def pinv(
    g: Array, result: Array, saved: tuple[Array, _pinv.Spectrum], hermitian: bool
) -> tuple[Array, None, None]:
    a, spectrum = saved
    g_a = _pinv.derivative(a, result, spectrum, g.mT).mT
    return hermitian_part(g_a) if hermitian else g_a, None, None


# The derivative of a matrix function, transposed, is that derivative between two transposes.


@rule(ops.expm, forward=_expm.forward)
def expm(g: Array, A: Array, upper_triangular: bool, max_squarings: int) -> Array:
    g_a = _expm.derivative(jnp.triu(A) if upper_triangular else A, g.mT, max_squarings).mT
    return jnp.triu(g_a) if upper_triangular else g_a


@rule(ops.sqrtm, forward=sqrtm_logm.sqrtm_forward)
def sqrtm(g: Array, result: Array, saved: Pair) -> Array:
    return sqrtm_logm.sqrtm_derivative(None, result, saved, g.mT).mT


@rule(ops.logm, forward=sqrtm_logm.logm_forward)
def logm(g: Array, result: Array, saved: Pair) -> Array:
    return sqrtm_logm.logm_derivative(None, result, saved, g.mT).mT


@rule(ops.hermitian_function, forward=_hermitian_function.forward)
def hermitian_function(
    g: Array, f: Callable[..., Array], a: Array, args: tuple[Array, ...], saved: Pair
) -> tuple[Array, tuple[Array, ...]]:
    return _hermitian_function.cotangents(f, a, args, saved, g)


@rule(ops.polar, forward=_polar.forward)
def polar(g: Pair, a: Array, side: str, saved: tuple[Array, Pair]) -> Array:
    """`P` is `U^H a`, or `a U^H` on the left."""
    (u, stretch), g_u, g_p = saved, jnp.conj(g[0]), hermitian_part(jnp.conj(g[1]))
    through_u, direct = (product(x, g_p) if side == "right" else product(g_p, x) for x in (a, u))
    return jnp.conj(direct + _polar.unitary_derivative(a, u, stretch, g_u + through_u))
