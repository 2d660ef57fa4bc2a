"""Which dtypes there are, and which one arithmetic is done in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

HALF = ("float16", "bfloat16")
FLOATS = (*HALF, "float32", "float64")
COMPLEX = ("complex64", "complex128")
INEXACT = FLOATS + COMPLEX


def is_inexact(x: Any) -> bool:
    """Whether `x` is an array, or an array's type, that can have a gradient."""
    return hasattr(x, "shape") and hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)


def as_array(x: Any) -> Any:
    """JAX hands a custom rule its literals as Python scalars."""
    return jnp.asarray(x) if isinstance(x, int | float | complex) else x


def is_complex(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.complexfloating)


def needs_x64(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype).name in ("float64", "complex128")


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The dtype to compute in: float32 for the narrower floats, otherwise `dtype` itself."""
    dtype = jnp.dtype(dtype)
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if narrow else dtype


def widened(x: Array) -> Array:
    """`x` in the dtype to compute in."""
    dtype = accumulator(x.dtype)
    return x if dtype == x.dtype else x.astype(dtype)


def inexact(x: ArrayLike) -> Array:
    """`x`, with integers and booleans turned into floats as `jax.numpy` turns them."""
    x = jnp.asarray(x)
    return x if is_inexact(x) else jnp.true_divide(x, True)


def converted(x: Array, dtype: DTypeLike, weak: bool) -> Array:
    """`x` in `dtype`, weakly typed or not."""
    if x.dtype == dtype and jax.typeof(x).weak_type == weak:
        return x
    return jax.lax.convert_element_type_p.bind(x, new_dtype=dtype, weak_type=weak, sharding=None)
