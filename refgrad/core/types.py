"""The annotations that tell the engine what each parameter of an op or a rule is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import jax
from jax import Array
from jax.typing import ArrayLike

DISCRETE = "discrete"

IntArray = Annotated[ArrayLike, DISCRETE]
"""Indices or labels: traced, but never promoted or differentiated."""

BoolArray = Annotated[ArrayLike, DISCRETE]
"""A mask: traced, but never promoted or differentiated."""

KeyArray = Annotated[Array, DISCRETE]
"""A random key."""

Shaped = jax.ShapeDtypeStruct
"""In a rule, an operand of which only the shape and dtype are needed, so that it is not saved."""

Axis = int | Sequence[int] | None


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """A hashable value for an array parameter, which reaches the op and its rule untraced."""

    value: Any
