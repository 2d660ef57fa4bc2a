"""Cotangents of maxima, minima and medians: results that are one of the entries."""

import jax.numpy as jnp
from jax import Array

from refgrad.core import Axis, BoolArray
from refgrad.ops.arguments.axes import axes_of, kept
from refgrad.ops.formulas.exponentials import nonzero
from refgrad.rules.numerics.poles import nan_where
from refgrad.rules.numerics.sums import tally


def shared(
    g: Array,
    x: Array,
    value: Array,
    axis: Axis,
    initial: Array | None = None,
    where: BoolArray | None = None,
) -> tuple[Array, Array | None]:
    """`g` shared evenly among the entries of `x`, and `initial`, that equal `value`.

    If `value` is NaN, they all get NaN, unless `g` is 0.
    """
    g, value = kept(g, x, axis), kept(value, x, axis)

    def tied(x: Array) -> Array:
        return (x.astype(value.dtype) == value) | jnp.isnan(value)

    winners = tied(x) if where is None else tied(x) & jnp.asarray(where, bool)
    ties = tally(winners, axes_of(axis, x.ndim))
    if initial is not None:
        ties += tied(initial)
    share = nan_where(jnp.isnan(value), g) / nonzero(ties).astype(g.dtype)
    dinitial = None if initial is None else jnp.where(tied(initial), share, 0)
    return jnp.where(winners, share, 0), dinitial
