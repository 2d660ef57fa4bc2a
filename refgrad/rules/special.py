"""Gradients of the special functions."""

import math

import jax.numpy as jnp

from refgrad.core import Array, rule, widened
from refgrad.ops import special as ops
from refgrad.ops.formulas import gamma
from refgrad.ops.formulas.entropy import log_ratio, positive_pair, unless_masked
from refgrad.ops.formulas.gaussian import SQRT_2PI
from refgrad.rules.kernels.bessel import i0e_slope, i1e_slope
from refgrad.rules.kernels.gamma import digamma_rise, trigamma
from refgrad.rules.kernels.gaussian import erf_slope, log_ndtr_slope, quantile_slope
from refgrad.rules.numerics.elementary import one_plus_log
from refgrad.rules.numerics.poles import over, times


@rule(ops.erf)
def erf(g: Array, x: Array) -> Array:
    return g * erf_slope(x)


@rule(ops.erfc)
def erfc(g: Array, x: Array) -> Array:
    return -g * erf_slope(x)


@rule(ops.erfinv)
def erfinv(g: Array, x: Array, result: Array) -> Array:
    """`erfinv(x) = ndtri((1 + x) / 2) / sqrt(2)`. A half-precision result is start enough."""
    z, tail = math.sqrt(2) * jnp.abs(widened(result)), (1 - jnp.abs(widened(x))) / 2
    return times(widened(g), quantile_slope(z, tail, scale=math.sqrt(1 / 8)))


@rule(ops.ndtr)
def ndtr(g: Array, x: Array) -> Array:
    return g * (jnp.exp(-0.5 * x * x) / SQRT_2PI)


@rule(ops.log_ndtr)
def log_ndtr(g: Array, x: Array) -> Array:
    return times(g, log_ndtr_slope(x))


@rule(ops.ndtri)
def ndtri(g: Array, p: Array, result: Array) -> Array:
    return times(g, quantile_slope(jnp.abs(result), jnp.minimum(p, 1 - p)))


@rule(ops.gammaln)
def gammaln(g: Array, x: Array) -> Array:
    return times(g, gamma.digamma(x))


@rule(ops.digamma)
def digamma(g: Array, x: Array) -> Array:
    return times(g, trigamma(x))


@rule(ops.betaln)
def betaln(g: Array, a: Array, b: Array) -> tuple[Array, Array]:
    factor = gamma.lift(a, b)
    a, b = a * factor, b * factor
    return times(g, -factor * digamma_rise(a, b)), times(g, -factor * digamma_rise(b, a))


@rule(ops.logit)
def logit(g: Array, x: Array) -> Array:
    return over(g, x * (1 - x))


@rule(ops.xlogy)
def xlogy(g: Array, x: Array, y: Array) -> tuple[Array, Array]:
    y = unless_masked(x, y, pole=0)
    return times(g, jnp.log(y)), times(g, x / y)


@rule(ops.xlog1py)
def xlog1py(g: Array, x: Array, y: Array) -> tuple[Array, Array]:
    y = unless_masked(x, y, pole=-1)
    return times(g, jnp.log1p(y)), times(g, x / (1 + y))


@rule(ops.entr)
def entr(g: Array, x: Array) -> Array:
    return times(g, jnp.where(x < 0, 0, -one_plus_log(x, jnp.log(x))))


@rule(ops.rel_entr)
def rel_entr(g: Array, p: Array, q: Array) -> tuple[Array, Array]:
    inside, p, q = positive_pair(p, q)
    g = jnp.where(inside, g, 0)
    return times(g, one_plus_log(p / q, log_ratio(p, q))), times(g, -p / q)


@rule(ops.i0e)
def i0e(g: Array, x: Array) -> Array:
    return g * i0e_slope(x)


@rule(ops.i1e)
def i1e(g: Array, x: Array) -> Array:
    return g * i1e_slope(x)
