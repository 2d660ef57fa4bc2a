"""What the catalogue's generic tests cannot say about the creation ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refgrad


def test_one_hot_takes_two_values():
    def encoded(on, off):
        return refgrad.one_hot(np.array([2, -1, 0]), 3, on_value=on, off_value=off)

    y, pull_back = jax.vjp(encoded, 5.0, -1.0)
    np.testing.assert_array_equal(y, [[-1, -1, 5], [-1, -1, -1], [5, -1, -1]])
    assert pull_back(np.arange(9, dtype=np.float32).reshape(3, 3)) == (8, 28)


def test_one_hot_has_the_dtype_of_its_values_unless_told():
    assert refgrad.one_hot(1, 3, on_value=jnp.bfloat16(2)).dtype == jnp.bfloat16
    assert refgrad.one_hot(1, 3, dtype=bool).tolist() == [False, True, False]


@pytest.mark.parametrize(
    "copies",
    [
        lambda x: refgrad.full(1000, x),
        lambda x: refgrad.full_like(jnp.ones(1000, x.dtype), x),
        lambda x: refgrad.linspace(x, x, 1000),
        lambda x: refgrad.one_hot(np.zeros(1000, int), 2, on_value=x),
    ],
)
def test_half_types_accumulate_in_float32(copies):
    y, pull_back = jax.vjp(copies, jnp.bfloat16(1))
    assert pull_back(jnp.ones_like(y))[0] == 1000


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_linspace_rounds_each_point_once(dtype):
    expected = np.linspace(0, 1, 4097).astype(dtype)
    np.testing.assert_array_equal(refgrad.linspace(0, 1, 4097, dtype=dtype), expected)
    np.testing.assert_array_equal(refgrad.linspace(dtype(0), dtype(1), 4097), expected)


def test_an_end_of_linspace_does_not_reach_the_other():
    _, pull_back = jax.vjp(lambda a, b: refgrad.linspace(a, b, 3), 0.0, 1.0)
    assert pull_back(np.float32([1, 2, np.inf])) == (2, np.inf)


@pytest.mark.parametrize(
    "rounded",
    [
        lambda x: refgrad.full(2, x, int),
        lambda x: refgrad.full_like(np.arange(2), x),
        lambda x: refgrad.ones_like(x, int),
        lambda x: refgrad.linspace(x, 9, 3, dtype=int),
        lambda x: refgrad.one_hot(0, 2, on_value=x, dtype=int),
    ],
)
def test_an_integer_result_has_no_gradient(rounded):
    assert jax.grad(lambda x: x + rounded(x).sum())(1.5) == 1


def test_the_spacing_of_integer_points_has_a_gradient():
    assert jax.grad(lambda x: refgrad.linspace(0, x, 5, retstep=True, dtype=int)[1])(8.0) == 0.25
