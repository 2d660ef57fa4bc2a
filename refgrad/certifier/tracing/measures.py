"""Sizes of vectors and of their differences, in little memory."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np

from refgrad.certifier.tracing.layout import Vector, Vectors, largest

BLOCK = 2**16  # entries worked on at once, so that no temporary is as long as the vector
SAMPLE = 1000


def blockwise(function: Callable[..., Vector], *arrays: Any) -> Vector:
    """`function` of arrays or numbers, which treats each entry of the last axis by itself."""
    size = arrays[0].shape[-1]
    blocks = (
        function(*(x[..., start : start + BLOCK] if np.ndim(x) else x for x in arrays))
        for start in range(0, size or 1, BLOCK)
    )
    first = next(blocks)
    if size <= BLOCK:
        return first
    result = np.empty(size, first.dtype)
    result[:BLOCK] = first
    for start, block in zip(range(BLOCK, size, BLOCK), blocks):
        result[start : start + BLOCK] = block
    return result


def scale_of(rows: Vectors) -> Vector:
    """Each element's largest finite magnitude over the cotangents, which one alone may miss."""
    return blockwise(
        lambda x: np.max(np.abs(x, dtype=np.float64), 0, where=np.isfinite(x), initial=0.0), rows
    )


def distance(got: Vectors, expected: Vectors, limit: float = np.inf) -> Vector:
    """Each element's largest error. A NaN is infinitely far off, and an infinity is right where
    the expected value is beyond `limit`."""

    def in_block(got: Vectors, expected: Vectors) -> Vector:
        error = np.abs(got - expected, dtype=np.float64)
        if not np.isfinite(error).all():
            overflows = np.isinf(got) & (np.sign(got) * expected >= limit)
            error = np.where(overflows, 0, np.where(np.isnan(error), np.inf, error))
        return error.max(0)

    return blockwise(in_block, got, expected)


def envelope(samples: Iterable[Vectors]) -> Vector:
    """Each element's largest finite magnitude in any of the samples."""
    return reduce(lambda a, b: np.maximum(a, b, out=a), map(scale_of, samples))


def quantile(x: np.ndarray, share: float) -> float:
    """Of a sample of the magnitudes that are finite and not 0. It is 0 if there are none."""
    size = x.shape[-1]  # a fixed stride could keep to one column
    chosen = np.random.default_rng(0).integers(size, size=SAMPLE) if size > SAMPLE else slice(None)
    sample = np.abs(x[..., chosen], dtype=np.float64)
    sample = sample[np.isfinite(sample) & (sample > 0)]
    return float(np.quantile(sample, share)) if sample.size else largest(x)


def spread(rows: Vectors, direction: Vector) -> Vector:
    """The size that `rows @ direction` would have if none of its terms cancelled by luck."""
    sizes = np.zeros(len(rows))
    for start in range(0, direction.size, BLOCK):
        terms = np.multiply(
            rows[:, start : start + BLOCK], direction[start : start + BLOCK], dtype=float
        )
        unit = largest(terms) or 1.0  # so that the squares neither overflow nor underflow
        sizes = np.hypot(sizes, unit * np.linalg.norm(terms / unit, axis=1))
    return sizes


def dot(rows: Vectors, vector: Vector) -> Vector:
    """`rows @ vector` in double precision, with no wide copy of either."""
    return np.einsum("ij,j->i", rows, vector, dtype=np.float64)
