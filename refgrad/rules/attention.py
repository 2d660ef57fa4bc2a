"""Gradients of attention and its position embedding."""

from typing import Any

import jax.numpy as jnp

from refgrad.core import Array, Shaped, rule
from refgrad.ops import attention as ops
from refgrad.rules.kernels import dot_product_attention as tiled
from refgrad.rules.kernels import rotary_embedding as rotations


@rule(ops.dot_product_attention, forward=tiled.forward)
def dot_product_attention(
    g: Any,
    saved: tuple[tiled.Attention, tiled.Attended],
    query: Shaped,
    key: Shaped,
    bias: Shaped | None,
    return_residual: bool,
) -> tuple[Array | None, ...]:
    attention, attended = saved
    g, g_logsumexp = g if return_residual else (g, None)
    d_scaled, dk, dv, d_bias = tiled.backward(attention, attended, g, g_logsumexp)
    return (
        (d_scaled * attention.scale).reshape(query.shape),
        dk.reshape(key.shape),
        dv.reshape(key.shape),
        None if bias is None else d_bias.reshape(bias.shape),
        jnp.sum(d_scaled * attention.query),
    )


@rule(ops.rotary_embedding, forward=rotations.forward)
def rotary_embedding(g: Array, positions: Array | None, base: float, interleaved: bool) -> Array:
    """The transpose of a rotation turns the other way."""
    return rotations.rotated(g, -rotations.angles(g.shape, g.dtype, positions, base), interleaved)
