"""Points where autodiff is often wrong, with exact gradients (model-labelled, from mpmath)."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refgrad

POINTS = json.loads((Path(__file__).parents[1] / "data/hard_points.json").read_text())


def array(values):
    x = np.array(values)
    return x.astype(np.int32 if x.dtype.kind == "i" else np.float32)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("point", POINTS, ids=[point["op"] for point in POINTS])
def test_hard_point(point, compiled):
    options = {k: np.array(v) if isinstance(v, list) else v for k, v in point["kwargs"].items()}

    def function(*args):
        result = getattr(refgrad, point["op"])(*args, **options)
        return result[1] if point["op"] == "slogdet" else result

    def gradients(args, cotangent):
        y, pull_back = jax.vjp(function, *args)
        return pull_back(jnp.broadcast_to(cotangent, y.shape))

    run = jax.jit(gradients) if compiled else gradients
    got = run([array(x) for x in point["args"]], np.float32(point["cotangent"] or 1))
    for gradient, expected in zip(got, point["expected"], strict=True):
        if expected is not None:
            np.testing.assert_allclose(gradient, expected, rtol=point["rtol"], err_msg=point["why"])
