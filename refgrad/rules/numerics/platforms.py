"""What the formulations that are tuned for the CPU share."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from refgrad.core import widened


def by_platform(*arrays: Array, cpu: Callable[..., Array], default: Callable[..., Array]) -> Array:
    """`cpu` or `default` of arrays that share a dtype with the result.

    Accelerators multiply half types natively and add them in float32. The CPU needs them widened.
    """

    def on_cpu(*arrays: Any) -> Array:
        return cpu(*jax.tree.map(widened, arrays)).astype(arrays[0].dtype)

    return lax.platform_dependent(*arrays, cpu=on_cpu, default=default)


def largest_divisor(n: int, limit: int) -> int:
    """The largest equal share of `n` items that stays within `limit`, and at least 1."""
    return max((d for d in range(1, min(n, limit) + 1) if n % d == 0), default=1)
