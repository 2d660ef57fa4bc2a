"""Softmax and its logarithms. An entry is masked if it is `-inf` or `where` is false there."""

import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import Axis, BoolArray

# A row's weights add up to at least 1, or to 0 if it is fully masked. Adding this changes only the
# 0, and unlike a selection it lets XLA's CPU backend keep a whole softmax in one kernel.
NEGLIGIBLE = 2.0**-60


def masked(x: Array, where: BoolArray | None, fill: float = -jnp.inf) -> Array:
    """`x`, with `fill` where `where` is false."""
    return x if where is None else jnp.where(where, x, fill)


def peak(x: Array, axis: Axis) -> Array:
    """The largest real part along `axis`, kept finite so that subtracting it makes no NaN."""
    limit = jnp.finfo(x.dtype).max
    largest = jnp.max(x.real, axis, keepdims=True, initial=-jnp.inf)
    return lax.stop_gradient(jnp.clip(largest, -limit, limit)).astype(x.dtype)


def highest(x: Array, axis: Axis) -> Array:
    """The largest entry along `axis` as a constant, and the lowest float in a fully masked row."""
    return lax.stop_gradient(jnp.max(x, axis, keepdims=True, initial=jnp.finfo(x.dtype).min))


def below(x: Array, top: Array) -> Array:
    """`x - top`, with `inf - inf = 0`, which gives a softmax its limit at `+inf`.

    An infinite `top` is subtracted as twice the largest float, so that finite entries overflow to
    `-inf` and infinite ones are capped at 0. A selection would split the kernel on the CPU.
    """
    limit = jnp.finfo(x.dtype).max
    finite = jnp.minimum(top, limit)
    excess = jnp.minimum(top - finite, limit)
    return jnp.minimum(x - finite - excess, limit - excess)


def below_peak(x: Array, axis: Axis) -> Array:
    """`x` less its largest entry along `axis`. A fully masked row stays `-inf`."""
    return below(x, highest(x, axis))


def nonzero(total: Array) -> Array:
    """`total`, with 1 in place of the 0 of a fully masked row."""
    return jnp.where(total == 0, 1, total)


def softmax(x: Array, axis: Axis = -1, where: BoolArray | None = None) -> Array:
    """0 at a masked entry, and so throughout a fully masked row."""
    weights = jnp.exp(below_peak(masked(x, where), axis))
    return weights / (jnp.sum(weights, axis, keepdims=True) + NEGLIGIBLE)


def log_softmax(x: Array, axis: Axis = -1, where: BoolArray | None = None) -> Array:
    """`-inf` at a masked entry, and so throughout a fully masked row."""
    shifted = below_peak(masked(x, where), axis)
    return shifted - jnp.log(jnp.sum(jnp.exp(shifted), axis, keepdims=True) + NEGLIGIBLE)


def logsumexp(x: Array, axis: Axis = -1, where: BoolArray | None = None) -> Array:
    """With the reduced axes kept, and `-inf` for a fully masked row."""
    x = masked(x, where)
    shift = peak(x, axis)
    total = jnp.sum(jnp.exp(x - shift), axis, keepdims=True)
    return jnp.where(total == 0, -jnp.inf, shift + jnp.log(nonzero(total)))
