"""The Chebyshev series in `refgrad/rules/kernels/gaussian.py` and `bessel.py`."""

from collections.abc import Callable

import mpmath as mp
import numpy as np

from tests.ops.truths.special import i0e_slope, i1e_slope, mills_ratio

NODES = 64
BITS = 160
NEGLIGIBLE = 2e-18  # a float64 sum does not see smaller terms
DECIMALS = 19

Function = Callable[[mp.mpf], mp.mpf]


def series(f: Function) -> tuple[float, ...]:
    """The coefficients of `f` on [-1, 1], by a cosine transform of its values at the nodes."""
    with mp.workprec(BITS):
        angles = [(j + mp.mpf(0.5)) / NODES for j in range(NODES)]
        samples = [f(mp.cospi(angle)) for angle in angles]
        sums = [mp.fdot(samples, [mp.cospi(k * angle) for angle in angles]) for k in range(NODES)]
        coefficients = [float(total * (2 if k else 1) / NODES) for k, total in enumerate(sums)]
    kept = np.polynomial.chebyshev.chebtrim(coefficients, NEGLIGIBLE)
    return tuple(round(c, DECIMALS) for c in kept.tolist())


def hazard(t: mp.mpf) -> mp.mpf:
    """What the normal hazard exceeds `x` by, times `x + 3.5`, with [-1, 1] mapped to `x >= 0`."""
    x = 7 / (1 - t) - 3.5
    return (1 / mills_ratio(x) - x) * (x + 3.5)


def pieces(name: str, slope: Function) -> dict[str, tuple[float, ...]]:
    """The series of `slope` on [0, 1.5] and [1.5, 5.5], and of `x**1.5` times it beyond."""
    return {
        f"{name}_NEAR": series(lambda t: slope(0.75 * (t + 1))),
        f"{name}_MIDDLE": series(lambda t: slope(2 * t + 3.5)),
        f"{name}_FAR": series(lambda t: (x := 11 / (1 - t)) ** 1.5 * slope(x)),
    }


def tables() -> dict[str, tuple[float, ...]]:
    return {"HAZARD": series(hazard)} | pieces("I0E", i0e_slope) | pieces("I1E", i1e_slope)


if __name__ == "__main__":
    for name, table in tables().items():
        print(f"{name} = {table}")
