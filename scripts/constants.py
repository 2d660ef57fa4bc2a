"""The constants in `refgrad/rules/kernels/gamma.py` and `refgrad/rules/numerics/elementary.py`."""

import mpmath as mp
import numpy as np

BITS = 160
BERNOULLI_TERMS = 8


def nearest_float32(x: mp.mpf) -> float:
    return float(np.float32(float(x)))


def tables() -> dict[str, float | tuple[float, ...]]:
    with mp.workprec(BITS):
        root = nearest_float32(mp.findroot(mp.digamma, 1.5))
        return {
            "BERNOULLI": tuple(float(mp.bernoulli(2 * k + 2)) for k in range(BERNOULLI_TERMS)),
            "ROOT": root,
            "DIGAMMA_AT_ROOT": float(mp.digamma(root)),
            "NEAR_INVERSE_E": nearest_float32(1 / mp.e),
        }


if __name__ == "__main__":
    for name, table in tables().items():
        print(f"{name} = {table}")
