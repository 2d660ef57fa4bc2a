"""Gradients of softmax and of the normalization layers."""

import jax.numpy as jnp

from refgrad.core import Array, Axis, BoolArray, inexact, rule, sum_to
from refgrad.ops import normalization as ops
from refgrad.ops.arguments.axes import axes_of, axis_index, kept, kept_shape, sums
from refgrad.ops.formulas.exponentials import masked, nonzero
from refgrad.rules.kernels import normalizers
from refgrad.rules.kernels import softmax as softmaxes
from refgrad.rules.kernels.normalizers import Normalizer, batch_sample, group_sample, raw_variance
from refgrad.rules.numerics.exponentials import log_softmax_cotangent, softmax_cotangent
from refgrad.rules.numerics.moments import Sample
from refgrad.rules.support.normalizers import Cotangents, per_channel, per_example, projected


@rule(ops.softmax, forward=softmaxes.softmax)
def softmax(g: Array, result: Array, axis: Axis, where: BoolArray | None) -> Array:
    return softmax_cotangent(masked(g, where, 0), result, axis)


@rule(ops.log_softmax, forward=softmaxes.log_softmax)
def log_softmax(g: Array, result: Array, axis: Axis, where: BoolArray | None) -> Array:
    return log_softmax_cotangent(g, jnp.exp(result), axis, where)


@rule(ops.standardize, forward=normalizers.standardize)
def standardize(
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
    raw = raw_variance(x, axis, mean, where)
    draw = jnp.where(raw > 0, sum_to(dvariance, raw.shape), 0)
    own = Sample(axes_of(axis, x.ndim), where)
    dsquares = sum_to(draw, kept_shape(x.shape, own.axes)) / nonzero(own.size(x))
    dx = sum_to(dz, x.shape) + masked(2 * x * dsquares, where, 0)
    dmean = -sum_to(dz, mean.shape) - 2 * mean * sum_to(draw, mean.shape)
    return dx, dmean, dvariance, dvariance


@rule(ops.layer_norm, forward=normalizers.layer_norm)
def layer_norm(
    g: Array, x: Array, scale: Array | None, axis: Axis, saved: Normalizer
) -> Cotangents:
    return per_example(g, x, scale, saved, axes_of(axis, x.ndim), centered=True)


@rule(ops.rms_norm, forward=normalizers.rms_norm)
def rms_norm(
    g: Array, x: Array, scale: Array | None, axis: Axis, saved: Normalizer
) -> tuple[Array, Array | None]:
    return per_example(g, x, scale, saved, axes_of(axis, x.ndim), centered=False)[:2]


@rule(ops.batch_norm, forward=normalizers.batch_norm)
def batch_norm(
    g: tuple[Array, Array, Array], x: Array, scale: Array, axis: int, saved: Normalizer
) -> Cotangents:
    sample, found = batch_sample(x, axis), saved.moments
    dx, dscale, dbias = per_channel(g[0], x, scale, saved, sample, axis_index(axis, x.ndim))
    dmean, dvariance = (kept(statistic, x, sample.axes) / sample.size(x) for statistic in g[1:])
    return dx + dmean + found.deviations(x) * (2 * dvariance / found.zoom), dscale, dbias


@rule(ops.group_norm, forward=normalizers.group_norm)
def group_norm(g: Array, x: Array, scale: Array, num_groups: int, saved: Normalizer) -> Cotangents:
    return per_channel(g, x, scale, saved, group_sample(x, num_groups), x.ndim - 1)


@rule(ops.l2_normalize, forward=normalizers.l2_normalize)
def l2_normalize(g: Array, x: Array, axis: Axis, saved: Normalizer) -> Array:
    y, sample = saved(x), Sample(axes_of(axis, x.ndim))
    return projected(g, y, saved, (0, sums([g * y], sample.axes)[0]), sample)
