"""Windows that slide over the spatial axes of an array `[N, *space, ...]`.

A tap is one position within the window. Taking it from every window is one strided slice.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refgrad.ops.arguments.sliding_windows import Pairs, WindowOptions

# Unrolled taps fuse into one pass over memory. Past this many, a loop keeps compiling quick.
MOST_UNROLLED = 50


@dataclass(frozen=True)
class Windows:
    """Each field has one entry for each spatial axis. Negative padding crops."""

    space: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Pairs

    @classmethod
    def of(cls, options: WindowOptions) -> Self:
        space, shape, strides, dilation, padding = options
        if isinstance(padding, str):
            padding = named_padding(padding, space, extents(shape, dilation), strides)
        return cls(space, shape, strides, dilation, padding)

    @property
    def rank(self) -> int:
        return len(self.space)

    @property
    def taps(self) -> int:
        return prod(self.shape)

    @property
    def extents(self) -> tuple[int, ...]:
        return extents(self.shape, self.dilation)

    @property
    def counts(self) -> tuple[int, ...]:
        """How many windows fit along each axis."""
        axes = zip(self.space, self.padding, self.extents, self.strides)
        return tuple(max(0, (n + low + high - e) // s + 1) for n, (low, high), e, s in axes)

    @property
    def whole(self) -> bool:
        """Whether there is one window, which is all of space."""
        return self.extents == self.space and not np.any(self.padding)

    @property
    def offsets(self) -> np.ndarray:
        """How far each tap lies from its window's corner, in row-major order: `[taps, rank]`."""
        return np.indices(self.shape).reshape(self.rank, self.taps).T * np.array(self.dilation, int)

    @property
    def transposed_padding(self) -> Pairs:
        """What the result, spaced out by the strides, needs to be convolved back onto `space`."""
        axes = zip(self.space, self.padding, self.extents, extents(self.counts, self.strides))
        return tuple((e - 1 - low, size + low - reach) for size, (low, _), e, reach in axes)

    def scan(
        self,
        step: Callable[[Any, Array, Any], tuple[Any, Any]],
        initial: Any,
        x: Array,
        per_tap: Any = None,
        *,
        fill: float = 0,
        reverse: bool = False,
        most_unrolled: int = MOST_UNROLLED,
    ) -> tuple[Any, Any]:
        """`lax.scan` of `step(carry, that tap of every window of x, that entry of per_tap)`."""
        x = pad_space(x, self.padding, fill)

        def visit(carry: Any, entry: tuple[Any, Any]) -> tuple[Any, Any]:
            offset, data = entry
            return step(carry, slice_space(x, offset, self.counts, self.strides), data)

        unroll = self.taps <= most_unrolled
        return lax.scan(visit, initial, (self.offsets, per_tap), reverse=reverse, unroll=unroll)

    def slices(self, x: Array) -> list[Array]:
        """Each tap of every window of `x`, padded with zeros."""
        x = pad_space(x, self.padding)
        return [slice_space(x, offset, self.counts, self.strides) for offset in self.offsets]

    def along(self, axes: Container[int]) -> Self:
        """The windows that slide along these axes as these do, and leave the others alone."""

        def only(values: tuple, neutral: object) -> tuple:
            return tuple(x if axis in axes else neutral for axis, x in enumerate(values))

        shape, strides, dilation = (only(x, 1) for x in (self.shape, self.strides, self.dilation))
        return type(self)(self.space, shape, strides, dilation, only(self.padding, (0, 0)))

    def filled(self, x: Array, value: float, dtype: Any = None) -> Array:
        """`value` for each window of `x` and each channel."""
        shape = (len(x), *self.counts, *x.shape[1 + self.rank :])
        return jnp.full_like(x, value, dtype, shape)

    def reduce(self, x: Array, identity: Any, combine: Callable[[Array, Array], Array]) -> Array:
        """XLA's own reduction of each window, for `x` of shape `[*batch, *space, C]`."""
        ones = (1,) * (x.ndim - self.rank - 1)
        padding = ((0, 0),) * len(ones) + self.padding + ((0, 0),)
        shape, strides = (*ones, *self.shape, 1), (*ones, *self.strides, 1)
        return lax.reduce_window(x, np.array(identity, x.dtype), combine, shape, strides, padding)


def extents(shape: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    """The sizes that a dilated window spans."""
    return tuple((size - 1) * gap + 1 for size, gap in zip(shape, dilation))


def named_padding(
    name: str, space: Sequence[int], extents: Sequence[int], strides: Sequence[int]
) -> Pairs:
    return tuple(lax.padtype_to_pads(space, extents, strides, name))


def pad_space(x: Array, padding: Sequence[tuple[int, int]], fill: float = 0) -> Array:
    rest = [(0, 0)] * (x.ndim - 1 - len(padding))
    widths = [(low, high, 0) for low, high in [(0, 0), *padding, *rest]]
    return lax.pad(x, np.array(fill, x.dtype), widths)


def slice_space(x: Array, offset: Array, counts: Sequence[int], strides: Sequence[int]) -> Array:
    """`counts` entries along each spatial axis, `strides` apart, from a traced `offset` on."""
    rest = x.shape[1 + len(counts) :]
    zero = np.zeros((), offset.dtype)
    starts: list[jax.typing.ArrayLike] = [zero, *offset, *[zero] * len(rest)]
    sizes = (len(x), *extents(counts, strides), *rest)
    block = lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
    return lax.slice(block, (0,) * x.ndim, sizes, (1, *strides, *[1] * len(rest)))
