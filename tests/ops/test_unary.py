"""Edges, conventions and far-off complex points of the unary ops."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import refgrad
from tests.ops.truths.unary import TRUTHS, sinc_slope

INF = np.inf


def slope(name, x, cotangent=1.0, **options):
    y, pull_back = jax.vjp(lambda x: getattr(refgrad, name)(x, **options), jnp.asarray(x))
    return np.asarray(pull_back(jnp.full_like(y, cotangent))[0])


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("sqrt", 0.0, INF),
        ("rsqrt", 0.0, -INF),
        ("rsqrt", 1e-30, -INF),
        ("cbrt", 0.0, INF),
        ("reciprocal", 0.0, -INF),
        ("reciprocal", 1e-25, -INF),
        ("square", 3e38, INF),
        ("exp", 100.0, INF),
        ("exp2", 200.0, INF),
        ("expm1", 100.0, INF),
        ("log", 0.0, INF),
        ("log2", 0.0, INF),
        ("log10", 0.0, INF),
        ("log1p", -1.0, INF),
        ("arcsin", 1.0, INF),
        ("arccos", -1.0, -INF),
        ("sinh", -100.0, INF),
        ("cosh", -100.0, -INF),
        ("arccosh", 1.0, INF),
        ("arctanh", -1.0, INF),
    ],
)
def test_an_infinite_slope_keeps_a_zero_cotangent_zero(name, x, expected):
    gradient = jax.jit(lambda x, g: jax.vjp(getattr(refgrad, name), x)[1](g)[0])
    got = gradient(jnp.full(3, x), jnp.array([1.0, -1.0, 0.0]))
    np.testing.assert_array_equal(got, [expected, -expected, 0])


def test_a_masked_logarithm_of_zero_has_gradient_zero():
    def total(p):
        return jnp.sum(jnp.where(p > 0, refgrad.log(p), 0))

    np.testing.assert_array_equal(jax.jit(jax.grad(total))(jnp.array([0.0, 0.5])), [0, 2])


@pytest.mark.parametrize(
    ("name", "x", "cotangent", "expected"),
    [
        ("reciprocal", 1e-25, 1e-30, -1e20),
        ("rsqrt", 1e-30, 1e-20, -5e24),
        ("log", 2e38, 1e10, 5e-29),
    ],
)
def test_the_cotangent_can_bring_a_slope_back_into_range(name, x, cotangent, expected):
    np.testing.assert_allclose(slope(name, x, cotangent), expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["cbrt", "arctan", "tanh", "arcsinh", "sinc", "reciprocal"])
def test_the_slope_vanishes_at_infinity(name):
    np.testing.assert_array_equal(slope(name, [INF, -INF]), 0)


@pytest.mark.parametrize("truth", [t for t in TRUTHS if t.op != "negative"], ids=str)
def test_nan_propagates(truth):
    assert np.isnan(slope(truth.op, np.nan))


@pytest.mark.parametrize("name", ["abs", "sign", "angle"])
@pytest.mark.parametrize("zero", [0.0, 0j])
def test_the_slope_at_the_origin_is_zero(name, zero):
    assert slope(name, zero) == 0


@pytest.mark.parametrize("name", ["floor", "ceil", "round", "trunc", "sign"])
def test_steps_have_slope_zero(name):
    np.testing.assert_array_equal(slope(name, [-1.0, 0.0, 0.5, 2.0]), 0)


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [("tanh", 0.0, 0.0), ("sinc", 0.0, -(np.pi**2) / 3), ("sinc", 1.0, 2.0)],
)
def test_curvature_where_the_rule_changes_branch(name, x, expected):
    np.testing.assert_allclose(jax.hessian(getattr(refgrad, name))(x), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "z", "exact"),
    [
        ("tanh", 20 + 1j, lambda z: mp.sech(z) ** 2),
        ("tan", 1 - 20j, lambda z: mp.sec(z) ** 2),
        ("arcsin", -3e25 + 4e25j, lambda z: 1 / mp.sqrt(1 - z * z)),
        ("arcsinh", -3e25 - 4e25j, lambda z: 1 / mp.sqrt(1 + z * z)),
        ("arccosh", -3 + 0.5j, lambda z: mp.diff(mp.acosh, z)),
        ("arctan", 1e-6 + 0.9998j, lambda z: 1 / (1 + z * z)),
        ("sinc", 1e-4 + 2e-4j, sinc_slope),
        ("sinc", 1000.25 + 2j, sinc_slope),
        ("abs", 3e25 + 4e25j, lambda z: mp.conj(z) / abs(z)),
        ("angle", 3e-25 + 4e-25j, lambda z: -1j / z),
    ],
)
def test_complex_slopes_far_from_the_everyday(name, z, exact):
    z = np.complex64(z)
    np.testing.assert_allclose(slope(name, z), complex(exact(mp.mpc(complex(z)))), rtol=2e-6)


def test_sinc_keeps_its_phase_at_large_arguments():
    x = np.float32([0, 1e-20, 0.5, -0.75, 3, 1000.5, -20000.25, 3e38])
    np.testing.assert_allclose(refgrad.sinc(x), [float(mp.sincpi(float(v))) for v in x], rtol=4e-7)


def test_a_cast_to_integers_has_gradient_zero():
    gradient = jax.grad(lambda x: jnp.sum(refgrad.astype(x, jnp.int32) * x))(jnp.array([2.5]))
    np.testing.assert_array_equal(gradient, [2])


def test_unsupported_options_raise():
    with pytest.raises(NotImplementedError, match="astype: device"):
        refgrad.astype(1.0, jnp.float16, device=jax.devices()[0])
    with pytest.raises(NotImplementedError, match=r"round: .*out"):
        refgrad.round(jnp.ones(2), out=np.ones(2))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_l1_loss_skips_a_missing_target_only_if_it_is_masked(dtype, transform):
    target = np.array([1, np.nan], dtype)

    def loss(prediction, weight):
        return jnp.where(weight > 0, weight * refgrad.abs(prediction - target), 0).sum()

    gradient = transform(jax.grad(loss))
    assert gradient(jnp.zeros((), dtype), np.array([1, 0], dtype)) == -1
    assert np.isnan(gradient(jnp.zeros((), dtype), np.array([1, 1e-4], dtype)))
