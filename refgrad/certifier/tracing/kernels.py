"""A Pallas kernel as a plain loop over its grid."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, primitives

from refgrad.certifier.tracing.failures import Opaque
from refgrad.certifier.tracing.refs import unset, unset_value
from refgrad.core.walker import Cell

# What XLA can run by itself. Any other primitive inside a kernel belongs to some device.
PORTABLE = {
    primitive.name
    for module in (primitives, lax, lax.linalg)
    for name, primitive in vars(module).items()
    if name.endswith("_p")
} | {"random_wrap", "random_unwrap"}


@dataclass(frozen=True)
class Place:
    """One instance of a kernel: its index along each axis of the grid, and the axes' sizes."""

    indices: Sequence[Array]
    sizes: Sequence[int]


type Run = Callable[[Place, Jaxpr, Sequence[Any]], list[Any]]


def run_grid(eqn: JaxprEqn, inputs: list[Any], run: Run) -> list[Array]:
    """The instances run in order, each on its blocks, as under `interpret=True`."""
    kernel, mapping = eqn.params["jaxpr"], eqn.params["grid_mapping"]
    if not all(isinstance(size, int) for size in mapping.grid):
        raise Opaque("a grid of dynamic size")
    scalars = inputs[: mapping.num_index_operands]
    aliases = {output: source for source, output in eqn.params["input_output_aliases"]}
    arrays = inputs[len(scalars) :] + [
        inputs[aliases[i]] if i in aliases else unset(var.aval) for i, var in enumerate(eqn.outvars)
    ]
    owners = list(range(len(arrays)))  # an input that is aliased shares its output's buffer
    for output, source in aliases.items():
        owners[source - len(scalars)] = len(arrays) - len(eqn.outvars) + output
    tilings = [_Tiling.of(block) for block in mapping.block_mappings]
    named = [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]

    def instance(state: tuple[list, list], number: Array) -> tuple[tuple[list, list], None]:
        buffers, scratch = list(state[0]), list(map(Cell, state[1]))
        indices = [i.astype(np.int32) for i in jnp.unravel_index(number, mapping.grid)]
        place = Place([indices[axis] for axis in named], [mapping.grid[axis] for axis in named])
        known = list(map(Cell, scalars))
        tiles = [
            run(place, block.index_map_jaxpr, [*indices, *known])
            for block in mapping.block_mappings
        ]
        before = [t.read(buffers[owner], at) for t, owner, at in zip(tilings, owners, tiles)]
        blocks = list(map(Cell, before))
        run(place, kernel, [*known, *blocks, *scratch])
        for tiling, owner, at, old, block in zip(tilings, owners, tiles, before, blocks):
            if block.value is not old:
                buffers[owner] = tiling.write(buffers[owner], at, block.value)
        return (buffers, [cell.value for cell in scratch]), None

    scratch = [unset(var.aval) for var in kernel.invars[len(scalars) + len(arrays) :]]
    numbers = lax.iota(np.int32, math.prod(mapping.grid))
    (buffers, _), _ = lax.scan(instance, (arrays, scratch), numbers)
    return buffers[len(arrays) - len(eqn.outvars) :]


@dataclass(frozen=True)
class _Tiling:
    """How an array is cut into blocks. Those at its edges may reach beyond it."""

    sizes: list[int]
    strides: list[int]
    margins: list[tuple[int, int]]
    squeezed: list[int]

    @classmethod
    def of(cls, block: Any) -> _Tiling:
        kinds = [type(axis).__name__ for axis in block.block_shape]
        if unknown := set(kinds) - {"Blocked", "Element", "Squeezed"}:
            raise Opaque(f"a {min(unknown)} block")
        if getattr(block, "transforms", ()):
            raise Opaque("a transformed block")
        sizes = [getattr(axis, "block_size", 1) for axis in block.block_shape]
        return cls(
            sizes,
            [size if kind == "Blocked" else 1 for size, kind in zip(sizes, kinds)],
            [
                getattr(axis, "padding", (0, -length % size))
                for axis, size, length in zip(block.block_shape, sizes, block.array_aval.shape)
            ],
            [axis for axis, kind in enumerate(kinds) if kind == "Squeezed"],
        )

    def read(self, array: Array, tile: Sequence[Any]) -> Array:
        block = lax.dynamic_slice(self._padded(array), self._corner(tile), self.sizes)
        return lax.squeeze(block, self.squeezed)

    def write(self, array: Array, tile: Sequence[Any], block: Array) -> Array:
        block = lax.expand_dims(block, self.squeezed)
        padded = lax.dynamic_update_slice(self._padded(array), block, self._corner(tile))
        return padded[tuple(slice(a, a + n) for (a, _), n in zip(self.margins, array.shape))]

    def _corner(self, tile: Sequence[Any]) -> list[Array]:
        return [jnp.int32(index * stride) for index, stride in zip(tile, self.strides)]

    def _padded(self, array: Array) -> Array:
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
            raise Opaque(f"a block of {array.dtype}")
        if not np.any(self.margins):
            return array
        return jnp.pad(array, self.margins, constant_values=unset_value(array))
