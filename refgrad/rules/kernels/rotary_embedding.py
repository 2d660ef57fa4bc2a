"""The rotations of a rotary embedding."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refgrad.core import ArrayLike, DTypeLike
from refgrad.ops.arguments.attention import check_rotation

TICK = 2 * np.pi / 2**32  # the angle of which an int32 holds exactly one turn


def forward(
    x: Array, positions: Array | None, base: float, interleaved: bool
) -> tuple[Array, None]:
    check_rotation(x.shape, positions, base)
    return rotated(x, angles(x.shape, x.dtype, positions, base), interleaved), None


def angles(
    shape: tuple[int, ...], dtype: DTypeLike, positions: ArrayLike | None, base: float
) -> Array:
    """`positions * frequencies` less whole turns, `[..., T, 1, H / 2]`, for an `x` of this shape.

    A float32 product is off by 0.004 at position 100,000. So each frequency's leading 32 bits, in
    turns, are multiplied as integers, whose overflow drops exactly the whole turns.
    """
    at = jnp.arange(shape[-3]) if positions is None else jnp.asarray(positions)
    rest, ticks = np.modf(base ** -np.linspace(0, 1, shape[-1] // 2, endpoint=False) / TICK)
    at = at[..., None, None]
    wrapped = at.astype(np.int32) * ticks.astype(np.int64).astype(np.int32)
    return (wrapped.astype(dtype) + at.astype(dtype) * rest.astype(dtype)) * TICK


def rotated(x: Array, angle: Array, interleaved: bool) -> Array:
    """Each pair of features of `x`, turned anticlockwise by its angle."""
    half = x.shape[-1] // 2
    axis, paired = (-1, (half, 2)) if interleaved else (-2, (2, half))
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    # Without the barrier, XLA computes the sines again for every head.
    cos, sin = lax.optimization_barrier((jnp.stack([cos, cos], axis), jnp.stack([-sin, sin], axis)))
    pairs = x.reshape(*x.shape[:-1], *paired)
    return lax.collapse(pairs * cos + jnp.flip(pairs, axis) * sin, -2)
