"""The normalization layers. Each saves only its statistics, and normalizes `x` again going back."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from refgrad.core import Axis
from refgrad.ops.arguments.axes import Axes, axes_of, axis_index, kept, other_axes
from refgrad.ops.arguments.normalizers import check_groups, check_layer, check_real
from refgrad.ops.formulas.exponentials import masked, nonzero
from refgrad.rules.numerics.moments import Moments, Sample, moments
from refgrad.rules.numerics.sums import sums

Cotangents = tuple[Array, Array | None, Array | None]


class Normalizer(NamedTuple):
    """All that is needed to normalize `x` again, and small enough to save."""

    moments: Moments
    gain: Array

    def __call__(self, x: Array) -> Array:
        return self.moments.deviations(x) * self.gain


def normalizer(
    x: Array, sample: Sample, epsilon: ArrayLike, *, centered: bool, averaged: bool = True
) -> Normalizer:
    """Divides by the root of `epsilon` plus the mean square, or if not `averaged` the sum."""
    found = moments(x, sample, centered=centered, epsilon=epsilon)
    return Normalizer(found, found.gain(nonzero(sample.size(x)) if averaged else 1, epsilon))


def layer_norm(
    x: Array, scale: Array | None, bias: Array | None, axis: Axis, epsilon: float
) -> tuple[Array, Normalizer]:
    axes = axes_of(axis, x.ndim)
    check_layer(x, axes, scale, bias)
    normalize = normalizer(x, Sample(axes), epsilon, centered=True)
    return _affine(normalize(x), scale, bias, axes), normalize


def rms_norm(x: Array, scale: Array | None, axis: Axis, epsilon: float) -> tuple[Array, Normalizer]:
    axes = axes_of(axis, x.ndim)
    check_layer(x, axes, scale)
    normalize = normalizer(x, Sample(axes), epsilon, centered=False)
    return _affine(normalize(x), scale, None, axes), normalize


def batch_norm(
    x: Array, scale: Array, bias: Array, axis: int, epsilon: float
) -> tuple[tuple[Array, Array, Array], Normalizer]:
    channels, sample = (axis_index(axis, x.ndim),), batch_sample(x, axis)
    check_layer(x, channels, scale, bias)
    normalize, size = normalizer(x, sample, epsilon, centered=True), sample.size(x)
    mean = jnp.where(size == 0, jnp.nan, normalize.moments.mean())
    variance = normalize.moments.variance(size)
    return (_affine(normalize(x), scale, bias, channels), mean.ravel(), variance.ravel()), normalize


def group_norm(
    x: Array, scale: Array, bias: Array, num_groups: int, epsilon: float
) -> tuple[Array, Normalizer]:
    check_groups(x, scale, bias, num_groups)
    normalize = normalizer(x, group_sample(x, num_groups), epsilon, centered=True)
    return _affine(normalize(x), scale, bias, (x.ndim - 1,)), normalize


def l2_normalize(x: Array, axis: Axis, epsilon: float) -> tuple[Array, Normalizer]:
    check_real(x)
    sample = Sample(axes_of(axis, x.ndim))
    normalize = normalizer(x, sample, epsilon, centered=False, averaged=False)
    return normalize(x), normalize


def batch_sample(x: Array, axis: int) -> Sample:
    return Sample(other_axes((axis_index(axis, x.ndim),), x.ndim))


def group_sample(x: Array, num_groups: int) -> Sample:
    return Sample(tuple(range(1, x.ndim - 1)), group=x.shape[-1] // num_groups)


def projected(
    h: Array, y: Array, normalize: Normalizer, means: tuple[ArrayLike, Array], sample: Sample
) -> Array:
    """`(h - mean(h) - y * mean(h * y)) / deviation`, given the two means."""
    shift, stretch = means
    through_statistics = masked(shift + y * stretch, sample.where, 0)
    return (h - through_statistics) * (normalize.gain * normalize.moments.zoom)


def per_example(
    g: Array, x: Array, scale: Array | None, normalize: Normalizer, axes: Axes, *, centered: bool
) -> Cotangents:
    """The cotangents of x, scale and bias, where the statistics run over the features."""
    y, sample = normalize(x), Sample(axes)
    h = g if scale is None else g * _along(scale, x, axes)
    terms = [h * y, h] if centered else [h * y]
    stretch, *shift = (total / sample.size(x) for total in sums(terms, axes))
    dx = projected(h, y, normalize, (shift[0] if centered else 0, stretch), sample)
    examples = other_axes(axes, x.ndim)
    dscale, *dbias = (t.squeeze(examples) for t in sums([g * y, g][: len(terms)], examples))
    return dx, dscale, dbias[0] if centered else None


def per_channel(
    g: Array, x: Array, scale: Array | None, normalize: Normalizer, sample: Sample, axis: int
) -> Cotangents:
    """The same where the statistics run across the features, so that two sums serve all three."""
    y = normalize(x)
    dbias, dscale = sums([g, g * y], sample.axes)
    weight = 1 if scale is None else _along(scale, x, (axis,))
    shift, stretch = (sample.pooled(t * weight) / sample.size(x) for t in (dbias, dscale))
    dx = projected(g * weight, y, normalize, (shift, stretch), sample)
    rest = other_axes((axis,), x.ndim)
    return dx, dscale.sum(rest), dbias.sum(rest)


def _affine(y: Array, scale: Array | None, bias: Array | None, features: Axes) -> Array:
    y = y if scale is None else y * _along(scale, y, features)
    return y if bias is None else y + _along(bias, y, features)


def _along(parameter: Array, x: Array, features: Axes) -> Array:
    """A parameter for each feature, in the shape that broadcasts against `x`."""
    return kept(parameter, x, other_axes(features, x.ndim))
