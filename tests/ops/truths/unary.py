"""Exact values and slopes of the unary ops."""

import mpmath as mp

from tests.ops.accuracy import Truth

QUARTER_TURNS = [float(k * mp.pi / 2) for k in (1, 2, -3, 1001)]


def positive(x):
    return x > 0


def nonzero(x):
    return x != 0


def inside_unit(x):
    return abs(x) < 1


def cbrt(x):
    return mp.sign(x) * mp.cbrt(abs(x))


def sinc_slope(x):
    with mp.extraprec(260):  # the difference is of the order of x**2
        return (mp.cospi(x) - mp.sincpi(x)) / x if x else x


TRUTHS = [
    Truth("negative", lambda x: -x, [lambda x: -1]),
    Truth("abs", abs, [mp.sign], nonzero),
    Truth("square", lambda x: x * x, [lambda x: 2 * x]),
    Truth("sqrt", mp.sqrt, [lambda x: 0.5 / mp.sqrt(x)], positive),
    Truth(
        "rsqrt", lambda x: 1 / mp.sqrt(x), [lambda x: -0.5 / (x * mp.sqrt(x))], positive, [1.3e-26]
    ),
    Truth("cbrt", cbrt, [lambda x: cbrt(x) / (3 * x)], nonzero),
    Truth("reciprocal", lambda x: 1 / x, [lambda x: -1 / x**2], nonzero),
    Truth("exp", mp.exp, [mp.exp], near=[-87.3, 88.7]),
    Truth("exp2", lambda x: 2**x, [lambda x: mp.ln2 * 2**x], near=[-125.5, 128]),
    Truth("expm1", lambda x: mp.exp(x) - 1, [mp.exp], near=[-87.3, 88.7]),
    Truth("log", mp.log, [lambda x: 1 / x], positive),
    Truth("log2", lambda x: mp.log(x) / mp.ln2, [lambda x: 1 / (x * mp.ln2)], positive),
    Truth("log10", mp.log10, [lambda x: 1 / (x * mp.ln10)], positive),
    Truth("log1p", mp.log1p, [lambda x: 1 / (1 + x)], lambda x: x > -1),
    Truth("sin", mp.sin, [mp.cos], near=QUARTER_TURNS),
    Truth("cos", mp.cos, [lambda x: -mp.sin(x)], near=QUARTER_TURNS),
    Truth("tan", mp.tan, [lambda x: mp.sec(x) ** 2], near=QUARTER_TURNS),
    Truth("arcsin", mp.asin, [lambda x: 1 / mp.sqrt(1 - x * x)], inside_unit),
    Truth("arccos", mp.acos, [lambda x: -1 / mp.sqrt(1 - x * x)], inside_unit),
    Truth("arctan", mp.atan, [lambda x: 1 / (1 + x * x)]),
    Truth("sinh", mp.sinh, [mp.cosh], near=[-89.4, 89.4]),
    Truth("cosh", mp.cosh, [mp.sinh], near=[-89.4, 89.4]),
    Truth("tanh", mp.tanh, [lambda x: mp.sech(x) ** 2], near=[-44, 44]),
    Truth("arcsinh", mp.asinh, [lambda x: 1 / mp.sqrt(1 + x * x)]),
    Truth("arccosh", mp.acosh, [lambda x: 1 / mp.sqrt(x * x - 1)], lambda x: x > 1),
    Truth("arctanh", mp.atanh, [lambda x: 1 / (1 - x * x)], inside_unit),
    Truth("sinc", mp.sincpi, [sinc_slope], near=[0.5, 1.4303, -1000.5]),
]
