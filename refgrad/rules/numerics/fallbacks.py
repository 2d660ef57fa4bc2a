"""A quick formula for most rows, and a careful one that runs only if some row needs it.

`safe` says for each row whether the quick formula holds there, and broadcasts against the results.
No row's choice or bits depend on another row.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def repaired(safe: Array, quick: Any, careful: Callable[[], Any]) -> Any:
    """The arrays `quick`, with those of `careful()` in the rows that are not safe."""

    def mixed() -> Any:
        return jax.tree.map(lambda fast, slow: jnp.where(safe, fast, slow), quick, careful())

    return lax.cond(jnp.all(safe), lambda: quick, mixed)


def by_row(
    safe: Array,
    quick: Callable[..., Array],
    operands: tuple[Array, ...],
    careful: Callable[[], Array],
) -> Array:
    """`quick(*operands)` in the safe rows and `careful()` in the others, each only if needed."""

    def quick_in_safe_rows() -> Array:
        # The zeros keep NaNs in the other rows out of derivatives. The barriers make XLA compile
        # the formula as it does alone, so that it rounds alike.
        kept = [lax.optimization_barrier(jnp.where(safe, x, 0)) for x in operands]
        return lax.optimization_barrier(quick(*kept))

    def mixed() -> Array:
        slow = careful()
        return lax.cond(
            jnp.any(safe), lambda: jnp.where(safe, quick_in_safe_rows(), slow), lambda: slow
        )

    return lax.cond(jnp.all(safe), lambda: quick(*operands), mixed)
