"""The normalization layers, each of which also returns the statistics that its rule saves."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from refgrad.core import Axis, BoolArray, inexact
from refgrad.ops.arguments.axes import Axes, axes_of, axis_index, kept_shape, other_axes
from refgrad.ops.formulas.exponentials import nonzero
from refgrad.rules.numerics.moments import Moments, Sample, moments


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


def standardize(
    x: ArrayLike,
    axis: Axis,
    mean: ArrayLike | None,
    variance: ArrayLike | None,
    epsilon: ArrayLike,
    where: BoolArray | None,
    algorithm: str,
) -> tuple[Array, Normalizer]:
    """The result of `standardize`, and what gives it from `x`, less `mean` if that is given."""
    if algorithm not in ("fast", "stable"):
        raise ValueError(f"algorithm must be 'fast' or 'stable', not {algorithm!r}")
    if jnp.ndim(epsilon):
        raise ValueError(f"epsilon must be a scalar, but its shape is {jnp.shape(epsilon)}")
    z = inexact(x) if mean is None else jnp.subtract(x, mean)
    if variance is None:
        z = inexact(z)
    sample = Sample(axes_of(axis, z.ndim), where)
    if variance is None and mean is not None and algorithm == "fast":
        variance = jnp.maximum(raw_variance(inexact(x), axis, mean, where), 0)
    if variance is None:
        found, gain = normalizer(z, sample, epsilon, centered=mean is None)
    elif mean is None:
        found = moments(z, sample, centered=True)
        gain = lax.rsqrt(variance + epsilon) / found.zoom
    else:
        one, zero = jnp.ones((), z.dtype), jnp.zeros((), z.dtype)
        found, gain = Moments(one, zero, zero, zero), lax.rsqrt(variance + epsilon)
    if where is not None:
        gain = jnp.where(sample.size(inexact(z)) == 0, 0, gain)
    normalize = Normalizer(found, gain)
    return normalize(z), normalize


def raw_variance(x: Array, axis: Axis, mean: ArrayLike, where: BoolArray | None) -> Array:
    """`mean(x**2) - mean**2` for a given `mean`, which cancels if it is computed that way."""
    sample = Sample(axes_of(axis, x.ndim), where)
    own = moments(x, sample, centered=True)
    excess = -own.deviations(jnp.asarray(mean)) / own.zoom
    return own.variance(nonzero(sample.size(x))) + excess * (own.mean() + mean)


def layer_norm(
    x: Array, scale: Array | None, bias: Array | None, axis: Axis, epsilon: float
) -> tuple[Array, Normalizer]:
    axes = axes_of(axis, x.ndim)
    normalize = normalizer(x, Sample(axes), epsilon, centered=True)
    return affine(normalize(x), scale, bias, axes), normalize


def rms_norm(x: Array, scale: Array | None, axis: Axis, epsilon: float) -> tuple[Array, Normalizer]:
    axes = axes_of(axis, x.ndim)
    normalize = normalizer(x, Sample(axes), epsilon, centered=False)
    return affine(normalize(x), scale, None, axes), normalize


def batch_norm(
    x: Array, scale: Array, bias: Array, axis: int, epsilon: float
) -> tuple[tuple[Array, Array, Array], Normalizer]:
    sample = batch_sample(x, axis)
    normalize = normalizer(x, sample, epsilon, centered=True)
    y = affine(normalize(x), scale, bias, other_axes(sample.axes, x.ndim))
    mean, variance = normalize.moments.mean(), normalize.moments.variance(sample.size(x))
    return (y, mean.ravel(), variance.ravel()), normalize


def group_norm(
    x: Array, scale: Array, bias: Array, num_groups: int, epsilon: float
) -> tuple[Array, Normalizer]:
    normalize = normalizer(x, group_sample(x, num_groups), epsilon, centered=True)
    return affine(normalize(x), scale, bias, (x.ndim - 1,)), normalize


def l2_normalize(x: Array, axis: Axis, epsilon: float) -> tuple[Array, Normalizer]:
    sample = Sample(axes_of(axis, x.ndim))
    normalize = normalizer(x, sample, epsilon, centered=False, averaged=False)
    return normalize(x), normalize


def affine(y: Array, scale: Array | None, bias: Array | None, features: Axes) -> Array:
    """`y * scale + bias`, where both have the shape of the `features` axes or are absent."""
    y = y if scale is None else y * along(scale, y, features, "scale")
    return y if bias is None else y + along(bias, y, features, "bias")


def along(parameter: Array, x: Array, features: Axes, name: str = "scale") -> Array:
    """A parameter for each feature, in the shape that broadcasts against `x`."""
    expected = tuple(x.shape[i] for i in features)
    if parameter.shape != expected:
        raise ValueError(f"{name} must have the features' shape {expected}, not {parameter.shape}")
    return parameter.reshape(kept_shape(x.shape, other_axes(features, x.ndim)))


def batch_sample(x: Array, axis: int) -> Sample:
    return Sample(other_axes((axis_index(axis, x.ndim),), x.ndim))


def group_sample(x: Array, num_groups: int) -> Sample:
    if x.ndim < 2:
        raise ValueError(f"x must have a batch axis and a channel axis, but its shape is {x.shape}")
    if num_groups < 1 or x.shape[-1] % num_groups:
        raise ValueError(f"{x.shape[-1]} channels do not split into {num_groups} equal groups")
    return Sample(tuple(range(1, x.ndim - 1)), group=x.shape[-1] // num_groups)
