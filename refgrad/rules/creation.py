"""Gradients of the ops that build an array from a shape and a few values."""

from typing import Any

import jax
import jax.numpy as jnp

from refgrad.core import Array, rule
from refgrad.ops import creation as ops
from refgrad.ops.arguments.indices import wide


@rule(ops.zeros_like)
def zeros_like(g: Array) -> None:
    return None


@rule(ops.ones_like)
def ones_like(g: Array) -> None:
    return None


@rule(ops.full_like)
def full_like(g: Array) -> tuple[None, Array]:
    return None, g


@rule(ops.full)
def full(g: Array) -> Array:
    return g


@rule(ops.linspace)
def linspace(g: Any, num: int, endpoint: bool, retstep: bool, axis: int) -> tuple[Array, Array]:
    """Point `i` is `start * (steps - i) / steps + stop * i / steps`."""
    g_points, g_spacing = g if retstep else (g, 0)
    if g_points.dtype == jax.dtypes.float0:  # the points are integers
        g_points = jnp.zeros_like(g_spacing, shape=g_points.shape)
    steps = num - endpoint
    if steps < 1:
        return g_points.sum(axis), jnp.zeros_like(g_points, shape=())
    g_points = jnp.moveaxis(g_points, axis, 0)
    i = jnp.arange(num, dtype=jnp.finfo(g_points.dtype).dtype)
    i = jnp.expand_dims(i, range(1, g_points.ndim))
    g_start = jnp.sum(g_points[:steps] * ((steps - i[:steps]) / steps), 0)
    g_stop = jnp.sum(g_points[1:] * (i[1:] / steps), 0)
    return g_start - g_spacing / steps, g_stop + g_spacing / steps


@rule(ops.one_hot)
def one_hot(g: Array, x: Array, num_classes: int, axis: int) -> tuple[Array, Array]:
    hot = jax.nn.one_hot(wide(x), num_classes, dtype=bool, axis=axis)
    return jnp.where(hot, g, 0), jnp.where(hot, 0, g)
