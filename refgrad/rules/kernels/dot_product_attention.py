"""Attention, one tile of the score matrix at a time. `attention_tiles` names the axes.

The forward pass saves two numbers a row of scores, and the backward pass recomputes the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refgrad.core import DTypeLike, accumulator, widened
from refgrad.ops.arguments import attention as arguments
from refgrad.ops.formulas.exponentials import below
from refgrad.rules.kernels.attention_tiles import IN_CACHE, ON_ACCELERATOR, Tile, Tiling

QUERIES, KEYS, SCORES, ROWS = "btkgh", "bskh", "bkgts", "bkgt"
DOMINANT = 0.75  # a probability that at most one key of a row can have
STATIC = {"static": True}


class Attended(NamedTuple):
    output: Array
    peak: Array  # each row's largest score, or 0 if it has none
    total: Array  # each row's sum of exp(score - peak)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Attention:
    """The arguments of one call, checked, and with the heads split into groups."""

    query: Array
    key: Array
    value: Array
    bias: Array | None
    mask: Array | None
    scale: Array  # in the dtype that sums are taken in
    query_lengths: Array | None
    key_lengths: Array | None
    kept: Array | None  # the weights that dropout keeps
    gain: float = field(metadata=STATIC)  # what it multiplies them by
    reach: tuple[int, int] = field(metadata=STATIC)  # keys seen before and after a query
    precision: lax.PrecisionLike = field(metadata=STATIC)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(QUERIES + KEYS, self.query.shape + self.key.shape))

    @property
    def is_half(self) -> bool:
        return self.query.dtype != self.scale.dtype

    def zeros(self, axes: str) -> Array:
        return jnp.zeros_like(self.query, self.scale.dtype, [self.sizes[axis] for axis in axes])

    def on_platform(self, compute: Callable[..., Any], *more: Any) -> Any:
        """`compute(attention, tiling, *more)`. The CPU needs float16 widened."""

        def on_cpu(attention: Attention, *more: Any) -> Any:
            if attention.query.dtype == jnp.float16:
                attention = jax.tree.map(widened, attention)
            return compute(attention, IN_CACHE, *more)

        def elsewhere(attention: Attention, *more: Any) -> Any:
            return compute(attention, ON_ACCELERATOR, *more)

        return lax.platform_dependent(self, *more, cpu=on_cpu, default=elsewhere)

    def product(self, subscripts: str, a: Array, b: Array, *, wide: bool = False) -> Array:
        """An einsum of tiles, as a product of two stacks of matrices, a pair for each head.

        The factors are rounded to the query's dtype, unless `wide`.
        """
        dtype = self.scale.dtype if wide else self.query.dtype
        left, right, wanted = subscripts.replace("->", ",").split(",")
        summed = next(axis for axis in "tsh" if axis not in wanted)
        sizes = dict(zip(left + right, a.shape + b.shape))
        a, a_axes = _matrices(a.astype(dtype), left)
        b, b_axes = _matrices(b.astype(dtype), right)
        dimensions = ([1 + a_axes.index(summed)], [1 + b_axes.index(summed)]), ([0], [0])
        result = lax.dot_general(a, b, dimensions, self.precision, self.scale.dtype)
        axes = "bk" + (a_axes + b_axes).replace(summed, "").replace("t", "gt")
        return jnp.einsum(f"{axes}->{wanted}", result.reshape([sizes[axis] for axis in axes]))

    def scaled_product(self, subscripts: str, q: Array, b: Array) -> Array:
        """`scale * product`. Scaling `q` is less work, but a half type would round it again."""
        if self.is_half:
            return self.product(subscripts, q, b) * self.scale
        return self.product(subscripts, q * self.scale, b)

    def dropped(self, tile: Tile, x: Array) -> Array:
        """Dropout of `x`, which has an entry for each of the tile's scores."""
        if self.kept is None:
            return x
        return jnp.where(tile.cut(self.kept, SCORES), x * self.gain, 0)

    def scores(self, tile: Tile) -> Array:
        """The tile's scores, with -inf for those that are masked."""
        q, k = tile.cut(self.query, QUERIES), tile.cut(self.key, KEYS)
        scores = self.scaled_product("btkgh,bskh->bkgts", q, k)
        if self.bias is not None:
            scores += tile.cut(self.bias, SCORES).astype(scores.dtype)
        return jnp.where(self._visible(tile), scores, -jnp.inf)

    def weights(self, scores: Array, peak: Array) -> Array:
        """`exp(scores - peak)`. With a bias, which may be `+inf`, `inf - inf` counts as 0."""
        return jnp.exp(scores - peak if self.bias is None else below(scores, peak))

    def _visible(self, tile: Tile) -> Array:
        t, s = tile.positions("t")[:, None], tile.positions("s")
        before, after = self.reach
        visible = jnp.array(True) if self.mask is None else tile.cut(self.mask, SCORES)
        if before < self.sizes["t"]:
            visible &= s >= t - before
        if after < self.sizes["s"]:
            visible &= s <= t + after
        for positions, lengths in ((t, self.query_lengths), (s, self.key_lengths)):
            if lengths is not None:
                visible &= positions < tile.cut(lengths, SCORES)
        return visible


def forward(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    scale: Array | None,
    is_causal: bool,
    query_seq_lengths: Array | None,
    key_value_seq_lengths: Array | None,
    local_window_size: arguments.Window,
    implementation: str | None,
    return_residual: bool,
    dropout_rng: Array | None,
    dropout_rate: float,
    broadcast_dropout: bool,
    deterministic: bool,
    dtype: DTypeLike | None,
    precision: lax.PrecisionLike,
) -> tuple[Any, tuple[Attention, Attended]]:
    arguments.check_implementation(implementation)
    q, k, v = arguments.operands(query, key, value, dtype)
    (batch, queries, heads, features), (_, keys, key_heads, _) = q.shape, k.shape
    scores = (batch, heads, queries, keys)
    arguments.check_scoring(scores, scale, bias, mask)
    arguments.check_lengths(batch, query_seq_lengths, key_value_seq_lengths)
    rate = 0.0 if deterministic else dropout_rate
    kept = _kept(dropout_rng, rate, scores[2:] if broadcast_dropout else scores)
    attention = Attention(
        q.reshape(batch, queries, key_heads, heads // key_heads, features),
        k,
        v,
        _grouped(bias, key_heads),
        _grouped(mask, key_heads),
        jnp.asarray(max(features, 1) ** -0.5 if scale is None else scale, accumulator(q.dtype)),
        _per_sequence(query_seq_lengths),
        _per_sequence(key_value_seq_lengths),
        _grouped(kept, key_heads),
        gain=1 / (1 - rate) if rate < 1 else 0.0,
        reach=_reach(queries, keys, is_causal, local_window_size),
        precision=precision,
    )
    attended = attention.on_platform(_attend)
    output = attended.output.reshape(query.shape).astype(q.dtype)
    if not return_residual:
        return output, (attention, attended)
    residual = _logsumexp(attended).reshape(query.shape[:-1]).astype(q.dtype)
    return (output, residual), (attention, attended)


def backward(
    attention: Attention, attended: Attended, g: Array, g_logsumexp: Array | None
) -> list[Any]:
    """The cotangents of the scaled query, the key, the value and the bias, with grouped heads."""
    if g_logsumexp is not None:
        g_logsumexp = jnp.moveaxis(g_logsumexp.reshape(attention.query.shape[:-1]), 1, 3)
    return attention.on_platform(
        _pull_back, attended, g.reshape(attention.query.shape), g_logsumexp
    )


def _attend(attention: Attention, tiling: Tiling) -> Attended:
    def rows(tile: Tile) -> Attended:
        scores = attention.scores(tile)
        peak = lax.stop_gradient(scores).max(-1)
        peak = jnp.where(peak == -jnp.inf, 0, peak)
        weights = attention.weights(scores, peak[..., None])
        total = weights.sum(-1)
        v = tile.cut(attention.value, KEYS)
        mixed = attention.product("bkgts,bskh->bkgth", attention.dropped(tile, weights), v)
        return Attended(jnp.moveaxis(mixed / _nonzero(total)[..., None], 3, 1), peak, total)

    axes = (QUERIES, ROWS, ROWS)
    zeros = [attention.zeros(names) for names in axes]
    return Attended(*tiling.add_up(rows, zeros, axes, attention.sizes, attention.reach))


def _pull_back(
    attention: Attention, tiling: Tiling, attended: Attended, g: Array, g_logsumexp: Array | None
) -> list[Any]:
    product = attention.product

    def parts(tile: Tile) -> list[Array]:
        q, d_output, output = (tile.cut(x, QUERIES) for x in (attention.query, g, attended.output))
        k, v = tile.cut(attention.key, KEYS), tile.cut(attention.value, KEYS)
        peak, total = (tile.cut(x, ROWS)[..., None] for x in (attended.peak, attended.total))
        p = attention.weights(attention.scores(tile), peak) * (1 / _nonzero(total))
        dp = attention.dropped(tile, product("btkgh,bskh->bkgts", d_output, v))
        mean_dp = jnp.moveaxis(jnp.sum(d_output.astype(p.dtype) * output, -1), 1, 3)
        ds = _summing_to_zero(p * (dp - mean_dp[..., None]), p, total, attention.is_half)
        if attention.bias is not None:
            ds = jnp.where(peak == jnp.inf, 0, ds)  # no finite change moves such a row's weights
        if g_logsumexp is not None:
            ds += p * tile.cut(g_logsumexp, ROWS)[..., None]
        return [
            _mixed_keys(attention, tiling, ds, p, k),
            attention.scaled_product("btkgh,bkgts->bkhs", q, ds),
            product("btkgh,bkgts->bkhs", d_output, attention.dropped(tile, p)),
            ds,
        ]

    axes = (QUERIES, "bkhs", "bkhs", SCORES)
    zeros: list[Any] = [attention.zeros(names) for names in axes[:3]]
    zeros.append(
        None if attention.bias is None else jnp.zeros_like(attention.bias, attention.scale.dtype)
    )
    dq, dk, dv, d_bias = tiling.add_up(parts, zeros, axes, attention.sizes, attention.reach)
    return [dq, jnp.moveaxis(dk, 3, 1), jnp.moveaxis(dv, 3, 1), d_bias]


def _mixed_keys(attention: Attention, tiling: Tiling, ds: Array, p: Array, k: Array) -> Array:
    """`ds @ k`, in which an offset that a row's keys share cancels.

    Rounding `ds` to a half type changes the sum of each row, which lets the offset in. It is taken
    out again as that change times the row's mean key. The CPU need not round `ds` at all.
    """
    subscripts = "bkgts,bskh->btkgh"
    if tiling is IN_CACHE or not attention.is_half:
        return attention.product(subscripts, ds, k, wide=True)
    rounded = lax.optimization_barrier(ds.astype(k.dtype))  # XLA may skip a cast that is undone
    change = jnp.moveaxis(jnp.sum(rounded.astype(ds.dtype) - ds, -1, keepdims=True), 3, 1)
    mixed, mean = (attention.product(subscripts, weights, k) for weights in (rounded, p))
    return mixed - change * mean


def _summing_to_zero(ds: Array, p: Array, total: Array, is_half: bool) -> Array:
    """The cotangent of the scores, mended by the fact that each of its rows sums to 0.

    A dominant score's own term cancels, so it is taken as minus the sum of its row's others. In a
    half type `mean_dp` comes from rounded weights, which leaves the other rows an error that is
    spread like `p`.
    """
    dominant = p > DOMINANT
    others = jnp.where(dominant | (p == 0), 0, ds)  # a masked score passes on no NaN
    excess = others.sum(-1, keepdims=True)
    if is_half:
        largest_p = 1 / _nonzero(total)
        others -= p * jnp.where(largest_p > DOMINANT, 0, excess)
    return jnp.where(dominant, -excess, others)


def _logsumexp(attended: Attended) -> Array:
    _, peak, total = attended
    return jnp.moveaxis(jnp.where(total == 0, -jnp.inf, peak + jnp.log(_nonzero(total))), 3, 1)


def _nonzero(total: Array) -> Array:
    """What a row's weights are divided by. Those of a fully masked row stay 0."""
    return jnp.where(total == 0, 1, total)


def _matrices(x: Array, axes: str) -> tuple[Array, str]:
    """A matrix for each key head, and its two axes. The queries of a group share the axis `t`.

    The barrier keeps XLA from choosing layouts that transpose every tile.
    """
    order = "".join(axis for axis in "bkgtsh" if axis in axes)
    x = lax.collapse(lax.collapse(jnp.einsum(f"{axes}->{order}", x), 2, -1), 0, 2)
    return lax.optimization_barrier(x), order[-2:]


def _grouped(x: Array | None, key_heads: int) -> Array | None:
    """An array that broadcasts to `[B, N, T, S]`, with the axes `SCORES`."""
    if x is None:
        return None
    x = jnp.array(x, copy=False, ndmin=4)
    heads = (1, 1) if x.shape[1] == 1 else (key_heads, x.shape[1] // key_heads)
    return x.reshape(len(x), *heads, *x.shape[2:])


def _per_sequence(lengths: Array | None) -> Array | None:
    return None if lengths is None else jnp.asarray(lengths)[:, None, None, None, None]


def _kept(rng: Array | None, rate: float, shape: tuple[int, ...]) -> Array | None:
    if not rate:
        return None
    return jax.random.bernoulli(arguments.dropout_key(rate, rng), np.float32(1 - rate), shape)


def _reach(queries: int, keys: int, is_causal: bool, window: arguments.Window) -> tuple[int, int]:
    before, after = (queries, keys) if window is None else arguments.window_sides(window)
    return before, min(after, 0) if is_causal else after
