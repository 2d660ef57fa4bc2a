"""The float32 fits in `refgrad/rules/kernels/gated_activations.py`.

Each minimizes the squared relative error at Chebyshev nodes, which comes close to minimax.
"""

from collections.abc import Callable, Sequence

import mpmath as mp

from tests.ops.truths.activation import exact_gelu_slope, mish_slope, silu_slope, tanh_gelu_slope
from tests.ops.truths.special import mills_ratio

NODES = 48
BITS = 160
DIGITS = 9  # enough to fix a float32
TAIL_END = 14.5  # past this, the normal tail underflows in float32
TAIL_DEGREES = (4, 5)
TAIL_ROUNDS = 6  # the error has then settled below 1e-8


def nodes(low: float, high: float) -> list[mp.mpf]:
    return [
        low + (high - low) * (1 - mp.cospi((j + mp.mpf(0.5)) / NODES)) / 2 for j in range(NODES)
    ]


def least_squares(rows: Sequence[Sequence[mp.mpf]], targets: Sequence[mp.mpf]) -> list[mp.mpf]:
    a = mp.matrix(rows)
    return list(mp.lu_solve(a.T * a, a.T * mp.matrix(targets)))


def rounded(coefficients: Sequence[mp.mpf]) -> tuple[float, ...]:
    return tuple(float(mp.nstr(c, DIGITS)) for c in coefficients)


def valley(slope: Callable[[mp.mpf], mp.mpf], start: float, centre: float, degree: int) -> tuple:
    """The slope's zero, and a polynomial in `x - centre` for the slope over the distance to it."""
    minimum = mp.findroot(slope, -1)
    quotients = {x: slope(x) / (x - minimum) for x in nodes(start, 0)}
    rows = [[(x - centre) ** k / y for k in range(degree + 1)] for x, y in quotients.items()]
    return float(minimum), start, centre, rounded(least_squares(rows, [1] * NODES))


def normal_tail() -> list[tuple[float, ...]]:
    """`p` and `q` with `p / q = y = ndtr(-x) * exp(x**2 / 2)`, exact at 0.

    The residual `p - y * q` is linear in them. Dividing it by the last round's `y * q` makes it
    the relative error.
    """
    top, bottom = (range(1, degree + 1) for degree in TAIL_DEGREES)
    points = [(x, mills_ratio(x) / mp.sqrt(2 * mp.pi)) for x in nodes(0, TAIL_END)]
    q = [mp.mpf(1)]
    for _ in range(TAIL_ROUNDS):
        rows, targets = [], []
        for x, y in points:
            weight = 1 / (y * sum(c * x**k for k, c in enumerate(q)))
            rows.append([weight * x**k for k in top] + [-weight * y * x**k for k in bottom])
            targets.append(weight * (y - 0.5))
        solution = least_squares(rows, targets)
        p, q = [mp.mpf(0.5), *solution[: len(top)]], [mp.mpf(1), *solution[len(top) :]]
    return [rounded(p), rounded(q)]


def tables() -> dict[str, tuple]:
    with mp.workprec(BITS):
        numerator, denominator = normal_tail()
        return {
            "SILU_VALLEY": valley(silu_slope, -3.0, -1.5, 12),
            "TANH_GELU_VALLEY": valley(tanh_gelu_slope, -2.0, -1.25, 11),
            "EXACT_GELU_VALLEY": valley(exact_gelu_slope, -2.0, -1.25, 10),
            "MISH_VALLEY": valley(mish_slope, -3.25, -2.03125, 14),
            "TAIL_NUMERATOR": numerator,
            "TAIL_DENOMINATOR": denominator,
        }


if __name__ == "__main__":
    for name, table in tables().items():
        print(f"{name} = {table}")
