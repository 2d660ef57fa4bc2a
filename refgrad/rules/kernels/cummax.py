"""`cummax` and `cummin`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from refgrad.rules.numerics import scans
from refgrad.rules.numerics.poles import nan_where
from refgrad.rules.numerics.results import typed_like


def _forward(largest: bool, operand: Array, axis: int, reverse: bool) -> tuple[Array, None]:
    like = jax.eval_shape(lambda x: lax.cummax(x, axis, reverse), operand)
    return typed_like(scans.cumextreme(operand, axis, reverse, largest), like), None


cummax = functools.partial(_forward, True)
cummin = functools.partial(_forward, False)


def cotangent(g: Array, result: Array, axis: int, reverse: bool) -> Array:
    """An entry that sets a new record collects `g` for as long as the record stands."""
    held = scans.unchanged(result, axis, reverse)
    collected = scans.recurrence(held, g, axis, reverse, transposed=True)
    return nan_where(jnp.isnan(result), jnp.where(held, 0, collected))
