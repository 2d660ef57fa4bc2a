"""Products and quotients of a cotangent that keep 0 at 0 where the slope is infinite or NaN.

Such a slope is applied as several finite factors, which is still linear in the cotangent.
"""

import jax.numpy as jnp
from jax import Array

from refgrad.core.dtypes import is_complex, widened


def times(g: Array, slope: Array) -> Array:
    """`g * slope`, with `0 * inf = 0`."""
    if is_complex(slope):
        return g * slope
    huge = jnp.finfo(slope.dtype).max
    finite = jnp.where(slope > huge, huge, jnp.where(slope < -huge, -huge, slope))
    return g * finite * jnp.where(finite == slope, 1, huge)


def over(g: Array, divisor: Array) -> Array:
    """`g / divisor`, with `0 / 0 = 0`."""
    if is_complex(divisor):
        return g / divisor
    zero, limits = divisor == 0, jnp.finfo(divisor.dtype)
    return g / jnp.where(zero, limits.tiny, divisor) * jnp.where(zero, limits.max, 1)


def nan_where(undefined: Array, g: Array) -> Array:
    """`g`, times NaN where `undefined`, with `0 * NaN = 0`. A half type is widened.

    There, any `g` but 0 overflows, and its infinity times 0 is NaN.
    """
    g = widened(g)
    huge = jnp.where(undefined, jnp.finfo(g.dtype).max, 1)
    return g * huge * huge * jnp.where(undefined, 0, 1)


def times_any(g: Array, slope: Array) -> Array:
    """`times(g, slope)`, with `0 * NaN = 0` too."""
    undefined = jnp.isnan(slope)
    return times(nan_where(undefined, g), jnp.where(undefined, 1, slope))
