"""Cross-entropy against integer labels.

The label's own weight is kept apart from its rivals', so that `1 - p` never has to be subtracted.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from refgrad.core import ArrayLike, Axis, BoolArray, IntArray
from refgrad.ops.formulas.exponentials import masked, nonzero, peak


class Contest(NamedTuple):
    """How each example's label stands against the other classes. The class axis has size 1."""

    peak: Array  # the largest logit
    rivals: Array  # the sum of exp(logit - peak) over the other classes
    total: Array  # the same over all classes


def wrapped(labels: IntArray, classes: int) -> Array:
    """The labels as int32, with negative ones counted from the end."""
    labels = jnp.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    if classes == 0:
        raise ValueError("there must be at least one class")
    labels = labels.astype(jnp.int32)
    return jnp.where(labels < 0, labels + classes, labels)


def column(labels: IntArray, shape: tuple[int, ...], axis: int) -> Array:
    """The labels of scores of this `shape`, with a class axis of size 1."""
    if jnp.ndim(labels) != len(shape) - 1:
        raise ValueError(
            f"labels of shape {jnp.shape(labels)} must have one axis fewer than scores of "
            f"shape {shape}"
        )
    return jnp.expand_dims(wrapped(labels, shape[axis]), axis)


def class_mask(where: BoolArray | None, ndim: int, axis: Axis) -> Array | None:
    """`where`, with class axes of size 1 added if it masks whole examples."""
    if where is None:
        return None
    where = jnp.asarray(where, bool)
    return where if where.ndim == ndim or axis is None else jnp.expand_dims(where, axis)


def one_class_axis(
    logits: Array, labels: IntArray, axis: int | tuple[int, ...], where: BoolArray | None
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


def hits(labels: Array, shape: tuple[int, ...], axis: int) -> Array:
    """True at each example's label."""
    return lax.broadcasted_iota(jnp.int32, shape, axis % len(shape)) == labels


def picked(scores: Array, labels: Array, axis: int, fill: ArrayLike = jnp.nan) -> Array:
    """Each example's score at its label, or `fill` if the label is out of range."""
    valid = (labels >= 0) & (labels < scores.shape[axis])
    return jnp.where(valid, jnp.take_along_axis(scores, labels, axis, mode="clip"), fill)


def rival_weights(logits: Array, excluded: Array, peak: Array) -> Array:
    return jnp.exp(jnp.where(excluded, -jnp.inf, logits - peak))


def settled(own: Array, competing: Array, peak: Array, rivals: Array) -> tuple[Array, Contest]:
    """The loss of a label with logit `own`, which counts in the total only where `competing`."""
    lead = jnp.where(competing, own - peak, -jnp.inf)
    total = rivals + jnp.exp(lead)
    empty = total == 0
    loss = jnp.log1p(jnp.where(empty, 0, rivals + jnp.expm1(lead))) + (peak - own)
    return jnp.where(empty, 0, loss), Contest(peak, rivals, nonzero(total))


def cross_entropy(
    logits: Array, labels: Array, axis: int, where: Array | None
) -> tuple[Array, Contest]:
    competing = picked(masked(jnp.ones_like(logits, bool), where, False), labels, axis, False)
    allowed = masked(logits, where)
    largest = peak(allowed, axis)
    weights = rival_weights(allowed, hits(labels, logits.shape, axis), largest)
    rivals = jnp.sum(weights, axis, keepdims=True)
    loss, contest = settled(picked(logits, labels, axis), competing, largest, rivals)
    return loss.squeeze(axis), contest
