"""Checks of the arguments of the normalization layers."""

import jax.numpy as jnp

from refgrad.core import Array, ArrayLike, inexact
from refgrad.ops.arguments.axes import Axes


def check_real(*operands: ArrayLike | None) -> None:
    if any(x is not None and jnp.iscomplexobj(x) for x in operands):
        raise TypeError("the operands must be real, not complex")


def check_layer(x: Array, features: Axes, scale: Array | None, bias: Array | None = None) -> None:
    """The operands are real, and `scale` and `bias` have the shape of the `features` axes."""
    check_real(x, scale, bias)
    shape = tuple(x.shape[i] for i in features)
    for name, parameter in ("scale", scale), ("bias", bias):
        if parameter is not None and parameter.shape != shape:
            raise ValueError(f"{name} must have the features' shape {shape}, not {parameter.shape}")


def check_groups(x: Array, scale: Array, bias: Array, num_groups: int) -> None:
    if x.ndim < 2:
        raise ValueError(f"x must have a batch axis and a channel axis, but its shape is {x.shape}")
    if not hasattr(num_groups, "__index__"):
        raise TypeError(f"num_groups must be an integer, not {num_groups!r}")
    if num_groups < 1 or x.shape[-1] % num_groups:
        raise ValueError(f"{x.shape[-1]} channels do not split into {num_groups} equal groups")
    check_layer(x, (x.ndim - 1,), scale, bias)


def check_standardize(
    x: ArrayLike,
    mean: ArrayLike | None,
    variance: ArrayLike | None,
    epsilon: ArrayLike,
    algorithm: str,
) -> None:
    check_real(x, mean, variance, epsilon)
    if algorithm not in ("fast", "stable"):
        raise ValueError(f"algorithm must be 'fast' or 'stable', not {algorithm!r}")
    if jnp.ndim(epsilon):
        raise ValueError(f"epsilon must be a scalar, but its shape is {jnp.shape(epsilon)}")


def subtractable(x: ArrayLike, mean: ArrayLike | None, variance: ArrayLike | None) -> Array:
    """`x` in a dtype in which `x - mean` cannot wrap around, and that gives JAX's result type."""
    if mean is not None and jnp.issubdtype(jnp.result_type(x, mean), jnp.inexact):
        return jnp.asarray(x)
    # A weakly typed float leaves the dtype to `variance`, as an integer would.
    return inexact(x) if mean is None or variance is None else jnp.multiply(x, 1.0)
