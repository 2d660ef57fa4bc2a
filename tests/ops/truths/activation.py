import mpmath as mp

from tests.ops.accuracy import Truth

SELU_ALPHA = mp.mpf("1.6732632423543772")
SELU_SCALE = mp.mpf("1.0507009873554805")


def held(x):
    """Far enough out that any product with exp(-|x|) underflows in float32."""
    return max(min(x, 1000), -1000)


def sigmoid(x):
    return 1 / (1 + mp.exp(-held(x)))


def softplus(x):
    return max(x, 0) + mp.log1p(mp.exp(-abs(held(x))))


def silu_slope(x):
    return sigmoid(x) * (1 + x * sigmoid(-x))


def gelu_logit(x):
    return mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)


def tanh_gelu_slope(x):
    stretch = mp.sqrt(8 / mp.pi) * (x + 3 * mp.mpf("0.044715") * x**3)
    return sigmoid(gelu_logit(x)) * (1 + stretch * sigmoid(-gelu_logit(x)))


def exact_gelu_slope(x):
    return mp.ncdf(held(x)) + x * mp.npdf(held(x))


def mish_slope(x):
    return mp.tanh(softplus(x)) + x * sigmoid(x) * mp.sech(held(softplus(x))) ** 2


def celu_alpha_slope(x, alpha):
    u = held(min(x, 0) / alpha)
    return -u * u / 2 if abs(u) < 1e-15 else mp.expm1(u) - u * mp.exp(u)


def inside(low, high, slope=lambda x: 1):
    return lambda x: mp.mpf(slope(x) if low < x < high else 0)


def off_zero(x, *parameters):
    return x != 0


def identity(x):
    """Stands for the value of an op that is no larger than its operand, so cannot overflow."""
    return x


TRUTHS = [
    Truth("relu", identity, [inside(0, mp.inf)]),
    Truth("sigmoid", sigmoid, [lambda x: sigmoid(x) * sigmoid(-x)], near=[-87, 87]),
    Truth("silu", identity, [silu_slope], near=[-1.2784645, -3, -91]),
    Truth("relu6", identity, [inside(0, 6)], near=[6]),
    Truth(
        "leaky_relu",
        lambda x, a: x if x > 0 else a * x,
        [lambda x, a: mp.mpf(1) if x > 0 else a, lambda x, a: mp.mpf(min(x, 0))],
        off_zero,
    ),
    Truth(
        "prelu",
        lambda x, a: x if x > 0 else a * x,
        [lambda x, a: mp.mpf(1) if x > 0 else a, lambda x, a: mp.mpf(min(x, 0))],
        off_zero,
    ),
    Truth(
        "elu",
        lambda x, a: x if x > 0 else a * mp.expm1(held(x)),
        [
            lambda x, a: mp.mpf(1) if x > 0 else a * mp.exp(held(x)),
            lambda x, a: mp.expm1(min(held(x), 0)),
        ],
        off_zero,
    ),
    Truth(
        "celu",
        lambda x, a: x if x > 0 else a * mp.expm1(held(x / a)),
        [lambda x, a: mp.exp(held(min(x, 0) / a)), celu_alpha_slope],
        lambda x, a: a > 0,
    ),
    Truth(
        "selu",
        lambda x: SELU_SCALE * max(x, 0),
        [lambda x: SELU_SCALE * (1 if x > 0 else SELU_ALPHA * mp.exp(held(x)))],
        off_zero,
        near=[-87.6],
    ),
    Truth("gelu", identity, [tanh_gelu_slope], near=[-0.7524614, -1.25, -2, -10.2]),
    Truth(
        "gelu",
        identity,
        [exact_gelu_slope],
        near=[-0.7517915, -1.25, -2, -13.3],
        options={"approximate": False},
    ),
    Truth("mish", identity, [mish_slope], near=[-1.1924312, -3.25, -91]),
    Truth("log_sigmoid", identity, [lambda x: sigmoid(-x)], near=[87]),
    Truth("softplus", softplus, [sigmoid], near=[-87]),
    Truth("soft_sign", identity, [lambda x: 1 / (1 + abs(x)) ** 2]),
    Truth("hard_tanh", identity, [inside(-1, 1)]),
    Truth("hard_sigmoid", identity, [inside(-3, 3, lambda x: mp.mpf(1) / 6)], near=[-3, 3]),
    Truth(
        "hard_silu",
        identity,
        [inside(-3, mp.inf, lambda x: (2 * x + 3) / 6 if x < 3 else 1)],
        near=[-3, -1.5, 3],
    ),
    Truth(
        "swiglu",
        lambda x, v: x * sigmoid(x) * v,
        [lambda x, v: silu_slope(x) * v, lambda x, v: x * sigmoid(x)],
        near=[-91],
    ),
]
