"""`var` and `std`, accurate at a large mean and where the squares leave the range."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from refgrad.core import Axis, BoolArray, accumulator, inexact
from refgrad.ops.arguments.axes import axes_of, dropped
from refgrad.ops.arguments.spreads import check_spread
from refgrad.ops.formulas.exponentials import masked
from refgrad.rules.numerics.moments import Moments, Sample, moments
from refgrad.rules.numerics.sums import count


class Spread(NamedTuple):
    moments: Moments
    weight: Array  # 1 / (n - ddof), and 0 where that divisor is not positive


def _spread(
    measure: Callable[[Moments, Array], Array],
    a: ArrayLike,
    axis: Axis,
    dtype: DTypeLike | None,
    out: None,
    ddof: int,
    keepdims: bool,
    where: BoolArray | None,
    mean: ArrayLike | None,
    correction: float | None,
) -> tuple[Array, Spread]:
    check_spread(a, dtype, out, ddof, correction)
    if dtype is None:
        dtype = jnp.finfo(inexact(a).dtype).dtype
    x = _observations(a, dtype, mean)
    axes = axes_of(axis, x.ndim)
    found = moments(x, Sample(axes, where), centered=mean is None)
    divisor = count(x, axes, where) - (ddof if correction is None else correction)
    defined, divisor = divisor > 0, jnp.where(divisor > 0, divisor, 1)
    value = dropped(jnp.where(defined, measure(found, divisor), jnp.nan), axes, keepdims)
    return value.astype(dtype), Spread(found, jnp.where(defined, 1 / divisor, 0))


var = functools.partial(_spread, Moments.variance)
std = functools.partial(_spread, Moments.deviation)


def deviations(
    a: Array, dtype: DTypeLike | None, where: BoolArray | None, mean: Array | None, saved: Spread
) -> Array:
    """The conjugate of `(a - mean) * zoom`, and 0 at masked entries."""
    return jnp.conj(masked(saved.moments.deviations(_observations(a, dtype, mean)), where, 0))


def _observations(a: ArrayLike, dtype: DTypeLike | None, mean: ArrayLike | None) -> Array:
    """`a` less any given mean, in the precision of `dtype` or in float32 if that is wider."""
    x = inexact(a)
    precision = x.dtype if dtype is None else accumulator(dtype)
    x = x.astype(np.result_type(precision, np.complex64) if jnp.iscomplexobj(x) else precision)
    return x if mean is None else x - jnp.asarray(mean).astype(x.dtype)
