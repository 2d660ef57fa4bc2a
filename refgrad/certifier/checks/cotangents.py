"""Cotangents as training makes them: their patterns, and how far their size can go."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.layout import Leaf, Vector, largest
from refgrad.certifier.tracing.measures import quantile
from refgrad.certifier.trial import Trial


def parts(trial: Trial, g: Vector) -> Iterator[tuple[str, Vector, Vector]]:
    """Words for a pattern, a cotangent that has it, and a whole from which that differs exactly."""
    rng, positive = trial.rng, trial.cotangents[-1]

    def some(share: float) -> Callable[[int], Vector]:
        return lambda size: rng.permutation(size) < max(2, share * size)

    yield "a single element", g * one_hot(trial), g
    yield "zero rows at the end", g * first_rows(trial), g
    for share in tol.SPARSE:
        yield "exact zeros", g * (rng.random(g.size, np.float32) < share), g
        yield "zero rows here and there", g * _along(trial, _rows, some(share)), g
    yield "zero columns", g * _along(trial, _columns, some(1 / 2)), g
    yield "one sign", g * (g > 0), g
    if g.size <= tol.LARGE:
        most = max((_rows(result)[0] for result in trial.outputs), default=0)
        blocks = (2**power + extra for power in range(most.bit_length()) for extra in (0, 1))
        for count in sorted(n for n in {*range(1, tol.LIVE_ROWS), *blocks} if n < most):
            yield f"{count} rows", g * _along(trial, _rows, partial(_first, count)), g
    ones = np.sign(positive)
    ends = _along(trial, _rows, lambda size: np.isin(np.arange(size), [0, size - 1]))
    yield "equal rows at both ends", ones * ends, positive
    yield "nothing but negative elements", -positive, 0 * positive
    yield "all ones", ones, positive
    for lines, axis in (("rows", _columns), ("columns", _rows)):
        odd = _along(trial, axis, lambda size: np.arange(size) % 2 == 1)
        even = _along(trial, axis, lambda size: np.roll(np.arange(size) % 2 == 1, -1))
        yield f"{lines} that sum to zero", ones * even - ones * odd, 2 * ones


def one_hot(trial: Trial) -> Vector:
    mask = np.zeros(trial.outputs.size, bool)
    mask[trial.rng.integers(mask.size or 1) :][:1] = True
    return mask


def first_rows(trial: Trial) -> Vector:
    """The first half of each result, as if the rest were padding."""
    return _along(trial, _rows, lambda size: np.arange(size) < (size + 1) // 2)


def _first(count: int, size: int) -> Vector:
    return np.arange(size) < count


def _rows(result: Leaf) -> tuple[int, int]:
    """A result as so many rows of a length: its last axis, unless it has only that."""
    shape = [n for n in result.shape if n > 1]
    length = result.width * (shape[-1] if len(shape) > 1 else 1)
    return result.width * result.size // length, length


def _columns(result: Leaf) -> tuple[int, int]:
    return next((n for n in result.shape[::-1] if n > 1), 1), result.width


def _along(
    trial: Trial, axis: Callable[[Leaf], tuple[int, int]], chosen: Callable[[int], Vector]
) -> Vector:
    """A mask that follows `chosen` along an axis of each result, given by its size and stride."""
    mask = np.zeros(trial.outputs.size, bool)
    for result in trial.outputs:
        size, stride = axis(result)
        mask[result.span].reshape(-1, size, stride)[:] = chosen(size)[:, None]
    return mask


@dataclass(frozen=True)
class Room:
    """By how many binary orders the cotangent can be scaled."""

    safe: int  # either way, with room for squares of all the data in every dtype on the way
    up: int  # as far as the dtypes of the arguments and results allow
    down: int
    highest: int  # as far as the cotangent's own dtype allows
    lowest: int
    subnormal: int  # where a type of short range starts to lose digits, and 0 for the others
    narrowest_at_ends: bool  # whether no dtype on the way has a shorter range than those

    @classmethod
    def of(cls, trial: Trial, gradient: Vector) -> Room:
        inputs, outputs = trial.inputs, trial.outputs
        inner = _top(trial.subject.function.dtypes)
        ends = _top(leaf.dtype for leaf in (*inputs.leaves, *outputs.leaves))
        data = [x[leaf.span] for x in (trial.x, gradient) for leaf in inputs]
        values = trial.true_values()
        extreme = _orders(map(largest, [*data, *(values[y.span] for y in outputs)]))
        typical = _orders(quantile(x, 1 - tol.TYPICAL) for x in data)
        safe = int(max(0, inner - extreme) / 2)
        results = [jnp.finfo(y.dtype) for y in outputs.leaves]
        normal = min(-info.minexp for info in results) - tol.MARGIN
        # A type of short range is used up to its limit, and a long one leaves room for squares.
        down = normal if normal < tol.UNEVEN else (ends - typical) / 2
        return cls(
            safe,
            max(safe, int(ends - np.log2(max(1, largest(gradient)))) - tol.MARGIN),
            max(safe, int(down)),
            min(info.maxexp for info in results) - tol.MARGIN,
            normal + min(info.nmant for info in results),
            normal + tol.MARGIN + 1 if normal < tol.UNEVEN else 0,
            inner == ends,
        )


def _top(dtypes: Iterable[Any]) -> int:
    return min(jnp.finfo(dtype).maxexp for dtype in dtypes)


def _orders(sizes: Iterable[float]) -> float:
    """How far from 1 the furthest of these lies."""
    return max((abs(np.log2(size)) for size in sizes if size), default=0.0)
