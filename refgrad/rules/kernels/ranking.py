"""The positions that `sort` and `top_k` choose along the last axis.

On the CPU, XLA compares floats one pair at a time. Both are quicker on integers that have the
floats' order: it sorts plain integers by radix, and reduces short rows with vector instructions.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from refgrad.core import FLOATS, Array

RADIX_LENGTH = 1024  # XLA sorts shorter rows by comparison
LONGEST_PACKED = 2**24  # a position must leave room in its word for a digit of the key
MOST_ROUNDS = 1024  # beyond this, XLA's heap is quicker than a tournament
STRIP = 32  # XLA fuses a reduction with its input up to this length


def ascending(x: Array) -> Array:
    """`jnp.argsort(x)`."""

    def plain(x: Array) -> Array:
        # Built from `x`, the positions vary as it does under `shard_map`.
        positions = jnp.zeros_like(x, jnp.int32) + jnp.arange(x.shape[-1], dtype=jnp.int32)
        return lax.sort_key_val(x, positions)[1]

    x = lax.stop_gradient(x)
    if x.dtype.name not in FLOATS or x.size == 0 or x.shape[-1] > LONGEST_PACKED:
        return plain(x)
    return lax.platform_dependent(x, cpu=packed_argsort, default=plain)


def largest(x: Array, k: int) -> Array:
    """`lax.top_k(x, k)[1]`."""

    def plain(x: Array) -> Array:
        return lax.top_k(x, k)[1]

    x = lax.stop_gradient(x)
    if x.dtype.name not in FLOATS or x.size == 0 or not 0 < k <= MOST_ROUNDS:
        return plain(x)
    return lax.platform_dependent(x, cpu=functools.partial(tournament, k=k), default=plain)


def packed_argsort(x: Array) -> Array:
    """Sorts words that hold a digit of the key above a position, lowest digit first.

    Short rows are sorted several at a time, with the row's number above the key.
    """
    length, count = x.shape[-1], math.prod(x.shape[:-1])
    joined = min(count, math.ceil(RADIX_LENGTH / length))
    # As in `jnp.sort`, the zeros are equal, and so are the NaNs, which come last.
    canonical = jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x))
    keys = jnp.pad(_keys(canonical).reshape(count, length), ((0, -count % joined), (0, 0)))
    keys = keys.reshape(-1, joined * length)

    positions = lax.broadcasted_iota(keys.dtype, keys.shape, 1)
    rows = positions // length
    key_bits, position_bits = 8 * x.itemsize, (joined * length - 1).bit_length()
    digit_bits = 8 * keys.itemsize - position_bits
    order = None
    for shift in range(0, key_bits + (joined - 1).bit_length(), digit_bits):
        digit = _shifted(keys, -shift) | _shifted(rows, key_bits - shift)
        digit = digit if order is None else picked(digit, order)
        moves = lax.sort(digit << position_bits | positions) & (2**position_bits - 1)
        order = moves if order is None else picked(order, moves)
    return (order - rows * length).astype(jnp.int32).reshape(-1, length)[:count].reshape(x.shape)


def tournament(x: Array, k: int) -> Array:
    """Keeps the best key left in each block of a row. A round reopens only the winner's block.

    Within a round the rows lie along the last axis, so that each has a vector lane to itself.
    """
    length = x.shape[-1]
    rows, strips = x.reshape(-1, length), max(math.isqrt(length) // STRIP, 1)
    size = min(length, strips * STRIP)
    bests = _maxima(_maxima(rows, STRIP, _keys), strips, jnp.asarray).T
    blocks, offsets = (jnp.arange(n, dtype=jnp.int32)[:, None] for n in (len(bests), size))
    as_columns = lax.GatherDimensionNumbers((0,), (), (1,), (0,), (0,))

    def play(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], Array]:
        bests, last_key, last_winner = state
        key = bests.max(0)
        block = jnp.where(bests == key, blocks, length).min(0)
        start = jnp.minimum(block * size, length - size)
        entries = lax.gather(rows, start[:, None], as_columns, (1, size), mode="promise_in_bounds")
        keys, positions = jnp.maximum(_keys(entries), 1), start + offsets
        taken_up_to = jnp.where(key == last_key, last_winner, -1)
        winner = jnp.where((keys == key) & (positions > taken_up_to), positions, length).min(0)
        behind = (keys < key) | (keys == key) & (positions > winner)
        runner_up = jnp.where(behind & (positions >= block * size), keys, 0).max(0)
        return (jnp.where(blocks == block, runner_up, bests), key, winner), winner

    # Keys start at 1, so that 0 can mark a block that is used up.
    nothing = jnp.zeros_like(bests[0])
    state: tuple[Array, ...] = (jnp.maximum(bests, 1), nothing, nothing.astype(jnp.int32))
    return lax.scan(play, state, length=k)[1].T.reshape(*x.shape[:-1], k)


def picked(x: Array, positions: Array) -> Array:
    """The entries of each row of `x` at positions that are known to be in range."""
    return jnp.take_along_axis(x, positions, -1, "promise_in_bounds", wrap_negative_indices=False)


def _maxima(rows: Array, size: int, key: Callable[[Array], Array]) -> Array:
    """The largest key in each stretch of this size. The last stretch may be shorter."""
    whole, rest = divmod(rows.shape[1], size)
    maxima = key(rows[:, : whole * size].reshape(len(rows), whole, size)).max(-1)
    return jnp.hstack([maxima, key(rows[:, -rest:]).max(-1, keepdims=True)]) if rest else maxima


def _keys(x: Array) -> Array:
    """Unsigned words in the total order of the floats `x`, from -NaN to NaN."""
    bits = 8 * x.itemsize
    signed = lax.bitcast_convert_type(x, f"int{bits}")
    flipped = signed ^ (signed >> (bits - 1) | jnp.iinfo(signed.dtype).min)
    return lax.bitcast_convert_type(flipped, f"uint{bits}").astype(f"uint{max(bits, 32)}")


def _shifted(words: Array, left: int) -> Array:
    return words << left if left >= 0 else words >> -left
