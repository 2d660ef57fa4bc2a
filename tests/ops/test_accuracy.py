"""Every elementwise slope against mpmath, over the whole float32 range."""

import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import refgrad
from tests.ops.accuracy import Sweep, Truth, all_truths, ulps


@pytest.mark.parametrize("truth", all_truths(), ids=str)
def test_slope_is_within_the_bound(truth):
    sweep = Sweep(truth)
    for constant in (False, True):
        failures = sweep.failures(sweep.slopes_of(getattr(refgrad, truth.op), constant))
        assert not failures, "\n".join([f"{len(failures)} of {sweep.exact.size}", *failures[:12]])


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
