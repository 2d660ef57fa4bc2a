"""Finds a common factor in errors that are each small enough to be rounding."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest


class Factor:
    """The multiple of what is expected that best fits the error. Rounding averages out."""

    def __init__(self, group: np.ndarray, error: Vectors, expected: Vectors) -> None:
        self.group, self.unit = group, largest(expected[:, group])
        self.shape = expected[:, group] / self.unit
        self.bias, scatter = self.fit(error)
        self.usual = tol.BIAS + tol.ESTIMATE_SAFETY * scatter

    def fit(self, error: Vectors) -> tuple[float, float]:
        """The multiple, and its standard error."""
        error, weight = np.nan_to_num(error[:, self.group] / self.unit), np.sum(self.shape**2)
        multiple = np.sum(error * self.shape) / weight
        return multiple, np.linalg.norm((error - multiple * self.shape) * self.shape) / weight


def runs(among: Vector, *keys: Vector) -> Iterator[np.ndarray]:
    """What a branch or a tile of a kernel might hold: neighbours by position, and by each key."""
    positions = np.flatnonzero(among)
    if (count := min(tol.GROUPS, positions.size // tol.SMALLEST_GROUP)) > 1:
        for key in (positions, *(key[positions] for key in keys)):
            yield from np.array_split(positions[np.argsort(key, kind="stable")], count)


def lines(leaf: Leaf, among: Vector) -> Iterator[np.ndarray]:
    """What a lane, a row or a head might hold: each index along each axis, and the diagonal."""
    positions = np.flatnonzero(among)
    axes = list(np.unravel_index(positions // leaf.width, leaf.shape)) if leaf.shape else []
    diagonal = [(axes[-1] == axes[-2]).astype(int)] if len(axes) > 1 else []
    for indices in (*axes, *diagonal):
        sizes = np.bincount(indices)
        if sizes.size > 1 and sizes.max() >= tol.SMALLEST_GROUP:
            each = np.split(positions[np.argsort(indices, kind="stable")], np.cumsum(sizes))
            yield from (line for line in each if line.size >= tol.SMALLEST_GROUP)


def leaning(
    whole: Factor,
    parts: Iterator[np.ndarray],
    error: Vectors,
    expected: Vectors,
    simulate: Callable[[], Sequence[Vectors]],
) -> tuple[Vector, Vector]:
    """Where the factor is wrong, and where it is unusual. `simulate` gives rounding's errors."""
    wrong, unusual = np.zeros((2, error.shape[1]), bool)
    simulate = cache(simulate)
    for factor in (whole, *(Factor(part, error, expected) for part in parts)):
        # Alike elements round alike, so a part may lean further than the whole.
        usual = factor.usual + (0 if factor is whole else tol.BIAS)
        if abs(factor.bias) > usual:
            rounded = max((abs(factor.fit(sample)[0]) for sample in simulate()), default=0.0)
            unusual[factor.group] = True
            wrong[factor.group] |= abs(factor.bias) > usual + rounded
    return wrong, unusual
