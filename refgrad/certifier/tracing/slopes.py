"""The few primitives whose derivative in JAX is not good enough for an oracle."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def _with_slope(function: Any, slope: Callable[[Array], Array]) -> Callable[..., Array]:
    """JAX takes these slopes from the output, which leaves no digit in the tails."""
    wrapped = jax.custom_jvp(lambda x: function(x))
    wrapped.defjvps(lambda t, _, x: t * slope(x))
    return lambda x, **_: wrapped(x)


def _extremum(reduce: Any, locate: Any, x: Array, axes: tuple[int, ...], **_: Any) -> Array:
    """JAX finds the winners by `x == max(x)`. XLA may compute `x` twice and round it differently,
    so that there is none and the slope is NaN. Here the `argmax` always counts."""
    if not x.size:
        return reduce(x, axes)

    def tangent(t: Array, extreme: Array, rows: Array) -> Array:
        first = locate(rows, 0, jnp.int32)
        hit = (rows == extreme) | (lax.broadcasted_iota(jnp.int32, rows.shape, 0) == first)
        share = hit.astype(rows.dtype)
        return lax.reduce_sum(t * share, [0]) / lax.reduce_sum(share, [0])

    wrapped = jax.custom_jvp(lambda rows: reduce(rows, (0,)))
    wrapped.defjvps(tangent)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return wrapped(x.transpose([*axes, *kept]).reshape(-1, *(x.shape[axis] for axis in kept)))


ON_REALS: dict[str, Callable[..., Array]] = {
    "logistic": _with_slope(lax.logistic, lambda x: lax.logistic(x) * lax.logistic(-x)),
    "tanh": _with_slope(lax.tanh, lambda x: 4 * lax.logistic(2 * x) * lax.logistic(-2 * x)),
    "expm1": _with_slope(lax.expm1, lax.exp),
    "reduce_max": partial(_extremum, lax.reduce_max, lax.argmax),
    "reduce_min": partial(_extremum, lax.reduce_min, lax.argmin),
}
