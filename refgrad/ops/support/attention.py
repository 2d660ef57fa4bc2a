"""Attention, one tile of the score matrix at a time. The tiles' module names the axes."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import ArrayLike, accumulator, inexact, widened
from refgrad.ops.support.attention_tiles import IN_CACHE, ON_ACCELERATOR, Tile, Tiling

QUERIES, KEYS, SCORES, ROWS = "btkgh", "bskh", "bkgts", "bkgt"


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
    scale: Array
    query_lengths: Array | None
    key_lengths: Array | None
    reach: tuple[int, int] = field(metadata={"static": True})  # keys seen before and after a query

    @classmethod
    def of(
        cls,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        bias: ArrayLike | None,
        mask: ArrayLike | None,
        scale: ArrayLike | None,
        is_causal: bool,
        query_lengths: ArrayLike | None,
        key_lengths: ArrayLike | None,
        window: int | Sequence[int] | None,
    ) -> Attention:
        q, k, v = (jnp.array(inexact(x), copy=False, ndmin=4) for x in (query, key, value))
        _check_operands(q, k, v)
        (batch, queries, heads, features), (_, keys, key_heads, _) = q.shape, k.shape
        if mask is not None and jnp.result_type(mask) != jnp.bool_:
            raise ValueError(f"mask must be boolean, not {jnp.result_type(mask)}")
        if jnp.ndim(scale if scale is not None else 0):
            raise ValueError("scale must be a scalar")
        scores = (batch, heads, queries, keys)
        before, after = _reach(window, queries, keys)
        return cls(
            q.reshape(batch, queries, key_heads, heads // key_heads, features),
            k,
            v,
            _grouped("bias", bias, scores, key_heads),
            _grouped("mask", mask, scores, key_heads),
            jnp.asarray(max(features, 1) ** -0.5 if scale is None else scale, accumulator(q.dtype)),
            _lengths("query_seq_lengths", query_lengths, batch),
            _lengths("key_value_seq_lengths", key_lengths, batch),
            (before, min(after, 0) if is_causal else after),
        )

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(QUERIES + KEYS, self.query.shape + self.key.shape))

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

    def product(self, subscripts: str, a: Array, b: Array) -> Array:
        """An einsum of tiles, as a product of two stacks of matrices, a pair for each head."""
        left, right, wanted = subscripts.replace("->", ",").split(",")
        summed = next(axis for axis in "tsh" if axis not in wanted)
        sizes = dict(zip(left + right, a.shape + b.shape))
        a, a_axes = _matrices(a.astype(self.query.dtype), left)
        b, b_axes = _matrices(b.astype(self.query.dtype), right)
        dimensions = ([1 + a_axes.index(summed)], [1 + b_axes.index(summed)]), ([0], [0])
        result = lax.dot_general(a, b, dimensions, preferred_element_type=self.scale.dtype)
        axes = "bk" + (a_axes + b_axes).replace(summed, "").replace("t", "gt")
        return jnp.einsum(f"{axes}->{wanted}", result.reshape([sizes[axis] for axis in axes]))

    def scores(self, tile: Tile) -> Array:
        """The tile's scores, with -inf for those that are masked."""
        q, k = tile.cut(self.query, QUERIES), tile.cut(self.key, KEYS)
        scores = self.product("btkgh,bskh->bkgts", q * self.scale, k)
        if self.bias is not None:
            scores += tile.cut(self.bias, SCORES).astype(scores.dtype)
        return jnp.where(self._visible(tile), scores, -jnp.inf)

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


def attend(attention: Attention, tiling: Tiling) -> Attended:
    def rows(tile: Tile) -> Attended:
        scores = attention.scores(tile)
        peak = lax.stop_gradient(scores).max(-1)
        peak = jnp.where(peak == -jnp.inf, 0, peak)
        weights = jnp.exp(scores - peak[..., None])
        total = weights.sum(-1)
        mixed = attention.product("bkgts,bskh->bkgth", weights, tile.cut(attention.value, KEYS))
        return Attended(jnp.moveaxis(mixed / nonzero(total)[..., None], 3, 1), peak, total)

    axes = (QUERIES, ROWS, ROWS)
    zeros = [attention.zeros(names) for names in axes]
    return Attended(*tiling.add_up(rows, zeros, axes, attention.sizes, attention.reach))


def results(attended: Attended, query: ArrayLike, return_residual: bool) -> Any:
    """What the op returns, in the shape and dtype of the query."""
    like = inexact(query)
    output = attended.output.reshape(like.shape).astype(like.dtype)
    if not return_residual:
        return output
    _, peak, total = attended
    logsumexp = jnp.where(total == 0, -jnp.inf, peak + jnp.log(nonzero(total)))
    return output, jnp.moveaxis(logsumexp, 3, 1).reshape(like.shape[:-1]).astype(like.dtype)


def nonzero(total: Array) -> Array:
    """What a row's weights are divided by. Those of a fully masked row stay 0."""
    return jnp.where(total == 0, 1, total)


def check_implementation(implementation: str | None) -> None:
    if implementation not in (None, "xla"):
        raise ValueError(f"implementation must be None or 'xla', not {implementation!r}")


def _matrices(x: Array, axes: str) -> tuple[Array, str]:
    """A matrix for each key head, and its two axes. The queries of a group share the axis `t`.

    The barrier keeps XLA from choosing layouts that transpose every tile.
    """
    order = "".join(axis for axis in "bkgtsh" if axis in axes)
    x = lax.collapse(lax.collapse(jnp.einsum(f"{axes}->{order}", x), 2, -1), 0, 2)
    return lax.optimization_barrier(x), order[-2:]


def _check_operands(q: Array, k: Array, v: Array) -> None:
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        raise ValueError(
            "query must be [B, T, N, H], and key and value [B, S, K, H], "
            f"not {q.shape}, {k.shape} and {v.shape}"
        )
    if not k.shape[2] or q.shape[2] % k.shape[2]:
        raise ValueError(f"{q.shape[2]} query heads are no multiple of {k.shape[2]} key heads")
    if not q.dtype == k.dtype == v.dtype or jnp.iscomplexobj(q):
        raise ValueError(
            f"query, key and value must share a real dtype, not {q.dtype}, {k.dtype} and {v.dtype}"
        )


def _grouped(
    name: str, x: ArrayLike | None, scores: tuple[int, ...], key_heads: int
) -> Array | None:
    if x is None:
        return None
    x = jnp.array(x, copy=False, ndmin=4)
    if x.ndim != 4 or any(size not in (1, full) for size, full in zip(x.shape, scores)):
        raise ValueError(f"{name} {x.shape} does not broadcast to the scores {scores}")
    heads = (1, 1) if x.shape[1] == 1 else (key_heads, x.shape[1] // key_heads)
    return x.reshape(len(x), *heads, *x.shape[2:])


def _lengths(name: str, lengths: ArrayLike | None, batch: int) -> Array | None:
    if lengths is None:
        return None
    lengths = jnp.asarray(lengths)
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"{name} must be {batch} integers, not {lengths.dtype}{list(lengths.shape)}"
        )
    return lengths.reshape(batch, 1, 1, 1, 1)


def _reach(window: int | Sequence[int] | None, queries: int, keys: int) -> tuple[int, int]:
    if window is None:
        return queries, keys
    sides = window if isinstance(window, Sequence) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"local_window_size must be a number or (left, right), not {window}")
    return operator.index(sides[0]), operator.index(sides[1])
