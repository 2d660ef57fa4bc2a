"""Turns a mask of wrong elements into findings: the worst element, how many, and where."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from refgrad.certifier.findings.certificate import Finding
from refgrad.certifier.oracles.turn import Ruling, Turn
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
    cotangent: Callable[[int], list[np.ndarray]] | None = None,
    plain_row: int | None = None,
) -> Finding:
    """The vectors span the leaf alone. The witness is where `worst_of`, or `got`, is worst, and in
    the `plain_row` if the fault shows there too."""
    is_cotangent = leaf.argnum is not None
    row, offset = _worst(got if worst_of is None else worst_of, expected, wrong, plain_row)
    index = leaf.index(offset)
    sampled = int(leaf.mask(wrong | ~np.isnan(expected[0])).sum())
    fields = extent(leaf, wrong)
    if is_cotangent and sampled < leaf.size:
        fields["where"] = f"only {sampled} were sampled"
    return Finding(
        check,
        cause,
        index=index,
        got=leaf.array(got[row], is_cotangent)[index].item(),
        expected=leaf.array(expected[row], is_cotangent)[index].item(),
        oracles=opinions(row, offset),
        cotangent=cotangent(row) if cotangent else None,
        **fields,
    )


def extent(leaf: Leaf, wrong: Vector) -> dict[str, Any]:
    """The fields of a finding that say which elements of which array are wrong."""
    mask = leaf.mask(wrong)
    return {
        "argnum": leaf.argnum,
        "name": leaf.name,
        "path": leaf.path,
        "wrong": int(mask.sum()),
        "size": mask.size,
        "where": location(mask),
        "picture": picture(mask),
    }


def of_gradient(turn: Turn, ruling: Ruling, cause: str, **options: Any) -> Finding:
    """For a scalar result, its numbers are those of `jax.grad` if those are wrong."""
    span, cotangents = ruling.leaf.span, turn.cotangents
    return finding(
        "gradient",
        ruling.leaf,
        ruling.wrong,
        turn.got[:, span],
        ruling.expected,
        cause,
        worst_of=turn.claim[:, span] if ruling.question == "formula" else None,
        cotangent=lambda row: turn.trial.cotangent_arrays(cotangents[row]),
        plain_row=len(cotangents) - 1 if np.array_equal(cotangents[-1], [1]) else None,
        **options,
    )


def _worst(
    got: Vectors, expected: Vectors, among: Vector, plain_row: int | None
) -> tuple[int, int]:
    error = distance(got, expected)
    error[~among] = -1
    offset = int(error.argmax())
    errors = distance(got[None, :, offset], expected[None, :, offset])
    if plain_row is not None and errors[plain_row] >= errors.max() / 2:
        return plain_row, offset
    return int(errors.argmax()), offset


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
