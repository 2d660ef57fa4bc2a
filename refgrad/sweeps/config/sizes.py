"""The sizes at which a case is run: a whole grid, or a sample that favours its edges."""

import itertools
import math
import random
from collections.abc import Mapping, Sequence

Choices = Mapping[str, Sequence[int]]

PRIMES = (2, 3, 5, 7, 11, 13, 17, 31, 61, 97, 127, 251, 509, 1021, 2039, 4093, 8191, 65521)
EDGES = sorted({0, 1, *PRIMES, *(2**k + step for k in range(1, 31) for step in (-1, 0, 1))})
EDGE_SHARE = 0.75


def count(choices: Choices, samples: int | None) -> int:
    grid = math.prod(map(len, choices.values()))
    return min(grid, samples or grid)


def points(choices: Choices, samples: int | None, seed: str) -> list[dict[str, int]]:
    """`samples` different points of the grid, or all of it, in ascending order."""
    axes = list(choices.values())
    if count(choices, samples) == count(choices, None):
        chosen = set(itertools.product(*axes))
    else:
        rng, chosen = random.Random(seed), set()
        edges = [sorted({axis[0], axis[-1], *(e for e in EDGES if e in axis)}) for axis in axes]
        while len(chosen) != samples:
            pools = [edge if rng.random() < EDGE_SHARE else axis for edge, axis in zip(edges, axes)]
            chosen.add(tuple(pool[int(rng.random() * len(pool))] for pool in pools))
    return [dict(zip(choices, point)) for point in sorted(chosen)]
