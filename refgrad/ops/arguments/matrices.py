"""Checks on the matrices and options that the linear algebra takes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from refgrad.core import Array, ArrayLike, inexact


def matrices(a: ArrayLike) -> Array:
    """`a` as a batch of float matrices."""
    a = inexact(a)
    if a.ndim < 2:
        raise ValueError(f"expected matrices of shape [..., m, n], got {a.shape}")
    return a


def square_matrices(a: ArrayLike) -> Array:
    a = matrices(a)
    if a.shape[-2] != a.shape[-1]:
        raise ValueError(f"expected square matrices of shape [..., n, n], got {a.shape}")
    return a


def in_floats(name: str) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """A `prepare` that turns integers into floats, so that the kernel serves them too."""
    return lambda arguments: {name: inexact(arguments[name])}


def linear_system(a: ArrayLike, b: ArrayLike) -> tuple[Array, Array]:
    a, b = square_matrices(a), jnp.asarray(b)
    if b.ndim == 0 or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(f"b must have shape [n] or [..., n, k] for a of {a.shape}, got {b.shape}")
    return a, b


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def check_count(name: str, value: Any) -> None:
    if not (float(value).is_integer() and value >= 0):
        raise ValueError(f"{name} must be a whole number that is not negative, got {value!r}")


def given_rtol(rtol: ArrayLike | None, rcond: ArrayLike | None) -> ArrayLike | None:
    if rtol is not None and rcond is not None:
        raise ValueError("rcond is another name for rtol, so only one of them may be given")
    return rcond if rtol is None else rtol


def check_blocksize(blocksize: int) -> None:
    if blocksize != 1:
        raise NotImplementedError(f"blocksize must be 1, got {blocksize!r}")


def check_polar(side: str, method: str, eps: float | None, max_iterations: int | None) -> None:
    check_choice("side", side, "right", "left")
    check_choice("method", method, "qdwh", "svd")
    if eps is not None or max_iterations is not None:
        raise NotImplementedError("eps and max_iterations must be None: the factors are exact")
