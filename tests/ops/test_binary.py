import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refgrad

INF, NAN = np.inf, np.nan


def partials(function, *args, g=1.0):
    @jax.jit
    def run(args, g):
        y, pull_back = jax.vjp(function, *args)
        return pull_back(jnp.broadcast_to(g, y.shape))

    return np.array(run([np.float32(x) for x in args], np.float32(g)))


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("maximum", ([1, INF, 2, NAN], [1, INF, 1, 0]), [[0.5, 0.5, 1, NAN], [0.5, 0.5, 0, NAN]]),
        ("minimum", ([1, 2, 0], [1, 1, NAN]), [[0.5, 0, NAN], [0.5, 1, NAN]]),
        (
            "clip",
            ([1, 0, 2, 1, NAN], [1, 1, 1, 2, 0], [1, 1, 1, 1, 1]),
            [[1 / 3, 0, 0, 0, NAN], [1 / 3, 0.5, 0, 0, NAN], [1 / 3, 0.5, 1, 1, NAN]],
        ),
        ("copysign", ([0, 2, -2], [1, -0.0, -1]), [[0, -1, 1], [0, 0, 0]]),
        ("hypot", ([0, INF, 3e38], [0, 1, 3e38]), [[0, 1, 0.5**0.5], [0, 0, 0.5**0.5]]),
        ("arctan2", ([0, INF, 1], [0, 1, -INF]), [[0, 0, 0], [0, 0, 0]]),
        (
            "logaddexp",
            ([-INF, -INF, INF, INF, NAN], [-INF, 0, INF, 0, 0]),
            [[0, 0, 0.5, 1, NAN], [0, 1, 0.5, 0, NAN]],
        ),
        ("logaddexp2", ([-INF, 1e30, 1], [-INF, 1e30, 0]), [[0, 0.5, 2 / 3], [0, 0.5, 1 / 3]]),
        # float32's 0.1 is a little over a tenth, so it goes into 1 only nine times
        ("remainder", ([1, -3e38, 6], [0.1, 2e38, 3]), [[1, 1, 1], [-9, 2, -2]]),
        ("power", ([0, 0, 0, INF], [0, 1, 0.5, -1]), [[0, 1, INF, 0], [0, 0, 0, 0]]),
        ("power", ([-2, -2, -2], [2, -1, 0.5]), [[-4, -0.25, NAN], [NAN, NAN, NAN]]),
    ],
)
def test_kinks_and_edges(name, args, expected):
    np.testing.assert_allclose(partials(getattr(refgrad, name), *args), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("divide", ([1e30, 1, 0], [1e-30, 0, 0])),
        ("power", ([0, 1e-25, 1e30], [0.5, -1, 3])),
        ("remainder", ([1e30], [1e-30])),
        ("arctan2", ([2e-38], [2e-38])),
    ],
)
def test_a_zero_cotangent_gives_zero_at_an_infinite_slope(name, args):
    np.testing.assert_array_equal(partials(getattr(refgrad, name), *args, g=0), 0)


@pytest.mark.parametrize(
    "function",
    [refgrad.maximum, lambda x, y: refgrad.where(x > y, x, y), lambda x, y: refgrad.clip(x, y)],
)
def test_an_operand_that_loses_ignores_an_infinite_cotangent(function):
    np.testing.assert_array_equal(partials(function, 1, 2, g=INF), [0, INF])


def test_power_slope_is_accurate_when_every_result_is_in_range():
    rng = np.random.default_rng(0)
    x, y = np.float32([np.exp(rng.uniform(-10, 10, 500)), rng.uniform(-5, 5, 500)])
    exact = y * x.astype(float) ** (y.astype(float) - 1)
    np.testing.assert_allclose(partials(refgrad.power, x, y)[0], exact, rtol=4e-7)


@pytest.mark.parametrize("kind", [int, float, np.array])
@pytest.mark.parametrize(("x", "y"), [(1e-30, 2), (7e-20, -1), (0.4, 100), (2.44, -100), (-3, 0)])
def test_power_slope_outlives_an_underflow(kind, x, y):
    exact = y * float(np.float32(x)) ** (y - 1)
    (got,) = partials(lambda x: refgrad.power(x, kind(y)), x)
    np.testing.assert_allclose(got, exact, rtol=3e-5)


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize(("y", "expected"), [(0, 0), (1, 0), (2, 2), (3, 0)])
def test_power_has_the_curvature_of_a_polynomial_at_zero(kind, y, expected):
    assert jax.jit(jax.grad(jax.grad(lambda x: refgrad.power(x, kind(y)))))(0.0) == expected


def test_power_keeps_the_parity_of_an_exponent_that_a_half_type_cannot_hold():
    assert refgrad.power(jnp.bfloat16(-1), np.array([257])) == -1


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "maximum"])
def test_a_broadcast_half_cotangent_is_summed_in_float32(name):
    ones = jnp.ones(1000, jnp.bfloat16)
    _, pull_back = jax.vjp(lambda y: getattr(refgrad, name)(ones, y), jnp.bfloat16(2))
    assert abs(pull_back(ones)[0]) == 1000


def test_where_refuses_to_find_indices():
    with pytest.raises(ValueError, match=r"where: only the form where\(condition, x, y\)"):
        refgrad.where(np.array([True]), size=1)


def test_no_entry_of_a_power_changes_the_bits_of_another():
    x, y = np.random.default_rng(0).uniform(0.1, 4, (2, 200))
    with_a_zero = np.concatenate([[0], x[1:]])
    before, after = (partials(refgrad.power, base, y)[:, 1:] for base in (x, with_a_zero))
    np.testing.assert_array_equal(before, after)


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("power", ([0.5, 2, 0], [INF, -INF, INF]), [[0, 0, 0], [0, 0, 0]]),
        ("power", ([0], [-1]), [[-INF], [0]]),
        ("remainder", ([2, -2, 2], [INF, INF, -INF]), [[1, 1, 1], [0, 1, 1]]),
    ],
)
def test_partials_take_their_limits(name, args, expected):
    np.testing.assert_array_equal(partials(getattr(refgrad, name), *args), expected)
