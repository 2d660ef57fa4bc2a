"""The derivative of the pseudo-inverse, which is also its own transpose."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops.formulas.matrices import adjoint, hermitian_part, product, skew_part
from refgrad.ops.formulas.spectra import reciprocal

NOISE = 8  # ulps of the largest singular value, within which one that should be zero is computed

Spectrum = tuple[Array, Array]  # the singular values, and which of them are inverted


def pinv_derivative(a: Array, p: Array, spectrum: Spectrum, change: Array) -> Array:
    """The change in `p = pinv(a)` for a change in `a`."""
    if a.shape[-2] < a.shape[-1]:
        return pinv_derivative(a.mT, p.mT, spectrum, change.mT).mT
    s, kept = spectrum
    norm = s.max(-1, keepdims=True, initial=0)
    cuts = jnp.any(~kept & (s > NOISE * jnp.finfo(s.dtype).eps * norm))
    correction = lax.cond(cuts, _cut_off, lambda *_: jnp.zeros_like(p), a, kept, change)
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


@jax.custom_jvp
def as_function_of(a: Array, p: Array, spectrum: Spectrum) -> Array:
    """`p = pinv(a)`, for second derivatives that avoid the gaps between singular values."""
    return p


@as_function_of.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (a, _, spectrum), p = primals, as_function_of(*primals)
    return p, pinv_derivative(a, p, spectrum, tangents[0])
