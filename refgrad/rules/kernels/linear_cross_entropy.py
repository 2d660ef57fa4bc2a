"""Cross-entropy of the logits `x @ w`, a chunk of the classes at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from refgrad.ops.arguments.loss import check_linear, floats, int32_labels
from refgrad.ops.formulas.exponentials import highest
from refgrad.rules.kernels import integer_cross_entropy as labelled

CHUNK_LOGITS = 2**21  # how many logits are held at once
NARROWEST = 256  # a matmul with fewer columns runs well below peak


class Chunk(NamedTuple):
    start: Array
    w: Array
    logits: Array
    labels: Array  # counted from `start`
    repeated: Array  # the columns that the previous chunk holds too


class Chunks:
    """At least two chunks of one width. The last is moved back to fit, and may overlap.

    A chunk may be as wide as `x`, since it then takes no more memory than `x` does.
    """

    def __init__(self, x: Array, w: Array, labels: Array, precision: lax.PrecisionLike) -> None:
        self.w, self.classes, self.precision = w, w.shape[1], precision
        self.labels = labelled.wrapped(int32_labels(labels, self.classes), self.classes).reshape(
            -1, 1
        )
        self.x = x.reshape(len(self.labels), len(w))
        widest = max(NARROWEST, len(w), CHUNK_LOGITS // max(len(self.x), 1))
        self.width = -(-self.classes // max(2, -(-self.classes // widest)))
        self.offsets = jnp.arange(0, self.classes, self.width, dtype=jnp.int32)

    def at(self, offset: Array) -> Chunk:
        start = jnp.minimum(offset, self.classes - self.width)
        w = lax.dynamic_slice_in_dim(self.w, start, self.width, axis=1)
        logits = jnp.matmul(self.x, w, precision=self.precision)
        repeated = jnp.arange(self.width) < offset - start
        return Chunk(start, w, logits, self.labels - start, repeated)


def forward(
    x: Array, w: Array, labels: Array, precision: lax.PrecisionLike
) -> tuple[Array, labelled.Contest]:
    """A running peak and sum, as in an online softmax."""
    check_linear(x, w, labels)
    chunks = Chunks(floats(x), floats(w), labels, precision)

    def absorb(state: tuple[Array, ...], offset: Array) -> tuple[tuple[Array, ...], None]:
        own, previous, rivals = state
        _, _, logits, labels, repeated = chunks.at(offset)
        largest = jnp.maximum(previous, highest(logits, 1))
        excluded = labelled.hits(labels, logits.shape, 1) | repeated
        added = jnp.sum(labelled.rival_weights(logits, excluded, largest), 1, keepdims=True)
        own = labelled.picked(logits, labels, 1, fill=own)
        return (own, largest, rivals * jnp.exp(labelled.below(previous, largest)) + added), None

    zeros = jnp.zeros_like(chunks.x, shape=chunks.labels.shape)
    start: tuple[Array, ...] = (zeros + jnp.nan, zeros + jnp.finfo(zeros.dtype).min, zeros)
    (own, largest, rivals), _ = lax.scan(absorb, start, chunks.offsets)
    in_range = (chunks.labels >= 0) & (chunks.labels < chunks.classes)
    loss, contest = labelled.settled(own, in_range, largest, rivals)
    return loss.reshape(labels.shape), contest


def backward(
    g: Array,
    x: Array,
    w: Array,
    labels: Array,
    precision: lax.PrecisionLike,
    contest: labelled.Contest,
) -> tuple[Array, Array]:
    """From the last chunk back, so that its overlap is overwritten with the real columns."""
    chunks = Chunks(x, w, labels, precision)

    def add_chunk(totals: tuple[Array, Array], offset: Array) -> tuple[tuple[Array, Array], None]:
        by_x, by_w = totals
        chunk = chunks.at(offset)
        own = labelled.hits(chunk.labels, chunk.logits.shape, 1)
        by_logits = labelled.label_cotangent(g.reshape(-1, 1), chunk.logits, own, contest)
        by_logits = jnp.where(chunk.repeated, 0, by_logits)
        by_x += jnp.matmul(by_logits, chunk.w.T, precision=precision)
        by_chunk = jnp.matmul(chunks.x.T, by_logits, precision=precision)
        return (by_x, lax.dynamic_update_slice_in_dim(by_w, by_chunk, chunk.start, 1)), None

    zeros = jnp.zeros_like(chunks.x), jnp.zeros_like(w)
    (by_x, by_w), _ = lax.scan(add_chunk, zeros, chunks.offsets, reverse=True)
    return by_x.reshape(x.shape), by_w
