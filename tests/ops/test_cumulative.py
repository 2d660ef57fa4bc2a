"""Scans at ties, infinities and zeros, across the range, and on each path of their kernels."""

import itertools
import math
import operator
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refgrad
from refgrad.rules.numerics import scans
from tests.ops.rows import assert_rows_are_independent


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def puller(function):
    @jax.jit
    def run(x, g):
        y, pull_back = jax.vjp(function, x)
        return y, pull_back(g)[0]

    return lambda x, g: run(np.float32(x), np.float32(g))


@pytest.mark.parametrize(("shape", "axis"), [((9, 521), 1), ((521, 9), 0), ((11, 131, 3), 1)])
def test_an_infinity_reaches_only_the_sums_that_hold_it(shape, axis):
    x = draw(*shape)
    x[5, 7] = np.inf
    y, dx = puller(lambda x: refgrad.cumsum(x, axis))(x, x)
    np.testing.assert_allclose(y, np.cumsum(x, axis, float), atol=2e-5)
    np.testing.assert_allclose(np.flip(dx, axis), np.flip(x, axis).cumsum(axis, float), atol=2e-5)


def test_rounding_does_not_pile_up_in_a_long_sum():
    x = np.full((8, 20_000), 0.1, np.float32)
    y, _ = puller(lambda x: refgrad.cumsum(x, 1))(x, x)
    np.testing.assert_allclose(y, np.cumsum(x, 1, float), rtol=3e-6)


def test_running_products_are_exact_across_the_range():
    run, g = puller(refgrad.cumprod), [1, 0, 2, 3, 1]
    for x in np.float32(
        [
            [1e-30, 1e-20, 1e25, 1e15, 2.0],
            [1e30, 1e-25, 1e-30, 1e20, 1.0],
            [1e-30, 1e-10, 1e10, 1.0, 3.0],
            [1e-30, 1e-20, 0.5, 1.0, 0.0],
            [1e13, 0.0, 0.0, 1e30, 1e30],
            [1e-30, 0.0, 1e30, 1e25, 0.0],
        ]
    ):
        factors = [Fraction(float(factor)) for factor in x]
        partials = [
            sum(g[k] * math.prod(factors[:t] + factors[t + 1 : k + 1]) for k in range(t, 5))
            for t in range(5)
        ]
        products = list(itertools.accumulate(factors, operator.mul))
        for got, expected in zip(run(x, g), (products, partials)):
            np.testing.assert_allclose(got, np.array(expected, float), rtol=1e-6, atol=1.2e-38)


def test_a_long_running_product_comes_back_into_range():
    x = np.tile(np.repeat([0.5, 2.0], 300), (8, 1))
    y, dx = puller(lambda x: refgrad.cumprod(x, 1))(x, np.tile(np.arange(600) == 599, (8, 1)))
    np.testing.assert_array_equal(y[:, -1], 1)
    np.testing.assert_array_equal(dx, 1 / x)


@pytest.mark.parametrize(
    ("name", "reverse", "expected"),
    [
        ("cummax", False, [1, 14, 0, 0]),
        ("cummax", True, [0, 0, 7, 8]),
        ("cummin", False, [15, 0, 0, 0]),
    ],
)
def test_a_tie_goes_to_the_entry_scanned_first(name, reverse, expected):
    run = puller(lambda x: getattr(refgrad, name)(x, reverse=reverse))
    np.testing.assert_array_equal(run([1, 3, 3, 1], [1, 2, 4, 8])[1], expected)


def test_a_running_maximum_keeps_a_nan():
    x = draw(8, 521)
    x[2, 9] = np.nan
    y, dx = puller(lambda x: refgrad.cummax(x, 1))(x, np.ones_like(x))
    np.testing.assert_array_equal(y, np.maximum.accumulate(x, 1))
    np.testing.assert_array_equal(np.isnan(dx), np.isnan(y))


def test_cumlogsumexp_across_the_range():
    run, g = puller(refgrad.cumlogsumexp), np.array([1.0, 2.0, 3.0, 4.0])
    for x in np.array(
        [
            [1e8, 1e8, 1e8, 1e8],
            [-200, -199, 100, 101],
            [-np.inf, 1, -np.inf, 2],
            [-np.inf, -np.inf, -np.inf, -np.inf],
            [50, 0, 40, 49],
        ]
    ):
        expected = np.zeros(4)
        for k in range(4):
            if np.isfinite(peak := x[: k + 1].max()):
                weights = np.exp(x[: k + 1] - peak)
                expected[: k + 1] += g[k] * weights / weights.sum()
        y, dx = run(x, g)
        np.testing.assert_allclose(y, np.logaddexp.accumulate(x), rtol=1e-6)
        np.testing.assert_allclose(dx, expected, rtol=1e-6)


@pytest.mark.parametrize("reverse", [False, True])
def test_cumlogsumexp_at_plus_infinity(reverse):
    order = slice(None, None, -1 if reverse else 1)
    x, g = np.array([1, np.inf, 3e38, np.inf, 2]), np.array([1, 2, 4, 8, 16])
    y, dx = puller(lambda x: refgrad.cumlogsumexp(x, reverse=reverse))(x[order], g[order])
    np.testing.assert_array_equal(y[order], [1, np.inf, np.inf, np.inf, np.inf])
    np.testing.assert_array_equal(dx[order], [1, 2 + 4 + 12, 0, 12, 0])


@pytest.mark.parametrize("name", ["cummax", "cummin"])
def test_masked_padding_of_nan_does_not_leak(name):
    _, dx = puller(getattr(refgrad, name))([2, 2, np.nan, 1], [1, 2, 0, 0])
    np.testing.assert_array_equal(dx, [3, 0, 0, 0])


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax", "cumlogsumexp"])
@pytest.mark.parametrize(("shape", "axis"), [((3, 7), 1), ((64, 70), 1), ((64, 70), 0)])
def test_rows_are_independent(name, shape, axis):
    def scan(x):
        function = getattr(refgrad, name)
        return function(x, 1) if axis else function(x.T, 0).T

    assert_rows_are_independent(scan, 1 + draw(*shape) / 10)


def looped(a, b):
    steps = itertools.accumulate(zip(a, b), lambda h, ab: ab[0] * h + ab[1], initial=0.0)
    return np.array(list(steps)[1:])


def test_a_recurrence_never_multiplies_its_coefficients_together():
    a, b = np.array([1, 1e-30, 1e-30, 1e30, 1e30]), np.array([1e30, 0, 0, 0, 0])
    y, _ = puller(lambda b: refgrad.linear_recurrence(np.float32(a), b))(b, b)
    np.testing.assert_allclose(y, looped(a, b), rtol=1e-6)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_tree_that_accelerators_use(transposed, reverse, monkeypatch):
    monkeypatch.setattr(scans, "LONG", 0)
    a, b = draw(2, 6)
    matrix = np.eye(6) - (np.diag(a[:-1], 1) if reverse else np.diag(a[1:], -1))
    h = jax.jit(lambda a, b: scans.recurrence(a, b, 0, reverse, transposed=transposed))(a, b)
    np.testing.assert_allclose(h, np.linalg.solve(matrix.T if transposed else matrix, b), 1e-5)


def test_a_recurrence_needs_an_axis():
    with pytest.raises(ValueError, match="linear_recurrence: a or b must have an axis"):
        refgrad.linear_recurrence(jnp.ones(()), jnp.ones(()))
