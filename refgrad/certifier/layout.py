"""Lays a list of arrays out as one real float64 vector, which is all that the checks deal with."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refgrad.certifier.jaxprs import wide
from refgrad.core.dtypes import is_complex

type Vector = np.ndarray
type Vectors = np.ndarray  # one vector a row


@dataclass(frozen=True)
class Leaf:
    """One array of the arguments or of the result, and where it lies in the vector."""

    argnum: int | None
    name: str
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    weak: bool
    start: int

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def width(self) -> int:
        """How many entries of the vector one element takes."""
        return 2 if is_complex(self) else 1

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.width * self.size)

    def array(self, vector: Vector, dual: bool = False) -> np.ndarray:
        """This leaf's part of a vector, or of each of several, in double precision."""
        part = vector[..., self.span]
        if is_complex(self):
            part = np.ascontiguousarray(part).view(np.complex128)
            part = part.conj() if dual else part
        return part.reshape(vector.shape[:-1] + self.shape)

    def mask(self, flags: Vector) -> np.ndarray:
        """Which of this leaf's elements have a flag on either part."""
        return flags[self.span].reshape(*self.shape, self.width).any(-1)

    def index(self, position: int) -> tuple[int, ...]:
        element = (position - self.start) // self.width
        return tuple(map(int, np.unravel_index(element, self.shape)))


class Layout:
    """A complex number takes two entries. Cotangents are `dual`: stored conjugated, so that under
    JAX's convention a cotangent acts on a tangent by the plain dot product."""

    def __init__(self, labels: Sequence[tuple[int | None, str, str]], types: Sequence[Any]) -> None:
        self.leaves: list[Leaf] = []
        self.size = 0
        for label, like in zip(labels, types, strict=True):
            self.leaves.append(Leaf(*label, like.shape, like.dtype, like.weak_type, self.size))
            self.size = self.leaves[-1].span.stop

    def __iter__(self) -> Iterator[Leaf]:
        """The leaves that are not empty."""
        return (leaf for leaf in self.leaves if leaf.size)

    def pack(self, arrays: Sequence[Any], dual: bool = False, out: Vector | None = None) -> Vector:
        vector = np.empty(self.size) if out is None else out
        for leaf, array in zip(self.leaves, arrays, strict=True):
            flat = np.asarray(array).reshape(-1)
            if is_complex(leaf):
                flat = np.array(flat.conj() if dual else flat, wide(leaf.dtype)).view(np.float64)
            vector[leaf.span] = flat
        return vector

    def widened(self, vector: Vector, dual: bool = False) -> list[np.ndarray]:
        return [leaf.array(vector, dual) for leaf in self.leaves]

    def narrowed(self, vector: Vector, dual: bool = False) -> list[Any]:
        """The arrays in their own dtypes; what came as a Python scalar is one again."""
        arrays = [leaf.array(vector, dual).astype(leaf.dtype) for leaf in self.leaves]
        scalars = (leaf.weak and not leaf.shape and not dual for leaf in self.leaves)
        return [x.item() if scalar else x for x, scalar in zip(arrays, scalars)]

    def rounded(self, vector: Vector) -> Vector:
        return self.pack(self.narrowed(vector))

    def spread(self, value: Callable[[Leaf], Any]) -> Vector:
        """A read-only vector that holds each leaf's value all over that leaf."""
        values = [float(value(leaf)) for leaf in self]
        if len(set(values)) == 1:
            return np.broadcast_to(values[0], self.size)  # which takes no memory
        return np.repeat(values, [leaf.width * leaf.size for leaf in self])

    def largest(self, vector: Vector) -> Vector:
        """For each entry, the largest finite magnitude in its leaf."""
        return self.spread(lambda leaf: largest(vector[leaf.span]))

    def leaf_at(self, position: int) -> Leaf:
        return next(leaf for leaf in self if position < leaf.span.stop)


def largest(x: np.ndarray) -> float:
    top = max(float(np.max(x, initial=0.0)), -float(np.min(x, initial=0.0)))
    return top if np.isfinite(top) else largest(x[np.isfinite(x)])


def quantile(x: Vector, share: float) -> float:
    """Of a sample of the magnitudes that are finite and not 0. It is 1 if there are none."""
    x = np.abs(x[:: 1 + x.size // 1000])
    x = x[np.isfinite(x) & (x > 0)]
    return float(np.quantile(x, share)) if x.size else 1.0


def scale_of(rows: Vectors) -> Vector:
    """Each element's largest finite magnitude over the cotangents, which one alone may miss."""
    scale = np.zeros(rows.shape[1])
    for row in rows:
        np.maximum(scale, np.abs(row), out=scale, where=np.isfinite(row))
    return scale
