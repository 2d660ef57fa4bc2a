"""Random compositions of sound rules are certified, and one planted fault in them is not."""

import jax.numpy as jnp
import numpy as np
import pytest

import refgrad as r
from tests.corpus.cases import unary

STEPS = [
    lambda h, w: r.tanh(h), lambda h, w: r.gelu(h), lambda h, w: r.relu(h), lambda h, w: r.abs(h),
    lambda h, w: r.softplus(h), lambda h, w: r.sin(3 * h), lambda h, w: r.softmax(h),
    lambda h, w: r.log_softmax(h, axis=0), lambda h, w: r.layer_norm(h, w[0], w[1]),
    lambda h, w: r.rms_norm(h, w[2]), lambda h, w: r.matmul(h, w), lambda h, w: r.add(h, w[0]),
    lambda h, w: r.multiply(h, w[1]), lambda h, w: r.maximum(h, w[2]), lambda h, w: r.sort(h),
    lambda h, w: r.cumsum(h, axis=0), lambda h, w: r.clip(h, -0.5, 1.0), lambda h, w: r.flip(h, 1),
    lambda h, w: r.subtract(h, r.max(h, 1, keepdims=True)),
    lambda h, w: r.divide(h, 1 + r.norm(h, axis=0)),
    lambda h, w: r.take(h, jnp.arange(len(h)) // 2, axis=0),
]  # fmt: skip


def composition(seed):
    rng = np.random.default_rng(seed)
    steps = [STEPS[i] for i in rng.integers(len(STEPS), size=4)]
    dtype = jnp.dtype(["float32", "float32", "bfloat16", "float16"][seed % 4])
    rows, width = rng.integers(2, 12), rng.integers(3, 12)

    def fn(h, w):
        for step in steps:
            h = step(h, w)
        return h

    return fn, tuple(rng.standard_normal((n, width)).astype(dtype) for n in (rows, width))


@pytest.mark.parametrize("seed", range(24))
def test_sound_compositions_are_certified(seed):
    r.assert_certified(*composition(seed))


@pytest.mark.parametrize("seed", range(0, 24, 4))
def test_a_fault_inside_is_found(seed):
    fn, args = composition(seed)
    leak = unary(lambda h: h, lambda g, h: 1.001 * g)
    assert r.certify(lambda h, w: fn(leak(h), w), args).findings[0].argnum == 0
