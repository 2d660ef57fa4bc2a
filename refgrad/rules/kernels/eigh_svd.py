"""Cotangents through eigenvectors and singular vectors, at repeated values too.

Two vectors turn into each other at a rate of one over the gap between their values. Where that
gap is lost in rounding, so is the part of the cotangent that it divides, and the quotient means
nothing. Its limit is then worked out from the rest of the cotangent, in `_limit`.

As in `factorizations`, the functions here take conjugated factors.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops.formulas.matrices import (
    adjoint,
    diagonal_of,
    hermitian_part,
    on_diagonal,
    product,
    skew_part,
)
from refgrad.ops.formulas.spectra import is_largest, largest_entries, reciprocal
from refgrad.rules.kernels.factorizations import complement_cotangent

ROUNDING = 128  # ulps; LAPACK separates the copies of a repeated value by fewer


def eigh_cotangent(w: Array, v: Array, g_w: Array, g_v: Array, canonical: bool) -> Array:
    if canonical and jnp.iscomplexobj(v):
        g_v = g_v - _phase_cotangent(v, jnp.conj(v) * g_v)
    return hermitian_part(product(v, _mixing(product(adjoint(v), g_v), w, g_w), adjoint(v)))


def svd_cotangent(
    u: Array, s: Array, v: Array, g_u: Array, g_s: Array, g_v: Array, canonical: bool
) -> Array:
    """For reduced or full factors."""
    (u, g_u), (v, g_v) = (_reduced(x, g, s.shape[-1], canonical) for x, g in [(u, g_u), (v, g_v)])
    left, right = product(adjoint(u), g_u), product(adjoint(v), g_v)
    if canonical and jnp.iscomplexobj(u):
        g_u = g_u - _phase_cotangent(u, diagonal_of(left + right)[..., None, :])
        left = product(adjoint(u), g_u)

    # Turning both bases alike is an eigenproblem in s. Turning them against each other pairs each
    # value with the negative of another. As in JAX, a change of phase goes to u alone.
    opposed = jnp.where(on_diagonal(left), 2 * left, left - right)
    sums = s[..., None, :] + s[..., :, None]
    opposed = _as_identity(lambda x: jnp.where(_turn_is_lost(x, sums, s), 0, x), opposed)
    core = _mixing(left + right, s, g_s) + _over(skew_part(opposed), sums)

    if u.shape[-2] > v.shape[-2]:
        return product(product(u, core) + _leaving(u, s, g_u, left), adjoint(v))
    if u.shape[-2] < v.shape[-2]:
        return product(u, product(core, adjoint(v)) + adjoint(_leaving(v, s, g_v, right)))
    return product(u, core, adjoint(v))


def _reduced(basis: Array, g: Array, k: int, canonical: bool) -> tuple[Array, Array]:
    """The first `k` vectors, and their cotangent with that of the others moved to them."""
    if basis.shape[-1] == k:
        return basis, g
    first = basis[..., :k]
    if not canonical:
        return first, g[..., :k] + complement_cotangent(basis, g[..., k:], householder=False)
    q, r = jnp.linalg.qr(first, "complete")
    signs = diagonal_of(r)[..., None, :]
    return first, g[..., :k] + complement_cotangent(q, g[..., k:], householder=True) * signs


def _phase_cotangent(vectors: Array, overlaps: Array) -> Array:
    """What it costs to keep each largest entry real, given terms that sum to `v^H g` by column."""
    rate = 1j * overlaps.imag.sum(-2, keepdims=True) / largest_entries(vectors)
    return jnp.where(is_largest(vectors), rate, 0)


def _leaving(basis: Array, s: Array, g: Array, overlap: Array) -> Array:
    """The part for singular vectors that turn out of the span of the others."""

    def settled(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        g, outside = pair
        return g, jnp.where(_is_lost(outside, g, s[..., None, :], s), 0, outside)

    _, outside = _as_identity(settled, (g, g - product(basis, overlap)))
    return _over(outside, s[..., None, :])


def _mixing(overlap: Array, values: Array, g_values: Array) -> Array:
    """The cotangent in the eigenbasis, given `overlap = V^H g_V`."""
    gaps = values[..., None, :] - values[..., :, None]

    def settled(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        overlap, direct = pair
        lost = _turn_is_lost(overlap, gaps, values)
        limit = _limit(overlap, diagonal_of(direct).real, lost)
        return jnp.where(lost, 0, overlap), jnp.where(on_diagonal(direct), direct, limit)

    direct = jnp.where(on_diagonal(overlap), g_values[..., None, :], jnp.zeros_like(overlap))
    overlap, direct = _as_identity(settled, (overlap, direct))
    return direct + _over(skew_part(overlap), gaps)


def _limit(overlap: Array, g_values: Array, repeated: Array) -> Array:
    """The cotangent within each eigenspace, for a function of `V f(w) V^H` and of `w`.

    If `G` is that matrix's cotangent in the eigenbasis, the answer is `f' G`. There `overlap` is
    `2 f G`, and `g_values` is `f' diag(G)` plus a constant. So the factor that is missing is the
    slope of `g_values` against the diagonal of `overlap`. If that diagonal is level, the constant
    is taken for zero.
    """
    size = _column_sizes(overlap).mT
    block = _over(jnp.where(repeated, hermitian_part(overlap), 0), size)
    level = diagonal_of(overlap).real[..., :, None]
    runs = _over(jnp.where(repeated, level.mT - level, 0), size)
    rises = g_values[..., None, :] - g_values[..., :, None]
    spread, level = jnp.sum(runs**2, -1, keepdims=True), _over(level, size)
    eps = jnp.finfo(spread.dtype).eps
    fitted = jnp.sum(runs * rises, -1, keepdims=True) * reciprocal(spread, spread > eps)
    through_zero = g_values[..., :, None] * reciprocal(level, level**2 > eps)
    return hermitian_part(jnp.where(spread > eps, fitted, through_zero) * block)


def _turn_is_lost(overlap: Array, gaps: Array, values: Array) -> Array:
    lost = _is_lost(skew_part(overlap), overlap, gaps, values)
    return lost | lost.mT


def _is_lost(difference: Array, terms: Array, gaps: Array, values: Array) -> Array:
    """Where `difference / gaps` divides by zero, or one rounding error by another."""
    rounding = ROUNDING * jnp.finfo(values.dtype).eps
    close = abs(gaps) <= rounding * _column_sizes(values[..., None])
    return (gaps == 0) | (close & (abs(difference) <= rounding * _column_sizes(terms)))


def _column_sizes(x: Array) -> Array:
    return abs(x).max(-2, keepdims=True, initial=0)


def _over(x: Array, y: Array) -> Array:
    return x * reciprocal(y, y != 0)


def _as_identity[T](adjust: Callable[[T], T], cotangents: T) -> T:
    """`adjust(cotangents)`, which counts as the identity when the rule is transposed.

    The adjustments are not linear, and change nothing unless values repeat.
    """
    return lax.custom_linear_solve(lambda x: x, cotangents, lambda _, x: adjust(x), lambda _, x: x)
