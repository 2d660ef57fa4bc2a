"""The NumPy interpreter computes what XLA does, at the edges too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from refgrad.certifier import interpreter

EDGES = np.array([-np.inf, -3.5, -1, -0.3, -0.0, 0, 1e-9, 0.7, 1, 2, 40, np.inf, np.nan])
UNARY = (
    "abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor "
    "is_finite log log1p logistic neg rsqrt sign sin sinh sqrt square tan tanh"
)
BINARY = "add atan2 complex div eq ge gt le lt max min mul ne pow rem sub"


def assert_same(function, *args):
    with jax.enable_x64(True), np.errstate(all="ignore"):
        got = interpreter.interpreted(jax.make_jaxpr(function)(*args))(*args)
        for ours, theirs in zip(got, jax.tree.leaves(jax.jit(function)(*args)), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize("name", UNARY.split() + BINARY.split())
def test_elementwise(name):
    assert_same(getattr(lax, name), *np.meshgrid(EDGES, EDGES)[: 1 + (name in BINARY.split())])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.pad(x, 7.0, [(1, -1, 2), (-2, 0, 1), (0, 3, 0)]),
        lambda x: lax.pad(x[:0], 7.0, [(1, 1, 2), (0, 0, 0), (-1, -1, 0)]),
        lambda x: lax.dot_general(x, x, (((2,), (2,)), ((1,), (1,)))),
        lambda x: lax.dot_general(x, x.T, (((2, 0), (0, 2)), ((), ()))),
        lambda x: (lax.slice(x, (1, 0, 1), (2, 3, 4), (1, 2, 2)), lax.rev(x, (0, 2))),
        lambda x: (jnp.split(x, [1, 3], 2), jnp.concatenate([x, x], 1), x[:1].squeeze(0)),
        lambda x: (x.sum((0, 2)), x.max(1), x.min(), (x > 0).any(0), (x > 0).all(), (x > 0).sum()),
        lambda x: (
            lax.reshape(x, (4, 6), (2, 0, 1)),
            lax.broadcast_in_dim(x, (2, 5, 3, 4), (0, 2, 3)),
        ),
        lambda x: (
            jnp.where(x > 0, x**-3, jnp.arange(4.0)),
            lax.select_n(jnp.int32(2), x, -x, x * x),
        ),
        lambda x: (x.argmax(1), (x > 0).argmin(0)),
        lambda x: (jnp.signbit(x), lax.bitcast_convert_type(x, jnp.uint64) >> np.uint64(40)),
    ],
)
def test_structured(function):
    assert_same(function, np.random.default_rng(0).standard_normal((2, 3, 4)))


@pytest.mark.parametrize("function", [jnp.sort, lambda x: x.astype(int), lambda x: jnp.outer(x, x)])
def test_the_rest_is_left_to_the_compiler(function):
    assert interpreter.interpreted(jax.make_jaxpr(function)(np.ones(1000))) is None
