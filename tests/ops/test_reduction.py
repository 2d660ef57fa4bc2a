"""Reductions at kinks, under masks, and where squares and products leave the range."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refgrad
from refgrad.rules.numerics.scaling import power_of_two
from tests.ops.rows import assert_rows_are_independent


def value_and_gradient(function, *args, argnums=0):
    def total(*args):
        y = function(*args)
        return y.sum(), y

    gradient, y = jax.jit(jax.grad(total, argnums, has_aux=True))(*map(jnp.float32, args))
    return y, gradient


def gradient(function, *args, argnums=0):
    return value_and_gradient(function, *args, argnums=argnums)[1]


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def test_initial_shares_a_tie_evenly():
    got = gradient(lambda x, i: refgrad.min(x, initial=i), [1, 2, 1], 1, argnums=(0, 1))
    np.testing.assert_allclose(np.append(*got), np.array([1, 0, 1, 1]) / 3, rtol=1e-6)


def test_many_ties_share_evenly():
    x = np.round(draw(37, 131)).clip(-1, 1)
    expected = (x == 1) / (x == 1).sum(1, keepdims=True)
    np.testing.assert_allclose(gradient(lambda x: refgrad.max(x, 1), x), expected, rtol=1e-6)


def test_ties_share_a_median():
    np.testing.assert_array_equal(gradient(refgrad.median, [1, 2, 1, 5]), [0.25, 0.5, 0.25, 0])


@pytest.mark.parametrize("name", ["max", "min", "median", "var", "std", "norm", "logsumexp"])
def test_a_nan_propagates(name):
    y, dx = value_and_gradient(getattr(refgrad, name), [1, np.nan, 2])
    assert np.isnan(y)
    assert np.isnan(dx[1])


@pytest.mark.parametrize("name", ["sum", "mean", "var", "std", "max", "prod", "logsumexp"])
def test_masked_entries_have_no_gradient(name):
    options = {"initial": -np.inf} if name == "max" else {}
    x = np.float32([[np.nan, 1, 2], [np.inf, 3, 4]])
    where = np.array([[False, False, False], [False, True, True]])
    reduce = getattr(refgrad, name)
    dx = gradient(lambda x: reduce(x, axis=1, where=where, **options), x)
    np.testing.assert_array_equal(dx[~where], 0)
    np.testing.assert_allclose(dx[where], gradient(getattr(jnp, name, jax.nn.logsumexp), [3, 4]))


@pytest.mark.parametrize("rows", [2, 64], ids=["small", "large"])
def test_spreads_and_norms_across_the_range(rows):
    noise = draw(rows, 70)
    run = jax.jit(
        lambda x: [
            value_and_gradient(lambda x, f=f: f(x, axis=1), x)
            for f in (refgrad.std, refgrad.norm, refgrad.var)
        ]
    )
    outlier = noise + np.float32(1e6) * (np.arange(70) == 0)
    for x in noise, noise + 1.5, noise + 1e6, outlier, noise * 1e-30, noise * 1e25, noise * 2e37:
        wide = x.astype(float)
        deviations, std = wide - wide.mean(1, keepdims=True), wide.std(1)
        norm = np.linalg.norm(wide, axis=1)
        truths = [
            (std, deviations / (70 * std[:, None])),
            (norm, wide / norm[:, None]),
            (np.where(std > 1e20, np.inf, std**2).round(40), deviations / 35),
        ]
        for (y, dx), (value, slope) in zip(run(x), truths):
            np.testing.assert_allclose(y, value, rtol=2e-6)
            np.testing.assert_allclose(dx, slope, rtol=2e-6, atol=3e-7 * np.abs(slope).max())


@pytest.mark.parametrize("shape", [(4, 7), (4, 1031)])
def test_std_is_flat_at_any_constant(shape):
    x = np.broadcast_to(np.float32([[0.1], [1e-30], [3e38], [0]]), shape)
    for result in value_and_gradient(lambda x: refgrad.std(x, 1), x):
        np.testing.assert_array_equal(result, 0)


@pytest.mark.parametrize("order", [3, 0.5, -2])
@pytest.mark.parametrize("repeats", [1, 1400], ids=["small", "large"])
def test_power_norms_do_not_depend_on_scale(order, repeats):
    x = np.tile([3.0, -4.0, 1.0], repeats)
    norm = np.linalg.norm(x, order)
    run = jax.jit(lambda x: value_and_gradient(lambda x: refgrad.norm(x, order), x))
    for scale in 1e-25, 1, 1e25:
        y, dx = run(x * scale)
        np.testing.assert_allclose(y, norm * scale, rtol=1e-5)
        np.testing.assert_allclose(dx, np.sign(x) * (abs(x) / norm) ** (order - 1), rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "order"),
    [(3, 0), (3, 3), (3, np.inf), (3, -1), ((2, 3), 1), ((2, 3), 2), ((2, 3), "nuc")],
)
def test_every_norm_is_flat_at_zero(shape, order):
    for result in value_and_gradient(lambda x: refgrad.norm(x, order), np.zeros(shape)):
        np.testing.assert_array_equal(result, 0)


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 125), ("float64", 1021)])
def test_powers_of_two_are_exact(dtype, limit):
    exponents = np.arange(-limit, limit + 1)
    with jax.enable_x64(dtype == "float64"):
        powers = jax.jit(lambda e: power_of_two(e, dtype))(exponents)
    np.testing.assert_array_equal(powers, np.ldexp(1.0, exponents))


def test_products_are_exact_across_the_range():
    run = jax.jit(lambda x: value_and_gradient(refgrad.prod, x))
    for x in np.float32(
        [
            [1e30, 1e30, 1e-30, -1e-25],
            [1e-30, 1e-30, 1e30, 1e25],
            [1e-25, 1e-25, 1e20, 2.0],
            [1e-20, 1e-20, 3e-5, 2.0],
            [1e25, 1e25, 0.0, 1e-30],
            [1e-18, 1e-18, 1.0, 0.5],
        ]
    ):
        factors = [Fraction(float(factor)) for factor in x]
        partials = [math.prod(factors[:i] + factors[i + 1 :]) for i in range(4)]
        for got, expected in zip(run(x), (math.prod(factors), partials)):
            np.testing.assert_allclose(got, np.array(expected, float), rtol=1e-6, atol=1.2e-38)


def test_a_long_product_comes_back_into_range():
    x = np.tile(np.repeat([0.5, 2.0], 300), (8, 1))
    y, dx = value_and_gradient(lambda x: refgrad.prod(x, 1), x)
    np.testing.assert_array_equal(y, 1)
    np.testing.assert_array_equal(dx, 1 / x)


def test_a_zero_cotangent_hides_a_partial_that_overflows():
    dx = gradient(lambda x: refgrad.prod(x, 1)[1], [[1e-30, 1e30, 1e30], [1, 2, 3]])
    np.testing.assert_allclose(dx, [[0, 0, 0], [6, 3, 2]], rtol=1e-6)


def test_the_hessian_of_a_product_at_two_zeros():
    hessian = jax.jit(jax.hessian(refgrad.prod))(jnp.array([0.0, 3.0, 0.0]))
    np.testing.assert_array_equal(hessian, [[0, 0, 3], [0, 0, 0], [3, 0, 0]])


def test_a_zero_coefficient_has_a_slope_and_sets_no_scale():
    def function(a, b):
        return refgrad.logsumexp(a, b=b)

    y, (da, db) = value_and_gradient(function, [0, 1, 200], [2, 0, 0], argnums=(0, 1))
    np.testing.assert_allclose([y, *da, *db[:2]], [math.log(2), 1, 0, 0, 0.5, math.e / 2], 1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("var", "std", "norm", "prod", "logsumexp")),
        *(("norm", {"ord": order}) for order in (3, -2)),
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_are_independent(name, options, axis):
    x = 1 + draw(64, 70) / 10 if name == "prod" else draw(64, 70)
    reduce = getattr(refgrad, name)
    assert_rows_are_independent(lambda x: reduce(x if axis else x.T, axis=axis, **options), x)


def test_the_hessian_of_products_of_which_one_has_zeros():
    x = jnp.array([[0.0, 3.0, 0.0], [2.0, 4.0, 8.0]])
    hessian = jax.jit(jax.hessian(lambda x: refgrad.prod(x, 1).sum()))(x)
    np.testing.assert_allclose(hessian, jax.hessian(lambda x: jnp.prod(x, 1).sum())(x), atol=1e-6)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([1, np.inf], None, [0, 1]),
        ([np.finfo(np.float32).max, np.inf, -np.inf], None, [0, 1, 0]),
        ([np.inf, 1, np.inf], None, [0.5, 0, 0.5]),
        ([1, np.inf], [-2.0, 3.0], [0, 1]),
        ([np.inf, 1, np.inf], [1.0, 2.0, 3.0], [np.nan, 0, np.nan]),
    ],
)
def test_logsumexp_at_plus_infinity(a, b, expected):
    y, da = value_and_gradient(lambda a: refgrad.logsumexp(a, b=b and np.float32(b)), a)
    assert y == np.inf
    np.testing.assert_allclose(da, expected, rtol=1e-6)


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("repeats", [1, 1400], ids=["small", "large"])
def test_infinite_entries_share_the_gradient_of_a_norm(order, repeats):
    x = np.tile([[1, -np.inf, 3e38], [np.inf, 2, -np.inf]], (repeats, 1))
    y, dx = value_and_gradient(lambda x: refgrad.norm(x, order, axis=1), x)
    tie = 2 ** (1 / order - 1)
    np.testing.assert_array_equal(y, np.inf)
    np.testing.assert_allclose(dx[:2], [[0, -1, 0], [tie, 0, -tie]], rtol=1e-6)


@pytest.mark.parametrize(("order", "x"), [(3, [3e38, -3e38]), (0.5, [1e-30, 1e30])])
def test_a_power_norm_has_its_gradient_at_the_ends_of_the_range(order, x):
    expected = np.sign(x) * (np.abs(x) / np.linalg.norm(x, order)) ** (order - 1)
    np.testing.assert_allclose(gradient(lambda x: refgrad.norm(x, order), x), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "reduce", [refgrad.max, refgrad.min, refgrad.median, lambda x, axis: refgrad.norm(x, 1, axis)]
)
def test_a_nan_in_a_discarded_row_does_not_leak(reduce):
    dx = gradient(lambda x: reduce(x, 1)[1], [[1, np.nan, 2], [3, 5, 4]])
    np.testing.assert_array_equal(dx[0], 0)


@pytest.mark.parametrize("offset", [np.uint8(200), np.int8(-100)])
def test_a_narrow_offset_does_not_wrap(offset):
    x = draw(300, 300)
    y, dx = value_and_gradient(lambda x: refgrad.trace(x, offset), x)
    np.testing.assert_allclose(y, np.trace(x, int(offset)), atol=1e-4)
    np.testing.assert_array_equal(dx, np.eye(300, k=int(offset)))


def test_a_zero_cotangent_hides_a_slope_in_b_that_overflows():
    a = np.float32([[0, 200], [0, 0]])
    db = gradient(lambda b: refgrad.logsumexp(a, 1, b)[1], [[1, 0], [1, 1]])
    np.testing.assert_array_equal(db, [[0, 0], [0.5, 0.5]])


def test_weights_at_a_large_mean():
    dw = gradient(lambda w: refgrad.average(np.float32([0, 1, 3]) + 1e6, weights=w), [1, 1, 1])
    np.testing.assert_allclose(dw, np.array([-4, -1, 5]) / 9, rtol=1e-6)


def test_half_precision_sums_do_not_stall():
    x = jnp.ones(1000, jnp.bfloat16)
    dinitial = jax.grad(lambda i: refgrad.sum(x[None], 0, initial=i).sum())(x[0])
    assert dinitial == 1000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: refgrad.var(x, ddof=1, correction=1), "var: give ddof or correction"),
        (lambda x: refgrad.std(x, dtype=jnp.int32), "std: dtype must be a float"),
        (lambda x: refgrad.var(x * 1j, dtype=jnp.float32), "var: dtype must be complex"),
        (lambda x: refgrad.median(x, overwrite_input=True), "median: .*overwrite_input"),
        (lambda x: refgrad.prod(x, axis=2), "prod: axis 2 is out of bounds"),
        (lambda x: refgrad.norm(x, 3), "norm: 3 is not an order of a matrix norm"),
        (lambda x: refgrad.norm(x, "nuc", axis=0), "not an order of a vector norm"),
        (lambda x: refgrad.norm(x[None], 1), "one axis for vectors or two for matrices"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "int32"], ids=["kernel", "specification"])
def test_errors(call, message, dtype):
    with pytest.raises(ValueError, match=message):
        call(jnp.ones((3, 4), dtype))
