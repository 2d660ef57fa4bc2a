"""Attention's tiles, masks and memory, and the accuracy of the rotary embedding."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import refgrad
from refgrad.certifier import certify_case
from refgrad.core import Rule
from refgrad.rules.kernels import dot_product_attention as kernel
from refgrad.rules.kernels.attention_tiles import Tiling

specification = refgrad.dot_product_attention.rule.specification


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
    monkeypatch.setattr(kernel, "IN_CACHE", Tiling(rows=4, scores=100))
    yield
    jax.clear_caches()


@pytest.fixture(params=["cpu", "default"])
def branch(request, monkeypatch):
    """Takes the CPU's branch, or the one that accelerators take."""
    jax.clear_caches()
    monkeypatch.setattr(
        jax.lax, "platform_dependent", lambda *args, **branches: branches[request.param](*args)
    )
    yield request.param
    jax.clear_caches()


def test_a_causal_mask_that_sees_one_future_token_is_refuted(monkeypatch):
    rule, reach = refgrad.dot_product_attention.rule, kernel._reach

    def one_too_far(queries, keys, is_causal, window):
        before, after = reach(queries, keys, is_causal, window)
        return before, after + is_causal

    causal = [case for case in rule.op.cases_for("float32") if case.kwargs.get("is_causal")]
    assert certify_case(Rule(rule.op, rule.backward, rule.forward), causal[0], "float32")
    monkeypatch.setattr(kernel, "_reach", one_too_far)
    faulty = Rule(rule.op, rule.backward, rule.forward)
    assert {certify_case(faulty, case, "float32").verdict for case in causal} == {"refuted"}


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
    theirs = value_and_gradients(partial(jax.nn.dot_product_attention, **options), *arrays)
    for function in (refgrad.dot_product_attention, specification):
        for got, expected in zip(
            value_and_gradients(partial(function, **options), *arrays), theirs
        ):
            np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"local_window_size": (5, -2)},
        {"local_window_size": (-3, 6)},
        {"dropout_rate": 0.3, "is_causal": True},
        {"dropout_rate": 0.3, "broadcast_dropout": False, "local_window_size": 2},
        {"dropout_rate": 1.0},
    ],
    ids=str,
)
def test_small_tiles_match_the_specification(options, small_tiles):
    arrays = normal(2, 9, 4, 3), normal(2, 11, 2, 3, seed=1), normal(2, 11, 2, 3, seed=2)
    ours, plain = (
        value_and_gradients(partial(f, dropout_rng=jax.random.key(0), **options), *arrays)
        for f in (refgrad.dot_product_attention, specification)
    )
    for got, expected in zip(ours, plain):
        np.testing.assert_allclose(got, expected, atol=1e-5, equal_nan=False)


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


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_types_are_as_accurate_as_jax(dtype, branch):
    """With 128 features the scale is no power of 2, so a scaled query would be rounded."""
    spreads_and_offsets = [(3, 0, 0), (1, 0, 0), (1, 0, 8), (1, 8, 0), (1, 8, 8)]
    q, k, v, g = (normal(1, 96, 2, 128, seed=seed) for seed in range(4))

    def run(function, g, *arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return y, *pull_back(g)

    run = jax.jit(run, static_argnums=0)
    for spread, key_offset, value_offset in spreads_and_offsets:
        arrays = [
            x.astype(dtype) for x in (g, spread * q, spread * k + key_offset, v + value_offset)
        ]
        exact = np.float32(run(jax.nn.dot_product_attention, *map(np.float32, arrays)))
        ours, theirs = (
            np.linalg.norm((np.float32(run(f, *arrays)) - exact).reshape(4, -1), axis=1)
            for f in (refgrad.dot_product_attention, jax.nn.dot_product_attention)
        )
        np.testing.assert_array_less(ours, 1.25 * theirs)


def test_masked_keys_have_no_say_in_a_half_query_gradient(branch):
    """The residual gives the rows of the scores' cotangent a sum that is not 0."""
    q, k, v = (normal(32, 1, 16, seed=seed) for seed in range(3))
    mask = np.arange(32) % 4 > 0
    k = np.where(mask[:, None, None], k + 30, 1e30)

    def loss(function, *arrays):
        y, residual = function(*arrays, mask=mask, return_residual=True)
        return y.sum() + residual.sum() / 128

    arrays = [x.astype(jnp.bfloat16) for x in (q, k, v)]
    got = jax.grad(loss, 1)(refgrad.dot_product_attention, *arrays)
    exact = jax.grad(loss, 1)(specification, *map(np.float32, arrays))
    error = np.linalg.norm(np.float32(got) - exact) / np.linalg.norm(exact)
    assert error < jnp.finfo(jnp.bfloat16).eps


@pytest.mark.parametrize("broadcast", [True, False])
@pytest.mark.parametrize("deterministic", [True, False])
def test_a_linen_layer_keeps_its_dropout(broadcast, deterministic):
    x, key = normal(2, 6, 8), jax.random.key(0)
    options = {"dropout_rate": 0.4, "broadcast_dropout": broadcast, "deterministic": deterministic}
    theirs = nn.MultiHeadDotProductAttention(2, **options)
    ours = theirs.clone(attention_fn=refgrad.dot_product_attention)
    params = jax.jit(partial(theirs.init, dropout_rng=key))(key, x)
    mask = nn.make_causal_mask(x[..., 0], dtype=bool)
    got, expected = (
        value_and_gradients(partial(layer.apply, params, mask=mask, dropout_rng=key), x)
        for layer in (ours, theirs)
    )
    np.testing.assert_allclose(got, expected, atol=1e-5)


def nnx_layer(attention_fn, **options):
    return nnx.MultiHeadAttention(
        2, 8, attention_fn=attention_fn, decode=False, rngs=nnx.Rngs(0), **options
    )


def test_an_nnx_layer_keeps_its_dropout():
    got, expected = (
        nnx_layer(f, dropout_rate=0.4, deterministic=False)(normal(2, 6, 8), is_causal=True)
        for f in (refgrad.dot_product_attention, nnx.dot_product_attention)
    )
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_what_flax_asks_for_in_vain_is_refused():
    x, key = normal(2, 6, 8), jax.random.key(0)
    layer = nn.MultiHeadDotProductAttention(2, attention_fn=refgrad.dot_product_attention)
    with pytest.raises(NotImplementedError, match="sow_weights"):
        layer.init(key, x, sow_weights=True)
    with pytest.raises(NotImplementedError, match="sow_weights"):
        nnx_layer(refgrad.dot_product_attention)(x, sow_weights=True)
    for hook in ("qk_attn_weights_einsum", "attn_weights_value_einsum"):
        with pytest.raises(NotImplementedError, match=hook):
            layer.clone(**{f"{hook}_cls": lambda: jnp.einsum}).init(key, x)


def test_dtype_casts_the_operands():
    q, k, v = (normal(5, 2, 4, seed=seed) for seed in range(3))
    narrow = [x.astype(jnp.bfloat16) for x in (q, k, v)]
    function = partial(refgrad.dot_product_attention, dtype=jnp.bfloat16)
    y, dq, dk, _ = value_and_gradients(function, q, narrow[1], v)
    assert (y.dtype, dq.dtype, dk.dtype) == (jnp.bfloat16, np.float32, jnp.bfloat16)
    np.testing.assert_array_equal(y, value_and_gradients(refgrad.dot_product_attention, *narrow)[0])


def test_narrow_lengths_do_not_wrap():
    x, lengths = normal(1, 300, 1, 2), np.int32([100])
    got, expected = (
        f(x, x, x, query_seq_lengths=n, key_value_seq_lengths=n)
        for f, n in (
            (refgrad.dot_product_attention, lengths.astype(np.int8)),
            (jax.nn.dot_product_attention, lengths),
        )
    )
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_the_nan_cotangent_of_a_padded_query_reaches_no_query_or_key():
    x, g = normal(1, 3, 1, 2), np.ones((1, 3, 1, 2), np.float32)
    g[0, 2] = np.nan
    got, expected = (
        value_and_gradients(partial(f, query_seq_lengths=np.int32([2])), x, x, x, cotangent=g)[1:3]
        for f in (refgrad.dot_product_attention, jax.nn.dot_product_attention)
    )
    np.testing.assert_allclose(got, expected, atol=1e-6, equal_nan=False)


HIDDEN = np.array([[True, False, True], [False, False, False]])


@pytest.mark.parametrize(
    "masking", [{"mask": HIDDEN}, {"bias": np.where(HIDDEN, 0, -np.inf).astype(np.float32)}]
)
@pytest.mark.parametrize("function", [refgrad.dot_product_attention, specification])
def test_masked_rows_and_keys_get_zero(function, masking):
    q, k, v = normal(2, 1, 2), normal(3, 1, 2, seed=1), normal(3, 1, 2, seed=2)
    k[1] = 1e30
    results = value_and_gradients(partial(function, **masking), q, k, v)
    for x in results:
        assert np.isfinite(x).all()
        assert np.all(x[0] != 0)
        np.testing.assert_array_equal(x[1], 0)


@pytest.mark.parametrize("function", [refgrad.dot_product_attention, specification])
def test_keys_with_an_infinite_bias_share_the_whole_weight(function, branch):
    q, k, v, g = (normal(3, 1, 2, seed=seed) for seed in range(4))
    bias = np.float32([[0, np.inf, 1e38], [np.inf, -np.inf, np.inf], [np.inf, 0, np.inf]])
    function = partial(function, mask=~np.eye(3, k=-2, dtype=bool))
    weights = np.array([[0, 1, 0], [0.5, 0, 0.5], [0, 0, 1]])
    y, dq, dk, dv, d_bias = value_and_gradients(function, q, k, v, bias, cotangent=g)
    np.testing.assert_allclose(y[:, 0], weights @ v[:, 0], 1e-6)
    np.testing.assert_allclose(dv[:, 0], weights.T @ g[:, 0], 1e-6)
    for gradient in (dq, dk, d_bias):
        np.testing.assert_array_equal(gradient, 0)
    np.testing.assert_array_equal(function(q, k, v, bias, return_residual=True)[1], np.inf)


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
        ("dot_product_attention", (X, X, X), {"local_window_size": 1.5}, "an integer or two"),
        ("dot_product_attention", (X, X, X), {"scale": 1j}, "must be real"),
        ("dot_product_attention", (X, X, X), {"dtype": "int32"}, "a real float"),
        ("dot_product_attention", (X, X, X), {"dropout_rate": 0.1}, "needs a dropout_rng"),
        ("dot_product_attention", (X, X, X), {"dropout_rate": -0.1}, "between 0 and 1"),
        ("rotary_embedding", (X,), {"base": np.nan}, "positive"),
        ("rotary_embedding", (X[..., :1],), {}, "even"),
        ("rotary_embedding", (X, np.ones(4)), {}, "integers"),
        ("rotary_embedding", (X, np.ones((3, 4), np.int32)), {}, "do not broadcast"),
    ],
)
def test_errors(name, args, options, cause):
    rule = getattr(refgrad, name).rule
    for function in (rule.function, rule.specification):
        with pytest.raises((ValueError, TypeError), match=f"^{name}: .*{cause}"):
            function(*args, **options)
