"""Arrays in which one row needs a kernel's careful formula, and the others its quick one."""

import numpy as np

from refgrad.core import Domain


def first_row(name: str, *, times: float = 1, plus: float = 0) -> Domain:
    """Standard normal, but with the first row scaled and shifted."""

    def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        x = rng.standard_normal(shape)
        x[:1] = x[:1] * times + plus
        return x

    return Domain(name, draw)


ONE_FAR = first_row("one_far", plus=20)  # a mean too large for a variance from raw sums
