"""Gradients of the sums of products."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import DotDimensionNumbers, Precision, PrecisionLike

from refgrad.core import Array, rule, sum_to, widened
from refgrad.ops import contraction as ops
from refgrad.rules.kernels import contractions
from refgrad.rules.kernels.cross import fused_cross


@rule(ops.matmul, forward=contractions.matmul)
def matmul(g: Array, a: Array, b: Array, precision: PrecisionLike) -> tuple[Array, ...]:
    return contractions.of_matmul(g, a, b, precision)


@rule(ops.dense, forward=contractions.dense)
def dense(g: Array, x: Array, w: Array, precision: PrecisionLike) -> tuple[Array, ...]:
    g_product = sum_to(g, jax.eval_shape(jnp.matmul, x, w).shape)
    return *contractions.of_matmul(g_product, x, w, precision), g


@rule(ops.bias_add)
def bias_add(g: Array, axis: int) -> tuple[Array, Array]:
    along_axis = [1] * g.ndim
    along_axis[axis] = g.shape[axis]
    return g, sum_to(g, along_axis).ravel()


@rule(ops.dot_general, forward=contractions.dot_general)
def dot_general(
    g: Array,
    lhs: Array,
    rhs: Array,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike,
) -> tuple[Array, ...]:
    return contractions.of_dimension_numbers(g, lhs, rhs, dimension_numbers, precision)


@rule(ops.einsum, forward=contractions.einsum)
def einsum(
    g: Array, subscripts: str, operands: Sequence[Array], precision: PrecisionLike
) -> tuple[Array, ...]:
    return contractions.of_subscripts(g, subscripts, operands, precision)


@rule(ops.tensordot, forward=contractions.tensordot)
def tensordot(
    g: Array, a: Array, b: Array, axes: Any, precision: PrecisionLike
) -> tuple[Array, ...]:
    of_a, of_b = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    summed = [int(i) % a.ndim for i in np.ravel(of_a)], [int(i) % b.ndim for i in np.ravel(of_b)]
    return contractions.of_dimension_numbers(g, a, b, (summed, ((), ())), precision)


@rule(ops.outer)
def outer(g: Array, a: Array, b: Array) -> tuple[Array, Array]:
    g_a, g_b = contractions.of_subscripts(g, "i,j->ij", (a.ravel(), b.ravel()), Precision.HIGHEST)
    return g_a.reshape(a.shape), g_b.reshape(b.shape)


@rule(ops.kron)
def kron(g: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """The result is `a * b` on axes that alternate between the two, merged in pairs."""
    a_spread = widened(a).reshape([n for size in a.shape for n in (size, 1)])
    b_spread = widened(b).reshape([n for size in b.shape for n in (1, size)])
    g = widened(g).reshape(jnp.broadcast_shapes(a_spread.shape, b_spread.shape))
    g_a, g_b = sum_to(g * b_spread, a_spread.shape), sum_to(g * a_spread, b_spread.shape)
    return g_a.reshape(a.shape), g_b.reshape(b.shape)


@rule(ops.cross)
def cross(
    g: Array, a: Array, b: Array, axisa: int, axisb: int, axisc: int, axis: int | None
) -> tuple[Array, Array]:
    """The triple product is cyclic: `g . (a x b) = a . (b x g) = b . (g x a)`."""
    if axis is not None:
        axisa = axisb = axisc = axis
    # Counted from the end, an operand's axis keeps its place when the operand is broadcast.
    axisa, axisb = axisa % a.ndim - a.ndim, axisb % b.ndim - b.ndim
    a, b, g = jnp.moveaxis(a, axisa, -1), jnp.moveaxis(b, axisb, -1), jnp.moveaxis(g, axisc, -1)
    return jnp.moveaxis(fused_cross(b, g), -1, axisa), jnp.moveaxis(fused_cross(g, a), -1, axisb)
