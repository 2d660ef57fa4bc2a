"""Separates the arrays in a call's arguments from everything else."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def partition(
    tree: Any, chosen: Callable[[Any], bool] = is_array
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The chosen leaves of `tree`, and a function that rebuilds it with others in their place."""
    leaves, structure = jax.tree.flatten(tree)
    mask = [chosen(x) for x in leaves]
    rest = [None if taken else x for x, taken in zip(leaves, mask)]

    def rebuild(replacements: Sequence[Any]) -> Any:
        supply = iter(replacements)
        return jax.tree.unflatten(
            structure, [next(supply) if taken else x for x, taken in zip(rest, mask)]
        )

    return [x for x, taken in zip(leaves, mask) if taken], rebuild
