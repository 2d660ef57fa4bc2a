"""Attention's tiles, masks and memory, and the accuracy of the rotary embedding."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refgrad
from refgrad.ops.support import attention
from refgrad.ops.support.attention_tiles import Tiling


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def value_and_gradients(function, *arrays, cotangent=None):
    def run(*arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return y, *pull_back(normal(*y.shape).astype(y.dtype) if cotangent is None else cotangent)

    return jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})(*arrays)


@pytest.fixture
def small_tiles(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(attention, "IN_CACHE", Tiling(rows=4, scores=100))
    yield
    jax.clear_caches()


@pytest.mark.parametrize(
    ("bias", "options"),
    [
        ((2, 4, 9, 11), {"is_causal": True}),
        ((4, 1, 11), {"local_window_size": (1, 2), "scale": 0.3}),
        (
            (2, 1, 9, 11),
            {
                "mask": normal(4, 9, 11) > -0.5,
                "query_seq_lengths": np.int32([9, 3]),
                "key_value_seq_lengths": np.int32([8, 11]),
            },
        ),
    ],
)
def test_tiles_that_divide_nothing_match_jax(bias, options, small_tiles):
    arrays = (
        normal(2, 9, 4, 3),
        normal(2, 11, 2, 3, seed=1),
        normal(2, 11, 2, 3, seed=2),
        normal(*bias),
    )
    ours, theirs = (
        value_and_gradients(partial(library.dot_product_attention, **options), *arrays)
        for library in (refgrad, jax.nn)
    )
    for got, expected in zip(ours, theirs):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_long_sequence_matches_jax(small_tiles):
    arrays = [normal(37, 1, 2, seed=seed) for seed in range(3)]
    ours, theirs = (
        value_and_gradients(partial(library.dot_product_attention, is_causal=True), *arrays)
        for library in (refgrad, jax.nn)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_the_accelerators_path_multiplies_half_types(monkeypatch):
    arrays = [normal(6, 2, 8, seed=seed).astype(jnp.float16) for seed in range(3)]
    function = partial(refgrad.dot_product_attention, is_causal=True)
    on_cpu = value_and_gradients(function, *arrays)
    jax.clear_caches()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    elsewhere = value_and_gradients(function, *arrays)
    jax.clear_caches()
    np.testing.assert_allclose(np.float32(elsewhere), np.float32(on_cpu), atol=0.005)


HIDDEN = np.array([[True, False, True], [False, False, False]])


@pytest.mark.parametrize(
    "masking", [{"mask": HIDDEN}, {"bias": np.where(HIDDEN, 0, -np.inf).astype(np.float32)}]
)
def test_masked_rows_and_keys_get_zero(masking):
    q, k, v = normal(2, 1, 2), normal(3, 1, 2, seed=1), normal(3, 1, 2, seed=2)
    k[1] = 1e30
    results = value_and_gradients(partial(refgrad.dot_product_attention, **masking), q, k, v)
    for x in results:
        assert np.isfinite(x).all()
        assert np.all(x[0] != 0)
        np.testing.assert_array_equal(x[1], 0)


def test_queries_beyond_every_key_give_zero(small_tiles):
    q, kv = normal(12, 1, 2), normal(2, 1, 2)
    y, logsumexp = refgrad.dot_product_attention(
        q, kv, kv, local_window_size=0, return_residual=True
    )
    np.testing.assert_allclose(y, np.pad(kv, [(0, 10), (0, 0), (0, 0)]), 1e-6)
    np.testing.assert_array_equal(logsumexp[2:], -np.inf)


def test_a_nan_stays_in_its_row():
    q = normal(2, 1, 2)
    q[0, 0, 0] = np.nan
    y, dq, *_ = value_and_gradients(refgrad.dot_product_attention, q, *[normal(3, 1, 2)] * 2)
    for x in (y, dq):
        np.testing.assert_array_equal(np.isnan(x).all((1, 2)), [True, False])


@pytest.mark.parametrize("offset", [0, 1e6])
def test_a_confident_row_keeps_its_largest_partial(offset):
    q, k, v = (np.float32(x).reshape(-1, 1, 1) for x in ([1], [offset + 20, offset], [1, 0]))
    _, _, dk, _ = value_and_gradients(refgrad.dot_product_attention, q, k, v, cotangent=q)
    slope = np.exp(-20) / (1 + np.exp(-20)) ** 2
    np.testing.assert_allclose(dk.ravel(), [slope, -slope], 1e-5)


@pytest.mark.parametrize("differentiated", [False, True])
def test_the_score_matrix_is_never_held(differentiated):
    length = 4099
    x = jax.ShapeDtypeStruct((length, 1, 8), np.float32)

    def total(q, k, v):
        return refgrad.dot_product_attention(q, k, v).sum()

    compiled = (
        jax.jit(jax.grad(total, (0, 1, 2)) if differentiated else total).lower(x, x, x).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * length**2 / 4


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_is_accurate_at_any_position(interleaved):
    positions, x = np.int32([0, 1, -7, 100_003, 2**30 + 1]), normal(5, 2, 8)
    first, second = (np.s_[::2], np.s_[1::2]) if interleaved else (np.s_[:4], np.s_[4:])
    angles = positions[:, None, None] / 500.0 ** (np.arange(4) / 4)
    expected = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    y = refgrad.rotary_embedding(x, positions, base=500.0, interleaved=interleaved)
    np.testing.assert_allclose(y[..., first] + 1j * y[..., second], expected, 2e-6)


X = np.ones((1, 4, 2, 2), np.float32)


@pytest.mark.parametrize(
    ("name", "args", "options", "cause"),
    [
        ("dot_product_attention", (X, X, X[:, :2]), {}, "key and value"),
        ("dot_product_attention", (X[:, :, :1], X, X), {}, "no multiple"),
        ("dot_product_attention", (X, X, X.astype(np.float16)), {}, "share a real dtype"),
        ("dot_product_attention", (X, X, X, X), {}, "does not broadcast"),
        ("dot_product_attention", (X, X, X), {"mask": np.ones(4)}, "boolean"),
        ("dot_product_attention", (X, X, X), {"query_seq_lengths": np.int32([1, 2])}, "1 integers"),
        ("dot_product_attention", (X, X, X), {"implementation": "cudnn"}, "cudnn"),
        ("rotary_embedding", (X[..., :1],), {}, "even"),
        ("rotary_embedding", (X, np.ones(4)), {}, "integers"),
        ("rotary_embedding", (X, np.ones((3, 4), np.int32)), {}, "do not broadcast"),
    ],
)
def test_errors(name, args, options, cause):
    with pytest.raises((ValueError, TypeError), match=f"^{name}: .*{cause}"):
        getattr(refgrad, name)(*args, **options)
