"""What the catalogue's generic tests cannot say about the shape ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refgrad

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def pulled_back(function, x, g=None):
    def run(x):
        y, pull_back = jax.vjp(function, x)
        return pull_back(jnp.ones_like(y) if g is None else g)[0]

    return jax.jit(run)(x)


def test_relay_ops_have_relays_meaning():
    np.testing.assert_array_equal(refgrad.batch_flatten(X), X.reshape(2, 12))
    np.testing.assert_array_equal(refgrad.reshape_like(X, np.ones((4, 6))), X.reshape(4, 6))
    partly = refgrad.reshape_like(X, np.ones((7, 6, 2, 7)), lhs_begin=1, rhs_begin=1, rhs_end=-1)
    np.testing.assert_array_equal(partly, X.reshape(2, 6, 2))
    np.testing.assert_array_equal(refgrad.collapse_sum_to(X, (3, 1)), X.sum((0, 2))[:, None])
    np.testing.assert_array_equal(refgrad.collapse_sum_like(X, np.ones(4)), X.sum((0, 1)))


def test_a_template_lends_only_its_shape():
    data, template = X.astype(jnp.bfloat16), np.ones((2, 3, 4), np.complex64)
    assert refgrad.reshape_like(data, template).dtype == jnp.bfloat16
    assert refgrad.collapse_sum_like(data, template).dtype == jnp.bfloat16


LINEAR_PADS = [
    {"mode": "edge"},
    {"mode": "wrap"},
    {"mode": "reflect"},
    {"mode": "symmetric"},
    {"mode": "reflect", "reflect_type": "odd"},
    {"mode": "symmetric", "reflect_type": "odd"},
    {"mode": "linear_ramp"},
    {"mode": "mean"},
    {"mode": "mean", "stat_length": (2, 9)},
]


@pytest.mark.parametrize("options", LINEAR_PADS, ids=str)
@pytest.mark.parametrize(("size", "widths"), [(1, (2, 3)), (2, (0, 5)), (3, (7, 3)), (5, (4, 1))])
def test_pad_is_the_transpose_of_numpys(size, widths, options):
    matrix = np.stack([np.pad(unit, widths, **options) for unit in np.eye(size)])
    g = np.random.default_rng(0).standard_normal(matrix.shape[1]).astype(np.float32)
    got = pulled_back(lambda x: refgrad.pad(x, widths, **options), np.ones(size, np.float32), g)
    np.testing.assert_allclose(got, matrix @ g, atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "x", "expected"),
    [
        ("maximum", [3, 1, 3], [4, 1, 4]),
        ("minimum", [3, 1, 3], [1, 7, 1]),
        ("median", [4, 1, 3, 2], [1, 1, 4, 4]),
        ("maximum", [3, np.nan, 1], [1, np.nan, 1]),
        ("empty", [3, 1], [1, 1]),
    ],
)
def test_pad_gives_a_statistic_to_the_entries_that_decide_it(mode, x, expected):
    got = pulled_back(lambda x: refgrad.pad(x, 3, mode), np.float32(x))
    np.testing.assert_array_equal(got, expected)


def test_pad_takes_an_unsigned_stat_length():
    got = refgrad.pad(np.arange(300.0), 1, "mean", stat_length=np.uint8(3))
    assert (got[0], got[-1]) == (1, 298)


def test_a_corner_of_constant_padding_belongs_to_the_later_axis():
    def padded(values):
        return refgrad.pad(X[0], ((1, 2), (3, 0)), constant_values=values)

    assert pulled_back(padded, ((0.0, 0.0), (0.0, 0.0))) == ((4, 8), (18, 0))


@pytest.mark.parametrize(
    "copies",
    [
        lambda x: refgrad.broadcast_to(x, (1000,)),
        lambda x: refgrad.tile(x, 1000),
        lambda x: refgrad.repeat(x, 1000),
        lambda x: refgrad.repeat(x, [1000]),
        lambda x: refgrad.pad(x, (0, 999), "edge"),
        lambda x: refgrad.pad(x[:0], (0, 1000), constant_values=x),
    ],
)
def test_half_types_accumulate_in_float32(copies):
    assert pulled_back(copies, jnp.ones(1, jnp.bfloat16)) == 1000


def test_a_dropped_entry_gets_zero_from_any_cotangent():
    g = np.full((2, 2), np.inf, np.float32)
    np.testing.assert_array_equal(pulled_back(refgrad.triu, g, g), [[np.inf, np.inf], [0, np.inf]])
    np.testing.assert_array_equal(pulled_back(refgrad.diag, g, g[0]), [[np.inf, 0], [0, np.inf]])


def test_counts_may_be_lists_or_traced():
    x = np.float32([1, 2, 4])

    def total(x, repeats, shift):
        repeated = refgrad.repeat(x, repeats, total_repeat_length=3)
        return refgrad.roll(repeated, shift) @ np.float32([1, 10, 100])

    expected = [10, 0, 101]
    np.testing.assert_array_equal(jax.grad(total)(x, [1, 0, 2], [1]), expected)
    traced = jax.jit(jax.grad(total))(x, np.array([1, 0, 2]), np.uint8(1))
    np.testing.assert_array_equal(traced, expected)


def test_joining_into_integers_has_no_gradient():
    def total(x):
        return x.sum() + refgrad.concatenate([x, x], dtype=int).sum()

    np.testing.assert_array_equal(jax.grad(total)(X), np.ones_like(X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: refgrad.batch_flatten(1.0), "batch_flatten: a scalar has no batch axis"),
        (lambda: refgrad.collapse_sum_to(X[:1], (2, 3, 4)), "does not broadcast"),
        (lambda: refgrad.reshape_like(X, np.ones(5)), "reshape_like: cannot reshape"),
        (lambda: refgrad.pad(X, 1, "edge", constant_values=1), "pad: unsupported keyword"),
        (lambda: refgrad.pad(X, 1, "reflect", reflect_type="both"), "'even' or 'odd'"),
        (lambda: refgrad.pad(X, 1, print), "mode must be a name"),
        (lambda: refgrad.roll(X, (1, 1.5), (0, 1)), "roll: shift must be made of integers"),
        (lambda: jax.jit(refgrad.roll)(X, 1.5), "roll: shift must be made of integers"),
        (lambda: refgrad.split(X, 2.5), "split: indices_or_sections must be made of integers"),
        (lambda: jax.jit(refgrad.repeat)(X, 2), "repeat: .*total_repeat_length"),
    ],
)
def test_errors_give_the_cause(call, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        call()
