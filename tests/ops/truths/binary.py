import mpmath as mp

from tests.ops.accuracy import Truth


def one(*point):
    return mp.mpf(1)


def zero(*point):
    return mp.mpf(0)


def distinct(*point):
    return len(set(point)) == len(point)


def chosen(value, count):
    """The slopes of a function that returns one of its operands."""
    return [lambda *point, i=i: mp.mpf(value(*point) == point[i]) for i in range(count)]


def clip(x, low, high):
    return min(max(x, low), high)


def moderate_power(x, y):
    """Keeps mpmath from powers whose exponents themselves have many digits."""
    return x > 0 and abs(y * mp.log(x)) < 1000


def log_sum(base):
    def value(x, y):
        return max(x, y) + mp.log1p(mp.power(base, -min(abs(x - y), 1000))) / mp.log(base)

    def share(x, y):
        return 1 / (1 + mp.power(base, clip(y - x, -1000, 1000)))

    return value, [share, lambda x, y: share(y, x)]


TRUTHS = [
    Truth("add", lambda x, y: x + y, [one, one]),
    Truth("subtract", lambda x, y: x - y, [one, lambda x, y: -one()]),
    Truth("multiply", lambda x, y: x * y, [lambda x, y: y, lambda x, y: x]),
    Truth(
        "divide",
        lambda x, y: x / y,
        [lambda x, y: 1 / y, lambda x, y: -x / y**2],
        lambda x, y: y != 0,
    ),
    Truth(
        "power",
        lambda x, y: x**y,
        [lambda x, y: y * x**y / x, lambda x, y: x**y * mp.log(x)],
        moderate_power,
        near=[2],
    ),
    Truth("maximum", max, chosen(max, 2), distinct),
    Truth("minimum", min, chosen(min, 2), distinct),
    Truth("clip", clip, chosen(clip, 3), distinct),
    Truth("remainder", zero, [one, lambda x, y: -mp.floor(x / y)], lambda x, y: y != 0),
    Truth(
        "arctan2",
        mp.atan2,
        [lambda y, x: x / (x * x + y * y), lambda y, x: -y / (x * x + y * y)],
        lambda y, x: x != 0 or y != 0,
    ),
    Truth(
        "hypot",
        mp.hypot,
        [lambda x, y: x / mp.hypot(x, y), lambda x, y: y / mp.hypot(x, y)],
        lambda x, y: x != 0 or y != 0,
    ),
    Truth("logaddexp", *log_sum(mp.e)),
    Truth("logaddexp2", *log_sum(2)),
    Truth(
        "copysign",
        lambda x, y: abs(x) * mp.sign(y),
        [lambda x, y: mp.sign(x * y), zero],
        lambda x, y: x * y != 0,
    ),
]
