"""The tabulated Chebyshev series are mpmath's. A failure prints the table that should stand."""

import mpmath as mp
import numpy as np
import pytest

from refgrad.rules.kernels import bessel, gaussian
from tests.ops.truths.special import i0e_slope, i1e_slope, mills_ratio


def chebyshev_coefficients(f, nodes=64):
    with mp.workprec(160):
        angles = [(j + mp.mpf(0.5)) / nodes for j in range(nodes)]
        samples = [f(mp.cospi(angle)) for angle in angles]
        sums = [mp.fdot(samples, [mp.cospi(k * angle) for angle in angles]) for k in range(nodes)]
        coefficients = [float(total * (2 if k else 1) / nodes) for k, total in enumerate(sums)]
    return [round(c, 19) for c in np.polynomial.chebyshev.chebtrim(coefficients, 2e-18).tolist()]


def hazard(t):
    x = 7 / (1 - t) - 3.5
    return (1 / mills_ratio(x) - x) * (x + 3.5)


def near(slope):
    return lambda t: slope(0.75 * (t + 1))


def middle(slope):
    return lambda t: slope(2 * t + 3.5)


def far(slope):
    return lambda t: (x := 11 / (1 - t)) ** 1.5 * slope(x)


SERIES = {
    "HAZARD": (gaussian, hazard),
    "I0E_NEAR": (bessel, near(i0e_slope)),
    "I0E_MIDDLE": (bessel, middle(i0e_slope)),
    "I0E_FAR": (bessel, far(i0e_slope)),
    "I1E_NEAR": (bessel, near(i1e_slope)),
    "I1E_MIDDLE": (bessel, middle(i1e_slope)),
    "I1E_FAR": (bessel, far(i1e_slope)),
}


@pytest.mark.parametrize("name", SERIES)
def test_table_is_the_series(name):
    module, function = SERIES[name]
    expected = tuple(chebyshev_coefficients(function))
    assert getattr(module, name) == expected, f"{name} = {expected}"
