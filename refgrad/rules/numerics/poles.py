"""Products and quotients of a cotangent that keep 0 at 0 where the slope is infinite.

The infinite slope is applied as two finite factors, which is still linear in the cotangent.
"""

import jax.numpy as jnp
from jax import Array

from refgrad.core.dtypes import is_complex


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
