"""Translates NumPy's habits into PyTorch's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

type Functions = dict[str, Callable[..., Any]]
type Axis = int | Sequence[int] | None


def require(condition: Any, lacking: str) -> None:
    if not condition:
        raise NotImplementedError(f"PyTorch lacks {lacking}")


def listed(value: Any, count: int = 1) -> tuple[Any, ...]:
    """A sequence as it is, and anything else `count` times."""
    return tuple(value) if isinstance(value, Sequence) else (value,) * count


def axes_of(x: Tensor, axis: Axis) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else tuple(a % x.ndim for a in listed(axis))


def merged(x: Tensor, axis: Axis) -> Tensor:
    """`x` with these axes made into one last axis."""
    axes = axes_of(x, axis)
    if not axes:
        return x[..., None]
    return x.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))


def like(value: Any, x: Tensor) -> Tensor:
    """A tensor, or a number as a tensor of `x`'s dtype."""
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=x.dtype)


def dtype_of(dtype: Any) -> torch.dtype | None:
    if dtype is None:
        return None
    return getattr(torch, dtype if isinstance(dtype, str) else np.dtype(dtype).name)


def positions(indices: Tensor, size: int, *, negative: bool = True) -> Tensor:
    """Indices as PyTorch's kernels take them: int64, in range and not negative."""
    low, high = torch.aminmax(indices) if indices.numel() else (0, -1)
    require((-size if negative else 0) <= low and high < size, "indices out of range")
    return indices.long() % size if low < 0 else indices.long()
