"""Products whose running values may leave the range although the result does not."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from refgrad.core import Axis, BoolArray, Shaped, accumulator
from refgrad.core.dtypes import converted
from refgrad.ops.arguments.axes import axes_of, axis_index, kept_shape, merged, tally
from refgrad.ops.formulas.exponentials import masked
from refgrad.rules.numerics.scaling import log_magnitude, moderate, scaled

Cumulative = Callable[[Array, int], Array]


def factors(
    a: ArrayLike, axis: Axis, dtype: DTypeLike, initial: ArrayLike | None, where: BoolArray | None
) -> tuple[Array, int]:
    """All that a product multiplies along a single axis, with `initial` last, and that axis."""
    x = jnp.asarray(a).astype(accumulator(dtype))
    x, axis = merged(masked(x, where, 1), axes_of(axis, x.ndim))
    if initial is not None:
        last = jnp.full(kept_shape(x.shape, (axis,)), initial, x.dtype)
        x = jnp.concatenate([x, last], axis)
    return x, axis


def typed_like(x: Array, like: Array | Shaped) -> Array:
    """`x` in the shape, dtype and weak type of `like`."""
    return converted(x.reshape(like.shape), like.dtype, like.weak_type)


def levelled(x: Array, axis: int, cumsum: Cumulative = lax.cumsum) -> tuple[Array, Array]:
    """`x` scaled so that its running product stays near 1, and the running exponent taken out."""
    exponents = jnp.round(cumsum(log_magnitude(x), axis)).astype(jnp.int32)
    return scaled(x, shifted(exponents, axis, 0) - exponents), exponents


def shifted(x: Array, axis: int, fill: float, reverse: bool = False) -> Array:
    """Each entry's predecessor along `axis`, or with `reverse` its successor."""
    edges = (-1, 1, 0) if reverse else (1, -1, 0)
    padding = [edges if i == axis and x.size else (0, 0, 0) for i in range(x.ndim)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), padding)


def last(x: Array, axis: int) -> Array:
    return lax.slice_in_dim(x, -1, None, axis=axis)


def product(x: Array, axis: int) -> tuple[Array, Array]:
    """The product with its axis kept, and whether plain multiplication stayed within range."""
    plain = jnp.prod(x, axis, keepdims=True)
    in_range = jnp.all(jnp.isfinite(plain) & (jnp.abs(plain) >= jnp.finfo(x.dtype).tiny))
    if x.size == 0:
        return plain, in_range

    def rescaled() -> Array:
        level, exponents = levelled(x, axis)
        # Only runs of neighbours are level, and a reduction may multiply in any order.
        return scaled(last(lax.cumprod(level, axis), axis), last(exponents, axis))

    return lax.cond(in_range, lambda: plain, rescaled), in_range


def reduced_product(
    a: ArrayLike,
    axis: Axis,
    dtype: DTypeLike | None,
    out: None,
    keepdims: bool,
    initial: ArrayLike | None,
    where: BoolArray | None,
    promote_integers: bool,
) -> tuple[Array, tuple[Array, Array] | None]:
    """What `jnp.prod` would give with unlimited range, and for floats the result of `product`."""
    plain = jnp.prod(a, axis, dtype, out, keepdims, initial, where, promote_integers)
    if not jnp.issubdtype(plain.dtype, jnp.inexact):
        return plain, None
    found = product(*factors(a, axis, plain.dtype, initial, where))
    return typed_like(found[0], plain), found


def running_product(
    x: Array, axis: int, cumprod: Cumulative, cumsum: Cumulative
) -> tuple[Array, Array]:
    """The running product, and whether the plain product of every run of entries is accurate."""
    plain = cumprod(x, axis)
    extremes = tally(~moderate(plain), axes_of(None, x.ndim))
    # A product that never grows cannot come back from an underflow.
    in_range = lax.cond(
        jnp.all(extremes == 0),
        lambda: jnp.ones_like(plain, bool, shape=()),
        lambda: jnp.max(jnp.abs(lax.stop_gradient(x)), initial=0) <= 1,
    )

    def rescaled() -> Array:
        level, exponents = levelled(x, axis, cumsum)
        return scaled(cumprod(level, axis), exponents)

    return lax.cond(in_range, lambda: plain, rescaled), in_range


def cumulative_product(
    cumprod: Cumulative,
    cumsum: Cumulative,
    a: ArrayLike,
    axis: int | None,
    dtype: DTypeLike | None,
    out: None,
) -> tuple[Array, tuple[Array, Array] | None]:
    """What `jnp.cumprod` would give with unlimited range, and the result of `running_product`."""
    plain = jnp.cumprod(a, axis, dtype, out)
    if not jnp.issubdtype(plain.dtype, jnp.inexact):
        return plain, None
    found = running_product(*scanned(a, axis, plain), cumprod, cumsum)
    return typed_like(found[0], plain), found


def scanned(a: ArrayLike, axis: int | None, result: Array | Shaped) -> tuple[Array, int]:
    """`a` as the scan that gives `result` sees it, and the axis of that scan."""
    x = jnp.asarray(a).astype(accumulator(result.dtype)).reshape(result.shape)
    return x, axis_index(axis or 0, x.ndim)
