"""Checks of the arguments of attention and of its position embedding."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import jax.numpy as jnp

from refgrad.core import Array, ArrayLike, DTypeLike, inexact

Window = int | tuple[int, int] | None

FLAX_HOOKS = {
    "module": "flax's sow_weights needs the attention weights, which are never held",
    "qk_attn_weights_einsum": "the products are part of the kernel",
    "attn_weights_value_einsum": "the products are part of the kernel",
}


def operands(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, dtype: DTypeLike | None
) -> tuple[Array, Array, Array]:
    """With a batch axis, and in `dtype` if there is one."""
    q, k, v = (jnp.array(inexact(x), copy=False, ndmin=4) for x in (query, key, value))
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        raise ValueError(
            "query must be [B, T, N, H], and key and value [B, S, K, H], "
            f"not {q.shape}, {k.shape} and {v.shape}"
        )
    if not k.shape[2] or q.shape[2] % k.shape[2]:
        raise ValueError(f"{q.shape[2]} query heads are no multiple of {k.shape[2]} key heads")
    mixed = dtype is None and not q.dtype == k.dtype == v.dtype
    if mixed or any(map(jnp.iscomplexobj, (q, k, v))):
        raise ValueError(
            f"query, key and value must share a real dtype, not {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if dtype is None:
        return q, k, v
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a real float, not {jnp.dtype(dtype)}")
    return q.astype(dtype), k.astype(dtype), v.astype(dtype)


def check_scoring(
    scores: tuple[int, ...], scale: ArrayLike | None, bias: ArrayLike | None, mask: ArrayLike | None
) -> None:
    """`scores` is the shape `[B, N, T, S]`."""
    if scale is not None and jnp.ndim(scale):
        raise ValueError("scale must be a scalar")
    if any(x is not None and jnp.iscomplexobj(x) for x in (scale, bias)):
        raise ValueError("scale and bias must be real")
    if mask is not None and jnp.result_type(mask) != jnp.bool_:
        raise ValueError(
            f"mask must be boolean, not {jnp.result_type(mask)}. "
            "Pass a mask of ones and zeros as mask.astype(bool), and an additive one as bias"
        )
    for name, x in {"bias": bias, "mask": mask}.items():
        shape = () if x is None else jnp.shape(x)
        if len(shape) > 4 or any(n not in (1, full) for n, full in zip(shape[::-1], scores[::-1])):
            raise ValueError(f"{name} {shape} does not broadcast to the scores {scores}")


def check_lengths(batch: int, of_queries: ArrayLike | None, of_keys: ArrayLike | None) -> None:
    for name, lengths in {"query": of_queries, "key_value": of_keys}.items():
        if lengths is None:
            continue
        lengths = jnp.asarray(lengths)
        if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise ValueError(
                f"{name}_seq_lengths must be {batch} integers, "
                f"not {lengths.dtype}{list(lengths.shape)}"
            )


def window_sides(window: int | Sequence[int]) -> tuple[int, int]:
    sides = window if isinstance(window, Sequence) else (window, window)
    if len(sides) != 2 or not all(isinstance(side, Integral) for side in sides):
        raise ValueError(f"local_window_size must be an integer or two, not {window}")
    return int(sides[0]), int(sides[1])


def check_implementation(implementation: str | None) -> None:
    if implementation not in (None, "xla"):
        raise ValueError(f"implementation must be None or 'xla', not {implementation!r}")


def dropout_key(rate: float, rng: Array | None) -> Array:
    """The key of a call that drops weights."""
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout_rate must be between 0 and 1, not {rate}")
    if rng is None:
        raise ValueError(f"dropout_rate={rate} needs a dropout_rng, or deterministic=True")
    return rng


def refuse_flax_hooks(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Serves as the op's `prepare`, since `jit` cannot hash a flax module. Replaces nothing."""
    for name, reason in FLAX_HOOKS.items():
        if arguments.get(name) is not None:
            raise NotImplementedError(f"{name} must be None: {reason}")
    return {}


def check_rotation(shape: tuple[int, ...], positions: ArrayLike | None, base: float) -> None:
    if len(shape) < 3 or shape[-1] % 2:
        raise ValueError(f"x must be [..., T, N, H] with an even H, not {shape}")
    if not base > 0:
        raise ValueError(f"base must be positive, not {base}")
    if positions is None:
        return
    positions = jnp.asarray(positions)
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise TypeError(f"positions must be integers, not {positions.dtype}")
    if jnp.broadcast_shapes(positions.shape, shape[:-2]) != shape[:-2]:
        raise ValueError(f"positions {positions.shape} do not broadcast to {shape[:-2]}")
