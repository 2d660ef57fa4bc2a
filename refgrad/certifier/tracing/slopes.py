"""The few primitives whose derivative in JAX is not good enough for an oracle."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array, lax


def _with_slope(function: Any, slope: Callable[[Array], Array]) -> Callable[..., Array]:
    """JAX takes these slopes from the output, which leaves no digit in the tails."""
    wrapped = jax.custom_jvp(lambda x: function(x))
    wrapped.defjvps(lambda t, _, x: t * slope(x))
    return lambda x, **_: wrapped(x)


def _extremum(reduce: Any, x: Array, axes: tuple[int, ...], **_: Any) -> Array:
    """JAX finds the winners by `x == max(x)`. Without the barrier, XLA may compute `x` twice and
    round it differently, so that there is none and the slope is NaN."""
    return reduce(lax.optimization_barrier(x), axes)


ON_REALS: dict[str, Callable[..., Array]] = {
    "logistic": _with_slope(lax.logistic, lambda x: lax.logistic(x) * lax.logistic(-x)),
    "tanh": _with_slope(lax.tanh, lambda x: 4 * lax.logistic(2 * x) * lax.logistic(-2 * x)),
    "expm1": _with_slope(lax.expm1, lax.exp),
    "reduce_max": partial(_extremum, lax.reduce_max),
    "reduce_min": partial(_extremum, lax.reduce_min),
}
