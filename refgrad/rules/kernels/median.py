"""`median`, which sorts the values alone and saves the middle two."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import Axis, widened
from refgrad.ops import reduction as ops
from refgrad.ops.arguments.axes import axes_of, merged
from refgrad.rules.numerics.results import typed_like
from refgrad.rules.numerics.scans import last


def forward(
    a: Array, axis: Axis, out: None, overwrite_input: bool, keepdims: bool
) -> tuple[Array, list[Array]]:
    like = jax.eval_shape(lambda a: ops.median(a, axis, out, overwrite_input, keepdims), a)
    rows, along = merged(a, axes_of(axis, a.ndim))
    ordered, n = jnp.sort(rows, along, stable=False), rows.shape[along]
    undefined = jnp.isnan(last(ordered, along))
    low, high = (
        jnp.where(undefined, jnp.nan, lax.index_in_dim(ordered, i, along))
        for i in ((n - 1) // 2, n // 2)
    )
    return typed_like((widened(low) + high) / 2, like), [low, high]
