"""The kinds of norm."""

import math

import jax.numpy as jnp
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

from refgrad.core import Axis
from refgrad.ops.arguments.axes import LARGE, Axes, dropped
from refgrad.ops.formulas.exponentials import nonzero
from refgrad.ops.support.moments import Moments, Sample, moments
from refgrad.ops.support.scaling import moderate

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


def euclidean_norm(x: Array, axes: Axes, keepdims: bool) -> tuple[Array, Moments]:
    found = moments(x, Sample(axes), centered=False)
    return dropped(found.deviation(1), axes, keepdims), found


def extreme(magnitudes: Array, axis: int, largest: bool) -> Array:
    if largest:
        return jnp.max(magnitudes, axis, keepdims=True, initial=0)
    return jnp.min(magnitudes, axis, keepdims=True)


def power_norm(x: Array, ord: float, axis: int) -> Array:
    """`sum(abs(x)**ord)**(1/ord)`, with its axis kept."""

    def rescaled() -> Array:
        unit = lax.stop_gradient(extreme(jnp.abs(x), axis, ord > 0))
        unit = jnp.where(jnp.isfinite(unit), nonzero(unit), 1)
        return unit * jnp.sum((jnp.abs(x) / unit) ** ord, axis, keepdims=True) ** (1 / ord)

    if 0 < x.size < LARGE:
        return rescaled()
    total = jnp.sum(jnp.abs(x) ** ord, axis, keepdims=True)
    if x.size == 0:
        return total ** (1 / ord)
    return lax.cond(jnp.all(moderate(total)), lambda: total ** (1 / ord), rescaled)
