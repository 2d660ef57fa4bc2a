import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import refgrad
from tests.ops.truths.activation import TRUTHS, gelu_logit, sigmoid, softplus

INF, NAN = np.inf, np.nan


def slopes(function, x, g=1.0):
    x = np.float32(x)
    return jax.jit(lambda x, g: jax.vjp(function, x)[1](g)[0])(x, np.full_like(x, g))


def exact_gelu(x):
    return refgrad.gelu(x, approximate=False)


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("relu", [-INF, 0, INF], [0, 0, 1]),
        ("relu6", [0, 6, INF], [0, 0, 0]),
        ("leaky_relu", [-INF, 0, INF], [0.01, 0.01, 1]),
        ("elu", [-INF, 0, INF], [0, 1, 1]),
        ("celu", [-INF, 0, INF], [0, 1, 1]),
        ("selu", [-INF, 0], [0, 1.05070099]),
        ("hard_tanh", [-1, 1, INF], [0, 0, 0]),
        ("hard_sigmoid", [-3, 3, INF], [0, 0, 0]),
        ("hard_silu", [-INF, -3, 3, INF], [0, 0, 1, 1]),
        ("sigmoid", [-INF, 0, INF], [0, 0.25, 0]),
        ("silu", [-INF, 0, INF], [0, 0.5, 1]),
        ("gelu", [-INF, 0, INF], [0, 0.5, 1]),
        ("mish", [-INF, 0, INF], [0, 0.6, 1]),
        ("softplus", [-INF, 0, INF], [0, 0.5, 1]),
        ("log_sigmoid", [-INF, 0, INF], [1, 0.5, 0]),
        ("soft_sign", [-INF, 0, INF], [0, 1, 0]),
    ],
)
def test_slopes_at_kinks_infinities_and_nan(name, x, expected):
    got = slopes(getattr(refgrad, name), [*x, NAN])
    np.testing.assert_allclose(got, [*expected, NAN], rtol=1e-6)


def test_hard_silu_is_zero_at_minus_infinity():
    np.testing.assert_array_equal(refgrad.hard_silu(np.float32([-INF, INF])), [0, INF])


def test_exact_gelu_slope_at_infinities_and_nan():
    np.testing.assert_array_equal(slopes(exact_gelu, [-INF, 0, INF, NAN]), [0, 0.5, 1, NAN])


@pytest.mark.parametrize("function", [refgrad.leaky_relu, refgrad.prelu, refgrad.elu])
def test_the_slope_at_a_hinge_is_the_one_nearest_zero(function):
    got = slopes(lambda x: function(x, np.float32([-1, 0.3, 2])), [0, 0, 0])
    np.testing.assert_allclose(got, [0, 0.3, 1], rtol=1e-6)


@pytest.mark.parametrize("name", ["relu", "relu6", "hard_tanh", "hard_sigmoid", "hard_silu"])
def test_a_flat_piece_ignores_an_infinite_cotangent(name):
    assert slopes(getattr(refgrad, name), -5, g=INF) == 0


@pytest.mark.parametrize(
    ("function", "exact", "far"),
    [
        (refgrad.silu, lambda x: x * sigmoid(x), -89),
        (refgrad.gelu, lambda x: x * sigmoid(gelu_logit(x)), -10),
        (exact_gelu, lambda x: x * mp.ncdf(x), -12),
        (refgrad.mish, lambda x: x * mp.tanh(softplus(x)), -89),
        (refgrad.softplus, softplus, -80),
    ],
)
def test_values_keep_their_digits_in_the_tails(function, exact, far):
    x = np.float32([-INF, far, -5, -1e-30, 1e-3, 7, 1e3, INF])
    expected = [0, *(float(exact(mp.mpf(float(v)))) for v in x[1:-1]), INF]
    np.testing.assert_allclose(function(x), expected, rtol=2e-5)
    np.testing.assert_allclose(jax.jit(lambda x: jax.vjp(function, x)[0])(x), expected, rtol=2e-5)


SMOOTH = [truth for truth in TRUTHS if truth.op in ("silu", "gelu", "mish")]


@pytest.mark.parametrize("truth", SMOOTH, ids=str)
def test_float64_slopes_are_accurate_to_float64(truth):
    x = [-19.0, -6.5, -2.0, -0.3, 0.0, 0.4, 3.0, 25.0]
    with mp.workprec(120):
        expected = [float(truth.slopes[0](mp.mpf(v))) for v in x]
    with jax.enable_x64(True):
        gradient = jax.grad(lambda x: getattr(refgrad, truth.op)(x, **truth.options).sum())
        np.testing.assert_allclose(jax.jit(gradient)(np.array(x)), expected, rtol=3e-13)


@pytest.mark.parametrize("truth", SMOOTH, ids=str)
def test_the_fitted_slope_has_the_right_curvature(truth):
    x = np.float32(np.linspace(-3.5, 0.25, 61))
    expected = [float(mp.diff(truth.slopes[0], mp.mpf(float(v)))) for v in x]
    curvature = jax.grad(jax.grad(lambda x: getattr(refgrad, truth.op)(x, **truth.options)))
    np.testing.assert_allclose(jax.jit(jax.vmap(curvature))(x), expected, rtol=1e-5, atol=1e-6)


def test_glu_keeps_a_slope_whose_sigmoid_factor_underflows():
    got = slopes(lambda x: refgrad.glu(x)[0] + jnp.zeros(2), [1e30, 100], g=0.5)
    np.testing.assert_allclose(got, [1, 1e30 * np.exp(-100)], rtol=1e-5)


def test_prelu_puts_one_slope_on_each_channel():
    x, alpha = -np.ones((2, 3, 3), np.float32), np.float32([1, 2, 3])
    np.testing.assert_array_equal(refgrad.prelu(x, alpha, axis=1), x * alpha[:, None])


@pytest.mark.parametrize("options", [{"rate": 0.3}, {"rate": 0.5, "broadcast_dims": (0,)}])
def test_dropout_keeps_what_bernoulli_draws(options):
    x, key = np.random.default_rng(0).standard_normal((20, 50), np.float32), jax.random.key(1)
    keep, rows = 1 - options["rate"], 1 if "broadcast_dims" in options else 20
    expected = np.where(jax.random.bernoulli(key, keep, (rows, 50)), x / keep, 0)
    np.testing.assert_allclose(refgrad.dropout(x, key, **options), expected, rtol=1e-6)
    with jax.enable_x64(True):
        np.testing.assert_allclose(refgrad.dropout(x, key, **options), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "args", "error", "cause"),
    [
        ("relu", (1j,), TypeError, "must be real"),
        ("gelu", (1.0, "none"), ValueError, "True or False"),
        ("glu", (np.ones(3),), ValueError, "even size"),
        ("glu", (np.ones(4), 1), ValueError, "axis 1 is out of bounds"),
        ("prelu", (np.ones((2, 3)), np.ones(2)), ValueError, r"shape \(3,\), not \(2,\)"),
        ("dropout", (1.0, np.uint32([0, 0]), 1.5), ValueError, "between 0 and 1"),
    ],
)
def test_bad_arguments_raise_with_their_cause(name, args, error, cause):
    with pytest.raises(error, match=f"{name}: .*{cause}"):
        getattr(refgrad, name)(*args)
