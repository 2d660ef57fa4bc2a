"""Lays a list of arrays out as one real vector, which is all that the checks deal with."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from refgrad.certifier.tracing.jaxprs import spacing
from refgrad.core.dtypes import is_complex

type Vector = np.ndarray
type Vectors = np.ndarray  # one vector a row

ALIGNMENT = 64  # bytes, at which XLA takes an array without copying it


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

    def __str__(self) -> str:
        return self.name + self.path

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def width(self) -> int:
        """How many entries of the vector one element takes."""
        return 2 if is_complex(self) else 1

    @cached_property
    def span(self) -> slice:
        return slice(self.start, self.start + self.width * self.size)

    @cached_property
    def eps(self) -> float:
        return spacing(self.dtype)

    @cached_property
    def limit(self) -> float:
        return float(jnp.finfo(self.dtype).max)

    def array(self, part: Vectors, dual: bool = False) -> np.ndarray:
        """This leaf's part of a vector, or of each of several, in the leaf's shape."""
        rows = part.shape[:-1]
        if self.width == 2:
            part = np.ascontiguousarray(part, np.float64).view(np.complex128)
            part = part.conj() if dual else part
        return part.reshape(rows + self.shape)

    def given(self, array: np.ndarray) -> Any:
        """What came as a Python scalar is one again."""
        return array.item() if self.weak and not self.shape else array

    def mask(self, flags: Vector) -> np.ndarray:
        """Which elements have a flag on either part."""
        return flags.reshape(*self.shape, self.width).any(-1)

    def index(self, offset: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(offset // self.width, self.shape)))


class Layout:
    """A complex number takes two entries. Cotangents are `dual`: stored conjugated, so that under
    JAX's convention a cotangent acts on a tangent by the plain dot product."""

    def __init__(self, labels: Sequence[tuple[int | None, str, str]], types: Sequence[Any]) -> None:
        self.leaves: list[Leaf] = []
        self.size = 0
        for label, like in zip(labels, types, strict=True):
            self.leaves.append(Leaf(*label, like.shape, like.dtype, like.weak_type, self.size))
            self.size = self.leaves[-1].span.stop
        narrow = all(leaf.eps >= spacing(np.float32) for leaf in self.leaves)
        self.compact = np.float32 if narrow else np.float64  # holds every leaf's values exactly

    def __iter__(self) -> Iterator[Leaf]:
        """The leaves that are not empty."""
        return (leaf for leaf in self.leaves if leaf.size)

    def pack(self, arrays: Sequence[Any], dual: bool = False, out: Vector | None = None) -> Vector:
        vector = aligned(self.size) if out is None else out
        for leaf, array in zip(self.leaves, arrays, strict=True):
            flat = np.asarray(array).reshape(-1)
            if leaf.width == 2:
                flat = np.array(flat.conj() if dual else flat, np.complex128).view(np.float64)
            vector[leaf.span] = flat
        return vector

    def widened(self, vector: Vector, dual: bool = False) -> list[np.ndarray]:
        if vector.dtype != np.float64:
            vector = np.positive(vector, out=aligned(self.size))
        return [leaf.array(vector[leaf.span], dual) for leaf in self.leaves]

    def narrowed(self, vector: Vector, dual: bool = False) -> list[Any]:
        """The arrays in their own dtypes."""
        arrays = (np.asarray(x.array(vector[x.span], dual), x.dtype) for x in self.leaves)
        return [x if dual else leaf.given(x) for leaf, x in zip(self.leaves, arrays)]

    def rounded(self, vector: Vector) -> Vector:
        return self.pack(self.narrowed(vector), out=aligned(self.size, self.compact))

    def spread(self, value: Callable[[Leaf], Any]) -> Vector:
        """A read-only vector that holds each leaf's value all over that leaf."""
        values = [value(leaf) for leaf in self]
        if len(set(values)) == 1:
            return np.broadcast_to(values[0], self.size)  # which takes no memory
        return np.repeat(values, [leaf.width * leaf.size for leaf in self])

    def largest(self, rows: Vectors) -> Vector:
        """For each entry, the largest finite magnitude in its leaf."""
        return self.spread(lambda leaf: largest(rows[..., leaf.span]))

    def leaf_at(self, position: int) -> Leaf:
        return next(leaf for leaf in self if position < leaf.span.stop)


def aligned(size: int, dtype: Any = np.float64) -> Vector:
    """Zeros, which take no memory until they are written."""
    raw = np.zeros(size * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][: raw.size - ALIGNMENT].view(dtype)


def largest(x: np.ndarray) -> float:
    """The largest finite magnitude, or 0."""
    top = max(float(np.max(x, initial=0.0)), -float(np.min(x, initial=0.0)))
    return top if np.isfinite(top) else largest(x[np.isfinite(x)])
