"""Lets rules that were written for one device run under `shard_map` and explicit sharding."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec


def varying_alike(arrays: Any) -> Any:
    """Under `shard_map`, every array made to vary over each mesh axis that any varies over.

    The cast's transpose is the `psum` that a replicated operand's cotangent needs.
    """
    axes = frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(arrays)))
    return jax.tree.map(lambda x: _varying(x, axes), arrays) if axes else arrays


def varying_like(x: Array, like: Any) -> Array:
    return _varying(x, like.mat.varying)


def automatically(function: Callable[[Any], Any], arrays: Any, like: Callable[[Any], Any]) -> Any:
    """`function(arrays)`, with explicit mesh axes left to the compiler inside it.

    The result is sharded as JAX shards that of `like`, or replicated where JAX has no rule.
    """
    if not any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(arrays)):
        return function(arrays)
    try:
        specs = jax.tree.map(lambda y: y.sharding.spec, jax.eval_shape(like, arrays))
    except Exception:  # JAX's sharding errors share no public class; others come again below
        specs = PartitionSpec()
    return jax.sharding.auto_axes(function, out_sharding=specs)(arrays)


def _varying(x: Array, axes: frozenset) -> Array:
    missing = tuple(axes - jax.typeof(x).mat.varying)
    return jax.lax.pcast(x, missing, to="varying") if missing else x
