"""Cotangents of softmax and its logarithms, from the probabilities `p = softmax(x)`.

Take `p` from the logits, never as `exp(x - logsumexp(x))`, which rounds away at large logits.
The formulas avoid comparisons, which would split their kernels on the CPU.
"""

import jax.numpy as jnp
from jax import Array

from refgrad.core import Axis, BoolArray
from refgrad.ops.support.axes import axes_of, sums
from refgrad.ops.support.exponentials import masked


def balanced(cotangent: Array, p: Array, axis: Axis) -> Array:
    """A cotangent of logits, with the digits restored that `1 - p` cancels at a dominant entry.

    The exact cotangent sums to 0, so the sum of this one is its error, which is spread like `p`.
    """
    return cotangent - p * _sums([cotangent], axis)[0]


def softmax_cotangent(g: Array, p: Array, axis: Axis = -1) -> Array:
    return balanced(p * (g - _sums([p * g], axis)[0]), p, axis)


def log_softmax_cotangent(
    g: Array, p: Array, axis: Axis = -1, where: BoolArray | None = None
) -> Array:
    """`g - p * sum(g)`, and 0 where `where` is false and throughout a fully masked row."""
    g = masked(g, where, 0)
    total, mass = _sums([g, p], axis)
    return balanced(g - p * total, p, axis) * jnp.sign(mass)


def _sums(terms: list[Array], axis: Axis) -> list[Array]:
    """Along the last axis, XLA runs a whole formula of plain sums row by row, within the cache."""
    axes = axes_of(axis, terms[0].ndim)
    if terms[0].ndim - 1 in axes:
        return [jnp.sum(term, axes, keepdims=True) for term in terms]
    return sums(terms, axes)
