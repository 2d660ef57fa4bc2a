"""Running sums, products and maxima, and linear recurrences, along any axis.

On the CPU each is a loop that XLA compiles into one kernel. Differentiating that loop would copy
the whole array at every step, so each function here states its own derivative.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import Shaped, accumulator
from refgrad.ops.arguments.axes import axis_index
from refgrad.rules.numerics.sums import LARGE

ROWS = 8  # rows scanned abreast, which hides the latency of each step
LONG = 1024  # steps from which too few rows are better scanned as a tree


def scanned(a: Array, axis: int | None, result: Array | Shaped) -> tuple[Array, int]:
    """`a` in the shape and precision of the scan that gives `result`, and that scan's axis."""
    x = a.astype(accumulator(result.dtype)).reshape(result.shape)
    return x, axis_index(axis or 0, x.ndim)


def shifted(x: Array, axis: int, fill: float, reverse: bool = False) -> Array:
    """Each entry's predecessor along `axis`, or with `reverse` its successor."""
    edges = (-1, 1, 0) if reverse else (1, -1, 0)
    padding = [edges if i == axis and x.size else (0, 0, 0) for i in range(x.ndim)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), padding)


def last(x: Array, axis: int) -> Array:
    return lax.slice_in_dim(x, -1, None, axis=axis)


def cumsum(x: Array, axis: int, reverse: bool = False) -> Array:
    if not _loop_pays(x, axis):
        return lax.cumsum(x, axis, reverse)

    def solver(reverse: bool) -> Callable[[Any, Array], Array]:
        return lambda _, x: lax.platform_dependent(
            x,
            cpu=lambda x: _loop(_add, (0, 0), [x], axis, reverse, regroup=_rebase),
            default=lambda x: lax.cumsum(x, axis, reverse),
        )

    return lax.custom_linear_solve(
        lambda y: y - shifted(y, axis, 0, reverse), x, solver(reverse), solver(not reverse)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def cumprod(x: Array, axis: int, reverse: bool = False) -> Array:
    return _running(jnp.multiply, 1, lax.cumprod, x, axis, reverse)


@cumprod.defjvp
def _(axis: int, reverse: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    y = cumprod(x, axis, reverse)
    return y, recurrence(x, shifted(y, axis, 1, reverse) * dx, axis, reverse)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def cumextreme(x: Array, axis: int, reverse: bool, largest: bool) -> Array:
    """The running maximum if `largest`, otherwise the running minimum."""
    if largest:
        return _running(jnp.maximum, -jnp.inf, lax.cummax, x, axis, reverse)
    return _running(jnp.minimum, jnp.inf, lax.cummin, x, axis, reverse)


@cumextreme.defjvp
def _(
    axis: int, reverse: bool, largest: bool, primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    y = cumextreme(*primals, axis, reverse, largest)
    held = unchanged(y, axis, reverse)
    return y, recurrence(held, jnp.where(held, 0, *tangents), axis, reverse)


def unchanged(y: Array, axis: int, reverse: bool) -> Array:
    """Where an entry equals the one scanned before it."""
    return y == shifted(y, axis, jnp.nan, reverse)


def recurrence(
    a: Array,
    b: Array,
    axis: int,
    reverse: bool = False,
    *,
    transposed: bool = False,
    in_order: bool = False,
) -> Array:
    """`h[t] = a[t] * h[t-1] + b[t]`, or its transpose `h[t] = a[t+1] * h[t+1] + b[t]`.

    `a` has the shape of `b`, and may be boolean. Unless `in_order`, runs of `a` may be multiplied
    together first, so their products must be within range.
    """

    def residual(h: Array) -> Array:
        if transposed:
            return h - shifted(_times(a, h), axis, 0, not reverse)
        return h - _times(a, shifted(h, axis, 0, reverse))

    def solver(transposed: bool) -> Callable[[Any, Array], Array]:
        backwards = reverse != transposed

        def loop(a: Array, b: Array) -> Array:
            return _loop(_transposed_step if transposed else _step, (0,), [a, b], axis, backwards)

        def tree(a: Array, b: Array) -> Array:
            a = shifted(a, axis, 0, backwards) if transposed else a
            return lax.associative_scan(_composed, (a, b), backwards, axis)[1]

        if in_order:
            return lambda _, b: loop(a, b)
        if b.shape[axis] > LONG and not _loop_pays(b, axis):
            return lambda _, b: tree(a, b)
        return lambda _, b: lax.platform_dependent(a, b, cpu=loop, default=tree)

    if b.size == 0:
        return b
    return lax.custom_linear_solve(residual, b, solver(transposed), solver(not transposed))


def _times(a: Array, h: Array) -> Array:
    return jnp.where(a, h, 0) if a.dtype == bool else a * h


def _step(h: Array, a: Array, b: Array) -> tuple[tuple, Array]:
    h = _times(a, h) + b
    return (h,), h


def _transposed_step(inflow: Array, a: Array, b: Array) -> tuple[tuple, Array]:
    h = inflow + b
    return (_times(a, h),), h


def _composed(first: tuple, second: tuple) -> tuple[Array, Array]:
    return first[0] * second[0], _times(second[0], first[1]) + second[1]


def _add(base: Array, partial: Array, x: Array) -> tuple[tuple, Array]:
    partial = partial + x
    return (base, partial), base + partial


def _rebase(base: Array, partial: Array) -> tuple[Array, Array]:
    """Starts a new partial sum, so that rounding errors do not pile up along the whole axis."""
    return base + partial, jnp.zeros_like(partial)


def _running(
    combine: Callable[[Array, Array], Array],
    identity: float,
    native: Callable[[Array, int, bool], Array],
    x: Array,
    axis: int,
    reverse: bool,
) -> Array:
    def step(carry: Array, x: Array) -> tuple[tuple, Array]:
        y = combine(carry, x)
        return (y,), y

    if not _loop_pays(x, axis):
        return native(x, axis, reverse)
    return lax.platform_dependent(
        x,
        cpu=lambda x: _loop(step, (identity,), [x], axis, reverse),
        default=lambda x: native(x, axis, reverse),
    )


def _loop_pays(x: Array, axis: int) -> bool:
    return x.size >= max(LARGE, ROWS * x.shape[axis])


def _loop(
    step: Callable[..., tuple[tuple, Array]],
    start: Sequence[float],
    arrays: Sequence[Array],
    axis: int,
    reverse: bool,
    regroup: Callable[..., tuple] | None = None,
) -> Array:
    """Scan `step(*carry, *entries) -> (carry, output)` along `axis`, moving no axis.

    The carry and the result have the type of the last array. `regroup(*carry)` replaces the carry
    once in every `sqrt(steps)` steps.
    """
    shape = arrays[-1].shape
    outer, steps, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    arrays = [x.reshape(outer, steps, inner) for x in arrays]
    rows = min(outer, ROWS if inner < ROWS else 1)
    tile, run = (rows, 1, inner), math.isqrt(steps)

    def scan_rows(block: Array, result: Array) -> Array:
        def advance(t: Array, state: tuple[tuple, Array]) -> tuple[tuple, Array]:
            carry, result = state
            # A last block that would overhang is moved back, and repeats some rows.
            at = (block * rows, steps - 1 - t if reverse else t, jnp.zeros_like(t))
            entries = (lax.dynamic_slice(x, at, tile, allow_negative_indices=False) for x in arrays)
            carry, output = step(*carry, *entries)
            return carry, lax.dynamic_update_slice(result, output, at, allow_negative_indices=False)

        carry = tuple(jnp.full_like(result, value, result.dtype, tile) for value in start)
        state, done = (carry, result), 0
        if regroup:

            def advance_run(k: Array, state: tuple[tuple, Array]) -> tuple[tuple, Array]:
                carry, result = lax.fori_loop(0, run, lambda t, s: advance(k * run + t, s), state)
                return regroup(*carry), result

            state, done = lax.fori_loop(0, steps // run, advance_run, state), steps // run * run
        return lax.fori_loop(done, steps, advance, state)[1]

    # If the buffer of nested loops reaches a `lax.cond` as it is, XLA may copy all of it at every
    # outer step. Cutting off a spare step makes the result a new array.
    spare = 1 if regroup or outer > rows else 0
    # Any filling will do. XLA would share one array of zeros among all loops, and then copy it.
    filling = arrays[-1][0, 0, 0].astype(arrays[-1].dtype)
    result = jnp.broadcast_to(filling, (outer, steps + spare, inner))
    return lax.fori_loop(0, math.ceil(outer / rows), scan_rows, result)[:, :steps].reshape(shape)
