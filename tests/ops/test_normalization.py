"""Normalizations at the edges: confident softmaxes, masks, large means and extreme scales."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import refgrad
from refgrad.certifier import certify_case
from refgrad.rules import CATALOGUE
from refgrad.rules.numerics.moments import Moments
from refgrad.rules.numerics.sums import sums, tally
from tests.ops.rows import assert_rows_are_independent

SIZES = pytest.mark.parametrize("rows", [2, 256], ids=["small", "large"])


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def pulled(function, x, g):
    def run(x, g):
        y, pull_back = jax.vjp(function, x)
        return y, pull_back(g)[0]

    return jax.jit(run)(x, g)


@SIZES
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_dominant_entry_keeps_its_partial(name, rows):
    x, g = draw(rows, 33), np.zeros((rows, 33), np.float32)
    x[:, 5], g[:, 5] = np.linspace(12, 60, rows), 0.3
    p = np.exp(x.astype(float))
    p /= p.sum(1, keepdims=True)
    expected = -0.3 * p * (p[:, 5:6] if name == "softmax" else 1)
    expected[:, 5] = -np.delete(expected, 5, axis=1).sum(1)
    np.testing.assert_allclose(pulled(getattr(refgrad, name), x, g)[1], expected, rtol=1e-5)


@pytest.mark.parametrize(("name", "value"), [("softmax", 0), ("log_softmax", -np.inf)])
def test_a_fully_masked_row_has_no_gradient(name, value):
    x = np.float32([[-np.inf, -np.inf], [np.nan, 1e30]])
    where = np.array([[True, True], [False, False]])
    y, dx = pulled(lambda x: getattr(refgrad, name)(x, where=where), x, draw(2, 2))
    np.testing.assert_array_equal(y, value)
    np.testing.assert_array_equal(dx, 0)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm"])
def test_a_nan_reaches_its_own_row_alone(name):
    x = draw(256, 33)
    x[3, 7] = np.nan
    for result in pulled(getattr(refgrad, name), x, draw(256, 33)):
        np.testing.assert_array_equal(np.isnan(result).T, [np.arange(256) == 3] * 33)


def exact(x, g, centered, epsilon, divisor):
    """A normalization of each row and its gradient, by the closed form in float64."""
    x, g = x.astype(float), g.astype(float)
    if centered:
        x, g = x - x.mean(1, keepdims=True), g - g.mean(1, keepdims=True)
    deviation = np.sqrt((x * x).sum(1, keepdims=True) / divisor + epsilon)
    y = x / deviation
    return y, (g - y * (g * y).sum(1, keepdims=True) / divisor) / deviation


def layer(name, rows, epsilon):
    """The layer as a normalization of each row, whether it centres, and its divisor."""
    ones, zeros = np.ones(rows, np.float32), np.zeros(rows, np.float32)

    def batch_norm(x):
        return refgrad.batch_norm(x, ones, zeros, axis=0, epsilon=epsilon)[0]

    def group_norm(x):
        images = x.reshape(rows, 2, 35)
        y = refgrad.group_norm(images, np.ones(35), np.zeros(35), num_groups=1, epsilon=epsilon)
        return y.reshape(x.shape)

    special = {"batch_norm": batch_norm, "group_norm": group_norm}
    function = special.get(name, lambda x: getattr(refgrad, name)(x, epsilon=epsilon))
    return function, name not in ("rms_norm", "l2_normalize"), 1 if name == "l2_normalize" else 70


LAYERS = ["standardize", "layer_norm", "batch_norm", "group_norm", "rms_norm", "l2_normalize"]


@pytest.mark.parametrize(
    ("name", "rows", "epsilon"),
    [*((name, 64, 1e-5) for name in LAYERS), ("layer_norm", 2, 0.0), ("rms_norm", 64, 0.0)],
)
def test_means_and_scales_across_the_range(name, rows, epsilon):
    function, centered, divisor = layer(name, rows, epsilon)
    run, noise, g = jax.jit(lambda x: pulled(function, x, g)), draw(rows, 70), draw(70, rows).T
    samples = [noise, noise + 1.5, noise + 4e4, noise * 1e25, (noise + 1e3) * 1e30, noise * 1e-25]
    if epsilon and centered:
        samples.append(np.full_like(noise, 1e30))
    for x in samples:
        for got, expected in zip(run(x), exact(x, g, centered, epsilon, divisor)):
            atol = 2e-6 * np.abs(expected).max() + (1e-7 if np.ptp(x) == 0 else 0)
            np.testing.assert_allclose(got, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("name", [*LAYERS, "softmax", "log_softmax"])
def test_rows_are_independent(name):
    function = layer(name, 64, 1e-5)[0] if name in LAYERS else getattr(refgrad, name)
    assert_rows_are_independent(function, draw(64, 70))


@pytest.mark.parametrize("power", [0, 1], ids=["not zoomed", "zoomed once"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_wrongly_scaled_epsilon_is_refuted(name, power, monkeypatch):
    def gain(self, divisor, epsilon):  # the right power of the zoom is 2
        return lax.rsqrt(self.squares / divisor + epsilon * self.zoom**power)

    sound = CATALOGUE[name]
    cases = [case for case in sound.op.cases_for("float32") if "epsilon" in case.kwargs]
    with monkeypatch.context() as patch:
        patch.setattr(Moments, "gain", gain)
        faulty = dataclasses.replace(sound)  # a new rule has traced nothing yet
        refuted = (c for c in cases if certify_case(faulty, c, "float32").verdict == "refuted")
        witness = next(refuted, None)
    assert witness
    assert certify_case(sound, witness, "float32")


@SIZES
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_the_limit_at_plus_infinity(name, rows):
    x, g, p = draw(rows, 33), draw(33, rows).T, np.zeros((rows, 33))
    x[:, 0], x[:, 1], x[:, 2], x[1:, 3] = np.finfo(np.float32).max, -np.inf, np.inf, np.inf
    p[0, 2], p[1:, 2:4] = 1, 0.5
    y, dx = pulled(getattr(refgrad, name), x, g)
    if name == "softmax":
        np.testing.assert_array_equal(y, p)
        np.testing.assert_allclose(dx, p * (g - (p * g).sum(1, keepdims=True)), atol=1e-6)
    else:
        np.testing.assert_allclose(np.exp(y), p, rtol=1e-6)
        np.testing.assert_array_equal(y[:, 4:], -np.inf)
        np.testing.assert_allclose(dx, g - p * g.sum(1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize("variance", [None, 4], ids=["own variance", "given variance"])
def test_standardize_does_not_wrap_narrow_integers(variance):
    y = refgrad.standardize(np.uint8([0, 200]), -1, np.uint8(100), variance, algorithm="stable")
    np.testing.assert_allclose(y, np.array([-100, 100]) / np.sqrt(variance or 1e4), rtol=1e-5)


def test_layers_agree_with_flax():
    x, scale, bias = draw(2, 3, 5, 8), draw(8), draw(8) + 1
    parameters = {"params": {"scale": scale, "bias": bias}}
    batch_norm = nn.BatchNorm(use_running_average=False, momentum=0.0)
    statistics = {"batch_stats": {"mean": np.zeros(8), "var": np.ones(8)}}
    y, new = batch_norm.apply(parameters | statistics, x, mutable=["batch_stats"])
    pairs = [
        (refgrad.layer_norm(x, scale, bias), nn.LayerNorm().apply(parameters, x)),
        (refgrad.rms_norm(x, scale), nn.RMSNorm().apply({"params": {"scale": scale}}, x)),
        (refgrad.group_norm(x, scale, bias, num_groups=2), nn.GroupNorm(2).apply(parameters, x)),
        *zip(refgrad.batch_norm(x, scale, bias), (y, *new["batch_stats"].values())),
    ]
    for got, expected in pairs:
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_standardize_ignores_a_row_with_nothing_left_in():
    where = np.array([[False] * 3, [True] * 3])
    y, dx = pulled(lambda x: refgrad.standardize(x, where=where), draw(2, 3), draw(2, 3))
    np.testing.assert_array_equal([y[0], dx[0]], 0)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((37, 131), (1,)), ((131, 37), (0,)), ((5, 29, 3, 11), (0, 1, 3)), ((4099,), (0,))],
)
def test_folded_sums_keep_their_terms_apart(shape, axes):
    x = draw(*shape)
    spoiled = np.where(x > 3, np.inf, x)
    (a, b), n = jax.jit(lambda x, y: (sums([x, y], axes), tally(x > 0, axes)))(x, spoiled)
    np.testing.assert_allclose(a, x.sum(axes, float, keepdims=True), atol=1e-4)
    np.testing.assert_allclose(b, spoiled.sum(axes, float, keepdims=True), atol=1e-4)
    np.testing.assert_array_equal(n, (x > 0).sum(axes, keepdims=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: refgrad.layer_norm(x, x[:, 0]), r"layer_norm: scale .* shape \(4,\)"),
        (lambda x: refgrad.rms_norm(x, axis=2), "rms_norm: axis 2 is out of bounds"),
        (lambda x: refgrad.batch_norm(x, x[0], x), "batch_norm: bias"),
        (lambda x: refgrad.group_norm(x, x[0], x[0], num_groups=3), "4 channels do not split"),
        (lambda x: refgrad.group_norm(x[0], x[0], x[0], num_groups=2), "a batch axis"),
        (lambda x: refgrad.standardize(x, algorithm="slow"), "standardize: algorithm"),
        (lambda x: refgrad.standardize(x, epsilon=x), "epsilon must be a scalar"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "int32"], ids=["kernel", "specification"])
def test_errors(call, message, dtype):
    with pytest.raises(ValueError, match=message):
        call(jnp.ones((3, 4), dtype))


def test_a_number_of_groups_is_an_integer():
    with pytest.raises(TypeError, match="group_norm: num_groups must be an integer"):
        refgrad.group_norm(draw(2, 5), draw(5), draw(5), num_groups=2.5)


@pytest.mark.parametrize("name", LAYERS)
def test_complex_operands_are_refused(name):
    with pytest.raises(TypeError, match="must be real"):
        layer(name, 2, 1e-5)[0](draw(2, 70) * 1j)
