"""The QR decomposition.

JAX's cotangent is the conjugate of the gradient that textbooks derive, so it is their formula
evaluated at the conjugated factors. Those are what the cotangents here take.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops import linalg as ops
from refgrad.ops.formulas.matrices import (
    adjoint,
    identity_like,
    lower_half,
    on_diagonal,
    product,
    skew_part,
)
from refgrad.rules.kernels.implicit import checked
from refgrad.rules.kernels.triangles import lu_solved, over, padded_like, without_last_pivot


def forward(a: Array, mode: str) -> tuple[Any, tuple[Array, Array, Array | None]]:
    q, r = factors = ops.qr(a, "reduced" if mode == "r" else mode)
    signs = reflection_signs(a) if q.shape[-1] > r.shape[-1] else None
    return r if mode == "r" else factors, (q, r, signs)


def cotangent(q: Array, r: Array, g_q: Array | None, g_r: Array) -> Array:
    """For the reduced factors of a matrix of any shape."""
    m, k = q.shape[-2:]
    g_r, triangle = jnp.triu(g_r), r[..., :k]
    overlap = 0 if g_q is None else product(adjoint(q), g_q)
    turn = lower_half(2 * skew_part(overlap - product(g_r, adjoint(r))))
    if m > k and g_q is not None:
        turned = over(product(q, turn - overlap) + g_q, adjoint(triangle), lower=True)
        return turned + product(q, g_r)
    if m > k:  # a pivot is then a distance, which has no slope at zero
        kinks = on_diagonal(r) & (r == 0)
        g_r = checked(g_r, lambda g: jnp.where(kinks & (g != 0), jnp.nan, g), kinks)
    if not jnp.iscomplexobj(r):
        triangle = without_last_pivot(triangle)
    return product(q, g_r + padded_like(over(turn, adjoint(triangle), lower=True), g_r))


def reflection_signs(a: Array) -> Array:
    """-1 for a column that needs no reflection, whose sign is the opposite in nearby matrices."""
    _, factors = jnp.linalg.qr(lax.stop_gradient(a), "raw")
    return jnp.where(factors == 0, -1, jnp.ones_like(factors.real))[..., None, :]


def orthogonality_cotangent(first: Array, rest: Array, g_rest: Array) -> Array:
    """What the first columns of a unitary matrix get because the rest stay orthogonal to them."""
    return -product(rest, product(adjoint(g_rest), first))


def complement_cotangent(q: Array, signs: Array, g_rest: Array) -> Array:
    """The cotangent of the last columns of Householder's `q`, moved to its first ones.

    If every column was reflected, `q - I` has the range of its first columns `w`, which makes the
    others `w @ weights`. The `reflection_signs` give that `q`, and change none of the last columns.
    """
    k = signs.shape[-1]
    first, rest = q[..., :k], q[..., k:]
    g_turn = product(rest, skew_part(product(adjoint(rest), g_rest)))
    w = first * signs - identity_like(first)
    top, bottom = w[..., :k, :], w[..., k:, :]
    weights = _solved(adjoint(top), adjoint(bottom))
    g_bottom = adjoint(_solved(top, product(adjoint(w), g_turn)))
    g_blocks = jnp.concatenate([-product(weights, g_bottom), g_bottom], -2)
    g_w = product(g_turn, adjoint(weights)) + g_blocks
    return orthogonality_cotangent(first, rest, g_rest) + g_w * signs


def _solved(a: Array, b: Array) -> Array:
    factors, _, order = lax.linalg.lu(a)
    return lu_solved(factors, order, b)
