"""Exact values and slopes of the special ops."""

import math
from functools import cache

import mpmath as mp
import scipy.special

from tests.ops.accuracy import Truth


def erf_slope(x):
    return 2 / mp.sqrt(mp.pi) * mp.exp(-x * x)


def mills_ratio(x):
    """`ndtr(-x) / npdf(x)`, for `x >= 0`."""
    if x < 20:
        return mp.ncdf(-x) / mp.npdf(x)
    return mp.hyper([0.5, 1], [], -2 / x**2, force_series=True) / x


def log_ndtr(x):
    if x < 0:
        return mp.log(mills_ratio(-x) / mp.sqrt(2 * mp.pi)) - x * x / 2
    return mp.log1p(-mp.npdf(x) * mills_ratio(x))


def log_ndtr_slope(x):
    return 1 / mills_ratio(-x) if x < 0 else 1 / (1 / mp.npdf(x) - mills_ratio(x))


def ndtr(x):
    return mp.exp(log_ndtr(x))


@cache
def ndtri(p):
    """Two Newton steps from SciPy's value, since mpmath's `erfinv` is slow."""
    if p > 0.5:
        return -ndtri(1 - p)
    z = mp.mpf(scipy.special.ndtri(float(p)))
    for _ in range(2):
        z -= (mp.ncdf(z) - p) / mp.npdf(z)
    return z


def erfinv(x):
    return ndtri((1 + x) / 2) / mp.sqrt(2)


def no_pole(x):
    return x > 0 or not mp.isint(x)


def gammaln(x):
    return mp.loggamma(x).real


def digamma(x):
    return mp.digamma(x) if x > 0 else mp.digamma(1 - x) - mp.pi * mp.cospi(x) / mp.sinpi(x)


def trigamma(x):
    return mp.psi(1, x) if x > 0 else (mp.pi / mp.sinpi(x)) ** 2 - mp.psi(1, 1 - x)


def betaln(a, b):
    with mp.extraprec(140):
        return gammaln(a) + gammaln(b) - gammaln(a + b)


def betaln_slope(a, b):
    if abs(b) < max(a, min(-a, 1)) * 2.0**-60:
        return -b * trigamma(a)
    return digamma(a) - digamma(a + b)


def i0e(x):
    return mp.hyp1f1(0.5, 1, -2 * abs(x))


def i1e(x):
    return x / 2 * mp.hyp1f1(1.5, 3, -2 * abs(x))


def i0e_slope(x):
    return -mp.sign(x) * mp.hyp1f1(1.5, 2, -2 * abs(x))


def i1e_slope(x):
    return (mp.hyp1f1(1.5, 3, -2 * abs(x)) - abs(x) * mp.hyp1f1(2.5, 4, -2 * abs(x))) / 2


TRUTHS = [
    Truth("erf", mp.erf, [erf_slope], near=[9.35]),
    Truth("erfc", lambda x: 2 * ndtr(-x * mp.sqrt(2)), [lambda x: -erf_slope(x)], near=[-9.35]),
    Truth("erfinv", erfinv, [lambda x: 1 / erf_slope(erfinv(x))], lambda x: abs(x) < 1),
    Truth("ndtr", ndtr, [mp.npdf], near=[-13.1]),
    Truth("log_ndtr", log_ndtr, [log_ndtr_slope], near=[13.1]),
    Truth("ndtri", ndtri, [lambda p: 1 / mp.npdf(ndtri(p))], lambda p: 0 < p < 1, [0.5]),
    Truth("gammaln", gammaln, [digamma], no_pole, [1.4616321, -0.504083, -10]),
    Truth("digamma", digamma, [trigamma], no_pole, [-0.5, -10]),
    Truth(
        "betaln",
        betaln,
        [betaln_slope, lambda a, b: betaln_slope(b, a)],
        lambda a, b: no_pole(a) and no_pole(b) and no_pole(mp.fadd(a, b, exact=True)),
    ),
    Truth("logit", lambda x: mp.log(x / (1 - x)), [lambda x: 1 / (x - x * x)], lambda x: 0 < x < 1),
    Truth(
        "xlogy",
        lambda x, y: x * mp.log(y),
        [lambda x, y: mp.log(y), lambda x, y: x / y],
        lambda x, y: y > 0,
    ),
    Truth(
        "xlog1py",
        lambda x, y: x * mp.log1p(y),
        [lambda x, y: mp.log1p(y), lambda x, y: x / (1 + y)],
        lambda x, y: y > -1,
    ),
    Truth(
        "entr", lambda x: -x * mp.log(x), [lambda x: -1 - mp.log(x)], lambda x: x > 0, [1 / math.e]
    ),
    Truth(
        "rel_entr",
        lambda p, q: p * mp.log(p / q),
        [lambda p, q: 1 + mp.log(p / q), lambda p, q: -p / q],
        lambda p, q: p > 0 and q > 0,
    ),
    Truth("i0e", i0e, [i0e_slope], lambda x: x != 0),
    Truth("i1e", i1e, [i1e_slope], near=[1.5451]),
]
