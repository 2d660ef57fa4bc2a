"""The backward pass of attention, which recomputes each tile of scores."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from refgrad.ops.support.attention import KEYS, QUERIES, ROWS, SCORES, Attended, Attention, nonzero
from refgrad.ops.support.attention_tiles import Tile, Tiling

DOMINANT = 0.75  # a probability that at most one key of a row can have


def pull_back(
    attention: Attention, tiling: Tiling, attended: Attended, g: Array, g_logsumexp: Array | None
) -> list[Any]:
    """The cotangents of the scaled query, the key, the value and the bias."""
    product = attention.product

    def parts(tile: Tile) -> list[Array]:
        q, d_output, output = (tile.cut(x, QUERIES) for x in (attention.query, g, attended.output))
        k, v = tile.cut(attention.key, KEYS), tile.cut(attention.value, KEYS)
        peak, total = (tile.cut(x, ROWS)[..., None] for x in (attended.peak, attended.total))
        p = jnp.exp(attention.scores(tile) - peak) * (1 / nonzero(total))
        dp = product("btkgh,bskh->bkgts", d_output, v)
        mean_dp = jnp.moveaxis(jnp.sum(d_output.astype(p.dtype) * output, -1), 1, 3)
        ds = _summing_to_zero(p * (dp - mean_dp[..., None]), p > DOMINANT)
        if g_logsumexp is not None:
            ds += p * tile.cut(g_logsumexp, ROWS)[..., None]
        return [
            product("bkgts,bskh->btkgh", ds, k),
            product("btkgh,bkgts->bkhs", q * attention.scale, ds),
            product("btkgh,bkgts->bkhs", d_output, p),
            ds,
        ]

    axes = (QUERIES, "bkhs", "bkhs", SCORES)
    zeros: list[Any] = [attention.zeros(names) for names in axes[:3]]
    zeros.append(
        None if attention.bias is None else jnp.zeros_like(attention.bias, attention.scale.dtype)
    )
    dq, dk, dv, d_bias = tiling.add_up(parts, zeros, axes, attention.sizes, attention.reach)
    return [dq, jnp.moveaxis(dk, 3, 1), jnp.moveaxis(dv, 3, 1), d_bias]


def _summing_to_zero(ds: Array, dominant: Array) -> Array:
    """A dominant score's own term cancels, so it is taken as minus the sum of its row's others."""
    others = jnp.where(dominant, 0, ds)
    return jnp.where(dominant, -others.sum(-1, keepdims=True), others)
