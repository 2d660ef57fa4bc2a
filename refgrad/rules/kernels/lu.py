"""The LU decomposition."""

import jax
import jax.numpy as jnp

from refgrad.core import Array
from refgrad.ops.arguments.matrices import matrices
from refgrad.ops.formulas.matrices import product
from refgrad.rules.kernels.elimination import lu_factors
from refgrad.rules.kernels.triangles import (
    over,
    padded_like,
    rows,
    substituted,
    triangles,
    undone,
    without_last_pivot,
)


def forward(a: Array, permute_l: bool) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
    factors, _, order = lu_factors(matrices(a))
    return _unpacked(factors, order, permute_l), (factors, order)


def cotangent(lower: Array, upper: Array, g_lower: Array, g_upper: Array) -> Array:
    """The cotangent of `lower @ upper`. It is holomorphic, so the factors are not conjugated."""
    m, k = lower.shape[-2:]
    g_lower, g_upper, triangle = jnp.tril(g_lower, -1), jnp.triu(g_upper), upper[..., :k]
    if m > k:
        g_below = over(g_lower[..., k:, :], triangle.mT, lower=True)
        g_upper = g_upper - product(lower[..., k:, :].mT, g_below)
        g_top = cotangent(lower[..., :k, :], upper, g_lower[..., :k, :], g_upper)
        return jnp.concatenate([g_top, g_below], -2)
    strict = jnp.tril(product(lower.mT, g_lower) - product(g_upper, upper.mT), -1)
    strict = over(strict, without_last_pivot(triangle).mT, lower=True)
    return substituted(lower, g_upper + padded_like(strict, g_upper), lower=True, transpose_a=True)


def _unpacked(factors: Array, order: Array, permute_l: bool) -> tuple[Array, ...]:
    """LU factors as SciPy returns them."""
    lower, upper = triangles(factors)
    if permute_l:
        return rows(lower, undone(order)), upper
    return jax.nn.one_hot(order, order.shape[-1], dtype=factors.real.dtype, axis=-2), lower, upper
