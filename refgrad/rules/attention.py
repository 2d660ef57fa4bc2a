"""Gradients of attention and its position embedding."""

from typing import Any

import jax.numpy as jnp

from refgrad.core import Array, Shaped, rule
from refgrad.ops import attention as ops
from refgrad.ops.support.attention import Attended, Attention, attend, check_implementation, results
from refgrad.ops.support.rotations import angles, rotated
from refgrad.rules.kernels.dot_product_attention import pull_back


def _attention_forward(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    scale: Array | None,
    is_causal: bool,
    query_seq_lengths: Array | None,
    key_value_seq_lengths: Array | None,
    local_window_size: int | tuple[int, int] | None,
    implementation: str | None,
    return_residual: bool,
) -> tuple[Any, tuple[Attention, Attended]]:
    check_implementation(implementation)
    lengths = query_seq_lengths, key_value_seq_lengths
    attention = Attention.of(
        query, key, value, bias, mask, scale, is_causal, *lengths, local_window_size
    )
    attended = attention.on_platform(attend)
    return results(attended, query, return_residual), (attention, attended)


@rule(ops.dot_product_attention, forward=_attention_forward)
def dot_product_attention(
    g: Any,
    saved: tuple[Attention, Attended],
    query: Shaped,
    key: Shaped,
    bias: Shaped | None,
    return_residual: bool,
) -> tuple[Array | None, ...]:
    """Saves two numbers for each row of scores, and recomputes the rest."""
    attention, attended = saved
    g, g_logsumexp = g if return_residual else (g, None)
    if g_logsumexp is not None:
        g_logsumexp = jnp.moveaxis(g_logsumexp.reshape(attention.query.shape[:-1]), 1, 3)
    g = g.reshape(attention.query.shape)
    d_scaled, dk, dv, d_bias = attention.on_platform(pull_back, attended, g, g_logsumexp)
    return (
        (d_scaled * attention.scale).reshape(query.shape),
        dk.reshape(key.shape),
        dv.reshape(key.shape),
        None if bias is None else d_bias.reshape(bias.shape),
        jnp.sum(d_scaled * attention.query),
    )


@rule(ops.rotary_embedding)
def rotary_embedding(g: Array, positions: Array | None, base: float, interleaved: bool) -> Array:
    """The transpose of a rotation turns the other way."""
    return rotated(g, -angles(g.shape, g.dtype, positions, base), interleaved)
