"""Linear algebra at singular, tiny and ill-conditioned matrices, and at repeated values."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg

import refgrad
from refgrad.rules.kernels import elimination


def normal(*shape, dtype=np.float32, seed=0):
    real, imaginary = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def wide(a):
    return np.asarray(a, np.result_type(a.dtype, np.float64))


def adjoint(a):
    return a.conj().T


def with_spectrum(values, shape=None, dtype=np.float32):
    """A Hermitian matrix with these eigenvalues, or one of `shape` with these singular values."""
    k = len(values)
    m, n = shape or (k, k)
    u = np.linalg.qr(wide(normal(m, k, dtype=dtype))).Q
    v = np.linalg.qr(wide(normal(n, k, dtype=dtype, seed=1))).Q if shape else u
    return ((u * values) @ adjoint(v)).astype(dtype)


def cotangent(function, a, g):
    return jax.jit(lambda a, g: jax.vjp(function, a)[1](g)[0])(a, g)


def by_differences(function, a, g, step=1e-6):
    """JAX's cotangent of a NumPy function, by central differences in float64."""

    def along(unit):
        steps = step * unit * np.eye(a.size).reshape(-1, *a.shape)
        slopes = [np.sum(g * (function(wide(a) + e) - function(wide(a) - e))).real for e in steps]
        return np.reshape(slopes, a.shape) / (2 * step)

    return along(1) - 1j * along(1j) if np.iscomplexobj(a) else along(1)


def assert_close(got, expected, tolerance=1e-5):
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_right_gradient(function, a, tolerance=1e-4):
    """`function(linalg, xp, a)` has the gradient under refgrad that differences give NumPy's."""
    ours = functools.partial(function, refgrad, jnp)
    y = jax.eval_shape(ours, a)
    g = normal(*y.shape, dtype=y.dtype, seed=2)
    expected = by_differences(lambda a: function(np.linalg, np, a), a, g)
    assert_close(cotangent(ours, a, g), expected, tolerance)


def cofactors(a):
    def minor(i, j):
        rest = np.delete(np.delete(wide(a), i, 0), j, 1)
        return (-1) ** (i + j) * np.linalg.det(rest)

    return np.array([[minor(i, j) for j in range(len(a))] for i in range(len(a))])


def test_det_has_the_cofactors_as_its_gradient_at_any_rank():
    full = normal(7, 7)
    singular = [
        full * (np.arange(7) != 0),
        full * (np.arange(7) != 3)[:, None],
        full[:, [0, 0, 1, 2, 3, 4, 5]],
        np.eye(7, k=1),
        np.eye(7, k=1) + 1e-10 * np.eye(7),
        with_spectrum([2, 1, 1, 1, 1, 1, 0]),
    ]
    lower_rank = [full * (np.arange(7) > 1), np.ones((7, 7)), np.zeros((7, 7))]
    batch = np.array(singular + lower_rank, np.float32)
    got = cotangent(refgrad.det, batch, jnp.ones(len(batch)))
    for a, gradient in zip(singular, got):
        assert_close(gradient, cofactors(np.float32(a)))
    np.testing.assert_array_equal(got[len(singular) :], 0)


def test_det_keeps_cofactors_that_are_in_range_when_it_is_not():
    graded = np.diag([1e20, 1e-20, 1, 1])
    batch = np.array([1e-11 * normal(4, 4), 1e11 * normal(4, 4), graded], np.float32)
    got = cotangent(refgrad.det, batch, jnp.ones(3))
    np.testing.assert_allclose(got, [cofactors(a) for a in batch], rtol=1e-4)
    huge = 1e20 * batch[0] / 1e-11
    got = cotangent(refgrad.det, np.array([huge] * 3), jnp.array([0, 1e-30, 0]))
    np.testing.assert_allclose(got, [g * cofactors(huge) for g in (0, 1e-30, 0)], rtol=1e-4)


def test_det_of_a_large_singular_matrix_does_not_underflow_on_the_way():
    a = with_spectrum(np.geomspace(0.1, 10, 170), (170, 170))
    expected = np.linalg.det(wide(a)) * np.linalg.inv(wide(a)).T * (np.arange(170) == 3)
    y, pull_back = jax.vjp(refgrad.det, a * (np.arange(170) != 3))
    assert y == 0
    assert_close(pull_back(jnp.ones(()))[0], expected, 1e-3)


@pytest.mark.parametrize("name", ["lu_factors", "inverse_and_pivots", "cholesky_cotangent"])
def test_blocks_give_what_whole_matrices_do(name):
    a = normal(2, 7, 7, dtype=np.complex64)
    args = [np.tril(a, -1) + 3 * np.eye(7, dtype=a.dtype), a] if "cholesky" in name else [a]

    def run(block):
        result = getattr(elimination, name)(*args, block=block)
        return (result[0], result[1].prod(-1)) if "pivots" in name else result

    jax.tree.map(assert_close, *jax.jit(lambda: (run(3), run(7)))())


def test_the_blocked_inverse_is_as_accurate_as_the_condition_allows():
    x = np.linspace(0, 5, 60)
    a = np.float32(np.exp(-((x[:, None] - x) ** 2)) + 1e-4 * np.eye(60))
    got, _ = jax.jit(functools.partial(elimination.inverse_and_pivots, block=30))(a)
    assert_close(got, np.linalg.inv(wide(a)), np.linalg.cond(wide(a)) * np.finfo(np.float32).eps)


@pytest.mark.parametrize(
    ("function", "degree"),
    [
        (refgrad.inv, -1),
        (refgrad.pinv, -1),
        (lambda a: refgrad.pinv(a[:, :2]), -1),
        (lambda a: refgrad.solve_triangular(a, jnp.ones(4)), -1),
        (lambda a: refgrad.slogdet(a)[1], 0),
        (lambda a: refgrad.qr(a)[0], 0),
        (lambda a: refgrad.lu(a)[1], 0),
        (lambda a: refgrad.eigh(a, canonical=True)[1], 0),
        (lambda a: refgrad.svd(a[:3], canonical=True)[2], 0),
        (refgrad.cholesky, 0.5),
    ],
)
def test_tiny_and_huge_matrices_scale_their_gradients(function, degree):
    a, scales = with_spectrum([1, 2, 3, 4]), np.array([1, 1e-25, 1e25])
    g = normal(*jax.eval_shape(function, a).shape)
    batch, cotangents = [s * a for s in scales], [s**-degree * g for s in scales]
    got = cotangent(jax.vmap(function), np.float32(batch), np.float32(cotangents))
    for scale, gradient in zip(scales, got):
        assert_close(wide(gradient) * scale, got[0])


def test_slogdet_by_qr_has_the_same_gradient():
    a = normal(5, 5)
    got = cotangent(lambda a: refgrad.slogdet(a, method="qr").logabsdet, a, 1.0)
    assert_close(got, np.linalg.inv(wide(a)).T)


@pytest.mark.parametrize(
    "function",
    [lambda linalg, xp, a: linalg.qr(a)[1], lambda linalg, xp, a: linalg.qr(a)[0]],
    ids=["r", "q"],
)
def test_qr_allows_a_zero_last_pivot(function):
    assert_right_gradient(function, normal(3, 3) * np.float32([1, 1, 0]))


def test_lu_allows_a_zero_last_pivot_and_batches():
    a, g = normal(2, 3, 3) * np.float32([1, 1, 0]), normal(2, 3, 3, seed=1)
    expected = by_differences(lambda a: np.stack([scipy.linalg.lu(x)[2] for x in a]), a, g)
    assert_close(cotangent(lambda a: refgrad.lu(a)[2], a, g), expected)


def test_complete_qr_differentiates_the_null_space_where_no_reflection_is_needed():
    def projector(linalg, xp, a):
        rest = linalg.qr(a, "complete")[0][:, 2:]
        return rest @ rest.T

    assert_right_gradient(projector, np.eye(4, 2, dtype=np.float32))


def of_eigh(function):
    return lambda linalg, xp, a: function(xp, *linalg.eigh((a + adjoint(a)) / 2))


AT_REPEATED_EIGENVALUES = {
    "eigenvalues": lambda xp, w, v: xp.sum(xp.exp(w)),
    "projector": lambda xp, w, v: v[:, :3] @ adjoint(v[:, :3]),
    "another vector": lambda xp, w, v: abs(v[:, 3]) ** 2,
    "projector and eigenvalues": lambda xp, w, v: v[:, :3] @ adjoint(v[:, :3]) * xp.sum(w**2),
    "reconstruction": lambda xp, w, v: (v * w) @ adjoint(v),
    "whitening": lambda xp, w, v: (v / xp.sqrt(w)) @ adjoint(v),
    "root and eigenvalues": lambda xp, w, v: (v * xp.sqrt(w)) @ adjoint(v) / xp.sum(w),
}


@pytest.mark.parametrize("name", AT_REPEATED_EIGENVALUES)
def test_eigh_at_repeated_eigenvalues(name):
    values = np.float32([2, 2, 2, 3, 5, 5])
    function = of_eigh(AT_REPEATED_EIGENVALUES[name])
    assert_right_gradient(function, np.diag(values))  # exactly repeated
    assert_right_gradient(function, with_spectrum(values, dtype=np.complex64))  # up to rounding


def test_eigh_recovers_a_matrix_function_under_a_level_cotangent():
    root = of_eigh(lambda xp, w, v: (v * xp.sqrt(w)) @ v.T)
    got = cotangent(lambda a: root(refgrad, jnp, a), 4 * jnp.eye(3), jnp.ones((3, 3)))
    assert_close(got, np.full((3, 3), 0.25))


def test_eigh_keeps_small_eigenvalues_apart_when_the_cotangent_does():
    graded = np.diag(np.float32([1e-9, 3e-9, 1]))
    got = cotangent(lambda a: refgrad.eigh(a)[1][0, 1], graded, 1.0)
    np.testing.assert_allclose(got[0, 1], 0.5 / 2e-9, rtol=1e-5)
    rebuilt = of_eigh(AT_REPEATED_EIGENVALUES["reconstruction"])
    assert_right_gradient(rebuilt, with_spectrum([0, 0, 0, 1, 2]))


def test_no_rule_can_differentiate_every_function_at_a_repeated_eigenvalue():
    """An off-diagonal entry of `a - I` at `I` has the cotangents of a constant, but slope 1/2."""

    def entry(w, v):
        return ((v * (w - 1)) @ v.T)[0, 1]

    for g in jax.grad(entry, (0, 1))(*refgrad.eigh(jnp.eye(2))):
        np.testing.assert_array_equal(g, 0)
    np.testing.assert_array_equal(jax.grad(lambda a: entry(*refgrad.eigh(a)))(jnp.eye(2)), 0)


AT_REPEATED_SINGULAR_VALUES = {
    "polar factor": lambda xp, u, s, vh: u @ vh,
    "reconstruction": lambda xp, u, s, vh: (u * s) @ vh,
    "shrinkage": lambda xp, u, s, vh: (u * (s - 0.5)) @ vh / xp.sum(s),
    "projector": lambda xp, u, s, vh: u[:, :2] @ adjoint(u[:, :2]),
    "positive factor": lambda xp, u, s, vh: (adjoint(vh) * s) @ vh,
}


@pytest.mark.parametrize("name", AT_REPEATED_SINGULAR_VALUES)
def test_svd_at_repeated_singular_values(name):
    def function(linalg, xp, a):
        return AT_REPEATED_SINGULAR_VALUES[name](xp, *linalg.svd(a, full_matrices=False))

    values = np.float32([2, 2, 1, 1])
    assert_right_gradient(function, np.eye(5, 4, dtype=np.float32) * values)
    assert_right_gradient(function, with_spectrum(values, (4, 5), np.complex64))


def test_svd_differentiates_the_range_and_null_space_of_a_rank_deficient_matrix():
    def function(linalg, xp, a):
        u, s, vh = linalg.svd(a)
        truncated = (u[:, :2] * s[:2]) @ vh[:2]
        return xp.hstack([u[:, 2:] @ u[:, 2:].T, truncated, xp.ones((6, 4)) @ vh[2:].T @ vh[2:]])

    assert_right_gradient(function, with_spectrum([2, 1, 0, 0], (6, 4)))
    assert_right_gradient(function, np.eye(6, 4, dtype=np.float32) * np.float32([2, 1, 0, 0]))


def test_svdvals_has_slope_zero_at_zero():
    got = cotangent(refgrad.svdvals, np.diag(np.float32([3, 0])), jnp.ones(2))
    np.testing.assert_array_equal(got, [[1, 0], [0, 0]])


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("eigh", {}, (5, 5)),
        ("svd", {"full_matrices": False}, (5, 3)),
        ("svd", {"hermitian": True}, (4, 4)),
    ],
)
def test_vectors_have_the_phases_that_jax_gives_them(name, options, shape):
    def both(linalg):
        y, pull_back = jax.vjp(lambda a: getattr(linalg, name)(a, **options), a)
        return y, pull_back(jax.tree.map(lambda y: normal(*y.shape, dtype=y.dtype), y))

    a = normal(*shape, dtype=np.complex64)
    jax.tree.map(assert_close, *jax.jit(lambda: (both(refgrad), both(jnp.linalg)))())


def test_canonical_vectors_have_a_positive_largest_entry():
    a = normal(6, 3, dtype=np.complex64)
    u, s, vh = refgrad.svd(a, canonical=True)
    assert_close((u[:, :3] * s) @ vh, a)
    assert_close(adjoint(u) @ u, np.eye(6))
    for vectors in map(np.asarray, (u[:, :3], refgrad.eigh(a[:3], canonical=True).eigenvectors)):
        assert_close(vectors[abs(vectors).argmax(0), range(3)], abs(vectors).max(0))


def test_pinv_has_second_derivatives_at_repeated_singular_values():
    def hessian(invert):
        return jax.jit(jax.hessian(lambda a: jnp.sum(invert(a) ** 3)))(jnp.eye(2))

    assert_close(hessian(refgrad.pinv), hessian(jnp.linalg.inv))


def test_expm_against_mpmath():
    rotation = np.array([[0, 7.5, 0], [-7.5, 0, 0], [0, 0, 0]])
    skewed = np.array([[1, 1e4, 0], [0, -1, 1], [0, 0, 0.5]])
    batch = np.float32([1e-3 * normal(3, 3), 3 * normal(3, 3), rotation, skewed, -40 * np.eye(3)])
    g = normal(3, 3, seed=1)
    y, pull_back = jax.vjp(refgrad.expm, batch)
    for a, value, gradient in zip(batch, y, *pull_back(np.broadcast_to(g, y.shape))):
        with mpmath.workdps(40):
            both = mpmath.expm(mpmath.matrix(np.block([[a, g.T], [0 * a, a]]).tolist()))
        both = np.array(both.tolist(), float)
        assert_close(value, both[:3, :3])
        assert_close(gradient, both[:3, 3:].T)


def test_expm_is_nan_beyond_its_squarings():
    assert np.isnan(refgrad.expm(-1e3 * jnp.eye(2), max_squarings=2)).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (refgrad.inv, ValueError, "inv: expected square"),
        (lambda a: refgrad.svd(a[0]), ValueError, "svd: expected matrices"),
        (lambda a: refgrad.solve(a[:, :2], a[0]), ValueError, "solve: b must have shape"),
        (lambda a: refgrad.eigh(a[:, :2], "X"), ValueError, "eigh: UPLO"),
        (lambda a: refgrad.pinv(a, 0.1, rcond=0.1), ValueError, "pinv: .*only one"),
        (lambda a: refgrad.qr(a, "raw"), NotImplementedError, "qr: mode 'raw'"),
        (lambda a: refgrad.svd(a, subset_by_index=(0, 1)), NotImplementedError, "svd: subset"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3), np.float32))
