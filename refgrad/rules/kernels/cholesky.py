"""The cotangent through Cholesky's factor, which it takes conjugated, as `qr` explains."""

import jax.numpy as jnp

from refgrad.core import Array
from refgrad.ops.formulas.matrices import adjoint, hermitian_part, lower_half, product
from refgrad.rules.kernels.elimination import blocked_on_cpu
from refgrad.rules.kernels.triangles import over, substituted


@blocked_on_cpu
def cotangent(lower: Array, g: Array, *, block: int) -> Array:
    """The Hermitian part of `L^-H lower_half(L^H g) L^-1`, in a sixth of the work by blocks."""
    if lower.shape[-1] <= block:
        middle = over(lower_half(product(adjoint(lower), jnp.tril(g))), lower, lower=True)
        options = {"lower": True, "transpose_a": True, "conjugate_a": True}
        return hermitian_part(substituted(lower, middle, **options))
    corner, below = lower[..., :block, :block], lower[..., block:, :block]
    rest = cotangent(lower[..., block:, block:], g[..., block:, block:], block=block)
    side = over(g[..., block:, :block] / 2 - product(rest, below), corner, lower=True)
    g_corner = g[..., :block, :block] - 2 * product(adjoint(side), below)
    first = cotangent(corner, g_corner, block=block)
    return jnp.block([[first, adjoint(side)], [side, rest]])
