"""Reduces a refuted case to a smallest shape that fails in the same way."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from refgrad.sweeps.jobs import Job
from refgrad.sweeps.records import Record, Shrunk, Verdict

MOST_FORMS = 8
MOST_ATTEMPTS = 80


def volume(sizes: Mapping[str, int]) -> tuple[int, int]:
    """Orders shapes from small to large."""
    return math.prod(max(size, 1) for size in sizes.values()), sum(sizes.values())


def worth_shrinking(records: Iterable[Record]) -> list[Record]:
    """The smallest refuted case of each of the first forms, with targets taking turns."""
    targets: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        if record.verdict is Verdict.REFUTED and record.sizes:
            targets[record.target][record.form].append(record)
    turns = [turn for forms in targets.values() for turn in enumerate(forms.values())]
    chosen = [alike for _, alike in sorted(turns, key=lambda turn: turn[0])[:MOST_FORMS]]
    return [
        min(alike, key=lambda record: volume(record.sizes))
        for alike in chosen
        if not any(record.shrunk for record in alike)
    ]


def shrink(job: Job, refuted: Record, attempt: Callable[[Job], Record]) -> Shrunk:
    """Lower one dimension at a time, until none can be lowered."""
    tried = {tuple(job.sizes.items()): refuted}
    sizes = dict(job.sizes)

    def fails(name: str, size: int) -> bool:
        key = tuple((sizes | {name: size}).items())
        if key not in tried and len(tried) <= MOST_ATTEMPTS:
            tried[key] = attempt(replace(job, sizes=dict(key)))
        return key in tried and _same_fault(tried[key], refuted)

    before = None
    while sizes != before:
        before = dict(sizes)
        for name in sorted(sizes, key=sizes.__getitem__):
            sizes[name] = _least(sizes[name], lambda size, name=name: fails(name, size))  # type: ignore[misc]

    # The first size to pass above the smallest tells a tile's width from its divisors.
    for name, least in sizes.items():
        for power in range(1, 10):
            size = least - 1 + 2**power
            if size > 2 * job.sizes[name] + 14 or not fails(name, size):
                break

    smallest = tried[tuple(sizes.items())]
    return Shrunk(
        case=smallest.case,
        sizes=sizes,
        report=smallest.report,
        findings=smallest.findings,
        command=replace(job, sizes=sizes).command,
        tried=[(dict(key), record.verdict) for key, record in tried.items()],
    )


def _least(failing: int, fails: Callable[[int], bool]) -> int:
    """Climbs through the likely sizes, since faults come and go with remainders, then bisects."""
    likely = {*range(1, 10), *(2**k + step for k in range(4, 32) for step in (0, 1))}
    passing = 0
    for size in sorted(size for size in likely if size < failing):
        if fails(size):
            failing = size
            break
        passing = size
    while failing - passing > 1:
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if fails(middle) else (middle, failing)
    return failing


def _same_fault(record: Record, original: Record) -> bool:
    def faults(record: Record) -> set[tuple[str, int | None]]:
        return {(finding.check, finding.argnum) for finding in record.findings}

    shared = faults(record) & faults(original) or not original.findings
    return record.verdict is Verdict.REFUTED and bool(shared)
