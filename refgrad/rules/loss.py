"""Rules of the losses."""

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, Axis, Shaped, rule
from refgrad.ops import loss as ops
from refgrad.ops.formulas import sigmoids
from refgrad.ops.formulas.exponentials import masked, softmax
from refgrad.ops.support import alignments, vocabulary
from refgrad.ops.support import labels as labelled
from refgrad.ops.support.directions import Direction, cosine, directions
from refgrad.rules.kernels.ctc_loss import posteriors
from refgrad.rules.numerics.exponentials import balanced
from refgrad.rules.numerics.poles import over, times

Pair = tuple[Array, Array]


@rule(ops.cross_entropy)
def cross_entropy(g: Array, probabilities: Array, targets: Array) -> Pair:
    g, probabilities = -g[..., None], ops.unmasked(probabilities, targets)
    return over(g * targets, probabilities), times(g, jnp.log(probabilities))


@rule(ops.nll_loss)
def nll_loss(g: Array, log_probabilities: Shaped, labels: Array) -> Array:
    shape = log_probabilities.shape
    return jnp.where(labelled.hits(labelled.column(labels, shape, -1), shape, -1), -g[..., None], 0)


@rule(ops.softmax_cross_entropy)
def softmax_cross_entropy(
    g: Array, logits: Array, labels: Array, axis: Axis, where: Array | None
) -> Pair:
    logits, where = ops.against(logits, labels, axis, where)
    g, targets = _kept(g, axis), jnp.broadcast_to(masked(labels, where, 0), logits.shape)
    p = softmax(logits, axis, where)
    slope = balanced(p * jnp.sum(targets, axis, keepdims=True) - targets, p, axis)
    unmasked = jnp.sign(jnp.sum(p, axis, keepdims=True))
    return g * unmasked * slope, times(-g, ops.counted_log_softmax(logits, labels, axis, where))


def _integer_forward(
    logits: Array, labels: Array, axis: int | tuple[int, ...], where: Array | None
) -> tuple[Array, labelled.Contest]:
    return labelled.cross_entropy(*labelled.one_class_axis(logits, labels, axis, where))


@rule(ops.softmax_cross_entropy_with_integer_labels, forward=_integer_forward)
def softmax_cross_entropy_with_integer_labels(
    g: Array,
    logits: Array,
    labels: Array,
    axis: int | tuple[int, ...],
    where: Array | None,
    saved: labelled.Contest,
) -> Array:
    flat, labels, along, where = labelled.one_class_axis(logits, labels, axis, where)
    own = labelled.hits(labels, flat.shape, along)
    cotangent = _label_cotangent(jnp.expand_dims(g, along), masked(flat, where), own, saved)
    if not isinstance(axis, tuple):
        return cotangent
    unflattened = cotangent.reshape(g.shape + tuple(logits.shape[i] for i in axis))
    return jnp.moveaxis(unflattened, range(-len(axis), 0), axis)


def _linear_forward(
    x: Array, w: Array, labels: Array, precision: lax.PrecisionLike
) -> tuple[Array, labelled.Contest]:
    loss, contest = vocabulary.cross_entropy(vocabulary.Chunks(x, w, labels, precision))
    return loss.reshape(labels.shape), contest


@rule(ops.linear_cross_entropy, forward=_linear_forward)
def linear_cross_entropy(
    g: Array,
    x: Array,
    w: Array,
    labels: Array,
    precision: lax.PrecisionLike,
    saved: labelled.Contest,
) -> Pair:
    """From the last chunk back, so that its overlap is overwritten with the real columns."""
    chunks = vocabulary.Chunks(x, w, labels, precision)

    def add_chunk(totals: Pair, offset: Array) -> tuple[Pair, None]:
        by_x, by_w = totals
        chunk = chunks.at(offset)
        own = labelled.hits(chunk.labels, chunk.logits.shape, 1)
        by_logits = _label_cotangent(g.reshape(-1, 1), chunk.logits, own, saved)
        by_logits = jnp.where(chunk.repeated, 0, by_logits)
        by_x += jnp.matmul(by_logits, chunk.w.T, precision=precision)
        by_chunk = jnp.matmul(chunks.x.T, by_logits, precision=precision)
        return (by_x, lax.dynamic_update_slice_in_dim(by_w, by_chunk, chunk.start, 1)), None

    zeros = jnp.zeros_like(chunks.x), jnp.zeros_like(w)
    (by_x, by_w), _ = lax.scan(add_chunk, zeros, chunks.offsets, reverse=True)
    return by_x.reshape(x.shape), by_w


@rule(ops.sigmoid_binary_cross_entropy)
def sigmoid_binary_cross_entropy(g: Array, logits: Array, labels: Array) -> Pair:
    """`sigmoid(logits) - labels`, measured from whichever of 0 and 1 the sigmoid is nearer."""
    labels = jnp.astype(labels, logits.dtype)
    e = sigmoids.decay(logits)
    doubt = jnp.where(logits > 0, 1 - labels, -labels)
    slope = doubt + jnp.where(logits > 0, -e, e) / (1 + e)
    return g * slope, times(-g, ops.finite_if_unweighted(logits, doubt))


@rule(ops.squared_error)
def squared_error(g: Array, predictions: Array, targets: Array | None) -> Pair:
    """Small operands are doubled first, in case their difference underflows."""
    factor = jnp.where(jnp.abs(predictions) < 1, 2, 1)
    error = ops.errors(predictions * factor, None if targets is None else targets * factor)
    by_error = g * error * (3 - factor)
    return by_error, -by_error


@rule(ops.huber_loss)
def huber_loss(
    g: Array, predictions: Array, targets: Array | None, delta: Array
) -> tuple[Array, Array, Array]:
    error = ops.errors(predictions, targets)
    beyond = jnp.abs(error) > delta
    by_error = g * jnp.where(beyond, delta * jnp.sign(error), error)
    return by_error, -by_error, times(g, jnp.where(beyond, jnp.abs(error) - delta, 0))


@rule(ops.kl_divergence)
def kl_divergence(
    g: Array, log_predictions: Array, targets: Array, axis: Axis, where: Array | None
) -> Pair:
    g, targets = _kept(g, axis), masked(targets, where, 0)
    slope = jnp.where(targets == 0, 0, ops.log_ratio(log_predictions, targets, where) + 1)
    return jnp.broadcast_to(-g * targets, slope.shape), times(g, slope)


@rule(ops.cosine_similarity)
def cosine_similarity(
    g: Array, predictions: Array, targets: Array, epsilon: Array, axis: Axis, where: Array | None
) -> tuple[Array, Array, Array]:
    """Each vector gets the part of the other's direction that is across it, over its length."""
    a, b = directions(predictions, targets, epsilon, axis, where)
    g, similarity = _kept(g, axis), cosine(a, b, axis)

    def by_vector(own: Direction, other: Direction) -> Array:
        along = jnp.where(own.floored, 0, similarity) * own.inverse
        across = other.scaled * other.inverse - own.scaled * along
        return masked(across * (g * own.inverse) * own.shrink, where, 0)

    floors = a.floored.astype(g.dtype) + b.floored
    by_epsilon = -g * similarity * floors / (2 * jnp.where(floors == 0, 1, epsilon))
    return by_vector(a, b), by_vector(b, a), by_epsilon


def _ctc_forward(
    logits: Array,
    logit_paddings: Array,
    labels: Array,
    label_paddings: Array,
    blank_id: int,
    log_epsilon: float,
) -> tuple[Array, tuple[alignments.Lattice, alignments.Paths]]:
    lattice = alignments.lattice_of(
        logits, logit_paddings, labels, label_paddings, blank_id, log_epsilon
    )
    loss, paths = alignments.loss_of(logits, lattice, log_epsilon)
    return loss, (lattice, paths)


@rule(ops.ctc_loss, forward=_ctc_forward)
def ctc_loss(
    g: Array, logits: Array, result: Array, saved: tuple[alignments.Lattice, alignments.Paths]
) -> Array:
    """Each frame's probabilities, less its posterior given the labels."""
    lattice, paths = saved
    p = softmax(logits)
    slope = balanced(p - posteriors(lattice, paths, logits.shape[-1]), p, -1)
    ignored = lattice.skipped.T | jnp.isinf(result)[:, None]
    return jnp.where(ignored[..., None], 0, g[:, None, None] * slope)


def _kept(g: Array, axis: Axis) -> Array:
    """`g`, shaped to broadcast along the axes that were summed."""
    return g if axis is None else jnp.expand_dims(g, axis)


def _label_cotangent(g: Array, logits: Array, own: Array, contest: labelled.Contest) -> Array:
    """`g * (softmax(logits) - own)`, where the label's `p - 1` is minus its rivals' share."""
    weights = labelled.rival_weights(logits, own, contest.peak)
    return jnp.where(own, -contest.rivals, weights) * (g / contest.total)
