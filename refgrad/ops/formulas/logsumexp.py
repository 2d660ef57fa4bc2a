"""`logsumexp` with coefficients. JAX's gives a coefficient of 0 the slope 0, which is wrong."""

import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import Axis, BoolArray


def weighted_logsumexp(
    a: Array, axis: Axis, b: Array, keepdims: bool, return_sign: bool, where: BoolArray | None
) -> Array | tuple[Array, Array]:
    if where is not None:
        a, b = jnp.where(where, a, -jnp.inf), jnp.where(where, b, 0)
    shift = jnp.max(jnp.where(b == 0, -jnp.inf, a.real), axis, keepdims=True, initial=-jnp.inf)
    shift = lax.stop_gradient(jnp.where(jnp.isfinite(shift), shift, 0))
    absent = (b == 0) & ~jnp.isfinite(jnp.exp(a - shift))  # or it would add 0 * inf
    total = jnp.sum(b * jnp.exp(jnp.where(absent, 0, a - shift)), axis, keepdims=keepdims)
    shift = shift.reshape(total.shape)
    if return_sign:
        sign = total / jnp.abs(total) if jnp.iscomplexobj(total) else jnp.sign(total)
        return shift + jnp.log(jnp.abs(total)), jnp.where(total == 0, 0, sign)
    return shift + jnp.log(total)
