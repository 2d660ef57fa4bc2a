"""Gradients of the special functions."""

import math

import jax.numpy as jnp

from refgrad.core import Array, rule, widened
from refgrad.ops import special as ops
from refgrad.ops.formulas.entropy import log_ratio
from refgrad.rules.kernels import gamma, gaussian
from refgrad.rules.kernels.bessel import i0e_slope, i1e_slope
from refgrad.rules.numerics.elementary import one_plus_log
from refgrad.rules.numerics.kernel_types import as_specified
from refgrad.rules.numerics.poles import over, times, times_any


@rule(ops.erf)
def erf(g: Array, x: Array) -> Array:
    return g * gaussian.erf_slope(x)


@rule(ops.erfc)
def erfc(g: Array, x: Array) -> Array:
    return -g * gaussian.erf_slope(x)


@rule(ops.erfinv)
def erfinv(g: Array, x: Array, result: Array) -> Array:
    """`erfinv(x) = ndtri((1 + x) / 2) / sqrt(2)`. The slope refines a half-precision result."""
    z, tail = math.sqrt(2) * jnp.abs(widened(result)), (1 - jnp.abs(widened(x))) / 2
    return times(widened(g), gaussian.quantile_slope(z, tail, scale=math.sqrt(1 / 8)))


@rule(ops.ndtr)
def ndtr(g: Array, x: Array) -> Array:
    return g * (jnp.exp(-0.5 * x * x) / gaussian.SQRT_2PI)


def _log_ndtr_kernel(x: Array, series_order: int) -> tuple[Array, None]:
    return as_specified(gaussian.log_ndtr, ops.log_ndtr, x, series_order=series_order)


@rule(ops.log_ndtr, forward=_log_ndtr_kernel)
def log_ndtr(g: Array, x: Array) -> Array:
    return times(g, gaussian.log_ndtr_slope(x))


@rule(ops.ndtri)
def ndtri(g: Array, p: Array, result: Array) -> Array:
    return times(g, gaussian.quantile_slope(jnp.abs(result), jnp.minimum(p, 1 - p)))


@rule(ops.gammaln)
def gammaln(g: Array, x: Array) -> Array:
    return times(g, gamma.digamma(x))


@rule(ops.digamma, forward=lambda x: as_specified(gamma.digamma, ops.digamma, x))
def digamma(g: Array, x: Array) -> Array:
    return times(g, gamma.trigamma(x))


@rule(ops.betaln, forward=lambda a, b: as_specified(gamma.betaln, ops.betaln, a, b))
def betaln(g: Array, a: Array, b: Array) -> tuple[Array, Array]:
    factor = gamma.lift(a, b)
    a, b = a * factor, b * factor
    rises = gamma.digamma_rise(a, b), gamma.digamma_rise(b, a)
    return times_any(g, -factor * rises[0]), times_any(g, -factor * rises[1])


@rule(ops.logit)
def logit(g: Array, x: Array) -> Array:
    return over(g, x * (1 - x))


@rule(ops.xlogy)
def xlogy(g: Array, x: Array, y: Array) -> tuple[Array, Array]:
    y = jnp.where((x == 0) & _has_no_finite_log(y), 1, y)
    return times(g, jnp.log(y)), times(g, x / y)


@rule(ops.xlog1py)
def xlog1py(g: Array, x: Array, y: Array) -> tuple[Array, Array]:
    y = jnp.where((x == 0) & _has_no_finite_log(1 + y), 0, y)
    return times(g, jnp.log1p(y)), times(g, x / (1 + y))


@rule(ops.entr)
def entr(g: Array, x: Array) -> Array:
    return times(g, jnp.where(x < 0, 0, -one_plus_log(x, jnp.log(x))))


@rule(ops.rel_entr)
def rel_entr(g: Array, p: Array, q: Array) -> tuple[Array, Array]:
    masked = jnp.minimum(p, q) <= 0  # false if either is NaN
    g, p, q = jnp.where(masked, 0, g), jnp.where(masked, 1, p), jnp.where(masked, 1, q)
    return times(g, one_plus_log(p / q, log_ratio(p, q))), times(g, -p / q)


@rule(ops.i0e)
def i0e(g: Array, x: Array) -> Array:
    return g * i0e_slope(x)


@rule(ops.i1e)
def i1e(g: Array, x: Array) -> Array:
    return times_any(g, i1e_slope(x))


def _has_no_finite_log(y: Array) -> Array:
    """False at NaN, which is never masked."""
    return (y == 0 if jnp.iscomplexobj(y) else y <= 0) | jnp.isinf(y)
