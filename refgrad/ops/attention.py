"""Attention and its position embedding."""

import inspect
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from refgrad.core import (
    HALF,
    KEY,
    POSITIVE,
    REALS,
    Array,
    ArrayLike,
    BoolArray,
    Case,
    Domain,
    DTypeLike,
    IntArray,
    KeyArray,
    accumulator,
    case,
    inexact,
    integers,
    op,
    widened,
)
from refgrad.ops.arguments import attention as arguments
from refgrad.ops.formulas.exponentials import logsumexp, softmax

SEES_FIRST_KEY = Domain("mask", lambda rng, s: (rng.random(s) < 0.6) | (np.arange(s[-1]) == 0))


def _heads(query: str, key: str, *more: Any, **options: Any) -> Case:
    return case(REALS(query), REALS(key), REALS(key), *more, **options)


def _usual_attention(*args: Any, **options: Any) -> Any:
    """JAX's own function, unless an option is flax's."""
    if options.keys() <= inspect.signature(jax.nn.dot_product_attention).parameters.keys():
        return jax.nn.dot_product_attention(*args, **options)
    return dot_product_attention(*args, **options)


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
        _heads("b m 2 h", "b n 2 h", REALS("m n"), dropout_rng=KEY, dropout_rate=0.25),
        _heads(
            "b n 4 h",
            "b n 2 h",
            is_causal=True,
            return_residual=True,
            dropout_rng=KEY,
            dropout_rate=0.5,
            broadcast_dropout=False,
        ),
        _heads("m 1 h", "n 1 h", dropout_rate=0.5, deterministic=True, precision="highest"),
        _heads("m 1 h", "n 1 h", dtype="float32").only(*HALF),
    ],
    twin=_usual_attention,
    promote=False,
    widen=False,
    prepare=arguments.refuse_flax_hooks,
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
    dropout_rng: KeyArray | None = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    module: None = None,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
) -> Any:
    """`softmax(scale * query @ key.T + bias) @ value` for each head, over the unmasked keys.

    Shapes and options are those of `jax.nn.dot_product_attention`: `query` is `[B, T, N, H]`, and
    `key` and `value` are `[B, S, K, H]`, where each of the `K` heads serves `N // K` of the `N`.
    Scores exist only for a tile of queries at a time, so memory grows with `T + S`.

    A query that sees no key gives 0 and passes no gradient; JAX gives it the mean of the masked
    values. With `return_residual`, each row's log-sum-exp is returned too. It is differentiable,
    where JAX stops its gradient, and is -inf for a query that sees no key. Keys with a bias of
    `+inf` share a query's whole weight evenly.

    The options from `dropout_rng` on are those that flax gives an `attention_fn`. Unless
    `deterministic`, each weight is dropped with probability `dropout_rate`, and the others are
    divided by `1 - dropout_rate`. The draw is the one that flax makes in float32, and is held: a
    byte for each of `[T, S]`, or of `[B, N, T, S]` without `broadcast_dropout`. `query`, `key` and
    `value` are cast to `dtype`, and the softmax is always in float32 or wider. `module` and the
    two einsums must be `None`.
    """
    arguments.refuse_flax_hooks(locals())
    arguments.check_implementation(implementation)
    q, k, v = arguments.operands(query, key, value, dtype)
    (batch, queries, heads, features), (_, keys, key_heads, _) = q.shape, k.shape
    arguments.check_scoring((batch, heads, queries, keys), scale, bias, mask)
    arguments.check_lengths(batch, query_seq_lengths, key_value_seq_lengths)

    k, v = (jnp.repeat(widened(x), heads // key_heads, 2) for x in (k, v))
    scores = jnp.einsum("btnh,bsnh->bnts", widened(q), k, precision=precision)
    scores *= jnp.asarray(max(features, 1) ** -0.5 if scale is None else scale, scores.dtype)
    if bias is not None:
        scores += jnp.asarray(bias, scores.dtype)
    lengths = query_seq_lengths, key_value_seq_lengths
    visible = _visible(queries, keys, mask, is_causal, local_window_size, *lengths)
    weights = softmax(scores, -1, visible)
    if dropout_rate and not deterministic:
        rng = arguments.dropout_key(dropout_rate, dropout_rng)
        draws = (queries, keys) if broadcast_dropout else weights.shape
        kept = jax.random.bernoulli(rng, np.float32(1 - dropout_rate), draws)
        weights = weights * kept / ((1 - dropout_rate) or 1)
    output = jnp.einsum("bnts,bsnh->btnh", weights, v, precision=precision)
    output = output.reshape(jnp.shape(query)).astype(q.dtype)
    if not return_residual:
        return output
    residual = logsumexp(scores, -1, visible).swapaxes(1, 2)
    return output, residual.reshape(output.shape[:-1]).astype(q.dtype)


def _visible(
    queries: int,
    keys: int,
    mask: BoolArray | None,
    is_causal: bool,
    window: arguments.Window,
    query_lengths: IntArray | None,
    key_lengths: IntArray | None,
) -> Array:
    """True where query `t` sees key `s`."""
    t, s = jnp.indices((queries, keys))
    visible = jnp.asarray(True if mask is None else mask)
    if is_causal:
        visible &= s <= t
    if window is not None:
        left, right = arguments.window_sides(window)
        visible &= (t - s <= left) & (s - t <= right)
    if query_lengths is not None:
        visible &= t < jnp.asarray(query_lengths)[:, None, None, None]
    if key_lengths is not None:
        visible &= s < jnp.asarray(key_lengths)[:, None, None, None]
    return visible


@op(
    cases=[
        case(REALS("b m k 2*h")).at(k=2).bench(b=8, m=512, k=8, h=32),
        case(REALS("m k 2*h"), interleaved=True).at(k=2).bench("interleaved", m=4096, k=8, h=32),
        case(REALS("b m 1 2*h"), integers(-9, 9)("b m"), base=100.0),
        case(REALS("b m 2 2"), integers(0, 9)("")),
        case(REALS("0 n 2*h")),
    ]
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
    arguments.check_rotation(x.shape, positions, base)
    at = jnp.arange(x.shape[-3]) if positions is None else jnp.asarray(positions)
    exponents = jnp.arange(0, x.shape[-1], 2, dtype=accumulator(x.dtype)) / x.shape[-1]
    angle = at[..., None, None] * base**-exponents
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    y = jnp.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return y.reshape(x.shape).astype(x.dtype)
