import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import refgrad
from refgrad.core.dtypes import is_inexact
from refgrad.core.partition import partition
from refgrad.rules import CATALOGUE

INF, NAN = np.inf, np.nan
LOSSES = [rule for rule in CATALOGUE.values() if rule.op.family == "loss"]
integer_loss = refgrad.softmax_cross_entropy_with_integer_labels


def loss_and_gradients(function, *args, g=None, **kwargs):
    """The gradients by every float array, under a cotangent that varies unless it is given."""
    floats, rebuild = partition((args, kwargs), is_inexact)

    def call(floats):
        args, kwargs = rebuild(floats)
        return function(*args, **kwargs)

    def run(floats):
        y, pull_back = jax.vjp(call, floats)
        cotangent = np.cos(np.arange(y.size)).reshape(y.shape) if g is None else g
        return y, *pull_back(jnp.full(y.shape, cotangent, y.dtype))[0]

    return jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})(floats)


def assert_all_close(got, expected, rtol=1e-5, atol=0.0):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol, atol)


@pytest.fixture(params=["function", "specification"])
def named(request):
    """Looks up an op, as users get it or as its specification."""
    return lambda name: getattr(CATALOGUE[name], request.param)


def as_optax_wants(function):
    if function is not optax.losses.ctc_loss:
        return function
    return lambda x, frames, labels, gaps, **options: function(
        x, 1.0 * frames, labels, 1.0 * gaps, **options
    )


@pytest.mark.parametrize(
    "rule",
    [rule for rule in LOSSES if hasattr(optax.losses, rule.op.name)],
    ids=lambda rule: rule.op.name,
)
def test_values_and_gradients_match_optax(rule):
    theirs = as_optax_wants(getattr(optax.losses, rule.op.name))
    for case in rule.op.cases[:2]:
        args, kwargs = case.draw("float64")
        with jax.enable_x64(True):
            got, expected = (
                loss_and_gradients(f, *args, **kwargs) for f in (rule.function, theirs)
            )
        assert_all_close(got, expected, 1e-9, 1e-12)


def test_probability_losses_match_their_formulas():
    p, targets = np.float32([[0.2, 0.8], [0.5, 0.5]]), np.float32([[1, 0], [0.25, 0.75]])
    np.testing.assert_allclose(refgrad.cross_entropy(p, targets), np.log([5, 2]), rtol=1e-6)
    np.testing.assert_array_equal(refgrad.nll_loss(p, np.array([-1, 2])), [-p[0, 1], NAN])


CLASS_LOSSES = {
    "dense": lambda x: refgrad.softmax_cross_entropy(x, np.eye(len(x))[0]),
    "integer": lambda x: integer_loss(x, 0),
    "linear": lambda x: refgrad.linear_cross_entropy(jnp.ones(1), x[None], 0),
    "ctc": lambda x: refgrad.ctc_loss(
        x[None, None], np.zeros((1, 1)), np.zeros((1, 1), int), np.zeros((1, 1)), blank_id=1
    )[0],
}
class_losses = pytest.mark.parametrize("loss", CLASS_LOSSES.values(), ids=CLASS_LOSSES)


@class_losses
@pytest.mark.parametrize("logits", [[25, 0, 1], [1e8, 1e8, 1e8], [1, -INF, 2], [0, 60, 1]], ids=str)
def test_every_partial_keeps_its_digits(loss, logits):
    weights = np.exp(np.array(logits, float) - max(logits))
    p = weights / weights.sum()
    value, gradient = loss_and_gradients(loss, np.float32(logits))
    np.testing.assert_allclose(value, -np.log(p[0]), rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(gradient, [-p[1:].sum(), *p[1:]], rtol=1e-5)


@class_losses
def test_a_row_of_minus_infinity_gets_no_gradient_and_nan_propagates(loss):
    np.testing.assert_array_equal(loss_and_gradients(loss, np.float32([-INF] * 3))[1], 0)
    assert all(np.isnan(y).all() for y in loss_and_gradients(loss, np.float32([0, 1, NAN])))


@pytest.mark.parametrize("kind", ["integer", "linear"])
@pytest.mark.parametrize(
    ("logits", "expected"),
    [
        ([INF, 0, 1], (0, [0, 0, 0])),
        ([0, INF, 1], (INF, [-1, 1, 0])),
        ([0, 1, INF], (INF, [-1, 0, 1])),
    ],
)
def test_a_logit_of_infinity_takes_all_the_probability(kind, logits, expected):
    assert_all_close(loss_and_gradients(CLASS_LOSSES[kind], np.float32(logits)), expected)


NONE_PADDED = np.zeros((1, 1), bool)
LABELLED = {
    "nll_loss": lambda x, label: (x, label),
    "softmax_cross_entropy_with_integer_labels": lambda x, label: (x, label),
    "linear_cross_entropy": lambda x, label: (np.float32([1]), x[None], label),
    "ctc_loss": lambda x, label: (x[None, None], NONE_PADDED, label[None, None], NONE_PADDED),
}


@pytest.mark.parametrize("name", LABELLED)
def test_labels_wrap_in_no_dtype(name, named):
    x = np.random.default_rng(0).standard_normal(300, np.float32)

    def at(label, dtype):
        return loss_and_gradients(named(name), *LABELLED[name](x, np.array(label, dtype)))

    assert_all_close(at(200, np.uint8), at(200, np.int32))
    assert_all_close(at(-100, np.int8), at(200, np.int32))
    assert np.isnan(at(2**32 - 1, np.uint32)[0])
    with jax.enable_x64(True):
        assert np.isnan(at(2**32 + 1, np.int64)[0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("rule", LOSSES, ids=lambda rule: rule.op.name)
def test_half_types_are_as_accurate_as_plain_jax(rule, dtype):
    args, kwargs = rule.op.cases[0].at(m=16, n=16).draw(dtype)
    wide = jax.tree.map(lambda x: np.float32(x) if is_inexact(x) else x, (args, kwargs))
    exact = loss_and_gradients(rule.op.twin, *wide[0], g=1, **wide[1])
    ours, theirs = (
        loss_and_gradients(f, *args, g=1, **kwargs) for f in (rule.function, rule.op.twin)
    )
    for our, their, truth in zip(ours, theirs, exact, strict=True):
        our_error, their_error = (np.linalg.norm(np.float32(y) - truth) for y in (our, their))
        assert our_error <= 1.1 * np.nan_to_num(their_error, nan=INF)


def test_a_confident_loss_is_not_rounded_to_zero():
    np.testing.assert_allclose(integer_loss(np.float32([40, 0]), 0), np.exp(-40), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("softmax_cross_entropy", np.float32([[0.3, 0.7, NAN], [1, 0, 0]])),
        ("softmax_cross_entropy_with_integer_labels", np.array([1, 2])),
        ("kl_divergence", np.float32([[0.3, 0.7, NAN], [1, 0, 0]])),
        ("cosine_similarity", np.float32([[0.3, 0.7, NAN], [1, 0, 0]])),
    ],
)
def test_masked_entries_and_rows_add_nothing(name, other, named):
    x, where = np.float32([[1, 2, NAN], [INF, 0, 1]]), np.array([[1, 1, 0], [0, 0, 0]], bool)
    value, *gradients = loss_and_gradients(named(name), x, other, where=where)
    visible = other[0, :2] if other.ndim == 2 else other[0]
    expected, *visible_gradients = loss_and_gradients(
        getattr(optax.losses, name), x[0, :2], visible
    )
    padded = [np.pad(gradient[None], (0, 1)) for gradient in visible_gradients]
    assert_all_close([value, *gradients], [[expected, 0], *padded], atol=1e-7)


@pytest.mark.parametrize(
    ("name", "x", "targets", "expected"),
    [
        ("cross_entropy", [1, 0], [1, 0], (0, [-1, 0], [0, 0])),
        ("softmax_cross_entropy", [3, -INF], [1, 0], (0, [0, 0], [0, 0])),
        ("kl_divergence", [0, -INF, -1], [1, 0, 0], (0, [-1, 0, 0], [1, 0, 0])),
        ("kl_divergence", [0, NAN], [1, 0], (0, [-1, 0], [1, 0])),
        ("sigmoid_binary_cross_entropy", [INF, -INF], [1, 0], ([0, 0], [0, 0], [0, 0])),
        ("cosine_similarity", [0, 0], [3, 4], (0, [0, 0], [0, 0])),
    ],
)
def test_zero_weights_cancel_infinities(name, x, targets, expected, named):
    got = loss_and_gradients(named(name), np.float32(x), np.float32(targets), g=1)
    assert_all_close(got, expected)


@pytest.mark.parametrize("name", ["softmax_cross_entropy", "sigmoid_binary_cross_entropy"])
def test_a_missing_label_that_is_ignored_gets_gradient_zero(name, named):
    *_, by_labels = loss_and_gradients(named(name), np.float32([1, -2]), np.float32([NAN, 1]), g=0)
    np.testing.assert_array_equal(by_labels, 0)


def test_a_confident_binary_slope_keeps_its_digits():
    x, labels = np.float32([30, -30]), np.array([True, False])
    got = loss_and_gradients(refgrad.sigmoid_binary_cross_entropy, x, labels, g=1)
    assert_all_close(got, np.exp(-30) * np.array([[1, 1], [-1, 1]]))


@pytest.mark.parametrize("name", ["nll_loss", "softmax_cross_entropy_with_integer_labels"])
def test_an_ignored_label_out_of_range_leaves_no_nan_in_the_gradient(name, named):
    x, labels = np.ones((2, 3), np.float32), np.array([-100, 3])
    value, gradient = loss_and_gradients(named(name), x, labels, g=0)
    assert_all_close([value, gradient], [NAN, 0])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_cosine_similarity_is_right_at_any_scale(scale):
    a, b = np.float32([3, 4]) * np.float32(scale), np.float32([1, 0])
    got = loss_and_gradients(refgrad.cosine_similarity, a, b)
    assert_all_close(
        got, (0.6, np.array([0.128, -0.096]) / scale, [0, 0.8]), atol=1e-7 / scale * (scale > 1)
    )


@pytest.mark.parametrize("classes", [2, 7, 1031])
def test_linear_cross_entropy_matches_optax_whatever_the_remainder(classes):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((4100, 3)), rng.standard_normal((3, classes))
    labels = np.arange(len(x)) % classes

    def whole(x, w, labels):
        return optax.losses.softmax_cross_entropy_with_integer_labels(x @ w, labels)

    with jax.enable_x64(True):
        both = [loss_and_gradients(f, x, w, labels) for f in (refgrad.linear_cross_entropy, whole)]
    assert_all_close(*both, 1e-9, 1e-11)


def test_linear_cross_entropy_never_holds_the_logits():
    rows, features, classes = 2048, 32, 50021
    args = [
        jax.ShapeDtypeStruct((rows, features), np.float32),
        jax.ShapeDtypeStruct((features, classes), np.float32),
        jax.ShapeDtypeStruct((rows,), np.int32),
    ]
    gradient = jax.grad(lambda *args: refgrad.linear_cross_entropy(*args).sum(), (0, 1))
    for function in (refgrad.linear_cross_entropy, gradient):
        memory = jax.jit(function).lower(*args).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 4 * rows * classes / 20


def test_ctc_loss_is_the_sum_over_every_alignment(named):
    logits, labels = np.random.default_rng(0).standard_normal((6, 3), np.float32), [1, 1, 2]
    logits[1, 2] = -INF
    skipped = np.arange(6) == 2
    alignments = np.array(
        [
            path
            for path in itertools.product(range(3), repeat=5)
            if [symbol for symbol, _ in itertools.groupby(path) if symbol] == labels
        ]
    )

    def enumerated(logits):
        p = jax.nn.softmax(logits[~skipped])
        return -jnp.log(p[np.arange(5), alignments].prod(1).sum())

    def ours(logits):
        padded, gaps = np.array([[*labels, -7]]), np.array([[0, 0, 0, 1]])
        return named("ctc_loss")(logits[None], skipped[None], padded, gaps)[0]

    assert_all_close(loss_and_gradients(ours, logits), loss_and_gradients(enumerated, logits))


def test_ctc_loss_of_a_long_sequence_matches_float64():
    rng = np.random.default_rng(0)
    logits, labels = 5 * rng.standard_normal((2, 400, 9), np.float32), rng.integers(1, 9, (2, 60))
    rest = np.zeros((2, 400), bool), labels, np.zeros((2, 60), bool)
    with jax.enable_x64(True):
        theirs = as_optax_wants(optax.losses.ctc_loss)
        expected = loss_and_gradients(theirs, logits.astype(float), *rest)
    assert_all_close(loss_and_gradients(refgrad.ctc_loss, logits, *rest), expected, atol=5e-4)


def test_ctc_loss_keeps_the_nan_of_a_padded_frame_out(named):
    logits = np.float32([[[0, 0], [NAN, INF]]])
    rest = np.array([[False, True]]), np.array([[1]]), np.array([[False]])
    got = loss_and_gradients(named("ctc_loss"), logits, *rest)
    assert_all_close(got, ([np.log(2)], [[[0.5, -0.5], [0, 0]]]))


@pytest.mark.parametrize("blank_id", [0.5, -1, 2])
def test_ctc_loss_refuses_a_blank_that_is_no_class(blank_id, named):
    with pytest.raises(ValueError, match="not one of the 2 classes"):
        named("ctc_loss")(*LABELLED["ctc_loss"](np.ones(2), np.array(1)), blank_id=blank_id)


MATRIX, ROW, LABELS = np.ones((2, 3)), np.ones(3), np.zeros((2, 3), int)


@pytest.mark.parametrize(
    ("name", "args", "error", "cause"),
    [
        ("nll_loss", (MATRIX, np.ones(2)), TypeError, "must be integers"),
        ("nll_loss", (MATRIX, LABELS), ValueError, "one axis fewer"),
        ("nll_loss", (np.ones(0), 0), ValueError, "at least one class"),
        ("softmax_cross_entropy", (MATRIX[:, :1], MATRIX), ValueError, "have classes along axis"),
        (
            "linear_cross_entropy",
            (MATRIX, MATRIX, LABELS[:, 0]),
            ValueError,
            "must have the shapes",
        ),
        ("squared_error", (MATRIX, ROW), ValueError, "differ"),
        ("cosine_similarity", (MATRIX, MATRIX[:, :1]), ValueError, "differ along axis"),
        ("ctc_loss", (MATRIX, MATRIX, LABELS, MATRIX), ValueError, "logit_paddings must have"),
        ("ctc_loss", (np.ones((2, 3, 4)), MATRIX, LABELS, ROW), ValueError, "must both have"),
        ("huber_loss", (1j,), TypeError, "must be real"),
        ("softmax_cross_entropy", (1j * ROW, ROW), TypeError, "must be real"),
    ],
)
def test_bad_arguments_raise_with_their_cause(name, args, error, cause, named):
    with pytest.raises(error, match=f"{name}: .*{cause}"):
        named(name)(*args)
