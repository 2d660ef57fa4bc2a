"""Gradients of softmax and of the normalization layers."""

import jax.numpy as jnp

from refgrad.core import Array, Axis, BoolArray, rule
from refgrad.ops import normalization as ops
from refgrad.ops.arguments.axes import axes_of, axis_index, kept
from refgrad.ops.formulas.exponentials import masked
from refgrad.rules.kernels import normalizers
from refgrad.rules.kernels import softmax as softmaxes
from refgrad.rules.kernels import standardize as standardizing
from refgrad.rules.kernels.normalizers import (
    Cotangents,
    Normalizer,
    batch_sample,
    group_sample,
    per_channel,
    per_example,
    projected,
)
from refgrad.rules.numerics.exponentials import log_softmax_cotangent, softmax_cotangent
from refgrad.rules.numerics.moments import Sample
from refgrad.rules.numerics.sums import sums


@rule(ops.softmax, forward=softmaxes.softmax)
def softmax(g: Array, result: Array, axis: Axis, where: BoolArray | None) -> Array:
    return softmax_cotangent(masked(g, where, 0), result, axis)


@rule(ops.log_softmax, forward=softmaxes.log_softmax)
def log_softmax(g: Array, result: Array, axis: Axis, where: BoolArray | None) -> Array:
    return log_softmax_cotangent(g, jnp.exp(result), axis, where)


@rule(ops.standardize, forward=standardizing.forward)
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
    return standardizing.cotangents(g, x, axis, mean, variance, where, algorithm, saved)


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
