"""Discrete Fourier transforms. Half types are transformed in float32.

`norm` says which direction is divided by the length `n`: "backward" (the default), "forward", or
"ortho" for `sqrt(n)` in both. An input is first cropped or padded with zeros to the given length.
"""

from collections.abc import Sequence

import jax.numpy as jnp

from refgrad.core import FLOATS, INEXACT, REALS, Array, ArrayLike, Case, case, op, widened

Integers = Sequence[int] | None


def _along_one_axis(kind: str) -> list[Case]:
    """The first case has an input of this kind, and the others one of the case's dtype."""
    return [
        case(REALS("m n+1").astype(kind)).bench(m=1024, n=1023),
        case(REALS("2*n+1")),
        case(REALS("b 2*n m"), axis=1, norm="ortho").bench("middle axis", b=16, n=128, m=64),
        case(REALS("n+7 m"), n=5, axis=0, norm="forward"),
        case(REALS("m 3"), n=8, norm="backward"),
        case(REALS("m 1"), n=1),
        case(REALS("0 n+1")),
    ]


def _along_several_axes(kind: str) -> list[Case]:
    return [
        case(REALS("m n+1").astype(kind)).bench(m=1024, n=1023),
        case(REALS("b m+1 2*n+1"), axes=(-1, 1), norm="ortho"),
        case(REALS("b 3 n+6"), s=(4, 5), norm="forward"),
        case(REALS("n+4 m 2"), s=(3, 6), axes=(0, 2)),
        case(REALS("2 3 2 n+1")),
        case(REALS("0 m n+1"), axes=(1, 2)),
    ]


@op(cases=_along_one_axis("complex"), dtypes=INEXACT)
def fft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """`y[k] = sum(a[j] * exp(-2 pi i j k / n))` along one axis."""
    return jnp.fft.fft(a, n, axis, norm)


@op(cases=_along_one_axis("complex"), dtypes=INEXACT)
def ifft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """`y[j] = sum(a[k] * exp(2 pi i j k / n)) / n` along one axis: the inverse of `fft`."""
    return jnp.fft.ifft(a, n, axis, norm)


@op(cases=_along_one_axis("real"), dtypes=FLOATS)
def rfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The first `n // 2 + 1` entries of `fft` of a real array, which determine the others."""
    return jnp.fft.rfft(widened(jnp.asarray(a)), n, axis, norm)


@op(cases=_along_one_axis("complex"), dtypes=INEXACT)
def irfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of `rfft`, of even length unless `n` says otherwise.

    The imaginary parts at frequencies 0 and `n / 2` are not read, and have gradient 0.
    """
    return jnp.fft.irfft(a, n, axis, norm)


@op(cases=_along_several_axes("complex"), dtypes=INEXACT)
def fftn(a: ArrayLike, s: Integers = None, axes: Integers = None, norm: str | None = None) -> Array:
    """`fft` along `axes` at the lengths `s`. By default they are the last `len(s)`, or all."""
    return jnp.fft.fftn(a, s, axes, norm)


@op(cases=_along_several_axes("complex"), dtypes=INEXACT)
def ifftn(
    a: ArrayLike, s: Integers = None, axes: Integers = None, norm: str | None = None
) -> Array:
    """The inverse of `fftn`."""
    return jnp.fft.ifftn(a, s, axes, norm)


@op(cases=_along_several_axes("real"), dtypes=FLOATS)
def rfftn(
    a: ArrayLike, s: Integers = None, axes: Integers = None, norm: str | None = None
) -> Array:
    """`rfft` along the last of `axes`, then `fft` along the others."""
    return jnp.fft.rfftn(widened(jnp.asarray(a)), s, axes, norm)


@op(cases=_along_several_axes("complex"), dtypes=INEXACT)
def irfftn(
    a: ArrayLike, s: Integers = None, axes: Integers = None, norm: str | None = None
) -> Array:
    """The inverse of `rfftn`: `ifft` along all but the last of `axes`, then `irfft` along it."""
    return jnp.fft.irfftn(a, s, axes, norm)
