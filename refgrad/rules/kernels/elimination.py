"""Gaussian elimination by blocks of columns.

XLA multiplies matrices on the CPU several times faster than LAPACK swaps rows and substitutes, so
LAPACK gets only narrow panels there. Pivots and rounding are those of the unblocked algorithms.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from refgrad.core import Array
from refgrad.ops.formulas.matrices import diagonal_of, identity_like, product
from refgrad.rules.kernels.triangles import lu_solved, over, rows, substituted, undone

LU = tuple[Array, Array, Array]  # the packed triangles, LAPACK's row swaps, and the rows' order

LARGE = 160  # blocks pay above this size
MOST_BLOCKS = 8  # each is compiled separately
NARROWEST = 64  # columns in a block


def is_large(a: Array) -> bool:
    return min(a.shape[-2:]) > LARGE


def blocked_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Chooses `block`, unless it is given: the whole matrix, but for a large one on the CPU."""

    @functools.wraps(function)
    def chosen(a: Array, *rest: Array, block: int | None = None) -> Any:
        n = min(a.shape[-2:])
        if block or not is_large(a):
            return function(a, *rest, block=block or n)
        narrow = max(NARROWEST, -(-n // MOST_BLOCKS))
        cpu, default = (functools.partial(function, block=size) for size in (narrow, n))
        return lax.platform_dependent(a, *rest, cpu=cpu, default=default)

    return chosen


@blocked_on_cpu
def lu_factors(a: Array, *, block: int) -> LU:
    """What `lax.linalg.lu` returns."""
    if min(a.shape[-2:]) <= block:
        return tuple(lax.linalg.lu(a))  # type: ignore[return-value]
    panel, swaps, order = lax.linalg.lu(a[..., :block])
    corner, below, right = panel[..., :block, :], panel[..., block:, :], rows(a[..., block:], order)
    top = substituted(corner, right[..., :block, :], lower=True, unit_diagonal=True)
    rest = right[..., block:, :] - product(below, top)
    rest, later_swaps, later = lu_factors(rest, block=block)
    return (
        jnp.block([[corner, top], [rows(below, later), rest]]),
        jnp.concatenate([swaps, later_swaps + block], -1),
        jnp.take_along_axis(order, _after(block, later), -1),
    )


@blocked_on_cpu
def inverse_and_pivots(a: Array, *, block: int) -> tuple[Array, Array]:
    """The inverse, and pivots whose product is the determinant, by Gauss and Jordan."""
    n = a.shape[-1]
    if n <= block:
        factors, swaps, order = lax.linalg.lu(a)
        return lu_solved(factors, order, identity_like(a)), _signed_pivots(factors, swaps)
    order, pivots = jnp.broadcast_to(jnp.arange(n), a.shape[:-1]), []
    for start in range(0, n, block):
        width = min(block, n - start)
        span, inside = slice(start, start + width), jnp.arange(n) // block == start // block
        panel, swaps, reordered = lax.linalg.lu(a[..., start:, span])
        reordered, corner = _after(start, reordered), panel[..., :width, :]
        order = jnp.take_along_axis(order, reordered, -1)
        pivots.append(_signed_pivots(corner, swaps))

        # The columns that are eliminated make room for those of the inverse.
        unit = jnp.eye(width, n, start, dtype=a.dtype)
        row = jnp.where(inside, unit, rows(a, reordered[..., span]))
        row = substituted(corner, row, lower=True, unit_diagonal=True)
        column = jnp.where(inside[:, None], -unit.T, rows(a[..., span], reordered))
        column = over(column, corner, lower=False)
        a = jnp.where(inside | inside[:, None], 0, rows(a, reordered)) - product(column, row)
    columns = jnp.vectorize(lambda a, order: a[:, order], signature="(n,n),(n)->(n,n)")
    return columns(a, undone(order)), jnp.concatenate(pivots, -1)


def _after(count: int, order: Array) -> Array:
    """The order that leaves `count` rows in place, and arranges those after them."""
    fixed = jnp.broadcast_to(jnp.arange(count, dtype=order.dtype), (*order.shape[:-1], count))
    return jnp.concatenate([fixed, order + count], -1)


def swapped(swaps: Array) -> Array:
    return swaps != jnp.arange(swaps.shape[-1])


def _signed_pivots(factors: Array, swaps: Array) -> Array:
    return jnp.where(swapped(swaps), -diagonal_of(factors), diagonal_of(factors))
