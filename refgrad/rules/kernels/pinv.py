"""The pseudo-inverse, and its derivative, which is also its own transpose."""

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops.arguments.matrices import given_rtol, matrices, square_matrices
from refgrad.ops.formulas.matrices import adjoint, hermitian_part, product, skew_part
from refgrad.rules.kernels.implicit import as_function_of, reciprocal

CUTOFF = 10  # JAX's default, in ulps of the largest singular value for each row or column
NOISE = 8  # ulps of the largest singular value, within which one that should be zero is computed

Spectrum = tuple[Array, Array]  # the singular values, and which of them are inverted


def forward(
    a: Array, rtol: Array | None, hermitian: bool, rcond: Array | None
) -> tuple[Array, tuple[Array, Spectrum]]:
    a = square_matrices(a) if hermitian else matrices(a)
    u, s, vh = jnp.linalg.svd(lax.stop_gradient(a), full_matrices=False, hermitian=hermitian)
    given, default = given_rtol(rtol, rcond), CUTOFF * max(a.shape[-2:]) * jnp.finfo(s.dtype).eps
    kept = s > jnp.asarray(default if given is None else given)[..., None] * s[..., :1]
    p = product(adjoint(vh) * reciprocal(s, kept)[..., None, :], adjoint(u))
    a = hermitian_part(a) if hermitian else a
    return as_function_of(derivative, a, p, (s, kept)), (a, (s, kept))


def derivative(a: Array, p: Array, spectrum: Spectrum, change: Array) -> Array:
    """The change in `p = pinv(a)` for a change in `a`."""
    if a.shape[-2] < a.shape[-1]:
        return derivative(a.mT, p.mT, spectrum, change.mT).mT
    s, kept = spectrum
    norm = s.max(-1, keepdims=True, initial=0)
    cuts = jnp.any(~kept & (s > NOISE * jnp.finfo(s.dtype).eps * norm), -1)
    correction = lax.cond(cuts.any(), _cut_off, lambda *_: jnp.zeros_like(p), a, kept, change)
    correction = jnp.where(cuts[..., None, None], correction, 0)
    return _constant_rank(a, p, change, norm[..., None]) + correction


def _constant_rank(a: Array, p: Array, change: Array, norm: Array) -> Array:
    """Golub and Pereyra's formula for a tall `a`, in products no larger than it.

    `norm` keeps `p @ p^H` from squaring the scale.
    """
    inner = product(p, change)
    within = adjoint(inner) - product(p, a, adjoint(inner)) - inner
    outside = (change - product(a, inner)) * reciprocal(norm, norm > 0)
    return product(within, p) + product(p * norm, adjoint(p), adjoint(outside))


def _cut_off(a: Array, kept: Array, change: Array) -> Array:
    """What that formula misses by taking the singular values that are cut off for zeros."""
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    inverted = reciprocal(s, kept)
    ratio = inverted[..., :, None] * jnp.where(kept, 0, s)[..., None, :]
    ratio, larger = ratio + ratio.mT, inverted[..., :, None] + inverted[..., None, :]
    inner = product(adjoint(u), change, adjoint(vh)) * larger * ratio * larger
    core = hermitian_part(inner) / (1 - ratio) - skew_part(inner) / (1 + ratio)
    return adjoint(product(u, core, vh))
