"""Cross-entropy against integer labels.

The label's own weight is kept apart from its rivals', so that `1 - p` never has to be subtracted.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from refgrad.core import ArrayLike
from refgrad.ops.arguments.loss import class_mask, example_labels, floats
from refgrad.ops.formulas.exponentials import highest, masked, nonzero


class Contest(NamedTuple):
    """How each example's label stands against the other classes. The class axis has size 1."""

    peak: Array  # the largest logit
    rivals: Array  # the sum of exp(logit - peak) over the other classes
    total: Array  # the same over all classes


def wrapped(labels: Array, classes: int) -> Array:
    """The labels, with negative ones counted from the end."""
    return jnp.where(labels < 0, labels + classes, labels)


def column(labels: Array, shape: tuple[int, ...], axis: int) -> Array:
    """The labels of scores of this `shape`, with a class axis of size 1."""
    return jnp.expand_dims(wrapped(example_labels(labels, shape, axis), shape[axis]), axis)


def hits(labels: Array, shape: tuple[int, ...], axis: int) -> Array:
    """True at each example's label."""
    return lax.broadcasted_iota(jnp.int32, shape, axis % len(shape)) == labels


def picked(scores: Array, labels: Array, axis: int, fill: ArrayLike = jnp.nan) -> Array:
    """Each example's score at its label, or `fill` if the label is out of range."""
    valid = (labels >= 0) & (labels < scores.shape[axis])
    return jnp.where(valid, jnp.take_along_axis(scores, labels, axis, mode="clip"), fill)


def below(logits: Array, peak: Array) -> Array:
    """`logits - peak`, with `inf - inf = 0`."""
    return jnp.where(logits == jnp.inf, 0, logits - peak)


def rival_weights(logits: Array, excluded: Array, peak: Array) -> Array:
    return jnp.exp(jnp.where(excluded, -jnp.inf, below(logits, peak)))


def settled(own: Array, competing: Array, peak: Array, rivals: Array) -> tuple[Array, Contest]:
    """The loss of a label with logit `own`, which counts in the total only where `competing`."""
    margin = jnp.where(competing, below(own, peak), own - peak)
    lead = jnp.where(competing, margin, -jnp.inf)
    total = rivals + jnp.exp(lead)
    empty = total == 0
    loss = jnp.log1p(jnp.where(empty, 0, rivals + jnp.expm1(lead))) - margin
    return jnp.where(empty, 0, loss), Contest(peak, rivals, nonzero(total))


def label_cotangent(g: Array, logits: Array, own: Array, contest: Contest) -> Array:
    """`g * (softmax(logits) - own)`, where the label's `p - 1` is minus its rivals' share."""
    weights = rival_weights(logits, own, contest.peak)
    return jnp.where(own, -contest.rivals, weights) * (g / contest.total)


def forward(
    logits: Array, labels: Array, axis: int | tuple[int, ...], where: Array | None
) -> tuple[Array, Contest]:
    logits, labels, axis, where = _one_class_axis(floats(logits), labels, axis, where)
    competing = picked(masked(jnp.ones_like(logits, bool), where, False), labels, axis, False)
    allowed = masked(logits, where)
    largest = highest(allowed, axis)
    weights = rival_weights(allowed, hits(labels, logits.shape, axis), largest)
    rivals = jnp.sum(weights, axis, keepdims=True)
    loss, contest = settled(picked(logits, labels, axis), competing, largest, rivals)
    return loss.squeeze(axis), contest


def backward(
    g: Array,
    logits: Array,
    labels: Array,
    axis: int | tuple[int, ...],
    where: Array | None,
    contest: Contest,
) -> Array:
    flat, labels, along, where = _one_class_axis(logits, labels, axis, where)
    own = hits(labels, flat.shape, along)
    cotangent = label_cotangent(jnp.expand_dims(g, along), masked(flat, where), own, contest)
    if not isinstance(axis, tuple):
        return cotangent
    unflattened = cotangent.reshape(g.shape + tuple(logits.shape[i] for i in axis))
    return jnp.moveaxis(unflattened, range(-len(axis), 0), axis)


def _one_class_axis(
    logits: Array, labels: Array, axis: int | tuple[int, ...], where: Array | None
) -> tuple[Array, Array, int, Array | None]:
    """The arguments, with several class axes flattened into a last one, and labels as a column."""
    where = class_mask(where, logits.ndim, axis)
    if isinstance(axis, tuple):
        axes, shape = normalize_axis_tuple(axis, logits.ndim), logits.shape

        def flattened(x: Array) -> Array:
            x = jnp.moveaxis(jnp.broadcast_to(x, shape), axes, range(-len(axes), 0))
            return lax.collapse(x, x.ndim - len(axes))

        logits, where = flattened(logits), None if where is None else flattened(where)
    along = normalize_axis_index(-1 if isinstance(axis, tuple) else axis, logits.ndim)
    return logits, column(labels, logits.shape, along), along, where
