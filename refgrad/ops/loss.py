"""Losses. None averages over the batch: each gives one loss an example."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_tuple

from refgrad.core import (
    MASK,
    NONZERO,
    POSITIVE,
    REALS,
    TIES,
    Array,
    ArrayLike,
    Axis,
    BoolArray,
    Case,
    Domain,
    IntArray,
    between,
    case,
    integers,
    op,
    values,
    widened,
)
from refgrad.ops.arguments import loss as arguments
from refgrad.ops.arguments.loss import floats
from refgrad.ops.formulas.alignments import log_likelihood
from refgrad.ops.formulas.exponentials import log_softmax, masked
from refgrad.ops.twins import loss as twins

UNIT = between(0.05, 0.95)
NONE = Domain("none", lambda rng, shape: np.zeros(shape, bool))
TAIL = Domain(  # pads the end of each row, by up to `most`
    "tail",
    lambda rng, s, most: np.arange(s[1])[::-1] < rng.integers(0, most + 1, (s[0], 1)),
    ("n",),
)
CONFIDENT = values([[12.0, 0.0, 1.0], [0.0, 9.0, -1.0]])


@op(
    [
        case(UNIT("m n"), UNIT("m n")).bench(m=4096, n=1024),
        case(UNIT("b m n"), UNIT("n")),
        case(UNIT("n"), UNIT("n n")),
        case(UNIT("0 n"), UNIT("0 n")),
        case(UNIT("m 1"), TIES("m 1")),
    ],
    twin=twins.cross_entropy,
)
def cross_entropy(probabilities: ArrayLike, targets: ArrayLike) -> Array:
    """`-sum(targets * log(probabilities))` over the last axis.

    An entry whose target and probability are both 0 is masked: it adds 0 and gets gradient 0.
    """
    probabilities, targets = floats(probabilities), jnp.asarray(targets)
    ignored = (probabilities == 0) & (targets == 0)
    return -jnp.sum(targets * jnp.log(jnp.where(ignored, 1, probabilities)), -1)


@op(
    [
        case(REALS("m n"), integers(0, "n")("m")).bench(m=4096, n=1024),
        case(REALS("b n n"), integers("-n", "n")("b n")),
        case(REALS("n"), integers(0, "n")("")),
        case(REALS("m 1"), integers(0, 1)("m")),
        case(REALS("0 n"), integers(0, "n")("0")),
    ],
    widen=False,
)
def nll_loss(log_probabilities: ArrayLike, labels: IntArray) -> Array:
    """Minus the entry of `log_probabilities` at each label, along the last axis.

    A negative label counts from the end. One out of range gives a loss of NaN and gradient 0.
    """
    scores = floats(log_probabilities)
    return -_at_labels(scores, arguments.example_labels(labels, scores.shape, -1))


@op(
    [
        case(REALS("m n"), UNIT("m n")).bench(m=4096, n=1024),
        case(REALS("n n"), REALS("n n"), axis=0),
        case(REALS("b m n"), UNIT("m 1"), axis=(0, 2)),
        case(REALS("m n"), UNIT("m n"), where=MASK("m n")),
        case(REALS("m n"), UNIT("n"), axis=None),
        case(REALS("n"), UNIT("m n")),
        case(REALS("0 n"), UNIT("0 n")),
        case(CONFIDENT, values([[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]])),
    ],
    twin=twins.softmax_cross_entropy,
)
def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: Axis = -1, where: BoolArray | None = None
) -> Array:
    """`-sum(labels * log_softmax(logits))` over `axis`. The labels need not sum to 1.

    An entry is masked if `where` is false there, or if its logit is `-inf` and its label 0. It
    adds 0 and gets gradient 0. A `where` without the class axis masks whole examples. A label
    on a logit of `-inf` costs `inf`; logits that are all `-inf` get gradient 0.
    """
    logits, where = arguments.against(floats(logits), labels, axis, where)
    logits = masked(logits, where)
    empty = jnp.all(logits == -jnp.inf, axis, keepdims=True)
    log_p = jnp.where(empty, -jnp.inf, jax.nn.log_softmax(jnp.where(empty, 0, logits), axis))
    return -jnp.sum(_weighted(masked(jnp.asarray(labels), where, 0), log_p), axis)


@op(
    [
        case(REALS("m n"), integers(0, "n")("m")).bench("core", m=128, n=32768),
        case(REALS("b n n"), integers("-n", "n")("b n"), axis=1).bench(b=16, n=256),
        case(REALS("m b n"), integers(0, "m*n")("b"), axis=(2, 0)),
        case(REALS("m n"), integers(0, "n")("m"), where=MASK("m n")),
        case(REALS("m n"), integers(0, "n")("m"), where=MASK("m")),
        case(REALS("1"), integers(0, 1)("")),
        case(REALS("0 n"), integers(0, "n")("0")),
        case(CONFIDENT, values([0, 2])),
    ],
    twin=twins.integer_cross_entropy,
)
def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: IntArray,
    axis: int | tuple[int, ...] = -1,
    where: BoolArray | None = None,
) -> Array:
    """`logsumexp(logits)` over `axis`, less the logit at each label.

    Several class axes are flattened in the order given. A negative label counts from the end, and
    one out of range gives a loss of NaN. Logits that are `-inf`, or where `where` is false, are
    left out of the `logsumexp`; an example with none left has loss 0 and gradient 0. A `where`
    without the class axis masks whole examples. Logits of `inf` share all the probability.
    """
    logits = floats(logits)
    axes = normalize_axis_tuple(axis, logits.ndim)

    def classes_last(x: Array) -> Array:
        return lax.collapse(jnp.moveaxis(x, axes, range(-len(axes), 0)), x.ndim - len(axes))

    allowed = classes_last(masked(logits, arguments.class_mask(where, logits.ndim, axis)))
    own = _at_labels(classes_last(logits), arguments.example_labels(labels, allowed.shape, -1))
    empty = jnp.all(allowed == -jnp.inf, -1)
    return jnp.where(empty, 0, jax.nn.logsumexp(jnp.where(empty[..., None], 0, allowed), -1) - own)


@op(
    [
        case(REALS("m k"), REALS("k n"), integers(0, "n")("m")).bench(
            "core", m=512, k=128, n=32768
        ),
        case(REALS("b m k"), REALS("k 2*n+1"), integers("-n", "2*n+1")("b m")),
        case(REALS("k"), REALS("k 1"), integers(0, 1)("")),
        case(REALS("n n"), REALS("n n"), integers(0, "n")("n"), precision="highest"),
        case(REALS("0 k"), REALS("k n"), integers(0, "n")("0")),
        case(values([[1.0, 0.0], [0.0, 1.0]]), CONFIDENT, values([0, 2])),
    ],
    twin=twins.linear_cross_entropy,
)
def linear_cross_entropy(
    x: ArrayLike, w: ArrayLike, labels: IntArray, *, precision: lax.PrecisionLike = None
) -> Array:
    """`softmax_cross_entropy_with_integer_labels(x @ w, labels)`, without ever holding `x @ w`.

    `x` is `[..., features]`, `w` is `[features, classes]` and `labels` is `[...]`. Both passes
    work through the classes a chunk at a time, and the backward pass computes the logits again.
    """
    x, w = floats(x), floats(w)
    arguments.check_linear(x, w, labels)
    return softmax_cross_entropy_with_integer_labels(jnp.matmul(x, w, precision=precision), labels)


@op(
    [
        case(REALS("m n"), UNIT("m n")).bench(m=4096, n=1024),
        case(REALS("b 1 n"), UNIT("m 1")),
        case(REALS("m n"), MASK("m n")),
        case(REALS(""), integers(0, 2)("0 n")),
        case(values([-12.0, 0.0, 12.0]), values([0.0, 0.25, 1.0])),
    ],
    twin=twins.sigmoid_binary_cross_entropy,
    promote=False,
)
def sigmoid_binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """`-labels * log(sigmoid(logits)) - (1 - labels) * log(sigmoid(-logits))`, elementwise.

    The result has the dtype of `logits`. An infinite logit that its label agrees with costs 0.
    """
    logits = floats(logits)
    labels = jnp.astype(labels, logits.dtype)
    log_p, log_not_p = jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)
    return -_weighted(labels, log_p) - _weighted(1 - labels, log_not_p)


@op(
    [
        case(REALS("m n"), REALS("m n")).bench(m=4096, n=1024),
        case(REALS("m n")),
        case(REALS(""), REALS("")),
        case(REALS("0 n"), REALS("0 n")),
    ]
)
def squared_error(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """`(predictions - targets)**2`, elementwise. The shapes must be equal; no targets means 0."""
    if targets is not None and jnp.shape(predictions) != jnp.shape(targets):
        raise ValueError(f"the shapes {jnp.shape(predictions)} and {jnp.shape(targets)} differ")
    return _errors(predictions, targets) ** 2


@op(
    [
        case(REALS("m n"), REALS("m n"), delta=POSITIVE("n")),
        case(REALS("m n"), REALS("m n")).bench(m=4096, n=1024),
        case(REALS("b 1 n"), REALS("m 1"), delta=0.5),
        case(REALS("0 n")),
        case(TIES("m n")),
    ]
)
def huber_loss(
    predictions: ArrayLike, targets: ArrayLike | None = None, *, delta: ArrayLike = 1.0
) -> Array:
    """`e**2 / 2` for an error `e` within `delta`, and `delta * (|e| - delta / 2)` beyond."""
    error = _errors(predictions, targets)
    size = jnp.abs(error)
    return jnp.where(size > delta, delta * (size - delta / 2), error * error / 2)


@op(
    [
        case(REALS("m n"), UNIT("m n")).bench(m=4096, n=1024),
        case(REALS("n n"), UNIT("n"), axis=0),
        case(REALS("m 1"), UNIT("b m n"), axis=(0, -1)),
        case(REALS("m n"), UNIT("m n"), axis=None, where=MASK("n")),
        case(REALS("0 n"), UNIT("0 n")),
    ],
    twin=twins.kl_divergence,
)
def kl_divergence(
    log_predictions: ArrayLike, targets: ArrayLike, axis: Axis = -1, where: BoolArray | None = None
) -> Array:
    """`sum(targets * (log(targets) - log_predictions))` over `axis`.

    An entry is masked if `where` is false there or its target is 0. It adds 0 and gets gradient 0,
    although the one-sided slope by a target of 0 is `-inf`.
    """
    targets = masked(floats(targets), where, 0)
    ignored = targets == 0
    log_targets = jnp.log(jnp.where(ignored, 1, targets))
    return jnp.sum(targets * (log_targets - jnp.where(ignored, 0, floats(log_predictions))), axis)


@op(
    [
        case(NONZERO("m n+1"), NONZERO("m n+1")).bench(m=4096, n=1023),
        case(NONZERO("m 1 n+1"), NONZERO("k n+1")),
        case(NONZERO("n+1 n+1"), NONZERO("n+1 n+1"), axis=0),
        case(NONZERO("b m n+1"), NONZERO("b m n+1"), axis=(0, 2)),
        case(NONZERO("m n"), NONZERO("m n"), epsilon=POSITIVE(""), where=MASK("m n")),
        case(NONZERO("n+1"), NONZERO("n+1"), epsilon=between(200, 400)(""), axis=None),
        case(NONZERO("0 n"), NONZERO("0 n")),
    ],
    twin=twins.cosine_similarity,
    promote=False,  # a small epsilon would round to 0 in float16
)
def cosine_similarity(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    epsilon: ArrayLike = 0.0,
    axis: Axis = -1,
    where: BoolArray | None = None,
) -> Array:
    """The cosine of the angle between vectors along `axis`, at any scale.

    Each squared length counts as at least `epsilon`. Entries where `where` is false count as 0.
    With a length of 0, the cosine and its gradient are 0.
    """
    a, b, epsilon = arguments.vectors(predictions, targets, epsilon, axis, where)

    def unit(x: Array) -> Array:
        x = masked(x, where, 0)
        square = jnp.maximum(jnp.sum(x * x, axis, keepdims=True), epsilon)
        return x / jnp.sqrt(jnp.where(square == 0, jnp.inf, square))

    return jnp.sum(unit(a) * unit(b), axis)


def _ctc(frames: str, padding: Domain, labels: Domain, length: str, **options: float) -> Case:
    logits, label_padding = REALS(f"b {frames} k+1"), NONE if padding is NONE else TAIL
    paddings = padding(f"b {frames}"), label_padding(f"b {length}")
    return case(logits, paddings[0], labels(f"b {length}"), paddings[1], **options)


@op(
    [
        _ctc("3*n", TAIL, integers(1, "k+1"), "n"),
        _ctc("8*n", NONE, integers(1, "k+1"), "n").at(n=2).bench("core", b=32, n=32, k=127),
        _ctc("2*n", NONE, integers(0, 1), "n", blank_id=1),
        _ctc("n", MASK, integers(1, "k+1"), "n", log_epsilon=-40.0),
        _ctc("n", NONE, integers(1, 2), "0"),
    ],
    twin=twins.ctc_loss,
)
def ctc_loss(
    logits: ArrayLike,
    logit_paddings: BoolArray,
    labels: IntArray,
    label_paddings: BoolArray,
    *,
    blank_id: int = 0,
    log_epsilon: float = -1e5,
) -> Array:
    """Connectionist temporal classification: minus the log-probability of all alignments.

    `logits` is `[batch, frames, classes]` and `labels` is `[batch, length]`. A padding is nonzero
    where its frame or label is to be skipped; padded labels must come last. A padded frame gets
    gradient 0. `log_epsilon` stands for the logarithm of 0, so labels that cannot fit their frames
    cost about `-log_epsilon`. If logits of `-inf` rule out every path, the loss is `inf` and the
    gradient 0. The loss of half-precision logits is float32.
    """
    logits = widened(floats(logits))
    labels = arguments.transcripts(logits, logit_paddings, labels, label_paddings, blank_id)
    skipped, padded = jnp.asarray(logit_paddings) != 0, jnp.asarray(label_paddings) != 0
    log_p = log_softmax(jnp.where(skipped[..., None], 0, logits))

    def of_example(log_p: Array, skipped: Array, labels: Array, padded: Array) -> Array:
        return -log_likelihood(log_p, skipped, labels, padded, blank_id, log_epsilon)

    return jax.vmap(of_example)(log_p, skipped, labels, padded)


def _errors(predictions: ArrayLike, targets: ArrayLike | None) -> Array:
    return floats(predictions) if targets is None else floats(predictions) - targets


def _at_labels(scores: Array, labels: Array) -> Array:
    """Along the last axis, and NaN for a label out of range."""
    return jnp.take_along_axis(scores, labels[..., None], -1, mode="fill")[..., 0]


def _weighted(weights: Array, log_p: Array) -> Array:
    """`weights * log_p`, with `0 * -inf = 0`."""
    return weights * jnp.where((weights == 0) & (log_p == -jnp.inf), 0, log_p)
