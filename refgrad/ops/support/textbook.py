"""The normalization layers as they are usually written, which benchmarks race against."""

import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import Axis
from refgrad.ops.arguments.axes import axes_of, other_axes
from refgrad.ops.support.normalizers import affine


def layer_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-6,
) -> Array:
    return affine(_standardized(x, axis, epsilon)[0], scale, bias, axes_of(axis, x.ndim))


def rms_norm(
    x: Array, scale: Array | None = None, *, axis: Axis = -1, epsilon: float = 1e-6
) -> Array:
    y = x * lax.rsqrt(jnp.mean(x * x, axis, keepdims=True) + epsilon)
    return affine(y, scale, None, axes_of(axis, x.ndim))


def batch_norm(
    x: Array, scale: Array, bias: Array, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Array, Array, Array]:
    features = axes_of(axis, x.ndim)
    y, mean, variance = _standardized(x, other_axes(features, x.ndim), epsilon)
    return affine(y, scale, bias, features), mean.ravel(), variance.ravel()


def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-6
) -> Array:
    groups = x.reshape(*x.shape[:-1], num_groups, x.shape[-1] // num_groups)
    y = _standardized(groups, (*range(1, x.ndim - 1), x.ndim), epsilon)[0]
    return y.reshape(x.shape) * scale + bias


def l2_normalize(x: Array, *, axis: Axis = -1, epsilon: float = 1e-12) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis, keepdims=True) + epsilon)


def _standardized(x: Array, axis: Axis, epsilon: float) -> tuple[Array, Array, Array]:
    mean = jnp.mean(x, axis, keepdims=True)
    variance = jnp.mean(jnp.square(x - mean), axis, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + epsilon), mean, variance
