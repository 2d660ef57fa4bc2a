"""Checks that no row of an op's operand changes the bits of another row."""

import jax
import numpy as np


def spoiled_rows(row):
    """Rows that send one kernel or another down its careful path."""
    yield from (row + 100, row * 1e25, row * 1e-25, row * 0, np.sort(row) * 50)
    for entry in 0, np.inf, -np.inf, np.nan:
        yield np.where(np.arange(row.size) == 1, entry, row)


def assert_rows_are_independent(function, x):
    """`function` gives a row or a number for each row of `x`."""
    g = np.random.default_rng(0).standard_normal(jax.eval_shape(function, x).shape, np.float32)

    def with_gradient(x, g):
        y, pull_back = jax.vjp(function, x)
        return y, pull_back(g)[0]

    def results(x):
        return [np.asarray(y)[1:] for y in (inference(x), *training(x, g))]

    inference, training = jax.jit(function), jax.jit(with_gradient)
    expected = results(x)
    assert all(np.isfinite(y).all() for y in expected)
    for row in spoiled_rows(x[0]):
        for got, before in zip(results(np.float32([row, *x[1:]])), expected):
            np.testing.assert_array_equal(got.view(np.uint32), before.view(np.uint32))
