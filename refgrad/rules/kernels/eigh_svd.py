"""Cotangents through eigenvectors and singular vectors.

Two vectors turn into each other at a rate of one over the gap between their values. At a repeated
value the cotangent of that turn is divided by zero, and `_rate` decides what is known there.

As in `qr`, the cotangents take conjugated factors. `None` is the cotangent of an unused result.
"""

from typing import Any

import jax.numpy as jnp

from refgrad.core import Array
from refgrad.ops import linalg as ops
from refgrad.ops.formulas.matrices import (
    adjoint,
    diagonal_of,
    hermitian_part,
    on_diagonal,
    product,
    skew_part,
)
from refgrad.ops.formulas.spectra import is_largest, largest_entries
from refgrad.rules.kernels import qr
from refgrad.rules.kernels.implicit import checked, reciprocal

REPEATED = 32  # ulps; LAPACK parts the copies of a repeated value by up to about 10
ROUNDING = 128  # ulps of its terms, within which a cotangent that should be zero is computed

Factors = tuple[Array, Array, Array]


def eigvalsh_forward(a: Array, UPLO: str | None, symmetrize_input: bool) -> tuple[Array, Array]:
    return ops.eigh(a, UPLO, symmetrize_input)


def svd_forward(
    a: Array,
    full_matrices: bool,
    compute_uv: bool,
    hermitian: bool,
    subset_by_index: tuple[int, int] | None,
    canonical: bool,
    differentiated: bool,
) -> tuple[Any, Any]:
    full_matrices, vectors = full_matrices and compute_uv, compute_uv or differentiated
    factors = ops.svd(a, full_matrices, vectors, hermitian, subset_by_index, canonical=canonical)
    return factors[1] if vectors and not compute_uv else factors, factors


def svdvals_forward(x: Array, differentiated: bool) -> tuple[Array, Factors | None]:
    if not differentiated:
        return ops.svdvals(x), None
    factors = ops.svd(x, full_matrices=False)
    return factors[1], factors


def svdvals_cotangent(factors: Factors, g: Array) -> Array:
    u, s, vh = factors
    return jnp.conj(product(u * jnp.where(s == 0, 0, g)[..., None, :], vh))


def eigh_cotangent(
    w: Array, v: Array, g_w: Array | None, g_v: Array | None, canonical: bool
) -> Array:
    if g_v is None:
        return hermitian_part(_from_values(v, g_w, v))
    if canonical and jnp.iscomplexobj(v):
        g_v = g_v - _phase_cotangent(v, jnp.conj(v) * g_v)
    overlap = product(adjoint(v), g_v)
    return hermitian_part(product(v, _turning_alike(overlap, overlap, w, g_w), adjoint(v)))


def hermitian_svd_cotangent(u: Array, s: Array, v: Array, g: Any, canonical: bool) -> Array:
    """`u` holds the eigenvectors, and `v` is `u` times the signs of the eigenvalues."""
    (g_u, g_s, g_vh), signs = g, jnp.sign((jnp.conj(v) * u).sum(-2).real)
    if g_vh is not None:
        g_u = _or_zeros(g_u, u) + adjoint(g_vh) * signs[..., None, :]
    return eigh_cotangent(s * signs, u, None if g_s is None else g_s * signs, g_u, canonical)


def svd_cotangent(u: Array, s: Array, v: Array, g: Any, canonical: bool) -> Array:
    """For reduced or full factors."""
    (g_u, g_s, g_vh), k = g, s.shape[-1]
    if g_u is None and g_vh is None:
        return _from_values(u[..., :k], g_s, v[..., :k])
    u, g_u = _reduced(u, _or_zeros(g_u, u), k, canonical)
    v, g_v = _reduced(v, adjoint(_or_zeros(g_vh, v.mT)), k, canonical)
    left, right = product(adjoint(u), g_u), product(adjoint(v), g_v)
    if canonical and jnp.iscomplexobj(u):
        g_u = g_u - _phase_cotangent(u, diagonal_of(left + right)[..., None, :])
        left = product(adjoint(u), g_u)

    terms = jnp.concatenate([left, right], -2)
    core = _turning_alike(left + right, terms, s, g_s) + _turning_apart(left, right, terms, s)
    if u.shape[-2] > v.shape[-2]:
        return product(product(u, core) + _leaving(u, s, g_u, left), adjoint(v))
    if u.shape[-2] < v.shape[-2]:
        return product(u, product(core, adjoint(v)) + adjoint(_leaving(v, s, g_v, right)))
    return product(u, core, adjoint(v))


def _from_values(u: Array, g_values: Any, v: Array) -> Array:
    return product(u * g_values[..., None, :], adjoint(v))


def _turning_alike(overlap: Array, terms: Array, values: Array, g_values: Array | None) -> Array:
    """The cotangent in the basis of the vectors `V`, given `overlap = V^H g_V`."""
    diagonal = on_diagonal(overlap)
    turn = jnp.where(diagonal, 0, skew_part(overlap))
    core = _rate(turn, terms, values, values[..., :, None], ~diagonal)
    return core if g_values is None else jnp.where(diagonal, g_values[..., None, :], core)


def _turning_apart(left: Array, right: Array, terms: Array, s: Array) -> Array:
    """Turning the two bases against each other pairs each value with the negative of another.

    As in JAX, a change of phase goes to `u` alone.
    """
    diagonal = on_diagonal(left)
    turn = skew_part(jnp.where(diagonal, 2 * left, left - right))
    pairs = ~diagonal | jnp.iscomplexobj(left)
    return _rate(turn, terms, s, -s[..., :, None], pairs)


def _leaving(basis: Array, s: Array, g: Array, overlap: Array) -> Array:
    """A singular vector may turn out of the span of the others, where the value is zero."""
    outside = g - product(basis, overlap)
    return _rate(outside, g, s, None, True)


def _rate(turn: Array, terms: Array, values: Array, others: Array | None, pairs: Any) -> Array:
    """`turn / (values - others)` at these `pairs`, with a column for each value.

    `others` has a row for each value, or is `None` for zero. `turn` was summed from `terms`.

    At a repeated value, `V f(w) V^H` has `0 / 0`. Its limit depends on `f'`, which the cotangents
    do not hold: if `w` comes from another call they are those of a projector, and where `f` is
    zero they are zero. Only across a gap that is not zero do zeros show that vectors are left out.
    """
    eps, own = jnp.finfo(values.dtype).eps, values[..., None, :]
    gaps = own if others is None else own - others
    equal = pairs & (abs(gaps) <= REPEATED * eps * abs(own))
    # Small values are only as exact as the largest, unless the matrix is graded. They count as
    # distinct if the turn's cotangent tells them apart, since the quotient is then accurate.
    close = pairs & (abs(gaps) <= REPEATED * eps * _largest(own, -1))

    def settled(turn: Array, terms: Array) -> Array:
        size = _largest(terms, -2)
        size = size if others is None else jnp.maximum(size, size.mT)
        level = abs(turn) <= eps**0.5 * size
        left_out = (size == 0) & (gaps != 0)
        return jnp.where(equal | (close & level), jnp.where(left_out, 0, jnp.nan), turn)

    return checked(turn, settled, equal, terms) * reciprocal(gaps, gaps != 0)


def _reduced(basis: Array, g: Array, k: int, canonical: bool) -> tuple[Array, Array]:
    """The first `k` vectors, and their cotangent with that of the others moved to them."""
    if basis.shape[-1] == k:
        return basis, g
    first, rest, g_first, g_rest = basis[..., :k], basis[..., k:], g[..., :k], g[..., k:]
    if canonical:
        q, r = jnp.linalg.qr(first, "complete")
        g_q = qr.complement_cotangent(q, qr.reflection_signs(first), g_rest)
        return first, g_first + g_q * diagonal_of(r)[..., None, :]
    moved = qr.orthogonality_cotangent(first, rest, g_rest)
    return first, g_first + moved + _nan_unless_indifferent(rest, g_rest)


def _nan_unless_indifferent(basis: Array, g: Array) -> Array | int:
    """Zero if turning the vectors among themselves has no cotangent, and otherwise NaN.

    That cotangent is applied to one irregular vector, since it would take cubic work to form.
    """
    count = basis.shape[-1]
    if count == 1:
        return 0
    probe = jnp.cos(jnp.arange(count, dtype=basis.real.dtype))[:, None]
    probed = product(g, probe)
    there, back = product(adjoint(basis), probed), product(adjoint(g), product(basis, probe))
    phases = (jnp.conj(basis) * g - jnp.conj(g) * basis).sum(-2)[..., None] * probe
    turn, terms = there - back - phases, jnp.concatenate([probed, back], -2)

    def settled(turn: Array, terms: Array) -> Array:
        noise = ROUNDING * jnp.finfo(turn.dtype).eps * _largest(terms, -2)
        return jnp.where(abs(turn) <= noise, jnp.zeros_like(turn), jnp.nan)

    return checked(turn, settled, jnp.array(True), terms).sum(-2, keepdims=True)


def _phase_cotangent(vectors: Array, overlaps: Array) -> Array:
    """What it costs to keep each largest entry real, given terms that sum to `v^H g` by column."""
    rate = 1j * overlaps.imag.sum(-2, keepdims=True) / largest_entries(vectors)
    return jnp.where(is_largest(vectors), rate, 0)


def _largest(x: Array, axis: int) -> Array:
    return abs(x).max(axis, keepdims=True, initial=0)


def _or_zeros(g: Array | None, like: Array) -> Array:
    return jnp.zeros_like(like) if g is None else g
