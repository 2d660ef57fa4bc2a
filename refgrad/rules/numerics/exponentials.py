"""Cotangents of softmax and its logarithms, from the probabilities `p = softmax(x)`.

Take `p` from the logits, never as `exp(x - logsumexp(x))`, which rounds away at large logits.
The formulas avoid comparisons, which would split their kernels on the CPU.
"""

import jax.numpy as jnp
from jax import Array

from refgrad.core import Axis, BoolArray
from refgrad.ops.arguments.axes import axes_of
from refgrad.ops.formulas.exponentials import masked
from refgrad.rules.numerics.sums import sums


def balanced(cotangent: Array, p: Array, axis: Axis) -> Array:
    """A cotangent of logits, with the digits restored that `1 - p` cancels at a dominant entry.

    The exact cotangent sums to 0, so the sum of this one is its error, which is spread like `p`.
    """
    return cotangent - p * _sum(cotangent, axis)


def softmax_cotangent(g: Array, p: Array, axis: Axis = -1) -> Array:
    return balanced(p * (g - _sum(p * g, axis)), p, axis)


def log_softmax_cotangent(
    g: Array, p: Array, axis: Axis = -1, where: BoolArray | None = None
) -> Array:
    """`g - p * sum(g)`, and 0 where `where` is false and throughout a fully masked row."""
    g = masked(g, where, 0)
    return balanced(g - p * _sum(g, axis), p, axis) * jnp.sign(_sum(p, axis))


def _sum(x: Array, axis: Axis) -> Array:
    """Along the last axis, XLA runs a whole formula of plain sums row by row, within the cache."""
    axes = axes_of(axis, x.ndim)
    return jnp.sum(x, axes, keepdims=True) if x.ndim - 1 in axes else sums([x], axes)[0]
