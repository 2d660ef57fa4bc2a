"""Every elementwise slope against mpmath, over the whole float32 range."""

import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import refgrad
from tests.ops.accuracy import BITS, Sweep, Truth, all_truths, ulps


@pytest.mark.parametrize("truth", all_truths(), ids=str)
def test_slope_is_within_the_bound(truth):
    sweep = Sweep(truth)
    for constant in (False, True):
        failures = sweep.failures(sweep.slopes_of(getattr(refgrad, truth.op), constant))
        assert not failures, "\n".join([f"{len(failures)} of {sweep.exact.size}", *failures[:12]])


@pytest.mark.parametrize("truth", all_truths(), ids=str)
def test_the_truth_is_the_op_and_its_slopes_are_its_own(truth):
    candidates = [(0.3125, 0.6875), (-1.625, 2.0), (2.375, -0.5625), (6.5, 1.25)]
    points = [point[: len(truth.slopes)] for point in candidates]
    with mp.workprec(BITS):
        points = [p for p in ([*map(mp.mpf, point)] for point in points) if truth.domain(*p)]
        values = [float(truth.value(*point)) for point in points]
        for point in points:
            for slope, orders in zip(truth.slopes, np.eye(len(point), dtype=int).tolist()):
                difference = mp.diff(truth.value, point, orders, h=2.0**-40)
                np.testing.assert_allclose(float(slope(*point)), float(difference), rtol=1e-12)
    got = getattr(refgrad, truth.op)(*np.array(points, np.float32).T, **truth.options)
    np.testing.assert_allclose(got, values, rtol=1e-5)


def test_a_slope_rebuilt_from_the_result_is_caught():
    sweep = Sweep(Truth("tanh", mp.tanh, [lambda x: mp.sech(x) ** 2]))
    assert sweep.failures(np.asarray(1 - jnp.tanh(sweep.points) ** 2))


@pytest.mark.parametrize(
    ("got", "exact", "expected"),
    [
        (1 + 3 * 2.0**-23, 1.0, 3),
        (0.0, 1e-40, 0),
        (0.0, 1e-37, np.inf),
        (np.nan, 0.0, np.inf),
        (np.inf, 1e38, np.inf),
    ],
)
def test_ulps(got, exact, expected):
    assert ulps(np.array(got), np.array(exact)) == expected
