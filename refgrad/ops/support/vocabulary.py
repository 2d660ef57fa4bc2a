"""The logits `x @ w`, a chunk of the vocabulary at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import IntArray
from refgrad.ops.formulas.exponentials import peak
from refgrad.ops.support import labels as labelled

CHUNK_LOGITS = 2**21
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

    def __init__(self, x: Array, w: Array, labels: IntArray, precision: lax.PrecisionLike) -> None:
        if w.ndim != 2 or x.shape != (*jnp.shape(labels), len(w)):
            raise ValueError(
                "x, w and labels must have the shapes [..., features], [features, classes] and "
                f"[...], not {x.shape}, {w.shape} and {jnp.shape(labels)}"
            )
        self.w, self.classes, self.precision = w, w.shape[1], precision
        self.labels = labelled.wrapped(labels, self.classes).reshape(-1, 1)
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


def cross_entropy(chunks: Chunks) -> tuple[Array, labelled.Contest]:
    """A running peak and sum, as in an online softmax."""

    def absorb(state: tuple[Array, ...], offset: Array) -> tuple[tuple[Array, ...], None]:
        own, previous, rivals = state
        _, _, logits, labels, repeated = chunks.at(offset)
        largest = jnp.maximum(previous, peak(logits, 1))
        excluded = labelled.hits(labels, logits.shape, 1) | repeated
        added = jnp.sum(labelled.rival_weights(logits, excluded, largest), 1, keepdims=True)
        own = labelled.picked(logits, labels, 1, fill=own)
        return (own, largest, rivals * jnp.exp(previous - largest) + added), None

    zeros = jnp.zeros_like(chunks.x, shape=chunks.labels.shape)
    start: tuple[Array, ...] = (zeros + jnp.nan, zeros + jnp.finfo(zeros.dtype).min, zeros)
    (own, largest, rivals), _ = lax.scan(absorb, start, chunks.offsets)
    in_range = (chunks.labels >= 0) & (chunks.labels < chunks.classes)
    return labelled.settled(own, in_range, largest, rivals)
