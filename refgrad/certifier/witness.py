"""Turns a mask of wrong elements into findings: the worst element, how many, and where."""

from collections.abc import Callable, Iterator

import numpy as np

from refgrad.certifier.certificate import Finding
from refgrad.certifier.layout import Layout, Leaf, Vector, Vectors

PICTURE = 32  # blocks a side


def findings(
    check: str,
    layout: Layout,
    wrong: Vector,
    got: Vectors,
    expected: Vectors,
    cause: str | Callable[[Leaf], str],
    oracles: Callable[[int, int], dict] = lambda row, position: {},
) -> Iterator[Finding]:
    """One finding for each array that has a wrong element."""
    for leaf in layout:
        mask = leaf.mask(wrong)
        if not mask.any():
            continue
        error: Vectors = got[:, leaf.span] - expected[:, leaf.span]
        row, offset = _worst(error, wrong[leaf.span])
        index, is_cotangent = leaf.index(leaf.start + offset), leaf.argnum is not None
        tested: Vector = wrong | ~np.isnan(expected[0])
        sampled = int(leaf.mask(tested).sum())
        partly = is_cotangent and sampled < mask.size
        yield Finding(
            check,
            cause if isinstance(cause, str) else cause(leaf),
            leaf.argnum,
            leaf.name,
            leaf.path,
            index,
            got=leaf.array(got[row], is_cotangent)[index].item(),
            expected=leaf.array(expected[row], is_cotangent)[index].item(),
            wrong=int(mask.sum()),
            size=mask.size,
            where=f"of {sampled} that were sampled" if partly else location(mask),
            oracles=oracles(row, leaf.start + offset),
            picture=picture(mask),
        )


def _worst(error: Vectors, among: Vector) -> tuple[int, int]:
    size = np.abs(error)
    size[np.isnan(size)] = np.inf
    size[:, ~among] = -1
    return divmod(int(size.argmax()), among.size)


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
    dense = mask.sum() >= 0.9 * np.prod([extent.size for extent in extents])
    parts = [_extent(extent, n) for extent, n in zip(extents, mask.shape)]
    if not partial or None in parts:
        return "nearly all" if mask.mean() >= 0.9 else "scattered"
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
