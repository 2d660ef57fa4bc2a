"""Gradients of the Fourier transforms.

The Fourier matrix is symmetric, so a complex transform is its own transpose. Cropping and padding
are each other's.
"""

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array, Shaped, rule
from refgrad.ops import fft as ops
from refgrad.ops.fft import Integers

_OPPOSITE = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": None}


@rule(ops.fft)
def fft(g: Array, a: Shaped, axis: int, norm: str | None) -> Array:
    return _resized(jnp.fft.fft(g, axis=axis, norm=norm), a)


@rule(ops.ifft)
def ifft(g: Array, a: Shaped, axis: int, norm: str | None) -> Array:
    return _resized(jnp.fft.ifft(g, axis=axis, norm=norm), a)


@rule(ops.rfft)
def rfft(g: Array, a: Shaped, n: int | None, axis: int, norm: str | None) -> Array:
    return _rfftn_transpose(g, a, _listed(n), _listed(axis), norm)


@rule(ops.irfft)
def irfft(g: Array, a: Shaped, n: int | None, axis: int, norm: str | None) -> Array:
    return _irfftn_transpose(g, a, _listed(n), _listed(axis), norm)


@rule(ops.fftn)
def fftn(g: Array, a: Shaped, s: Integers, axes: Integers, norm: str | None) -> Array:
    return _resized(jnp.fft.fftn(g, s, axes, norm), a)


@rule(ops.ifftn)
def ifftn(g: Array, a: Shaped, s: Integers, axes: Integers, norm: str | None) -> Array:
    return _resized(jnp.fft.ifftn(g, s, axes, norm), a)


@rule(ops.rfftn)
def rfftn(g: Array, a: Shaped, s: Integers, axes: Integers, norm: str | None) -> Array:
    return _rfftn_transpose(g, a, s, axes, norm)


@rule(ops.irfftn)
def irfftn(g: Array, a: Shaped, s: Integers, axes: Integers, norm: str | None) -> Array:
    return _irfftn_transpose(g, a, s, axes, norm)


def _rfftn_transpose(g: Array, a: Shaped, s: Integers, axes: Integers, norm: str | None) -> Array:
    if s is None:
        s = a.shape if axes is None else [a.shape[axis] for axis in axes]
    if not s:
        return g
    halved = jnp.conj(g) * (1 / _multiplicity(g, -1 if axes is None else axes[-1], s[-1]))
    return _resized(jnp.fft.irfftn(halved, s, axes, _OPPOSITE[norm]), a)


def _irfftn_transpose(g: Array, a: Shaped, s: Integers, axes: Integers, norm: str | None) -> Array:
    if () in (s, axes, g.shape):
        return g
    spectrum, last = jnp.fft.rfftn(g, s, axes, _OPPOSITE[norm]), -1 if axes is None else axes[-1]
    return _resized(jnp.conj(spectrum) * _multiplicity(spectrum, last, g.shape[last]), a)


def _multiplicity(half: Array, axis: int, n: int) -> Array:
    """How many entries of a whole spectrum of length `n` each entry of `half` stands for."""
    frequency = jnp.arange(half.shape[axis]).reshape(-1, *(1 for _ in half.shape[axis:][1:]))
    return jnp.where(2 * frequency % n == 0, 1, 2).astype(half.real.dtype)


def _resized(x: Array, like: Shaped) -> Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, n - m, 0) for m, n in zip(x.shape, like.shape)])


def _listed(x: int | None) -> Integers:
    return None if x is None else (x,)
