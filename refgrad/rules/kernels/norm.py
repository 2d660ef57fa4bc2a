"""The kinds of norm."""

import jax.numpy as jnp
from jax import Array, lax

from refgrad.ops.arguments.axes import LARGE, Axes, dropped
from refgrad.ops.formulas.exponentials import nonzero
from refgrad.rules.numerics.moments import Moments, Sample, moments
from refgrad.rules.numerics.scaling import moderate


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
