"""Rules of the losses."""

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, Axis, Shaped, rule
from refgrad.ops import loss as ops
from refgrad.ops.arguments.loss import against
from refgrad.ops.formulas import sigmoids
from refgrad.ops.formulas.exponentials import masked, softmax
from refgrad.rules.kernels import cosine_similarity as angles
from refgrad.rules.kernels import cross_entropy as soft_labels
from refgrad.rules.kernels import ctc_loss as alignments
from refgrad.rules.kernels import integer_cross_entropy as labelled
from refgrad.rules.kernels import linear_cross_entropy as chunked
from refgrad.rules.numerics.exponentials import balanced
from refgrad.rules.numerics.poles import over, times

Pair = tuple[Array, Array]


@rule(ops.cross_entropy)
def cross_entropy(g: Array, probabilities: Array, targets: Array) -> Pair:
    g = -g[..., None]
    probabilities = jnp.where((probabilities == 0) & (targets == 0), 1, probabilities)
    return over(g * targets, probabilities), times(g, jnp.log(probabilities))


@rule(ops.nll_loss)
def nll_loss(g: Array, log_probabilities: Shaped, labels: Array) -> Array:
    shape = log_probabilities.shape
    return jnp.where(labelled.hits(labelled.column(labels, shape, -1), shape, -1), -g[..., None], 0)


@rule(ops.softmax_cross_entropy, forward=soft_labels.softmax_forward)
def softmax_cross_entropy(
    g: Array, logits: Array, labels: Array, axis: Axis, where: Array | None
) -> Pair:
    logits, where = against(logits, labels, axis, where)
    g, targets = _kept(g, axis), jnp.broadcast_to(masked(labels, where, 0), logits.shape)
    p = softmax(logits, axis, where)
    slope = balanced(p * jnp.sum(targets, axis, keepdims=True) - targets, p, axis)
    unmasked = jnp.sign(jnp.sum(p, axis, keepdims=True))
    return g * unmasked * slope, times(
        -g, soft_labels.counted_log_softmax(logits, labels, axis, where)
    )


@rule(ops.softmax_cross_entropy_with_integer_labels, forward=labelled.forward)
def softmax_cross_entropy_with_integer_labels(
    g: Array,
    logits: Array,
    labels: Array,
    axis: int | tuple[int, ...],
    where: Array | None,
    saved: labelled.Contest,
) -> Array:
    return labelled.backward(g, logits, labels, axis, where, saved)


@rule(ops.linear_cross_entropy, forward=chunked.forward)
def linear_cross_entropy(
    g: Array,
    x: Array,
    w: Array,
    labels: Array,
    precision: lax.PrecisionLike,
    saved: labelled.Contest,
) -> Pair:
    return chunked.backward(g, x, w, labels, precision, saved)


@rule(ops.sigmoid_binary_cross_entropy, forward=soft_labels.sigmoid_forward)
def sigmoid_binary_cross_entropy(g: Array, logits: Array, labels: Array) -> Pair:
    """`sigmoid(logits) - labels`, measured from whichever of 0 and 1 the sigmoid is nearer."""
    e, doubt = sigmoids.decay(logits), soft_labels.doubt(logits, labels)
    slope = doubt + jnp.where(logits > 0, -e, e) / (1 + e)
    return g * slope, times(-g, soft_labels.finite_if_unweighted(logits, doubt))


@rule(ops.squared_error)
def squared_error(g: Array, predictions: Array, targets: Array | None) -> Pair:
    """Small operands are doubled first, in case their difference underflows."""
    factor = jnp.where(jnp.abs(predictions) < 1, 2, 1)
    error = _errors(predictions * factor, None if targets is None else targets * factor)
    by_error = g * error * (3 - factor)
    return by_error, -by_error


@rule(ops.huber_loss)
def huber_loss(
    g: Array, predictions: Array, targets: Array | None, delta: Array
) -> tuple[Array, Array, Array]:
    error = _errors(predictions, targets)
    beyond = jnp.abs(error) > delta
    by_error = g * jnp.where(beyond, delta * jnp.sign(error), error)
    return by_error, -by_error, times(g, jnp.where(beyond, jnp.abs(error) - delta, 0))


@rule(ops.kl_divergence)
def kl_divergence(
    g: Array, log_predictions: Array, targets: Array, axis: Axis, where: Array | None
) -> Pair:
    g, targets = _kept(g, axis), masked(targets, where, 0)
    ignored = targets == 0
    log_ratio = jnp.log(jnp.where(ignored, 1, targets)) - jnp.where(ignored, 0, log_predictions)
    slope = jnp.where(ignored, 0, log_ratio + 1)
    return jnp.broadcast_to(-g * targets, slope.shape), times(g, slope)


@rule(ops.cosine_similarity, forward=angles.forward)
def cosine_similarity(
    g: Array, predictions: Array, targets: Array, epsilon: Array, axis: Axis, where: Array | None
) -> tuple[Array, Array, Array]:
    """Each vector gets the part of the other's direction that is across it, over its length."""
    a, b = angles.directions(predictions, targets, epsilon, axis, where)
    g, similarity = _kept(g, axis), angles.cosine(a, b, axis)

    def by_vector(own: angles.Direction, other: angles.Direction) -> Array:
        along = jnp.where(own.floored, 0, similarity) * own.inverse
        across = other.scaled * other.inverse - own.scaled * along
        return masked(across * (g * own.inverse) * own.shrink, where, 0)

    floors = a.floored.astype(g.dtype) + b.floored
    by_epsilon = -g * similarity * floors / (2 * jnp.where(floors == 0, 1, epsilon))
    return by_vector(a, b), by_vector(b, a), by_epsilon


@rule(ops.ctc_loss, forward=alignments.forward)
def ctc_loss(
    g: Array, logits: Array, result: Array, saved: tuple[alignments.Lattice, alignments.Paths]
) -> Array:
    """Each frame's probabilities, less its posterior given the labels."""
    lattice, paths = saved
    p = softmax(logits)
    slope = balanced(p - alignments.posteriors(lattice, paths, logits.shape[-1]), p, -1)
    ignored = lattice.skipped.T | jnp.isinf(result)[:, None]
    return jnp.where(ignored[..., None], 0, g[:, None, None] * slope)


def _kept(g: Array, axis: Axis) -> Array:
    """`g`, shaped to broadcast along the axes that were summed."""
    return g if axis is None else jnp.expand_dims(g, axis)


def _errors(predictions: Array, targets: Array | None) -> Array:
    return predictions if targets is None else predictions - targets
