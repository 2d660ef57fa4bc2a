"""A function of a Hermitian matrix, differentiated by Daleckii and Krein's formula.

In the basis of the eigenvectors, a change `E` in the matrix changes entry `i, j` of the result by
`f[w_i, w_j] E_ij`, and at second order by the sum over `k` of `f[w_i, w_k, w_j] E_ik E_kj`. The
brackets are divided differences. The basis is held constant, since it has no derivative at
repeated eigenvalues, and second derivatives come from terms in `_displacement`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.core.dtypes import is_inexact
from refgrad.core.partition import partition
from refgrad.ops.arguments.closures import in_precision_of
from refgrad.ops.formulas.matrices import adjoint, diagonal_of, hermitian_part, product
from refgrad.rules.kernels.implicit import plus_vanishing
from refgrad.rules.kernels.quadrature import mean_along

NODES = 5  # of the quadrature, which is then accurate until the quotient is
ROUNDING = 4  # ulps that `f` may be off by
STEADY = 0.01  # a relative change in the slope, within which the quadrature is exact

Function = Callable[[Array], Array]  # elementwise, of real numbers
Spectrum = tuple[Array, Array]


def forward(
    f: Callable[..., Array], a: Array, args: Sequence[Array], differentiated: bool
) -> tuple[Array, Spectrum]:
    w, v = jnp.linalg.eigh(lax.stop_gradient(a))
    function = _bound(f, args)
    values = _with_slope(function, w)[0] if differentiated else function(w)
    y = product(v * values[..., None, :], adjoint(v))

    def first_order(one: Array) -> Array:
        return one * product(v, _first(function, w) * _displacement(a, v), adjoint(v))

    if differentiated:
        y = plus_vanishing(y, first_order, jnp.ones_like(y))
    return y, (w, v)


def cotangents(
    f: Callable[..., Array], a: Array, args: Sequence[Array], spectrum: Spectrum, g: Array
) -> tuple[Array, tuple[Array, ...]]:
    (w, v), function = spectrum, _bound(f, args)
    g, moved = product(adjoint(v), g.mT, v), _displacement(a, v)

    def second_order(g: Array) -> Array:
        pairs = moved[..., None] * g[..., None, :, :] + g[..., None] * moved[..., None, :, :]
        return (_second(function, w) * pairs).sum(-2)

    core = plus_vanishing(_first(function, w) * g, second_order, g)
    floats, rebuild = partition(tuple(args), is_inexact)

    def pulled(outputs: Callable[[Function], Array], g: Array) -> list[Array]:
        y, pull_back = jax.vjp(lambda floats: outputs(_bound(f, rebuild(floats))), floats)
        return pull_back(g if jnp.iscomplexobj(y) else g.real)[0]

    if floats:
        direct = pulled(lambda f: f(w), diagonal_of(g))
        floats = plus_vanishing(direct, lambda g: pulled(lambda f: _first(f, w), g.mT * moved), g)
    return hermitian_part(product(v, core, adjoint(v)).mT), rebuild(floats)


def _bound(f: Callable[..., Array], args: Sequence[Array]) -> Function:
    return lambda x: in_precision_of(x, f(x, *args))


def _first(f: Function, w: Array) -> Array:
    return _divided(f, w[..., :, None], w[..., None, :], _norm(w)[..., None, None])


def _second(f: Function, w: Array) -> Array:
    size = _norm(w)[..., None, None, None]
    x, y, z = jnp.broadcast_arrays(
        w[..., :, None, None], w[..., None, :, None], w[..., None, None, :]
    )
    return _divided(lambda x: _divided(f, x, y, size), x, z, size)


def _divided(f: Function, x: Array, y: Array, size: Array) -> Array:
    """`(f(x) - f(y)) / (x - y)`, among eigenvalues of this `size`.

    That cancels where `x` is near `y`, but equals the mean slope between them, which does not. A
    quadrature of the slope misses kinks and jumps, so it must agree with the difference as far as
    that can tell. Where the slope is steady it may differ more, since `f` itself may cancel.
    """
    (f_x, slope_x), (f_y, slope_y), gap = _with_slope(f, x), _with_slope(f, y), x - y
    mean = mean_along(lambda x: _with_slope(f, x)[1], y, gap, NODES)

    eps, terms = jnp.finfo(x.dtype).eps, abs(f_x) + abs(f_y)
    mismatch = abs(mean * gap - (f_x - f_y))
    steady = jnp.maximum(abs(slope_x - mean), abs(slope_y - mean)) < STEADY * abs(mean)
    allowed = jnp.where(steady, eps**0.5 * (terms + size * abs(mean)), ROUNDING * eps * terms)
    by_slope = (gap == 0) | (mismatch <= allowed)
    return jnp.where(by_slope, mean, (f_x - f_y) / jnp.where(by_slope, 1, gap))


def _with_slope(f: Function, x: Array) -> tuple[Array, Array]:
    """By reverse mode, which is all that a function with a custom gradient has."""
    y, pull_back = jax.vjp(f, x)
    (slope,) = pull_back(jnp.ones_like(y))
    if jnp.iscomplexobj(y):
        slope = lax.complex(slope, *pull_back(jnp.full_like(y, -1j)))
    return y, slope


def _norm(w: Array) -> Array:
    return abs(w).max(-1, initial=0)


@jax.custom_jvp
def _displacement(a: Array, v: Array) -> Array:
    """Zero, which changes as the Hermitian part of `a` does in the basis `v`."""
    return jnp.zeros_like(a)


@_displacement.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    v = _last_order(*primals)
    return jnp.zeros_like(v), product(adjoint(v), hermitian_part(tangents[0]), v)


@jax.custom_jvp
def _last_order(a: Array, v: Array) -> Array:
    return v


@_last_order.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    raise NotImplementedError("hermitian_function has no third derivative by its matrix")
