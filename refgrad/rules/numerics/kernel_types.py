"""Holds a kernel to the errors and the result type of its specification."""

from collections.abc import Callable
from typing import Any

import jax

from refgrad.core import Array
from refgrad.core.dtypes import converted


def as_specified(
    kernel: Callable[..., Array], op: Callable[..., Array], *operands: Array, **options: Any
) -> tuple[Array, None]:
    """`kernel(*operands)` with nothing saved. `op` is only traced, so it raises but never runs."""
    like = jax.eval_shape(lambda *operands: op(*operands, **options), *operands)
    return converted(kernel(*operands), like.dtype, like.weak_type), None
