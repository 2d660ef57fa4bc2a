"""The Fourier transforms against their matrices, which NumPy gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refgrad

RNG = np.random.default_rng(0)


def transposed_by_numpy(name, x, g, options):
    """The cotangent of a real-linear map, from its action on each real and imaginary unit."""
    units = np.eye(x.size).reshape(x.size, *x.shape)

    def paired(scale):
        images = [getattr(np.fft, name)(scale * unit, **options) for unit in units]
        return np.reshape([np.sum(g * image).real for image in images], x.shape)

    return paired(1) - 1j * paired(1j) if np.iscomplexobj(x) else paired(1)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("fft", (2, 5), {"n": 7}),
        ("ifft", (6, 2), {"n": 4, "axis": 0, "norm": "ortho"}),
        ("rfft", (2, 6), {}),
        ("rfft", (5, 2), {"axis": -2, "norm": "forward"}),
        ("irfft", (2, 4), {}),
        ("irfft", (2, 3), {"n": 9, "norm": "ortho"}),
        ("fftn", (2, 3, 4), {"s": [3, 3], "axes": [2, 0]}),
        ("ifftn", (2, 3), {}),
        ("rfftn", (4, 2, 3), {"axes": [2, 0]}),
        ("irfftn", (4, 2, 3), {"s": [4, 4], "axes": [2, 0]}),
    ],
)
def test_the_gradient_is_the_transposed_matrix(name, shape, options):
    def draw(shape, real):
        x = RNG.standard_normal((2, *shape), np.float32)
        return x[0] if real else x[0] + 1j * x[1]

    x = draw(shape, name.startswith("r"))
    y, pull_back = jax.vjp(lambda x: getattr(refgrad, name)(x, **options), x)
    g = draw(y.shape, name.startswith("ir"))
    np.testing.assert_allclose(y, getattr(np.fft, name)(x, **options), atol=1e-5)
    np.testing.assert_allclose(pull_back(g)[0], transposed_by_numpy(name, x, g, options), atol=1e-5)


def test_irfft_does_not_read_the_imaginary_parts_at_the_ends():
    g = RNG.standard_normal(6, np.float32)
    (got,) = jax.vjp(refgrad.irfft, jnp.ones(4, jnp.complex64))[1](g)
    assert (got.imag != 0).tolist() == [False, True, True, False]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rfft_of_a_half_type_is_computed_in_float32(dtype):
    y, pull_back = jax.vjp(refgrad.rfft, jnp.ones(4099, dtype))
    assert y.dtype == jnp.complex64
    np.testing.assert_allclose(y[0], 4099, rtol=1e-6)
    assert pull_back(y)[0].dtype == dtype


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: refgrad.fft(x, norm="unit"), "fft: Invalid norm"),
        (lambda x: refgrad.rfft(x * 1j), "rfft: only real"),
        (lambda x: refgrad.fftn(x, s=(2,), axes=(0, 1)), "fftn: .*different lengths"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 2), np.float32))
