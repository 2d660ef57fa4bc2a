"""The losses as a JAX user writes them, for benchmarks to race against."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import Axis
from refgrad.ops.arguments.loss import class_mask


def cross_entropy(probabilities: Array, targets: Array) -> Array:
    return -jnp.sum(targets * jnp.log(probabilities), -1)


def softmax_cross_entropy(
    logits: Array, labels: Array, axis: Any = -1, where: Array | None = None
) -> Array:
    where = class_mask(where, logits.ndim, axis)
    return -jnp.sum(labels * jax.nn.log_softmax(logits, axis, where), axis, where=where)


def integer_cross_entropy(
    logits: Array, labels: Array, axis: int = -1, where: Array | None = None
) -> Array:
    where = class_mask(where, logits.ndim, axis)
    own = jnp.take_along_axis(logits, jnp.expand_dims(labels, axis), axis).squeeze(axis)
    loss = jax.nn.logsumexp(logits, axis, where=where) - own
    return loss if where is None else jnp.where(where.any(axis), loss, 0)


def linear_cross_entropy(
    x: Array, w: Array, labels: Array, *, precision: lax.PrecisionLike = None
) -> Array:
    return integer_cross_entropy(jnp.matmul(x, w, precision=precision), labels)


def sigmoid_binary_cross_entropy(logits: Array, labels: Array) -> Array:
    return -labels * jax.nn.log_sigmoid(logits) - (1 - labels) * jax.nn.log_sigmoid(-logits)


def kl_divergence(
    log_predictions: Array, targets: Array, axis: Axis = -1, where: Array | None = None
) -> Array:
    log_targets = jnp.where(targets == 0, 0, jnp.log(targets))
    return jnp.sum(targets * (log_targets - log_predictions), axis, where=where)


def cosine_similarity(
    predictions: Array,
    targets: Array,
    *,
    epsilon: float = 0.0,
    axis: Axis = -1,
    where: Array | None = None,
) -> Array:
    def unit(x: Array) -> Array:
        return x / jnp.sqrt(jnp.sum(x * x, axis, keepdims=True, where=where).clip(epsilon))

    return jnp.sum(unit(predictions) * unit(targets), axis, where=where)


def ctc_loss(
    logits: Array,
    logit_paddings: Array,
    labels: Array,
    label_paddings: Array,
    *,
    blank_id: int = 0,
    log_epsilon: float = -1e5,
) -> Array:
    log_p = jax.nn.log_softmax(logits)
    emitted = jnp.einsum("btk,bnk->tbn", log_p, jax.nn.one_hot(labels, log_p.shape[-1]))
    repeats = labels == jnp.roll(labels, 1, 1)

    def previous(on_label: Array) -> Array:
        return jnp.pad(on_label, ((0, 0), (1, 0)), constant_values=2 * log_epsilon)

    def step(state: tuple[Array, Array], frame: tuple[Array, ...]) -> tuple[Any, None]:
        (on_blank, on_label), (blank, label, skipped) = state, frame
        leap = previous(on_label)[:, :-1] + log_epsilon * repeats
        blank += jnp.logaddexp(on_blank, previous(on_label))
        label += jnp.logaddexp(on_label, jnp.logaddexp(on_blank[:, :-1], leap))
        return (jnp.where(skipped, on_blank, blank), jnp.where(skipped, on_label, label)), None

    on_label = jnp.full_like(emitted, log_epsilon, shape=labels.shape)
    frames = log_p[..., blank_id].T[..., None], emitted, logit_paddings.T[..., None]
    (on_blank, on_label), _ = lax.scan(
        step, (jnp.pad(on_label, ((0, 0), (1, 0))), on_label), frames
    )
    lengths = jnp.sum(label_paddings == 0, 1, keepdims=True)
    return -jnp.take_along_axis(jnp.logaddexp(on_blank, previous(on_label)), lengths, 1)[:, 0]
