"""The spatial ops against flax, JAX, SciPy and closed forms, on every platform's path."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import ndimage

import refgrad
from refgrad.certifier import certify_case
from refgrad.core import Rule
from refgrad.core.calls import OnArrays
from refgrad.rules.kernels import sliding_windows


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def value_and_gradients(function, *arrays, rounded_to="float32"):
    def run(*arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return y, *pull_back(normal(*y.shape).astype(jnp.dtype(rounded_to)).astype(y.dtype))

    return jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})(*arrays)


def assert_alike(function, oracle, *arrays):
    pairs = zip(value_and_gradients(function, *arrays), value_and_gradients(oracle, *arrays))
    for got, expected in pairs:
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=3e-5, strict=True)


def gradient_of_sum(function, x):
    return jax.jit(jax.grad(lambda x: function(x).sum()))(x)


@pytest.fixture(params=["cpu", "default"])
def platform(request, monkeypatch):
    """Runs either branch of every `platform_dependent` here."""
    if request.param == "default":
        jax.clear_caches()
        monkeypatch.setattr(lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    yield
    if request.param == "default":
        jax.clear_caches()


@pytest.mark.parametrize("platform", ["default"], indirect=True)
@pytest.mark.parametrize(
    "name", ["conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool", "resize"]
)
def test_the_accelerators_branch_meets_the_specification(name, platform):
    rule = getattr(refgrad, name).rule
    for case in rule.op.cases:
        ours = OnArrays(rule.function, *case.draw(), rule.op)
        specified = OnArrays(rule.specification, *case.draw(), rule.op)
        assert "platform_index" not in str(jax.make_jaxpr(ours)(*ours.args))
        assert_alike(ours, specified, *ours.args)


@pytest.mark.parametrize("name", ["conv", "max_pool", "avg_pool"])
@pytest.mark.parametrize(("asked", "given"), [("SAME_LOWER", "SAME"), ("SAME", "SAME_LOWER")])
def test_a_kernel_that_takes_one_padding_for_another_is_refuted(name, asked, given, monkeypatch):
    right = sliding_windows.named_padding
    monkeypatch.setattr(
        sliding_windows,
        "named_padding",
        lambda padding, *sizes: right(given if padding == asked else padding, *sizes),
    )
    sound = getattr(refgrad, name).rule
    faulty = Rule(sound.op, sound.backward, sound.forward)  # with no compiled program of its own

    def asks(case):
        args, kwargs = case.draw()
        return sound.op.bind(*args, **kwargs)["padding"] == asked

    cases = filter(asks, reversed(sound.op.cases))
    assert any(certify_case(faulty, case, "float32").verdict == "refuted" for case in cases)


def random_geometry(rng, rank):
    window, strides = (tuple(rng.integers(1, 5, rank).tolist()) for _ in range(2))
    return rng.integers(5, 9, rank).tolist(), window, strides


# groups, inputs and outputs of each: dense, depthwise, a multiplier, narrow, unrolled, looped
CHANNELS = [(1, 8, 3), (3, 1, 1), (8, 1, 2), (8, 2, 3), (2, 3, 2), (9, 5, 4)]


def test_conv_matches_lax(platform):
    rng = np.random.default_rng(0)
    for index, (groups, inputs, outputs) in enumerate(CHANNELS):
        rank = 1 + index % 3
        space, window, strides = random_geometry(rng, rank)
        dilation = tuple(rng.integers(1, 3, rank).tolist())
        padding = rng.integers((-1, 3), 5, (rank, 2)).tolist()
        layout = [f"N{'DHW'[:rank]}C", f"{'DHW'[:rank]}IO", f"N{'DHW'[:rank]}C"]
        options = {"strides": strides, "padding": padding, "dilation": dilation, "groups": groups}
        arguments = (strides, padding, None, dilation, layout, groups)
        assert_alike(
            lambda x, w, options=options: refgrad.conv(x, w, **options),
            lambda x, w, arguments=arguments: lax.conv_general_dilated(x, w, *arguments),
            normal(2, *space, groups * inputs),
            normal(*window, inputs, groups * outputs),
        )


@pytest.mark.parametrize("corner", [1, np.inf])
def test_conv_of_several_chunks_keeps_an_infinity_to_its_taps(corner):
    x = normal(2, 33, 33, 16)
    x[0, 0, 0, 0] = corner
    both = (partial(f, groups=2) for f in (refgrad.conv, refgrad.conv.rule.specification))
    ours, theirs = (value_and_gradients(f, x, normal(3, 3, 8, 2))[2] for f in both)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_conv_whose_windows_tile_the_input():
    options = {"strides": (2, 3), "dilation": (1, 2), "padding": ((1, 0), (0, 1))}
    conv, twin = (partial(f, **options) for f in (refgrad.conv, refgrad.conv.rule.specification))
    assert_alike(conv, twin, normal(2, 6, 7, 2), normal(2, 2, 2, 3))


def test_depthwise_conv_of_many_rows():
    assert_alike(
        lambda x, w: refgrad.conv(x, w, groups=2),
        lambda x, w: refgrad.conv.rule.specification(x, w, groups=2),
        normal(1, 37, 2),
        normal(10, 1, 2),
    )


@pytest.mark.parametrize("padding", ["SAME", "VALID", "SAME_LOWER"])
def test_conv_transpose_is_the_gradient_of_conv(padding):
    x, w = normal(1, 8, 2), normal(4, 2, 3)
    y, dx, _ = value_and_gradients(
        lambda x, w: refgrad.conv(x, w, strides=2, padding=padding), x, w
    )
    pads = lax.padtype_to_pads((8,), (4,), (2,), padding)
    options = {"transpose_kernel": True, "use_consistent_padding": True}
    np.testing.assert_allclose(
        refgrad.conv_transpose(normal(*y.shape), w, (2,), pads, **options), dx, atol=1e-5
    )


@pytest.mark.parametrize("channels", [1, 8])
def test_conv_transpose_with_no_spatial_axes_is_a_matrix_product(channels):
    transposed = partial(refgrad.conv_transpose, strides=(), padding="SAME")
    assert_alike(transposed, jnp.matmul, normal(3, channels), normal(channels, channels))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("conv", [(2, 9, 9, 16), (3, 3, 16, 4)], {}),
        ("conv", [(2, 9, 9, 8), (3, 3, 1, 8)], {"groups": 8}),
        ("conv_transpose", [(2, 5, 5, 16), (3, 3, 16, 4)], {"strides": (2, 2), "padding": "SAME"}),
        ("avg_pool", [(2, 9, 9, 4)], {"window_shape": (5, 5), "padding": "SAME"}),
        ("global_avg_pool", [(4, 9, 9, 16)], {}),
        ("adaptive_avg_pool", [(2, 9, 9, 4)], {"output_shape": (4, 4)}),
        ("resize", [(2, 9, 9, 4)], {"shape": (2, 13, 7, 4), "method": "cubic"}),
        ("grid_sample", [(2, 9, 9, 4), (2, 50, 2)], {}),
    ],
)
def test_half_types_are_as_accurate_as_plain_jax(name, shapes, options, dtype):
    function = getattr(refgrad, name)
    ours, plain = (partial(f, **options) for f in (function, function.rule.op.forward))
    arrays = [normal(*shape).astype(jnp.dtype(dtype)) for shape in shapes]
    exact = value_and_gradients(plain, *(x.astype(np.float32) for x in arrays), rounded_to=dtype)
    results = (value_and_gradients(f, *arrays) for f in (ours, plain))
    for truth, *both in zip(exact, *results):
        our_error, their_error = (np.linalg.norm(y.astype(np.float32) - truth) for y in both)
        assert our_error <= 1.05 * their_error


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("groups", [1, 2])
def test_conv_accumulates_half_types_in_float32(dtype, groups):
    x, w = jnp.ones((1, 4096, 2), dtype), jnp.ones((1, 2 // groups, 2), dtype)
    dw = gradient_of_sum(lambda w: refgrad.conv(x, w, groups=groups), w)
    np.testing.assert_array_equal(dw.astype(np.float32), 4096)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_pools_match_flax(name, platform):
    rng = np.random.default_rng(1)
    for rank, padding in [(1, "VALID"), (2, "SAME"), (3, "SAME")]:
        space, window, strides = random_geometry(rng, rank)
        options = (window, strides, padding, *[False] * (name == "avg_pool"))
        assert_alike(
            lambda x, options=options: getattr(refgrad, name)(x, *options),
            lambda x, options=options: getattr(nn, name)(x, *options),
            normal(2, *space, 2),
        )


@pytest.mark.parametrize("size", [2, 6])
def test_max_pool_gives_a_tie_to_the_first_in_row_major_order(size):
    x = np.zeros((1, size, size, 1), np.float32)
    x[0, 0, 1] = x[0, 1, 0] = 1
    dx = gradient_of_sum(lambda x: refgrad.max_pool(x, (size, size)), x)
    np.testing.assert_array_equal(dx.ravel(), np.arange(size * size) == 1)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([-np.inf] * 4, [2, 1, 1, 0]),
        ([1, np.nan, 3, 2], [0, 3, 1, 0]),
        ([1, 2, np.inf, 3], [0, 1, 3, 0]),
        ([1, np.inf, np.nan, 3], [0, 1, 3, 0]),
    ],
)
def test_max_pool_of_values_that_are_not_finite(x, expected):
    x = np.array(x, np.float32)[:, None]

    def pool(x):
        return refgrad.max_pool(x, (3,), padding="SAME")

    np.testing.assert_array_equal(gradient_of_sum(pool, x).ravel(), expected)
    np.testing.assert_array_equal(jax.vjp(pool, x)[0], pool(x))


def test_max_pool_saves_a_byte_for_each_window():
    y, pull_back = jax.vjp(lambda x: refgrad.max_pool(x, (2, 2), (2, 2)), normal(2, 8, 8, 4))
    assert sum(x.nbytes for x in jax.tree.leaves(pull_back)) == y.size


def test_max_pool_of_integers():
    x = np.array([[-5], [-7], [-3]], np.int8)
    np.testing.assert_array_equal(
        refgrad.max_pool(x, (2,), padding="SAME"), x[[0, 2, 2]], strict=True
    )


def test_adaptive_avg_pool_has_overlapping_bins():
    x = np.arange(5.0)[:, None]
    np.testing.assert_allclose(refgrad.adaptive_avg_pool(x, (3,)).ravel(), [0.5, 2, 3.5], 1e-6)


@pytest.mark.parametrize("method", jax.image.ResizeMethod)
def test_resize_matches_jax(method):
    antialias = method is not jax.image.ResizeMethod.CUBIC_PYTORCH
    assert_alike(
        lambda x: refgrad.resize(x, (2, 7, 3, 8), method, antialias),
        lambda x: jax.image.resize(x, (2, 7, 3, 8), method, antialias),
        normal(2, 3, 8, 8),
    )


def test_resize_of_wide_filters_and_the_last_axis(platform):
    assert_alike(
        lambda x: refgrad.resize(x, (2, 1, 5), "linear"),
        lambda x: jax.image.resize(x, (2, 1, 5), "linear"),
        normal(70, 1, 3),
    )


def test_resize_keeps_an_infinity_to_its_neighbours():
    x = np.array([np.inf, 1, 1, 1], np.float32)[:, None]
    y = refgrad.resize(x, (8, 1), "linear")
    np.testing.assert_array_equal(y.ravel(), [np.inf] * 3 + [1] * 5)


def test_resize_takes_sizes_of_a_narrow_integer_type():
    y = refgrad.resize(np.arange(4.0), (np.uint8(200),), "nearest")
    np.testing.assert_array_equal(y, np.arange(200) // 50)


def test_windows_take_options_of_a_narrow_integer_type():
    x, w = np.ones((1, 300, 256), np.float32), np.ones((1, 2, 128), np.float32)
    y = refgrad.conv(x, w, strides=np.int8(100), padding=np.int8(100), groups=np.uint8(128))
    np.testing.assert_array_equal(y[0, :, 0], [0, 2, 2, 2, 0])


@pytest.mark.parametrize("resize", [refgrad.resize, refgrad.resize.rule.specification])
def test_resize_takes_the_later_of_two_nearest_pixels(resize):
    """Halving puts every new centre on the edge between two old pixels."""
    np.testing.assert_array_equal(resize(np.arange(82.0), (41,), "nearest"), np.arange(1, 82, 2))


def test_resize_of_integers_is_that_of_floats():
    image = np.arange(2000, dtype=np.int16)
    expected = refgrad.resize(image.astype(np.float32), (3000,), "linear")
    np.testing.assert_array_equal(refgrad.resize(image, (3000,), "linear"), expected, strict=True)


def test_resize_of_a_long_signal_holds_no_square_matrix():
    ramp = np.arange(100_000, dtype=np.float32)
    expected = (np.arange(150_000) + 0.5) / 1.5 - 0.5
    np.testing.assert_allclose(
        refgrad.resize(ramp, (150_000,), "linear")[1:-1], expected[1:-1], 3e-7
    )


@pytest.mark.parametrize(
    ("padding_mode", "align_corners", "mode", "extension"),
    [
        ("zeros", False, "bilinear", "grid-constant"),
        ("zeros", True, "nearest", "grid-constant"),
        ("border", True, "bilinear", "nearest"),
        ("reflection", False, "bilinear", "reflect"),
        ("reflection", True, "bilinear", "mirror"),
    ],
)
def test_grid_sample_matches_scipy(padding_mode, align_corners, mode, extension):
    x, grid, sizes = normal(1, 4, 5, 1), 2 * normal(1, 40, 2), np.array([4, 5])
    unit = (grid[0, :, ::-1] + 1) / 2
    places = unit * (sizes - 1) if align_corners else unit * sizes - 0.5
    expected = ndimage.map_coordinates(
        x[0, ..., 0], places.T, order=int(mode == "bilinear"), mode=extension
    )
    for sample in refgrad.grid_sample, refgrad.grid_sample.rule.specification:
        got = sample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)
        np.testing.assert_allclose(got.ravel(), expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_grid_sample_outside_the_image_meets_no_pixel(mode):
    x = np.full((1, 2, 2, 1), np.nan, np.float32)
    grid = np.array([[[-3, 0], [0, -3], [3, 0], [-3, -3]]], np.float32)
    for result in value_and_gradients(partial(refgrad.grid_sample, mode=mode), x, grid):
        np.testing.assert_array_equal(result, 0)


def test_grid_sample_keeps_masked_nans_out_of_the_nearest_pixels_gradients():
    x = np.array([1, 2, np.nan], np.float32).reshape(1, 3, 1)
    grid = np.array([np.nan, 0, 0.9], np.float32).reshape(1, 3, 1)
    dx, dgrid = jax.grad(
        lambda x, grid: jnp.nansum(refgrad.grid_sample(x, grid, mode="nearest")), (0, 1)
    )(x, grid)
    np.testing.assert_array_equal(dx.ravel(), [0, 1, 0])
    np.testing.assert_array_equal(dgrid, 0)


def test_grid_sample_far_away_on_a_pixel_and_at_nan():
    x = np.array([1.0, 2.0, 5.0], np.float32).reshape(1, 3, 1)
    grid = np.array([1e30, -np.inf, 0, np.nan], np.float32).reshape(1, 4, 1)
    y, pull_back = jax.vjp(lambda grid: refgrad.grid_sample(x, grid, align_corners=True), grid)
    np.testing.assert_array_equal(y.ravel(), [0, 0, 2, np.nan])
    np.testing.assert_array_equal(pull_back(jnp.ones_like(y))[0].ravel()[:3], [0, 0, 3])


def test_accelerators_keep_their_grouped_convolutions():
    step = jax.jit(jax.value_and_grad(lambda x, w: refgrad.conv(x, w, groups=4).sum(), (0, 1)))
    traced = step.trace(normal(1, 5, 4), normal(3, 1, 4))
    counts = [
        traced.lower(lowering_platforms=(platform,)).as_text().count("stablehlo.convolution")
        for platform in ("cpu", "cuda", "tpu")
    ]
    assert counts == [0, 3, 3]


def test_the_code_does_not_grow_with_the_window():
    def lines(size):
        def total(x, w):
            y = refgrad.conv(x, w, groups=2)
            return refgrad.max_pool(y, (size, size), (2, 2)).sum()

        lowered = jax.jit(jax.grad(total, (0, 1))).lower(
            normal(1, 200, 200, 2), normal(size, size, 1, 2)
        )
        return lowered.as_text().count("\n")

    assert lines(190) < 1.2 * lines(110)


X = np.ones((1, 4, 4, 2), np.float32)
W = np.ones((2, 2, 2, 1), np.float32)


@pytest.mark.parametrize(
    ("name", "args", "options", "cause"),
    [
        ("conv", (X, X[0]), {}, "must be"),
        ("conv", (X, X), {"groups": 2}, "groups=2"),
        ("conv", (X, X[:, :, :2]), {"strides": (1, 0)}, "strides must be positive"),
        ("conv", (X, X[:, :, :2]), {"padding": "full"}, "padding must be"),
        ("conv", (X, X[:, :, :2]), {"padding": [(1, 1)]}, "each of 2 axes"),
        ("conv", (X, X[:, :, :2]), {"strides": 1.5}, "strides takes only integers"),
        ("conv", (X, X[:, :, :2]), {"dilation": (1, 1.5)}, "dilation takes only integers"),
        ("conv", (X, X[:, :, :2]), {"padding": 0.5}, "padding takes only integers"),
        ("conv", (X, X[:, :, :2]), {"padding": -3}, "crops more than all"),
        ("conv", (X, X[:, :, :1]), {"groups": 2.0}, "groups takes only integers"),
        ("conv_transpose", (X, X, (1,), "SAME"), {}, "strides"),
        ("conv_transpose", (X, W, 2, "SAME"), {}, "strides must have one size for each axis"),
        ("conv_transpose", (X, W, (1, 1.5), "SAME"), {}, "strides takes only integers"),
        ("conv_transpose", (X, W, (1, 0), "SAME"), {}, "strides must be positive"),
        ("conv_transpose", (X, W, (1, 1), "SAME", (1, 1.5)), {}, "rhs_dilation takes only"),
        ("conv_transpose", (X, W, (1, 1), ((0, 0), (0.5, 0))), {}, "padding takes only integers"),
        ("conv_transpose", (X, W, (1, 1), "full"), {}, "padding must be"),
        ("max_pool", (X, (2, 2.5)), {}, "shape takes only integers"),
        ("max_pool", (X, (2, 2), 0), {}, "strides must be positive"),
        ("avg_pool", (X, (2, 2), (1, 1.5)), {}, "strides takes only integers"),
        ("avg_pool", (X, (2, 2), ()), {}, "strides must be positive"),
        ("avg_pool", (X, (2, 2), None, (0, 0.5)), {}, "padding takes only integers"),
        ("adaptive_avg_pool", (X, (2, 2.5)), {}, "output_shape takes only integers"),
        ("resize", (X[0, 0], [6.5, 9], "linear"), {}, "shape takes only integers"),
        ("resize", (X[0, 0], [6.5, 9], "nearest"), {}, "shape takes only integers"),
        ("resize", (X[:0, 0, 0], (1, 2), "linear"), {}, "an empty axis"),
        ("max_pool", (X, 2), {}, "one size for each axis"),
        ("avg_pool", (X, (1, 1, 1, 1)), {}, "must be"),
        ("global_avg_pool", (X[0, 0],), {}, "must be"),
        ("adaptive_avg_pool", (X, (0, 1)), {}, "must be positive"),
        ("resize", (X, (2, 2), "linear"), {}, "a size for each axis"),
        ("resize", (X, X.shape, "sharp"), {}, "sharp"),
        ("grid_sample", (X, X[..., :1]), {}, "must be"),
        ("grid_sample", (X, X), {"mode": "bicubic"}, "bicubic"),
    ],
)
def test_errors(name, args, options, cause):
    function = getattr(refgrad, name)
    for each in function, function.rule.specification:
        with pytest.raises((ValueError, TypeError), match=f"^{name}: .*{cause}"):
            each(*args, **options)
