"""Edges and conventions of the special ops, and the values of those with a forward of their own."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import refgrad
from tests.ops.accuracy import BITS
from tests.ops.truths.special import TRUTHS

INF, NAN = np.inf, np.nan
TRUTH = {truth.op: truth for truth in TRUTHS}


def evaluate(name, *operands, cotangent=1.0):
    """The value, followed by each partial."""

    @jax.jit
    def run(operands, cotangent):
        y, pull_back = jax.vjp(getattr(refgrad, name), *operands)
        return y, *pull_back(jnp.full_like(y, cotangent))

    return np.array(run([jnp.asarray(x) for x in operands], cotangent))


@pytest.mark.parametrize(
    ("name", "point", "expected"),
    [
        ("erfinv", [-1.0], [-INF, INF]),
        ("ndtri", [0.0], [-INF, INF]),
        ("ndtri", [1.0], [INF, INF]),
        ("log_ndtr", [-INF], [-INF, INF]),
        ("log_ndtr", [INF], [0, 0]),
        ("gammaln", [0.0], [INF, -INF]),
        ("digamma", [0.0], [-INF, INF]),
        ("digamma", [-3.0], [NAN, INF]),
        ("digamma", [INF], [INF, 0]),
        ("betaln", [0.5, INF], [-INF, -INF, 0]),
        ("logit", [1.0], [INF, INF]),
        ("xlogy", [0.0, 0.0], [0, 0, 0]),
        ("xlogy", [0.0, -2.0], [0, 0, 0]),
        ("xlogy", [0.0, INF], [0, 0, 0]),
        ("xlogy", [2.0, 0.0], [-INF, -INF, INF]),
        ("xlog1py", [0.0, -1.0], [0, 0, 0]),
        ("xlog1py", [2.0, -1.0], [-INF, -INF, INF]),
        ("entr", [0.0], [0, INF]),
        ("entr", [-1.0], [-INF, 0]),
        ("rel_entr", [0.0, 0.0], [0, 0, 0]),
        ("rel_entr", [0.0, 2.0], [0, 0, 0]),
        ("rel_entr", [2.0, 0.0], [INF, 0, 0]),
        ("rel_entr", [-1.0, 2.0], [INF, 0, 0]),
        ("i0e", [0.0], [1, 0]),
        ("i0e", [INF], [0, 0]),
        ("i1e", [0.0], [0, 0.5]),
    ],
)
def test_edges_and_their_zero_cotangents(name, point, expected):
    got = evaluate(name, *([x, x] for x in point), cotangent=np.float32([1, 0]))
    np.testing.assert_allclose(got[:, 0], expected, rtol=2e-7)
    np.testing.assert_array_equal(got[1:, 1], 0)


@pytest.mark.parametrize("truth", TRUTHS, ids=str)
def test_nan_propagates(truth):
    operands = [[NAN, 0.0], [0.5, NAN]] if len(truth.slopes) == 2 else [[NAN]]
    value, *partials = evaluate(truth.op, *operands)
    assert np.isnan(value).all()
    assert np.isnan(partials).any(axis=0).all()


@pytest.mark.parametrize("truth", TRUTHS, ids=str)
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
    got = getattr(refgrad, truth.op)(*np.array(points, np.float32).T)
    np.testing.assert_allclose(got, values, rtol=1e-5, atol=1e-5)


HARD = {
    "erfinv": [[1e-9, 0.3, -0.9998588, 1 - 2**-23]],
    "log_ndtr": [[-1e15, -300, -10.5, -9.5, -1, 0, 0.5, 2]],
    "ndtri": [[2e-38, 1e-9, 0.3, 0.9]],
    "gammaln": [[1e-30, 0.5, 3, 1e30, -20.25, -0.99999]],
    "digamma": [[1e-15, 0.5, 1.4616, 1.46163, 3, 1e30, -20.25, -0.99999]],
    "betaln": [
        [1e-30, 0.5, 0.5, 3, 12, 1e6, 1e30, 1e-3, 2e37, -2.25, -20.5, 2.5e-38, -1.5],
        [2e-30, 0.75, 1e6, 11, 15, 2e6, 2, 1e20, 3e37, 40, 0.125, -1.5e-38, 1.5e-38],
    ],
    "rel_entr": [[1.0001, 1e-30, 1e30, 0.3], [1, 1e6, 1e-6, 0.6]],
    "i0e": [[1e-9, -1.4, 1.6, 5.4, -5.6, 30, 1e6, 1e20]],
    "i1e": [[1e-9, -1, 2, 5.4, -5.6, 30, 1e6, 1e20]],
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", HARD)
def test_slopes_and_own_values_keep_their_digits(name, dtype):
    """The error is not excused by the condition number here, and float64 is held to its own eps."""
    operands, truth = np.float32(HARD[name]).astype(dtype), TRUTH[name]
    with mp.workprec(BITS):
        points = [[mp.mpf(x) for x in point] for point in operands.T.tolist()]
        exact = np.array([[float(f(*p)) for p in points] for f in (truth.value, *truth.slopes)])
    with jax.enable_x64(dtype == "float64"):
        got = evaluate(name, *operands)
    rule = getattr(refgrad, name).rule
    own_forward = rule.forward or rule.op.twin is not rule.op.forward
    rows = slice(0 if own_forward else 1, None)
    np.testing.assert_allclose(got[rows], exact[rows], rtol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [("log_ndtr", 0.0, -2 / np.pi), ("ndtri", 0.5, 0.0), ("erfinv", 0.0, 0.0)],
)
def test_curvature_where_the_rule_changes_branch(name, x, expected):
    np.testing.assert_allclose(jax.hessian(getattr(refgrad, name))(x), expected, atol=1e-6)


def test_bad_arguments_raise():
    with pytest.raises(ValueError, match="log_ndtr: series_order"):
        refgrad.log_ndtr(1.0, series_order=31)
    with pytest.raises(TypeError, match="digamma: complex"):
        refgrad.digamma(1j)
