"""Linear algebra at singular, tiny and ill-conditioned matrices, and at repeated values."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg

import refgrad
from refgrad.rules.kernels import cholesky, elimination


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


@pytest.mark.parametrize(
    "kernel", [elimination.lu_factors, elimination.inverse_and_pivots, cholesky.cotangent]
)
def test_blocks_give_what_whole_matrices_do(kernel):
    a = normal(2, 7, 7, dtype=np.complex64)
    args = (
        [np.tril(a, -1) + 3 * np.eye(7, dtype=a.dtype), a] if kernel is cholesky.cotangent else [a]
    )

    def run(block):
        result = kernel(*args, block=block)
        return (
            (result[0], result[1].prod(-1)) if kernel is elimination.inverse_and_pivots else result
        )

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
        (lambda a: refgrad.sqrtm(a + jnp.triu(a) - jnp.tril(a)), 0.5),
        (lambda a: refgrad.logm(a + jnp.triu(a) - jnp.tril(a)), 0),
        (lambda a: refgrad.hermitian_function(jnp.sqrt, a), 0.5),
        (lambda a: refgrad.polar(a[:3])[0], 0),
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


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_complete_qr_differentiates_the_extra_columns_where_no_reflection_is_needed(dtype):
    a = np.triu(normal(5, 2)).astype(dtype)
    assert_right_gradient(lambda linalg, xp, a: linalg.qr(a, "complete")[0][:, 2:], a)


def test_qr_of_a_tall_matrix_has_no_slope_for_a_zero_pivot():
    a = normal(3, 2) * np.float32([1, 0])
    assert_right_gradient(lambda linalg, xp, a: linalg.qr(a, "r")[0], a)
    assert np.isnan(jax.grad(lambda a: refgrad.qr(a, "r")[1, 1])(a)).any()


@pytest.mark.parametrize(
    "function",
    [
        lambda a: refgrad.qr(a)[0],
        lambda a: refgrad.qr(a, "r"),
        lambda a: refgrad.lu(a)[1],
        lambda a: refgrad.slogdet(a)[1],
        refgrad.inv,
        refgrad.sqrtm,
        refgrad.logm,
        lambda a: refgrad.polar(a)[0],
    ],
)
def test_a_singular_matrix_gets_no_finite_gradient_where_there_is_none(function):
    a = np.diag(np.float32([0, 1, 2]))
    assert not np.isfinite(cotangent(function, a, normal(*jax.eval_shape(function, a).shape))).all()


def of_eigh(function):
    return lambda linalg, xp, a: function(xp, *linalg.eigh((a + adjoint(a)) / 2))


def of_svd(function, full_matrices=False):
    return lambda linalg, xp, a: function(xp, *linalg.svd(a, full_matrices))


def assert_nan_gradient(function, a):
    ours = functools.partial(function, refgrad, jnp)
    y = jax.eval_shape(ours, a)
    assert np.isnan(cotangent(ours, a, normal(*y.shape, dtype=y.dtype, seed=2))).any()


EIGENVALUES = np.float32([1, 1, 1, 3, 5, 5])
REPEATED_EIGENVALUES = [np.diag(EIGENVALUES), with_spectrum(EIGENVALUES, dtype=np.complex64)]
UNDETERMINED_BY_EIGH = {
    "projector": lambda xp, w, v: v[:, :3] @ adjoint(v[:, :3]),
    "masked projector": lambda xp, w, v: (v * (w > 2)) @ adjoint(v),
    "a repeated vector": lambda xp, w, v: abs(v[:, 0] + xp.roll(v[:, 0], 1)) ** 2,
    "projector and eigenvalues": lambda xp, w, v: v[:, :3] @ adjoint(v[:, :3]) * xp.sum(w**2),
    "reconstruction": lambda xp, w, v: (v * w) @ adjoint(v),
    "whitening": lambda xp, w, v: (v / xp.sqrt(w)) @ adjoint(v),
    "logarithm": lambda xp, w, v: (v * xp.log(w)) @ adjoint(v),
    "root and trace": lambda xp, w, v: (v * xp.sqrt(w)) @ adjoint(v) + xp.sum(w),
}


def test_a_function_of_repeated_eigenvalues_alone_is_right():
    for a in REPEATED_EIGENVALUES:
        assert_right_gradient(of_eigh(lambda xp, w, v: xp.sum(xp.exp(w))), a)


@pytest.mark.parametrize("name", UNDETERMINED_BY_EIGH)
def test_a_function_of_repeated_eigenvectors_is_nan(name):
    for a in REPEATED_EIGENVALUES:
        assert_nan_gradient(of_eigh(UNDETERMINED_BY_EIGH[name]), a)


EIGENVALUES_FROM_ELSEWHERE = {
    "eigvalsh": lambda a, v: refgrad.eigvalsh(a),
    "another eigh": lambda a, v: refgrad.eigh(a)[0],
    "Rayleigh quotients": lambda a, v: jnp.diagonal(adjoint(v) @ a @ v).real,
}


@pytest.mark.parametrize("source", EIGENVALUES_FROM_ELSEWHERE)
def test_eigh_is_right_or_nan_with_eigenvalues_from_elsewhere(source):
    def logarithm(linalg, xp, a):
        a = (a + adjoint(a)) / 2
        w, v = linalg.eigh(a)
        w = w if xp is np else EIGENVALUES_FROM_ELSEWHERE[source](a, v)
        return (v * xp.log(w)) @ adjoint(v)

    assert_right_gradient(logarithm, with_spectrum([1, 2, 4]))
    for a in (np.eye(2, dtype=np.float32), *REPEATED_EIGENVALUES):
        assert_nan_gradient(logarithm, a)


@pytest.mark.parametrize(
    "step",
    [
        lambda w, cut: w > cut,
        lambda w, cut: jnp.where(w > cut, 1, 0),
        lambda w, cut: jnp.heaviside(w - cut, 0.5),
    ],
    ids=["bool", "int", "float"],
)
def test_a_step_function_gives_a_projector_at_repeated_eigenvalues(step):
    def projector(linalg, xp, a):
        if xp is np:
            return of_eigh(UNDETERMINED_BY_EIGH["masked projector"])(linalg, xp, a)
        cut = refgrad.eigvalsh(a)[2:4].mean()
        return refgrad.hermitian_function(lambda w: step(w, cut), a)

    for a in (*REPEATED_EIGENVALUES, with_spectrum([0, 0, 0, 4, 4, 4])):
        assert_close(projector(refgrad, jnp, a), projector(np.linalg, np, a))
        assert_right_gradient(projector, a)


def test_cotangents_that_happen_to_be_zero_determine_nothing():
    """An off-diagonal entry of `log(a)` at `I` has the cotangents of a constant, but slope 1/2."""

    def entry(w, v):
        return ((v * jnp.log(w)) @ v.T)[0, 1]

    for g in jax.grad(entry, (0, 1))(*refgrad.eigh(jnp.eye(2))):
        np.testing.assert_array_equal(g, 0)
    assert np.isnan(jax.grad(lambda a: entry(*refgrad.eigh(a)))(jnp.eye(2))).all()


@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_unused_vectors_stay_unused_under_transformations(name):
    decompose, place = getattr(refgrad, name), int(name == "svd")

    def loss(a, decompose=decompose):
        return jnp.sum(decompose(a)[place] ** 2)

    def in_scan(a):
        return jax.lax.scan(lambda _, a: (None, loss(a)), None, a[None])[1].sum()

    a, forward_mode = jnp.eye(3), functools.partial(loss, decompose=refgrad.with_jvp(decompose))
    for f in (loss, jax.jit(loss), jax.checkpoint(loss), in_scan, forward_mode):
        assert_close(jax.grad(f)(a), 2 * a)
    assert_close(jax.grad(lambda a: jax.vmap(loss)(a).sum())(a[None]), 2 * a[None])
    assert_close(jax.jacfwd(forward_mode)(a), 2 * a)


def test_forward_mode_is_nan_for_the_repeated_vectors_alone():
    a, change = np.diag(np.float32([1, 1, 3])), np.ones((3, 3), np.float32)
    (_, v), (_, moved) = jax.jvp(refgrad.with_jvp(refgrad.eigh), (a,), (change,))
    assert np.isnan(moved[:, :2]).all()
    assert_close(moved[:, 2] * v[2, 2], [0.5, 0.5, 0])


def test_a_repeated_eigenvalue_spoils_no_other_matrix_of_the_batch():
    root = functools.partial(of_eigh(UNDETERMINED_BY_EIGH["whitening"]), refgrad, jnp)
    batch, g = np.float32([np.eye(2), np.diag([1, 4])]), np.ones((2, 2, 2), np.float32)
    assert_close(cotangent(jax.vmap(root), batch, g)[1], [[-1 / 2, -1 / 6], [-1 / 6, -1 / 16]])


def test_eigh_keeps_small_eigenvalues_apart_when_the_cotangent_does():
    graded = np.diag(np.float32([1e-9, 3e-9, 1]))
    got = cotangent(lambda a: refgrad.eigh(a)[1][0, 1], graded, 1.0)
    np.testing.assert_allclose(got[0, 1], 0.5 / 2e-9, rtol=1e-5)
    singular = with_spectrum([0, 0, 0, 1, 2])
    assert_right_gradient(of_eigh(UNDETERMINED_BY_EIGH["reconstruction"]), singular)
    assert_nan_gradient(of_eigh(lambda xp, w, v: (v * xp.exp(w)) @ v.T), singular)


def test_another_vector_has_a_gradient_only_where_the_repeated_values_are_parted():
    """At an exact tie, adding `V f(w) V^H` with `f = 0` there would leave its cotangents alone."""
    last = of_eigh(lambda xp, w, v: xp.outer(v[:, -1], v[:, -1]))
    assert_right_gradient(last, np.diag(np.float32([1, 1 + 2**-23, 3])))
    assert_right_gradient(last, with_spectrum([0, 0, 0, 1, 2]))
    assert_nan_gradient(last, np.diag(np.float32([1, 1, 3])))


def test_leading_pairs_have_a_gradient_where_rounding_parts_the_other_values():
    top = of_eigh(lambda xp, w, v: xp.outer(v[:, -1], v[:, -1]) * w[-1] / xp.sum(w))
    assert_right_gradient(top, with_spectrum([0, 0, 0, 1, 2]))
    truncated = of_svd(lambda xp, u, s, vh: (u[:, :2] * s[:2]) @ vh[:2], full_matrices=True)
    assert_right_gradient(truncated, with_spectrum([2, 1, 0, 0], (6, 4)))


SINGULAR_VALUES = np.float32([2, 2, 1, 1])
REPEATED_SINGULAR_VALUES = [
    np.eye(5, 4, dtype=np.float32) * SINGULAR_VALUES,
    with_spectrum(SINGULAR_VALUES, (4, 5), np.complex64),
]
UNDETERMINED_BY_SVD = {
    "polar factor": lambda xp, u, s, vh: u @ vh,
    "projector": lambda xp, u, s, vh: u[:, :2] @ adjoint(u[:, :2]),
    "a repeated vector": lambda xp, u, s, vh: abs(vh[0] + vh[0, ::-1] + xp.roll(vh[0], 1)) ** 2,
    "reconstruction": lambda xp, u, s, vh: (u * s) @ vh,
    "shrinkage": lambda xp, u, s, vh: (u * (s - 0.5)) @ vh / xp.sum(s),
    "rotation and stretch": lambda xp, u, s, vh: (u @ vh)[0] + (adjoint(vh) * s) @ vh,
}


def test_a_function_of_repeated_singular_values_alone_is_right():
    for a in REPEATED_SINGULAR_VALUES:
        assert_right_gradient(of_svd(lambda xp, u, s, vh: xp.sum(xp.exp(s))), a)


@pytest.mark.parametrize("name", UNDETERMINED_BY_SVD)
def test_a_function_of_repeated_singular_vectors_is_nan(name):
    for a in REPEATED_SINGULAR_VALUES:
        assert_nan_gradient(of_svd(UNDETERMINED_BY_SVD[name]), a)


SINGULAR_VALUES_FROM_ELSEWHERE = {
    "svdvals": lambda a, u, vh: refgrad.svdvals(a),
    "another svd": lambda a, u, vh: refgrad.svd(a, compute_uv=False),
    "Rayleigh quotients": lambda a, u, vh: jnp.diagonal(adjoint(u) @ a @ adjoint(vh)).real,
}


@pytest.mark.parametrize("source", SINGULAR_VALUES_FROM_ELSEWHERE)
def test_svd_is_right_or_nan_with_singular_values_from_elsewhere(source):
    def squared(linalg, xp, a):
        u, s, vh = linalg.svd(a, full_matrices=False)
        s = s if xp is np else SINGULAR_VALUES_FROM_ELSEWHERE[source](a, u, vh)
        return (u * s**2) @ vh

    assert_right_gradient(squared, with_spectrum([4, 2, 1], (4, 3)))
    zero_last = np.eye(3, 2, dtype=np.float32) * np.float32([1, 0])
    for a in (np.eye(2, dtype=np.float32), zero_last, *REPEATED_SINGULAR_VALUES):
        assert_nan_gradient(squared, a)


def test_polar_differentiates_a_rotation_whose_cotangent_is_a_pure_turn():
    q = with_spectrum([1, 1, 1], (3, 3))
    g = q @ (normal(3, 3) - normal(3, 3).T)
    assert_close(cotangent(lambda a: refgrad.polar(a)[0], q, g), g)


def test_a_step_function_gives_the_null_spaces_of_a_rank_deficient_matrix():
    def projectors(linalg, xp, a):
        if xp is np:
            u, _, vh = linalg.svd(a)
            left, right = u[:, 2:] @ u[:, 2:].T, vh[2:].T @ vh[2:]
        else:
            grams = a @ a.T, a.T @ a
            left, right = (refgrad.hermitian_function(lambda w: w < 0.5, x) for x in grams)
        return xp.hstack([left, xp.ones((6, 4)) @ right])

    assert_right_gradient(projectors, with_spectrum([2, 1, 0, 0], (6, 4)))
    assert_right_gradient(projectors, np.eye(6, 4, dtype=np.float32) * np.float32([2, 1, 0, 0]))


def test_svd_differentiates_the_range_of_a_rank_deficient_matrix():
    function = of_svd(lambda xp, u, s, vh: u[:, :2] @ u[:, :2].T, full_matrices=True)
    assert_right_gradient(function, with_spectrum([2, 1, 0, 0], (6, 4)))


@pytest.mark.parametrize(
    "function",
    [
        lambda linalg, xp, a: linalg.pinv(a),
        lambda linalg, xp, a: linalg.norm(a, "nuc"),
        lambda linalg, xp, a: xp.sum(linalg.svdvals(a) ** 3),
        lambda linalg, xp, a: xp.sum(linalg.eigvalsh(a @ adjoint(a)) ** 2),
    ],
    ids=["pinv", "nuclear norm", "svdvals", "eigvalsh"],
)
def test_ops_that_decompose_a_matrix_are_right_at_repeated_values(function):
    for a in REPEATED_SINGULAR_VALUES:
        assert_right_gradient(function, a)


def test_one_zero_singular_value_is_repeated_unless_the_matrix_is_real_and_square():
    rebuilt, square = of_svd(UNDETERMINED_BY_SVD["reconstruction"]), np.diag(np.float32([2, 1, 0]))
    assert_right_gradient(rebuilt, square)
    assert_nan_gradient(rebuilt, square.astype(np.complex64))
    assert_nan_gradient(rebuilt, np.pad(square, [(0, 1), (0, 0)]))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_the_extra_singular_vectors_have_a_gradient_only_as_a_space(dtype):
    a = normal(40, 2, dtype=dtype)
    assert_right_gradient(of_svd(lambda xp, u, s, vh: u[:, 2:] @ adjoint(u[:, 2:]) * s[0], True), a)
    assert_right_gradient(of_svd(lambda xp, u, s, vh: u[:, 2:] @ adjoint(u[:, 2:]), True), a)
    assert_nan_gradient(of_svd(lambda xp, u, s, vh: abs(u[:, 2]) ** 2, True), a)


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


def by_blocks(function, a, g):
    """A matrix function of mpmath's, and its cotangent: a block of it at twice the size."""
    n = len(a)
    with mpmath.workdps(40):
        both = function(mpmath.matrix(wide(np.block([[a, g.T], [0 * a, a]])).tolist()))
    both = np.array(both.tolist(), complex)
    return both[:n, :n], both[:n, n:].T


def rotation_by(angle):
    c, s = np.cos(angle), np.sin(angle)
    return np.array([[c, -s, 0], [s, c, 0], [0, 0, 1]])


@pytest.mark.parametrize("name", ["sqrtm", "logm"])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_sqrtm_and_logm_against_mpmath(name, dtype):
    matrices = [
        np.eye(3),
        with_spectrum([1, 1, 2], dtype=dtype),
        2 * np.eye(3) + np.eye(3, k=1),
        np.diag([1e-6, 1, 1e4]),
        np.array([[1, 100, 0], [0, 2, 1], [0, 0, 0.5]]),
        rotation_by(1.5),
        normal(3, 3, dtype=dtype) + 3 * np.eye(3),
    ]
    batch, g = np.array(matrices, dtype), normal(3, 3, dtype=dtype, seed=1)
    y, pull_back = jax.vjp(getattr(refgrad, name), batch)
    assert y.dtype == dtype
    for a, *got in zip(batch, y, *pull_back(np.broadcast_to(g, y.shape))):
        jax.tree.map(assert_close, tuple(got), by_blocks(getattr(mpmath, name), a, g))


def test_sqrtm_and_logm_of_a_rotation_near_a_half_turn_stay_real():
    a = np.float32(rotation_by(3.1))
    assert_close(refgrad.sqrtm(a), rotation_by(1.55))
    assert_close(refgrad.logm(a), [[0, -3.1, 0], [3.1, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize(("name", "f"), [("sqrtm", np.sqrt), ("logm", np.log)])
def test_a_negative_eigenvalue_needs_a_complex_matrix(name, f):
    function, values = getattr(refgrad, name), np.array([-2, -2, -1, 3.0])
    batch = np.float32(
        [with_spectrum(values), with_spectrum([-2, -2, 1, 3]), np.eye(4), np.full((4, 4), np.nan)]
    )
    y, pull_back = jax.vjp(function, batch)
    for x in (y, *pull_back(jnp.ones_like(y))):
        np.testing.assert_array_equal(np.isnan(x).mean((1, 2)), [1, 1, 0, 1])
    expected = with_spectrum(f(values + 0j), dtype=np.complex64)
    assert_close(function(with_spectrum(values, dtype=np.complex64)), expected)


def test_sqrtm_of_a_singular_matrix():
    x = normal(60, 20)
    root = refgrad.sqrtm(x @ x.T)
    assert_close(root @ root, x @ x.T, 1e-4)
    np.testing.assert_array_equal(refgrad.sqrtm(np.diag([0, 0, 4])), np.diag([0, 0, 2]))
    assert_close(refgrad.sqrtm(np.ones((4, 4), np.int32)), np.full((4, 4), 0.5), 1e-3)
    assert np.isnan(refgrad.sqrtm(np.eye(2, k=1))).all()  # it has no root


def divided_differences(f, w):
    with mpmath.workdps(60):
        w = [mpmath.mpf(float(x)) for x in w]
        rows = [[mpmath.diff(f, x) if x == y else (f(x) - f(y)) / (x - y) for x in w] for y in w]
    return np.array(rows, float)


@pytest.mark.parametrize(
    ("f", "exact", "w"),
    [
        (jnp.log, mpmath.log, [1e-9, 1e-7, 1, 2, 2, 2.000001, 2.001, 2.1, 2.7, 4]),
        (refgrad.exp, mpmath.exp, [-5, 0, 1e-8, 1e-4, 0.3, 1, 1, 5]),
        (lambda w: jnp.exp(w) - 1, mpmath.expm1, [0, 1e-8, 3e-8, 1e-5, 1]),
        (lambda w: 1000 + jnp.tanh(w), mpmath.tanh, [0, 1e-3, 0.1, 0.3]),
        (jnp.cos, mpmath.cos, [-9, -1, 1, 1.0001, 9]),
        (jax.nn.relu, lambda w: max(w, 0), [-1, -1, -1e-6, 1e-6, 3e-6, 1]),
        (lambda w: w > 1, lambda w: mpmath.mpf(w > 1), [0.5, 0.5, 0.99999, 1.00001]),
    ],
)
def test_hermitian_function_has_divided_differences_that_do_not_cancel(f, exact, w):
    a = np.diag(np.float32(w))
    got = cotangent(lambda a: refgrad.hermitian_function(f, a), a, np.ones_like(a))
    np.testing.assert_allclose(got, divided_differences(exact, np.diag(a)), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_hermitian_function_against_scipy(dtype):
    def evolved(linalg, xp, a):
        if xp is np:
            return scipy.linalg.expm(0.5j * (a + adjoint(a)))
        return refgrad.hermitian_function(lambda w: jnp.exp(1j * w), a)

    a = with_spectrum([-1, 1, 1, 2], dtype=dtype)
    assert_close(evolved(refgrad, jnp, a), evolved(None, np, a))
    assert_right_gradient(evolved, a)


def test_hermitian_function_differentiates_what_f_closes_over():
    a, g = with_spectrum([1, 1, 2]), normal(3, 3)

    def ours(t):
        y = refgrad.hermitian_function(lambda w: refgrad.exp(t[0] * w), a + t[1] * (g + g.T))
        return jnp.sum(y * g)

    def by_series(t):
        return jnp.sum(refgrad.expm(t[0] * (a + t[1] * (g + g.T))) * g)

    t = jnp.array([0.7, 0.0])
    assert_close(jax.grad(ours)(t), jax.grad(by_series)(t))
    assert_close(jax.jit(jax.vmap(jax.grad(ours)))(t[None])[0], jax.grad(by_series)(t))
    assert_close(jax.jit(jax.jacfwd(refgrad.with_jvp(ours)))(t), jax.grad(by_series)(t))
    assert_close(jax.jit(jax.hessian(ours))(t), jax.jit(jax.hessian(by_series))(t))


@pytest.mark.parametrize("sharded", [0, 1])
def test_hermitian_function_differentiates_a_closure_under_shard_map(sharded):
    def each(a, t):
        return refgrad.hermitian_function(lambda w: jnp.exp(2 * t.sum() * w), a).sum()[None]

    def loss(a, t):
        specs = tuple(jax.P("batch") if i == sharded else jax.P() for i in range(2))
        return jax.shard_map(each, mesh=mesh, in_specs=specs, out_specs=jax.P("batch"))(a, t).sum()

    mesh = jax.sharding.Mesh(jax.devices()[:2], "batch")
    w, t = (
        np.linspace(1, 2, mesh.size, dtype=np.float32),
        np.linspace(0.1, 0.3, mesh.size, dtype=np.float32),
    )
    rates = 2 * (t[:, None] if sharded else t.sum())
    slopes = 2 * w * np.exp(rates * w)
    g_a, g_t = jax.jit(jax.grad(loss, (0, 1)))(w[:, None, None], t)
    assert_close(g_a.ravel(), np.atleast_2d(rates * np.exp(rates * w)).sum(0))
    assert_close(g_t, slopes.sum(-1))


def test_hermitian_function_sees_a_closure_that_has_changed():
    state = {}

    def f(w):
        return state["scale"] * w

    def loss(scale):
        state["scale"] = scale
        return refgrad.hermitian_function(f, jnp.eye(2)).sum()

    assert (loss(1.0), loss(2.0), jax.grad(loss)(3.0), jax.grad(loss)(4.0)) == (2, 4, 2, 2)


def test_hermitian_function_refuses_a_third_derivative():
    def f(t):
        return refgrad.hermitian_function(jnp.exp, t * jnp.eye(2)).sum()

    with pytest.raises(NotImplementedError, match="third derivative"):
        jax.grad(jax.grad(jax.grad(f)))(1.0)


@pytest.mark.parametrize("side", ["right", "left"])
def test_polar_against_scipy(side):
    def both(linalg, xp, a):
        factors = (scipy.linalg if xp is np else linalg).polar(a, side)
        return xp.concatenate([x.ravel() for x in factors])

    for a in REPEATED_SINGULAR_VALUES:
        assert_close(both(refgrad, jnp, a), both(None, np, a))
        assert_right_gradient(both, a)


@pytest.mark.parametrize(
    "rebuilt",
    [
        lambda a: jnp.linalg.matrix_power(refgrad.sqrtm(a), 2),
        lambda a: refgrad.expm(refgrad.logm(a)),
        lambda a: refgrad.expm(refgrad.hermitian_function(jnp.log, a)) + (a - a.T) / 2,
        lambda a: jnp.matmul(*refgrad.polar(a)),
    ],
    ids=["sqrtm", "logm", "hermitian_function", "polar"],
)
def test_matrix_functions_have_second_derivatives_at_repeated_values(rebuilt):
    hessian = jax.jit(jax.hessian(lambda a: jnp.sum(rebuilt(a) ** 2) / 2))
    for a in (
        np.diag(np.float32([1, 1, 2])),
        with_spectrum([1, 1, 2]),
        with_spectrum([1, 1.001, 2]),
    ):
        assert_close(hessian(a).reshape(9, 9), np.eye(9), 1e-4)


@pytest.mark.parametrize(
    ("function", "usual", "other"),
    [
        (refgrad.det, np.geomspace(0.5, 2, 161), np.arange(161) > 0),
        (functools.partial(refgrad.pinv, rtol=0.1), [2, 1, 1e-7], [2, 1, 0.1]),
        (refgrad.expm, [2, 1, 0], [50, 1, 0]),
        (refgrad.logm, [2, 1, 1], [1e9, 1e8, 1e7]),
    ],
)
def test_one_matrix_does_not_change_the_bits_of_another(function, usual, other):
    a, b = with_spectrum(usual), with_spectrum(other)
    g = normal(*jax.eval_shape(function, np.stack([a, a])).shape)
    pull_back = jax.jit(lambda batch: cotangent(function, batch, g)[0])
    np.testing.assert_array_equal(pull_back(np.stack([a, a])), pull_back(np.stack([a, b])))


@pytest.mark.parametrize(
    "function",
    [
        lambda a: refgrad.svd(a[..., :1])[0],
        lambda a: refgrad.qr(a[..., :2], "r"),
        lambda a: refgrad.hermitian_function(lambda w: w ** jnp.arange(2.0).sum(), a),
        refgrad.logm,
    ],
)
def test_gradients_keep_their_type_under_shard_map(function):
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "batch"), jax.P("batch")
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
    assert jax.eval_shape(jax.grad(lambda a: mapped(a).sum()), normal(2, 3, 3)).shape == (2, 3, 3)


@pytest.mark.parametrize("name", ["svdvals", "slogdet", "det"])
def test_inference_does_no_more_than_jax(name):
    def work(function):
        return jax.jit(function).lower(normal(170, 170)).compile().cost_analysis()["bytes accessed"]

    assert work(getattr(refgrad, name)) <= work(getattr(jnp.linalg, name))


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
        (lambda a: refgrad.expm(a[:, :2], max_squarings=2.5), ValueError, "expm: max_squarings"),
        (refgrad.logm, ValueError, "logm: expected square"),
        (lambda a: refgrad.sqrtm(a[:, :2], 2), NotImplementedError, "sqrtm: blocksize"),
        (lambda a: refgrad.polar(a, "up"), ValueError, "polar: side"),
        (lambda a: refgrad.polar(a, method="newton"), ValueError, "polar: method"),
        (lambda a: refgrad.polar(a, max_iterations=1), NotImplementedError, "polar: eps and max"),
        (lambda a: refgrad.hermitian_function(a, a[:, :2]), TypeError, "f must be a function"),
        (lambda a: refgrad.hermitian_function(lambda w: w * a, a[:, :2]), ValueError, "one number"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3), np.float32))


def test_a_projector_at_repeated_eigenvalues_is_certified():
    def projector(a):
        return refgrad.hermitian_function(lambda w: w > 2, a)

    a = np.diag(np.float32([1, 1, 3]))
    specification = refgrad.core.rule_of(refgrad.hermitian_function).specification
    np.testing.assert_allclose(specification(lambda w: w > 2, a), np.diag([0, 0, 1]), atol=1e-6)
    refgrad.assert_certified(
        projector, (a,), reference=functools.partial(specification, lambda w: w > 2)
    )
