"""Indices, ids, shifts and counts mean the same in any integer dtype, however long the axis."""

import jax
import numpy as np
import pytest

import refgrad
from refgrad.ops.indexing import ROWS

SIZE = 2**15 + 300  # more than an int16 holds
MODES = ["fill", "clip"]


def column(x):
    return x[:, None]


def with_modes(name, call, modes=MODES):
    return {f"{name}-{mode}": lambda x, i, mode=mode: call(x, i, mode) for mode in modes}


def scattered(scatter):
    return lambda x, i, mode: scatter(column(x), column(i), column(x[: len(i)]), ROWS, mode=mode)


def segmented(reduce):
    return lambda x, i, mode: reduce(x[: len(i)], i, SIZE, mode=mode)


CALLS = {
    **with_modes("take", lambda x, i, mode: refgrad.take(x, i, mode=mode), [*MODES, "wrap"]),
    **with_modes("gather_nd", lambda x, i, mode: refgrad.gather_nd(x, i[None], mode=mode)),
    **with_modes("take_along_axis", lambda x, i, mode: refgrad.take_along_axis(x, i, 0, mode)),
    **with_modes("scatter_add", scattered(refgrad.scatter_add)),
    **with_modes("scatter_set", scattered(refgrad.scatter_set)),
    **with_modes("segment_sum", segmented(refgrad.segment_sum)),
    **with_modes("segment_max", segmented(refgrad.segment_max)),
    "dynamic_slice": lambda x, i: refgrad.dynamic_slice(x, i[-1:], (200,)),
    "dynamic_update_slice": lambda x, i: refgrad.dynamic_update_slice(x, x[:200], [i[-1]]),
    "roll": lambda x, i: refgrad.roll(x, i[-1]),
    "roll-twice": lambda x, i: refgrad.roll(x, i[1:3], (0, 0)),
    "repeat": lambda x, i: refgrad.repeat(x[:3], i[:3], total_repeat_length=SIZE),
    "one_hot": lambda x, i: refgrad.one_hot(i, SIZE, on_value=x[0], off_value=x[1]),
}


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
@pytest.mark.parametrize("name", CALLS)
def test_narrow_integers_act_as_int32(name, dtype):
    def evaluate(x, indices):
        y, pull_back = jax.vjp(lambda x: CALLS[name](x, indices), x)
        return y, *pull_back(np.arange(y.size, dtype=np.float32).reshape(y.shape) % 7)

    x, limits = np.arange(1, SIZE + 1, dtype=np.float32), np.iinfo(dtype)
    indices = np.array([5, 100, limits.max, 5, limits.min or limits.max], dtype)
    narrow, wide = jax.jit(lambda x, i: (evaluate(x, i), evaluate(x, i.astype(int))))(x, indices)
    for got, expected in zip(narrow, wide, strict=True):
        np.testing.assert_array_equal(got, expected)
