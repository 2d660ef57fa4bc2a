"""What the catalogue's generic tests cannot say about the indexing ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import refgrad
from refgrad.ops.indexing import BLOCKS, ROWS
from refgrad.rules.kernels import ranking

INF, NAN = np.inf, np.nan
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def gradients(function, *args, g=None):
    def run(args):
        y, pull_back = jax.vjp(function, *args)
        return pull_back(jnp.ones_like(y) if g is None else jnp.asarray(g, y.dtype))

    return jax.jit(run)([np.float32(x) if isinstance(x, list) else x for x in args])


@pytest.mark.parametrize(("dtype", "width"), [(jnp.float32, 1), (jnp.bfloat16, 8)])
@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("fill", [0, 0, 1, 0, 0, 2]),
        ("clip", [10, 0, 1, 0, 0, 4]),
        ("wrap", [0, 4, 1, 0, 0, 10]),
    ],
)
def test_take_sends_the_gradient_to_the_entry_that_it_read(mode, expected, dtype, width):
    def taken(x):
        return refgrad.take(x, np.array([2, -1, 7, -7], np.int8), 0, mode=mode)

    (got,) = gradients(taken, jnp.ones((6, width), dtype), g=np.outer([1, 2, 4, 8], [1] * width))
    np.testing.assert_array_equal(got, np.outer(expected, [1] * width))


HITS = np.zeros(1000, np.int32)


@pytest.mark.parametrize("rows", [2, 2000])
@pytest.mark.parametrize(
    "read",
    [
        lambda x: refgrad.take(x, HITS, 0),
        lambda x: refgrad.gather_nd(x, HITS[None]),
        lambda x: refgrad.take_along_axis(x, HITS[:, None], 0),
    ],
)
def test_repeated_reads_of_a_half_type_accumulate_in_float32(read, rows):
    (got,) = gradients(read, jnp.ones((rows, 8), jnp.bfloat16))
    assert got.dtype == jnp.bfloat16
    np.testing.assert_array_equal(got, np.outer(np.arange(rows) == 0, [1000] * 8))


@pytest.mark.parametrize("mode", ["fill", "clip"])
@pytest.mark.parametrize(
    "read",
    [
        lambda x, i, mode: refgrad.take(x, i, 1, mode=mode),
        lambda x, i, mode: refgrad.gather_nd(x, i[None], 1, mode=mode),
        lambda x, i, mode: refgrad.take_along_axis(x, i[..., None], 1, mode),
        lambda x, i, mode: refgrad.take_along_axis(x[:1], i[:, :1, None], 1, mode),
    ],
)
def test_a_large_half_table_gets_the_gradient_of_a_float32_one(read, mode):
    indices = np.array([[3, -1, 19, 40], [3, -40, 0, 3]])

    def loss(x):
        y = read(x, indices, mode)
        return y * (jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) % 7)

    half, full = (gradients(loss, jnp.ones((2, 20, 8), t))[0] for t in (jnp.bfloat16, jnp.float32))
    np.testing.assert_array_equal(half, full)


def test_repeated_writes_of_a_half_type_accumulate_in_float32():
    ones = jnp.ones((1000, 1), jnp.bfloat16)
    assert refgrad.segment_sum(ones, HITS) == 1000
    assert refgrad.scatter_add(0 * ones[:1], HITS[:, None], ones, ROWS) == 1000


def test_gather_nd_has_relays_meaning():
    indices = np.array([[1, 0], [2, -1]])
    np.testing.assert_array_equal(refgrad.gather_nd(X, indices), [X[1, 2], X[0, 2]])
    np.testing.assert_array_equal(refgrad.gather_nd(X, indices, 1), [X[0, 1, 2], X[1, 0, 3]])


def test_strided_slice_has_relays_meaning():
    sliced = refgrad.strided_slice
    np.testing.assert_array_equal(sliced(X, [0, 9], [1, -9], [1, -2]), X[:1, ::-2])
    np.testing.assert_array_equal(sliced(X, [1], [3], axes=[-1]), X[..., 1:3])
    np.testing.assert_array_equal(sliced(X, [1, -2], [-1, 2], slice_mode="size"), X[1:, 1:])


def test_the_last_window_wins_in_scatter_set():
    rng = np.random.default_rng(0)
    corners = rng.integers(-1, 5, (9, 2))
    operand = np.arange(25, dtype=np.float32).reshape(5, 5)
    updates = np.arange(25, 61, dtype=np.float32).reshape(2, 9, 2)
    expected = operand.copy()
    for turn, (i, j) in enumerate(corners):
        if 0 <= i < 4 and 0 <= j < 4:
            expected[i : i + 2, j : j + 2] = updates[:, turn]

    def written(operand, updates):
        return refgrad.scatter_set(operand, corners, updates, BLOCKS)

    np.testing.assert_array_equal(written(operand, updates), expected)
    for x, got in zip((operand, updates), gradients(written, operand, updates, g=expected)):
        np.testing.assert_array_equal(got, np.where(np.isin(x, expected), x, 0))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, bool])
def test_scatter_set_leaves_no_trace_of_what_it_replaces(dtype):
    lost, kept = (NAN, -0.0) if dtype is np.float32 else (1, 0)
    operand, updates = np.array([[lost], [lost]], dtype), np.array([[lost], [kept]], dtype)
    got = refgrad.scatter_set(operand, np.array([[0], [0]]), updates, ROWS)
    assert np.asarray(got[0]).tobytes() == updates[1].tobytes()


def test_segment_max_at_ties_masks_and_nan():
    data = [2, 2, 1, -INF, -INF, NAN, 5, NAN]
    ids = np.array([0, 0, 0, 1, 1, 3, 3, 9])
    (got,) = gradients(lambda x: refgrad.segment_max(x, ids, 4), data)
    np.testing.assert_array_equal(got, [0.5, 0.5, 0, 0, 0, NAN, 0, 0])


@pytest.mark.parametrize("reduce", [refgrad.segment_sum, refgrad.segment_max])
def test_the_number_of_segments(reduce):
    assert reduce(np.float32([1, 2]), np.array([2, 0])).shape == (3,)
    (got,) = gradients(lambda x: reduce(x, np.array([0, 1]), 0), [1, 2])
    np.testing.assert_array_equal(got, [0, 0])
    with pytest.raises(TypeError, match="num_segments must be given"):
        jax.jit(reduce)(np.float32([1, 2]), np.array([2, 0]))


def awkward(shape, dtype):
    """Ties, neighbouring floats, both zeros, infinities and NaNs of both signs."""
    rng, eps = np.random.default_rng(0), float(jnp.finfo(dtype).eps)
    pool = np.concatenate([1 + eps * np.arange(4), rng.standard_normal(40), [0, INF, NAN]])
    pool = np.concatenate([pool, -pool]).astype(dtype)
    x = rng.choice(pool, shape)
    x[0] = rng.choice([-0.0, 0.0], shape[1:])
    return x


SORTED_SHAPES = [
    ((2, 1), "float32"),
    ((3, 1024), "float32"),
    ((3, 1025), "float32"),
    ((301, 7), "float32"),
    ((1500, 2), "bfloat16"),
    ((2, 70000), "float32"),
    ((2, 70000), "float16"),
    ((30, 100), "float64"),
]


@pytest.mark.parametrize(("shape", "dtype"), SORTED_SHAPES, ids=str)
def test_the_packed_sort_is_numpys_stable_sort(shape, dtype):
    with jax.enable_x64(dtype == "float64"):
        x = awkward(shape, jnp.dtype(dtype))
        expected = np.argsort(x.astype(float), kind="stable")
        np.testing.assert_array_equal(jax.jit(ranking.packed_argsort)(x), expected)


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((3, 5), 5, "float32"),
        ((9, 64), 64, "float32"),
        ((9, 77), 77, "bfloat16"),
        ((9, 1000), 60, "float32"),
        ((3, 4200), 300, "float16"),
        ((9, 100), 8, "float64"),
    ],
    ids=str,
)
def test_the_tournament_is_xlas_top_k(shape, k, dtype):
    with jax.enable_x64(dtype == "float64"):
        x = awkward(shape, jnp.dtype(dtype))
        got = jax.jit(ranking.tournament, static_argnums=1)(x, k)
        np.testing.assert_array_equal(got, lax.top_k(x, k)[1])


@pytest.mark.parametrize(
    "ranked",
    [
        refgrad.sort,
        lambda x: refgrad.sort(x, 0, descending=True),
        lambda x: refgrad.top_k(x, 50)[0],
        lambda x: refgrad.top_k(x, 3, axis=0, mode="smallest")[0],
        lambda x: refgrad.top_k(x.ravel(), ranking.MOST_ROUNDS + 1)[0],
    ],
)
def test_differentiating_changes_no_bit_of_a_ranking(ranked):
    x = awkward((12, 100), np.float32)
    plain, tuned = jax.jit(lambda x: (ranked(x), jax.vjp(ranked, x)[0]))(x)
    assert np.asarray(plain).tobytes() == np.asarray(tuned).tobytes()


@pytest.mark.parametrize(
    ("ranked", "g", "expected"),
    [
        (refgrad.sort, [1, 2, 3, 4], [3, 1, 4, 2]),
        (lambda x: refgrad.sort(x, descending=True), [1, 2, 3, 4], [2, 4, 1, 3]),
        (lambda x: refgrad.top_k(x, 1)[0], [1], [1, 0, 0, 0]),
        (lambda x: refgrad.top_k(x, 3, mode="smallest")[0], [1, 2, 3], [3, 1, 0, 2]),
    ],
)
def test_a_tie_goes_by_position(ranked, g, expected):
    np.testing.assert_array_equal(gradients(ranked, [7, 5, 7, 5], g=g)[0], expected)


def test_the_smallest_integers():
    best, positions = refgrad.top_k(np.array([3, 0, 200], np.uint8), 2, mode="smallest")
    assert (best.tolist(), positions.tolist()) == ([0, 3], [1, 0])


@pytest.mark.parametrize("count", [1, 2, 33, 34, 35, 66, 67])
@pytest.mark.parametrize("options", [{}, {"left": -1, "right": 2}, {"period": 0.75}], ids=str)
def test_interp_against_numpy(count, options):
    rng = np.random.default_rng(count)
    xp, fp = np.sort(rng.choice(512, count, replace=False)) / 1024, rng.standard_normal(count)
    x = np.arange(-100, 1100) / 1024
    got = refgrad.interp(x, xp, fp, **options)
    np.testing.assert_allclose(got, np.interp(x, xp, fp, **options), atol=1e-6)


def test_the_slope_on_a_knot_is_the_least_subgradient():
    xp, fp = [0, 1, 2, 3, 4], [0, 1, 4, 2, 1]
    np.testing.assert_array_equal(gradients(refgrad.interp, xp, xp, fp)[0], [0, 1, 0, -1, 0])
    unbounded = gradients(lambda *args: refgrad.interp(*args, *["extrapolate"] * 2), xp, xp, fp)
    np.testing.assert_array_equal(unbounded[0], [1, 1, 0, -1, -1])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_interp_at_any_scale(scale):
    args = [0.25 * scale], [0, scale], [0, 2 * scale]
    np.testing.assert_allclose(refgrad.interp(*map(np.float32, args)), [0.5 * scale], rtol=1e-6)
    got = np.concatenate(gradients(refgrad.interp, *args))
    np.testing.assert_allclose(got, [2, -1.5, -0.5, 0.75, 0.25], rtol=1e-6)


def test_interp_keeps_a_small_weight():
    _, _, got = gradients(refgrad.interp, [-1e-10], [-3, 0], [1, 2])
    np.testing.assert_allclose(got, [1e-10 / 3, 1], rtol=1e-6)


def test_interp_at_steps_infinities_and_nan():
    x, xp, fp = [-INF, 0, 0.5, 1, 2, INF], [0, 0, 1, 1, 2, 2], [9, 0, 1, 5, 6, 7]
    np.testing.assert_array_equal(
        refgrad.interp(*map(np.float32, (x, xp, fp))), [9, 0, 0.5, 5, 7, 7]
    )
    assert np.isfinite(np.concatenate(gradients(refgrad.interp, x, xp, fp))).all()
    masked = refgrad.interp(*map(np.float32, ([0.5, 1.5, 2], [0, 1, 2], [-INF, -INF, 1])))
    np.testing.assert_array_equal(masked, [-INF, -INF, 1])
    assert np.isnan(gradients(refgrad.interp, [NAN], [0, 1], [0, 1])[0])


@pytest.mark.parametrize("fp", [[0, 1e30], [-INF, 1]], ids=["overflow", "masked"])
def test_a_zero_cotangent_gives_zero_at_an_infinite_slope(fp):
    got = gradients(refgrad.interp, [5e-21], [0, 1e-20], fp, g=[0])
    np.testing.assert_array_equal(np.concatenate(got), 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: refgrad.gather_nd(x, np.zeros((4, 1), int)), "gather_nd: .* do not fit"),
        (lambda x: refgrad.gather_nd(x, np.zeros((1, 3), int), 1), "lack the batch axes"),
        (lambda x: refgrad.strided_slice(x, [0], [1, 1]), "must have one length"),
        (lambda x: refgrad.strided_slice(x, [0], [1], [0]), "cannot be zero"),
        (lambda x: refgrad.strided_slice(x, [0], [1], [2], slice_mode="size"), "must be 1"),
        (lambda x: refgrad.strided_slice(x, [0], [1], slice_mode="count"), "'end' or 'size'"),
        (lambda x: refgrad.sort(x, kind="quicksort"), "sort: 'kind'"),
        (lambda x: refgrad.top_k(x, 5)[0], "top_k: k argument"),
        (lambda x: refgrad.top_k(x, 1, mode="best")[0], "'largest' or 'smallest'"),
        (lambda x: refgrad.interp(x, x[0, 0], x[0, 0, 1:]), "vectors of one length"),
        (lambda x: refgrad.interp(x, x[0, 0], x[0, 0], "hold"), "'extrapolate'"),
        (lambda x: refgrad.interp(1j * x, x[0, 0], x[0, 0]), "must be real"),
        (lambda x: refgrad.interp(x, x[0, 0], x[0, 0], period=x), "must be a scalar"),
    ],
)
@pytest.mark.parametrize("differentiated", [False, True])
def test_errors_give_the_cause(call, message, differentiated):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda x: jax.vjp(call, x)[0] if differentiated else call(x), X)


def test_interp_between_knots_whose_distance_underflows():
    xp = np.float32([2, 3, 4]) * np.float32(2**-127)
    x, fp = np.float32([2.25 * 2**-127]), np.float32([0, 2**-100, 0])
    np.testing.assert_array_equal(refgrad.interp(x, xp, fp), [2**-102])
    got = np.concatenate(gradients(refgrad.interp, x, xp, fp))
    np.testing.assert_array_equal(got, [2**27, -3 * 2**25, -(2**25), 0, 0.75, 0.25, 0])


@pytest.mark.parametrize("options", [{}, {"period": 1.5}], ids=str)
@pytest.mark.parametrize("interp", [refgrad.interp, refgrad.interp.rule.specification])
def test_a_level_function_has_gradient_zero_at_close_knots(interp, options):
    x = np.geomspace(2e-39, 1e-36, 20).astype(np.float32)
    (got,) = gradients(lambda z: interp(z, z, jnp.ones_like(z), **options), x)
    np.testing.assert_array_equal(got, 0)
