"""Attention and its position embedding."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from refgrad.core import (
    POSITIVE,
    REALS,
    Array,
    ArrayLike,
    BoolArray,
    Case,
    Domain,
    IntArray,
    accumulator,
    case,
    inexact,
    integers,
    op,
)
from refgrad.ops.support.attention import Attention, attend, check_implementation, results
from refgrad.ops.support.rotations import angles, rotated

SEES_FIRST_KEY = Domain("mask", lambda rng, s: (rng.random(s) < 0.6) | (np.arange(s[-1]) == 0))


def _heads(query: str, key: str, *more: Any, **options: Any) -> Case:
    return case(REALS(query), REALS(key), REALS(key), *more, **options)


@op(
    cases=[
        _heads("b m 2 h", "b n 2 h", REALS("b 2 m n"), scale=POSITIVE()).bench(
            "bias", b=4, m=384, n=384, h=64
        ),
        _heads("1 n k h", "1 n k h", is_causal=True)
        .at(k=2)
        .bench("core: causal", n=1024, k=4, h=64)
        .bench("core: causal, one head", n=2048, k=1, h=64),
        _heads("b m 2*k h", "b n k h", REALS("2*k 1 n"), SEES_FIRST_KEY("b 1 m n")).at(k=2),
        _heads("m k h", "n 1 h", REALS("m n"), scale=0.5, return_residual=True),
        _heads(
            "b m 2 h",
            "b n 2 h",
            query_seq_lengths=integers(0, "m+1")("b"),
            key_value_seq_lengths=integers(1, "n+1")("b"),
        ).bench("lengths", b=32, m=128, n=128, h=64),
        _heads("b n 1 h", "b n 1 h", local_window_size=(2, 1))
        .at(n=6)
        .bench("window", b=1, n=2048, h=64),
        _heads("n+128 2 1", "n+128 1 1", REALS("n+128"), is_causal=True),
        _heads("2 n+256 1 1", "2 n+256 1 1", local_window_size=3),
        _heads("b 0 2 h", "b n 2 h"),
    ],
    twin=jax.nn.dot_product_attention,
    promote=False,
    widen=False,
)
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: BoolArray | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: IntArray | None = None,
    key_value_seq_lengths: IntArray | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla"] | None = None,
    return_residual: bool = False,
) -> Any:
    """`softmax(scale * query @ key.T + bias) @ value` for each head, over the unmasked keys.

    Shapes and options are those of `jax.nn.dot_product_attention`: `query` is `[B, T, N, H]`, and
    `key` and `value` are `[B, S, K, H]`, where each of the `K` heads serves `N // K` of the `N`.
    Scores exist only for a tile of queries at a time, so memory grows with `T + S`.

    A query that sees no key gives 0 and passes no gradient; JAX gives it the mean of the masked
    values. With `return_residual`, each row's log-sum-exp is returned too. It is differentiable,
    where JAX stops its gradient, and is -inf for a query that sees no key.
    """
    check_implementation(implementation)
    lengths = query_seq_lengths, key_value_seq_lengths
    attention = Attention.of(
        query, key, value, bias, mask, scale, is_causal, *lengths, local_window_size
    )
    return results(attention.on_platform(attend), query, return_residual)


def _usual_rotary_embedding(
    x: Array, positions: Array | None = None, *, base: float = 10000.0, interleaved: bool = False
) -> Array:
    at = jnp.arange(x.shape[-3]) if positions is None else jnp.asarray(positions)
    frequencies = base ** (-jnp.arange(0, x.shape[-1], 2) / x.shape[-1])
    angle = at[..., None, None] * frequencies
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    y = jnp.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return y.reshape(x.shape).astype(x.dtype)


@op(
    cases=[
        case(REALS("b m k 2*h")).at(k=2).bench(b=8, m=512, k=8, h=32),
        case(REALS("m k 2*h"), interleaved=True).at(k=2).bench("interleaved", m=4096, k=8, h=32),
        case(REALS("b m 1 2*h"), integers(-9, 9)("b m"), base=100.0),
        case(REALS("b m 2 2"), integers(0, 9)("")),
        case(REALS("0 n 2*h")),
    ],
    twin=_usual_rotary_embedding,
)
def rotary_embedding(
    x: Array, positions: IntArray | None = None, *, base: float = 10000.0, interleaved: bool = False
) -> Array:
    """`x`, `[..., T, N, H]`, with pair `i` of its features turned by `position / base**(2i / H)`.

    Pair `i` is features `i` and `i + H / 2`, or if `interleaved`, `2i` and `2i + 1`. The integer
    `positions` broadcast to `[..., T]` and default to `0, ..., T - 1`. The angles are as accurate
    at large positions as at small ones.
    """
    x = inexact(x)
    return rotated(x, angles(x.shape, accumulator(x.dtype), positions, base), interleaved).astype(
        x.dtype
    )
