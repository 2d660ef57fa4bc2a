"""The orders of `norm`, and the axes that each takes."""

import math

from numpy.lib.array_utils import normalize_axis_tuple

from refgrad.core import Axis
from refgrad.ops.arguments.axes import Axes

Order = int | float | str | None

SPECTRAL = ("nuc", 2, -2)


def norm_axes(ndim: int, ord: Order, axis: Axis) -> Axes:
    """The axes of a norm, rows before columns, if they suit its order."""
    axes = tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)
    if axis is None and ord is None:
        return axes
    if len(axes) not in (1, 2):
        raise ValueError(f"a norm takes one axis for vectors or two for matrices, not {axes}")
    if len(axes) == 1 and isinstance(ord, str):
        raise ValueError(f"{ord!r} is not an order of a vector norm")
    if len(axes) == 2 and ord not in (None, "f", "fro", 1, -1, math.inf, -math.inf, *SPECTRAL):
        raise ValueError(f"{ord!r} is not an order of a matrix norm")
    return axes


def is_euclidean(ord: Order, axes: Axes) -> bool:
    return ord in (None, "f", "fro") or (ord == 2 and len(axes) == 1)
