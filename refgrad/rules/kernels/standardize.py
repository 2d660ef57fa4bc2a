"""`standardize`, which takes from `x` whichever statistics it is not given."""

import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import Axis, BoolArray, inexact, sum_to
from refgrad.ops.arguments.axes import axes_of, kept_shape
from refgrad.ops.arguments.normalizers import check_standardize, subtractable
from refgrad.ops.formulas.exponentials import masked, nonzero
from refgrad.rules.kernels.normalizers import Normalizer, normalizer, projected
from refgrad.rules.numerics.moments import Moments, Sample, moments
from refgrad.rules.numerics.sums import sums


def forward(
    x: Array,
    axis: Axis,
    mean: Array | None,
    variance: Array | None,
    epsilon: Array,
    where: BoolArray | None,
    algorithm: str,
) -> tuple[Array, Normalizer]:
    """The result, and what gives it from `x`, less `mean` if that is given."""
    check_standardize(x, mean, variance, epsilon, algorithm)
    z = subtractable(x, mean, variance)
    z = z if mean is None else z - mean
    sample = Sample(axes_of(axis, z.ndim), where)
    if variance is None and mean is not None and algorithm == "fast":
        variance = jnp.maximum(_raw_variance(inexact(x), axis, mean, where), 0)
    if variance is None:
        found, gain = normalizer(z, sample, epsilon, centered=mean is None)
    elif mean is None:
        found = moments(z, sample, centered=True)
        gain = lax.rsqrt(variance + epsilon) / found.zoom
    else:
        one, zero = (jnp.full_like(z, value, shape=()) for value in (1, 0))
        found, gain = Moments(one, zero, zero, zero), lax.rsqrt(variance + epsilon)
    if where is not None:
        gain = jnp.where(sample.size(z) == 0, 0, gain)
    normalize = Normalizer(found, gain)
    return normalize(z), normalize


def cotangents(
    g: Array,
    x: Array,
    axis: Axis,
    mean: Array | None,
    variance: Array | None,
    where: BoolArray | None,
    algorithm: str,
    saved: Normalizer,
) -> tuple[Array, Array, Array, Array]:
    """The gradient at fixed statistics, plus what flows through each one taken from `x`."""
    x = inexact(x)
    z = x if mean is None else x - mean
    sample = Sample(axes_of(axis, z.ndim), where)
    size, y, slope = nonzero(sample.size(z)), saved(z), saved.gain * saved.moments.zoom
    dvariance = -0.5 * (g * y) * slope * slope
    if variance is None and (mean is None or algorithm == "stable"):
        shift, stretch = (total / size for total in sums([g, g * y], sample.axes))
        dz = projected(g, y, saved, (shift if mean is None else 0, stretch), sample)
        return dz, -dz, dvariance, dvariance
    dz = sum_to(g * slope, z.shape)
    if mean is None:
        dz -= masked(jnp.sum(dz, sample.axes, keepdims=True) / size, where, 0)
    if mean is None or variance is not None:
        return dz, -dz, dvariance, dvariance
    raw = _raw_variance(x, axis, mean, where)
    draw = jnp.where(raw > 0, sum_to(dvariance, raw.shape), 0)
    own = Sample(axes_of(axis, x.ndim), where)
    dsquares = sum_to(draw, kept_shape(x.shape, own.axes)) / nonzero(own.size(x))
    dx = sum_to(dz, x.shape) + masked(2 * x * dsquares, where, 0)
    dmean = -sum_to(dz, mean.shape) - 2 * mean * sum_to(draw, mean.shape)
    return dx, dmean, dvariance, dvariance


def _raw_variance(x: Array, axis: Axis, mean: Array, where: BoolArray | None) -> Array:
    """`mean(x**2) - mean**2` for a given `mean`, which cancels if it is computed that way."""
    sample = Sample(axes_of(axis, x.ndim), where)
    own = moments(x, sample, centered=True)
    excess = -own.deviations(mean) / own.zoom
    return own.variance(nonzero(sample.size(x))) + excess * (own.mean() + mean)
