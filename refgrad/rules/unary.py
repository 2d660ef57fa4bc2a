"""Gradients of the elementwise functions of one array."""

from refgrad.core import Array, rule
from refgrad.ops import unary as ops


@rule(ops.exp)
def exp(g: Array, result: Array) -> Array:
    return g * result
