"""`shard_map` on one device: each axis of the mesh becomes an axis of `vmap`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn


def run_shards(eqn: JaxprEqn, inputs: list[Any], run: Callable[..., list[Any]]) -> list[Array]:
    """`run` is the body, from one device's shards to its results."""
    manual = eqn.params["newly_manual_axes"]
    mesh = {name: size for name, size in eqn.params["mesh"].shape.items() if name in manual}
    for name, size in reversed(mesh.items()):
        run = jax.vmap(run, axis_name=name, axis_size=size)
    shards = [_split(x, spec, mesh) for x, spec in zip(inputs, eqn.params["in_specs"])]
    return [_joined(y, spec, mesh) for y, spec in zip(run(*shards), eqn.params["out_specs"])]


def _factors(spec: Any, rank: int, mesh: dict[str, int]) -> list[list[Any]]:
    """For each axis of an array, the mesh's axes that cut it, and then its own number."""
    entries = [*spec, *[None] * (rank - len(spec))]
    names = [entry if isinstance(entry, tuple) else (entry,) for entry in entries]
    return [[name for name in each if name in mesh] + [axis] for axis, each in enumerate(names)]


def _split(x: Array, spec: Any, mesh: dict[str, int]) -> Array:
    """Every device's shard, with the mesh's axes in front."""
    factors = _factors(spec, jnp.ndim(x), mesh)
    shard = [n // _product(each[:-1], mesh) for n, each in zip(jnp.shape(x), factors)]
    sizes: dict[Any, int] = mesh | dict(enumerate(shard))
    cuts = [name for each in factors for name in each]
    order = [name for name in mesh if name not in cuts] + cuts
    cut = jnp.reshape(x, [sizes[name] for name in cuts])
    whole = jnp.broadcast_to(cut, [sizes[name] for name in order])
    return whole.transpose([order.index(name) for name in sizes])


def _joined(shards: Array, spec: Any, mesh: dict[str, int]) -> Array:
    """The inverse of `_split`. Where a result is replicated, the first device speaks for all."""
    sizes: dict[Any, int] = mesh | dict(enumerate(shards.shape[len(mesh) :]))
    factors = _factors(spec, shards.ndim - len(mesh), mesh)
    cuts = [name for each in factors for name in each]
    spare = [name for name in mesh if name not in cuts]
    cut = shards.transpose([list(sizes).index(name) for name in spare + cuts])[(0,) * len(spare)]
    return cut.reshape([_product(each, sizes) for each in factors])


def _product(names: Sequence[Any], sizes: dict[Any, int]) -> int:
    return math.prod(sizes[name] for name in names)
