"""`logsumexp`, whose gradient is a softmax taken from `a`.

`exp(a - result)` would round away at large entries.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import Axis, BoolArray
from refgrad.ops.arguments.axes import axes_of, dropped
from refgrad.ops.formulas.exponentials import below, highest, masked, nonzero
from refgrad.rules.numerics.poles import times


class Exponentials(NamedTuple):
    """`terms = b * exp(exponents)`, where `exponents = a - shift`, and their `total`."""

    shift: Array
    exponents: Array
    terms: Array
    total: Array


def forward(
    a: Array,
    axis: Axis,
    b: Array | None,
    keepdims: bool,
    return_sign: bool,
    where: BoolArray | None,
) -> tuple[Array | tuple[Array, Array], None]:
    shift, _, _, total = _exponentials(a, axis, b, where)
    axes = axes_of(axis, total.ndim)
    size = jnp.abs(total) if return_sign else total
    value = dropped(jnp.where(size == 0, -jnp.inf, jnp.log(nonzero(size)) + shift), axes, keepdims)
    if not return_sign:
        return value, None
    sign = total / nonzero(size) if jnp.iscomplexobj(total) else jnp.sign(total)
    return (value, dropped(sign, axes, keepdims)), None


def cotangents(
    g: Array | tuple[Array, Array], a: Array, axis: Axis, b: Array | None, where: BoolArray | None
) -> tuple[Array, Array]:
    _, exponents, terms, total = _exponentials(a, axis, b, where)
    if isinstance(g, tuple):
        g, dsign = g
        if jnp.iscomplexobj(total):
            g = g + 1j * (dsign * (total / nonzero(jnp.abs(total))).reshape(g.shape)).imag
    share = g.reshape(total.shape) / nonzero(total)
    return terms * share, times(share, jnp.exp(exponents))


def _exponentials(a: Array, axis: Axis, b: Array | None, where: BoolArray | None) -> Exponentials:
    a = masked(a, where)
    if b is None:
        shift = highest(a.real, axis)
        exponents = _lowered(a, shift)
        terms = jnp.exp(exponents)
    else:
        # An entry with b == 0 sets no scale, and must not overflow, but still has a slope in b.
        a, b = jnp.broadcast_arrays(a, masked(b, where, 0))
        limit = float(jnp.finfo(a.dtype).max)
        shift = highest(masked(a.real, b != 0), axis)
        # Several infinities with coefficients have no limit. Below a finite shift they give NaN.
        tied = jnp.sum(a.real == jnp.inf, axis, keepdims=True) > 1
        shift = jnp.where(tied, jnp.minimum(shift, limit), shift)
        exponents = _lowered(a, shift)
        overflows = (b == 0) & ~(exponents.real < math.log(limit) - 1)
        terms = b * jnp.exp(masked(exponents, ~overflows))
    return Exponentials(shift, exponents, terms, jnp.sum(terms, axis, keepdims=True))


def _lowered(a: Array, shift: Array) -> Array:
    return lax.complex(below(a.real, shift), a.imag) if jnp.iscomplexobj(a) else below(a, shift)
