"""Cotangents of softmax and its logarithms, from the probabilities `p = softmax(x)`.

Take `p` from the logits, never as `exp(x - logsumexp(x))`, which rounds away at large logits.
The cotangent of `logsumexp` is simply `g * p`.
"""

import jax.numpy as jnp
from jax import Array

from refgrad.core import Axis, BoolArray
from refgrad.ops.support.exponentials import masked

DOMINANT = 0.75  # clear of one half, so that rounding cannot make two entries of a row dominant


def balanced(cotangent: Array, p: Array, axis: Axis) -> Array:
    """A cotangent of logits that sums to 0, with a dominant entry's part taken from the others.

    Its own formula holds `1 - p`, which cancels.
    """
    dominant = p.real > DOMINANT
    others = jnp.sum(jnp.where(dominant, 0, cotangent), axis, keepdims=True)
    return jnp.where(dominant, -others, cotangent)


def softmax_cotangent(g: Array, p: Array, axis: Axis = -1) -> Array:
    """`p * (g - sum(p * g))`. An entry with `p == 0` ignores its `g`, even an infinite one."""
    g = jnp.where(p == 0, 0, g)
    return balanced(p * (g - jnp.sum(p * g, axis, keepdims=True)), p, axis)


def log_softmax_cotangent(
    g: Array, p: Array, axis: Axis = -1, where: BoolArray | None = None
) -> Array:
    """`g - p * sum(g)`, and 0 where `where` is false and throughout a fully masked row."""
    g = masked(g, where, 0)
    cotangent = balanced(g - p * jnp.sum(g, axis, keepdims=True), p, axis)
    return jnp.where(jnp.sum(p, axis, keepdims=True) == 0, 0, cotangent)
