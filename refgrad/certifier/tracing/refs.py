"""Reads and writes of a mutable array, as plain gathers and scatters."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refgrad.certifier.tracing.failures import Opaque
from refgrad.core.dtypes import is_inexact
from refgrad.core.walker import Cell

_POISONED = ContextVar("poisoned", default=False)


def poisoned() -> AbstractContextManager:
    """Within this, unwritten floats are NaN, as they are in a kernel that is interpreted."""
    return _POISONED.set(True)


def unset_value(like: Any) -> float:
    """What unwritten memory holds. To the oracles it is not NaN, which would spoil its masks."""
    return np.nan if _POISONED.get() and is_inexact(like) else 1


def unset(like: Any) -> Array:
    """A fresh buffer. A semaphore has no dtype of NumPy's, and no value that matters."""
    numeric = not jax.dtypes.issubdtype(like.dtype, jax.dtypes.extended)
    return jnp.full(like.shape, unset_value(like), like.dtype if numeric else np.int32)


@dataclass(frozen=True)
class View:
    """Part of a cell: the flat position of each of its elements, or `None` for the whole."""

    cell: Cell
    positions: Array | None

    @classmethod
    def of(cls, ref: Any, transforms: Sequence[Any] = (), mask: Any = None) -> View:
        """Positions out of range or masked lie past the end, where nothing is read or written."""
        if not isinstance(ref, Cell):
            return cls.of(ref.ref, [*ref.transforms, *transforms], mask)
        if mask is None and all(map(_is_whole, transforms)):
            return cls(ref, None)
        shape = jnp.shape(ref.value)
        end = math.prod(shape)
        positions = jnp.arange(end, dtype=np.int32).reshape(shape)
        for transform in transforms:
            positions = _transformed(positions, transform, end)
        return cls(ref, positions if mask is None else jnp.where(mask, positions, end))

    def read(self) -> Array:
        if self.positions is None:
            return self.cell.value
        flat = jnp.ravel(self.cell.value)
        return flat.at[self.positions].get(mode="fill", fill_value=unset_value(flat))

    def write(self, value: Any, *, add: bool = False) -> None:
        old = self.cell.value
        if self.positions is None:
            self.cell.value = old + value if add else value
            return
        at = jnp.ravel(old).at[self.positions]
        self.cell.value = (at.add if add else at.set)(value, mode="drop").reshape(jnp.shape(old))

    def swap(self, value: Any) -> Array:
        old = self.read()
        self.write(value)
        return old


def _is_slice(index: Any) -> bool:
    return hasattr(index, "stride")


def _is_whole(transform: Any) -> bool:
    return hasattr(transform, "indices") and all(
        _is_slice(index)
        and all(isinstance(n, int) for n in (index.start, index.size))
        and (index.start, index.size, index.stride) == (0, size, 1)
        for index, size in zip(transform.indices, transform.shape)
    )


def _transformed(positions: Array, transform: Any, end: int) -> Array:
    match type(transform).__name__:
        case "NDIndexer":
            return _indexed(positions, transform, end)
        case "ReshapeTransform":
            return positions.reshape(transform.shape)
        case "TransposeTransform":
            return positions.transpose(transform.permutation)
        case "MemorySpaceCastTransform":
            return positions
        case other:
            raise Opaque(f"a ref's {other}")


def _indexed(positions: Array, indexer: Any, end: int) -> Array:
    """NumPy's indexing, but a slice may start anywhere and nothing is clamped."""
    for axis, index in enumerate(indexer.indices):
        if not _is_slice(index):
            continue
        if not isinstance(index.size, int):
            raise Opaque("a slice of dynamic size")
        along = index.start + index.stride * lax.iota(np.int32, index.size)
        positions = jnp.take(positions, along, axis, mode="fill", fill_value=end)
    picks = tuple(slice(None) if _is_slice(index) else index for index in indexer.indices)
    return positions.at[picks].get(mode="fill", fill_value=end)
