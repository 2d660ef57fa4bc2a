"""Cross-entropy of logits against labels that are weights: of a softmax, and of a sigmoid."""

import jax.numpy as jnp
from jax import Array

from refgrad.core import Axis
from refgrad.ops.arguments.loss import against, floats
from refgrad.ops.formulas import sigmoids
from refgrad.ops.formulas.exponentials import log_softmax, masked


def softmax_forward(
    logits: Array, labels: Array, axis: Axis, where: Array | None
) -> tuple[Array, None]:
    logits, where = against(floats(logits), labels, axis, where)
    log_p = counted_log_softmax(logits, labels, axis, where)
    return -jnp.sum(masked(labels, where, 0) * log_p, axis), None


def sigmoid_forward(logits: Array, labels: Array) -> tuple[Array, None]:
    logits = floats(logits)
    weight = doubt(logits, labels)
    return weight * finite_if_unweighted(logits, weight) + jnp.log1p(sigmoids.decay(logits)), None


def counted_log_softmax(logits: Array, labels: Array, axis: Axis, where: Array | None) -> Array:
    """The log-probabilities, with 0 at masked entries."""
    return masked(finite_if_unweighted(log_softmax(logits, axis, where), labels), where, 0)


def doubt(logits: Array, labels: Array) -> Array:
    """Whichever of 0 and 1 the sigmoid is nearer, less the label."""
    labels = jnp.astype(labels, logits.dtype)
    return jnp.where(logits > 0, 1 - labels, -labels)


def finite_if_unweighted(x: Array, weight: Array) -> Array:
    """`x`, with 0 for an infinity whose weight is 0."""
    return jnp.where(jnp.isinf(x) & (weight == 0), 0, x)
