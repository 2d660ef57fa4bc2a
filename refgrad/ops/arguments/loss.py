"""Checks of the losses' arguments: scores, labels and masks."""

from numbers import Integral

import jax.numpy as jnp
from jax import lax
from numpy.lib.array_utils import normalize_axis_tuple

from refgrad.core import Array, ArrayLike, Axis, BoolArray, IntArray, inexact
from refgrad.ops.arguments.ordered import real_only


def floats(x: ArrayLike) -> Array:
    return inexact(real_only(x))


def int32_labels(labels: IntArray, classes: int) -> Array:
    """In int32, where adding `classes` cannot wrap. A label out of range stays out of range."""
    labels = jnp.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    if classes == 0:
        raise ValueError("there must be at least one class")
    given = jnp.iinfo(labels.dtype)
    if given.max > jnp.iinfo(jnp.int32).max:
        labels = jnp.clip(labels, max(given.min, -classes - 1), classes)
    return labels.astype(jnp.int32)


def example_labels(labels: IntArray, scores: tuple[int, ...], axis: int) -> Array:
    """A label for each example of scores of this shape, which have their classes along `axis`."""
    if jnp.ndim(labels) != len(scores) - 1:
        raise ValueError(
            f"labels of shape {jnp.shape(labels)} must have one axis fewer than scores of "
            f"shape {scores}"
        )
    return int32_labels(labels, scores[axis])


def class_mask(where: BoolArray | None, ndim: int, axis: Axis) -> Array | None:
    """`where`, with class axes of size 1 added if it masks whole examples."""
    if where is None:
        return None
    where = jnp.asarray(where, bool)
    return where if where.ndim == ndim or axis is None else jnp.expand_dims(where, axis)


def against(
    logits: Array, labels: ArrayLike, axis: Axis, where: BoolArray | None
) -> tuple[Array, Array | None]:
    """The logits, repeated for each example of the labels, and their mask."""
    shape = jnp.broadcast_shapes(logits.shape, jnp.shape(labels))
    if _differ_along(axis, logits.shape, shape):
        raise ValueError(
            f"labels of shape {jnp.shape(labels)} have classes along axis {axis} that logits of "
            f"shape {logits.shape} lack"
        )
    return jnp.broadcast_to(logits, shape), class_mask(where, len(shape), axis)


def check_linear(x: Array, w: Array, labels: IntArray) -> None:
    if w.ndim != 2 or x.shape != (*jnp.shape(labels), len(w)):
        raise ValueError(
            "x, w and labels must have the shapes [..., features], [features, classes] and "
            f"[...], not {x.shape}, {w.shape} and {jnp.shape(labels)}"
        )


def vectors(
    a: ArrayLike, b: ArrayLike, epsilon: ArrayLike, axis: Axis, where: BoolArray | None
) -> tuple[Array, Array, Array]:
    """`a`, `b` and `epsilon` in one dtype, and the first two in one rank."""
    dtype = jnp.result_type(inexact(a), b, epsilon)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"the vectors must be real, not {dtype}")
    mask = () if where is None else jnp.shape(where)
    shapes = [jnp.broadcast_shapes(jnp.shape(x), mask) for x in (a, b)]
    if _differ_along(axis, *shapes):
        raise ValueError(f"the shapes {shapes[0]} and {shapes[1]} differ along axis {axis}")
    a, b = (lax.broadcast_to_rank(jnp.asarray(x, dtype), max(map(len, shapes))) for x in (a, b))
    return a, b, jnp.asarray(epsilon, dtype)


def transcripts(
    logits: Array,
    logit_paddings: BoolArray,
    labels: IntArray,
    label_paddings: BoolArray,
    blank_id: int,
) -> Array:
    """The labels of `ctc_loss`."""
    frames, spelling = jnp.shape(logit_paddings), jnp.shape(labels)
    if logits.ndim != 3 or logits.shape[:2] != frames:
        raise ValueError(
            "logits and logit_paddings must have the shapes [batch, frames, classes] and "
            f"[batch, frames], not {logits.shape} and {frames}"
        )
    if spelling[:-1] != frames[:1] or spelling != jnp.shape(label_paddings):
        raise ValueError(
            f"labels and label_paddings must both have the shape [{frames[0]}, length], not "
            f"{spelling} and {jnp.shape(label_paddings)}"
        )
    if not isinstance(blank_id, Integral) or not 0 <= blank_id < logits.shape[2]:
        raise ValueError(f"blank_id {blank_id} is not one of the {logits.shape[2]} classes")
    return int32_labels(labels, logits.shape[2])


def _differ_along(axis: Axis, a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    rank = max(len(a), len(b))
    a, b = ((1,) * (rank - len(shape)) + shape for shape in (a, b))
    axes = range(rank) if axis is None else normalize_axis_tuple(axis, rank)
    return any(a[i] != b[i] for i in axes)
