"""Turns a mask of wrong elements into findings: the worst element, how many, and where."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from refgrad.certifier.findings.certificate import Finding
from refgrad.certifier.tracing.layout import Layout, Leaf, Vector, Vectors
from refgrad.certifier.tracing.measures import distance

PICTURE = 32  # blocks a side
NEARLY_ALL = 0.9


def findings(
    check: str, layout: Layout, wrong: Vector, got: Vector, expected: Vector, cause: str
) -> Iterator[Finding]:
    """One finding for each array that has a wrong element."""
    for leaf in layout:
        if wrong[leaf.span].any():
            rows = got[None, leaf.span], expected[None, leaf.span]
            yield finding(check, leaf, wrong[leaf.span], *rows, cause)


def finding(
    check: str,
    leaf: Leaf,
    wrong: Vector,
    got: Vectors,
    expected: Vectors,
    cause: str,
    opinions: Callable[[int, int], dict[str, Any]] = lambda row, offset: {},
    worst_of: Vectors | None = None,
) -> Finding:
    """The vectors span the leaf alone. The witness is where `worst_of`, or `got`, is worst."""
    mask, is_cotangent = leaf.mask(wrong), leaf.argnum is not None
    row, offset = _worst(got if worst_of is None else worst_of, expected, wrong)
    index = leaf.index(offset)
    sampled = int(leaf.mask(wrong | ~np.isnan(expected[0])).sum())
    partly = is_cotangent and sampled < mask.size
    return Finding(
        check,
        cause,
        leaf.argnum,
        leaf.name,
        leaf.path,
        index,
        got=leaf.array(got[row], is_cotangent)[index].item(),
        expected=leaf.array(expected[row], is_cotangent)[index].item(),
        wrong=int(mask.sum()),
        size=mask.size,
        where=f"only {sampled} were sampled" if partly else location(mask),
        oracles=opinions(row, offset),
        picture=picture(mask),
    )


def _worst(got: Vectors, expected: Vectors, among: Vector) -> tuple[int, int]:
    error = distance(got, expected)
    error[~among] = -1
    offset = int(error.argmax())
    return int(distance(got[None, :, offset], expected[None, :, offset]).argmax()), offset


def location(mask: np.ndarray) -> str:
    """Where the true elements lie, in a few words."""
    if mask.all():
        return "all"
    extents = [
        np.flatnonzero(np.moveaxis(mask, axis, 0).reshape(n, -1).any(1))
        for axis, n in enumerate(mask.shape)
    ]
    if mask.sum() == 1:
        return "only " + str([int(extent[0]) for extent in extents])
    partial = [axis for axis, extent in enumerate(extents) if extent.size < mask.shape[axis]]
    dense = mask.sum() >= NEARLY_ALL * np.prod([extent.size for extent in extents])
    parts = [_extent(extent, n) for extent, n in zip(extents, mask.shape)]
    if not partial or None in parts:
        return "nearly all" if mask.mean() >= NEARLY_ALL else "scattered"
    block = f"[{', '.join(map(str, parts))}]"
    axis = partial[0]
    if len(partial) == 1 and extents[axis][0] + extents[axis].size == mask.shape[axis]:
        count = extents[axis].size
        unit = {1: ["element"], 2: ["row", "column"]}.get(mask.ndim)
        if unit and dense:
            return f"the last {unit[axis] if count == 1 else f'{count} {unit[axis]}s'}, {block}"
    return f"{'all of' if dense else 'within'} {block}"


def _extent(indices: np.ndarray, size: int) -> str | None:
    if indices.size == size:
        return ":"
    if indices.size == 1:
        return str(indices[0])
    if indices[-1] - indices[0] + 1 == indices.size:
        return f"{indices[0]}:{indices[-1] + 1}"
    return str(indices.tolist()) if indices.size <= 4 else None


def picture(mask: np.ndarray) -> list[list[float]]:
    """The share of true elements in each block, with the last axis across and the others down."""
    shares = mask.reshape(-1, mask.shape[-1] if mask.ndim else 1)
    for axis, size in enumerate(shares.shape):
        edges = np.linspace(0, size, min(size, PICTURE) + 1).astype(int)
        sums = np.add.reduceat(shares, edges[:-1], axis, dtype=np.float64)
        shares = sums / np.expand_dims(np.diff(edges), 1 - axis)
    return (np.ceil(shares * 100) / 100).tolist()
