"""What every report says: the counts, the failures grouped by form, and the exit status."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from refgrad.reports.patterns import shared_pattern
from refgrad.reports.text import counted
from refgrad.sweeps.records import Record, Shrunk, Verdict
from refgrad.sweeps.shrinking import volume


@dataclass(frozen=True)
class Failure:
    """The cases of one form that fail in one way."""

    verdict: Verdict
    form: str
    count: int
    total: int
    pattern: str | None
    example: Record | Shrunk

    @property
    def facts(self) -> list[str]:
        """A sentence each on how many shapes fail, what they share, and the smallest."""
        facts = [f"{self.count} of {self.total} shapes fail."] if self.total > 1 else []
        if self.pattern:
            facts.append(f"Of the shapes tried, it fails at {self.pattern}.")
        sizes = ", ".join(f"{name} = {size}" for name, size in self.example.sizes.items())
        if isinstance(self.example, Shrunk):
            facts.append(f"Shrunk to {sizes}.")
        elif sizes:
            facts.append(f"The smallest is {sizes}." if self.count > 1 else f"At {sizes}.")
        return facts


@dataclass(frozen=True)
class Summary:
    records: Sequence[Record]
    gaps: Sequence[str] = ()  # reasons why the records are not the whole of their sweep

    @cached_property
    def counts(self) -> Counter[Verdict]:
        return Counter(record.verdict for record in self.records)

    @property
    def status(self) -> int:
        if self.counts[Verdict.REFUTED]:
            return 1
        if self.gaps or any(verdict.failed for verdict in self.counts):
            return 3
        return 0 if self.counts[Verdict.CERTIFIED] else 2

    @property
    def headline(self) -> str:
        parts = (f"{self.counts[v]:,} {v}" for v in Verdict if self.counts[v])
        return f"{counted(len(self.records), 'case')}: {', '.join(parts)}"

    @property
    def devices(self) -> list[str]:
        return sorted({record.device for record in self.records if record.device})

    @cached_property
    def versions(self) -> dict[str, str]:
        seen = defaultdict(set)
        for record in self.records:
            for name, version in record.versions.items():
                seen[name].add(version)
        return {name: " and ".join(sorted(versions)) for name, versions in seen.items()}

    @cached_property
    def failures(self) -> list[Failure]:
        forms = defaultdict(list)
        for record in self.records:
            forms[record.form or record.case, *record.sizes].append(record)
        return [
            _failure(form, verdict, records)
            for verdict in Verdict
            for (form, *_), records in forms.items()
            if verdict.failed and any(record.verdict is verdict for record in records)
        ]


def _failure(form: str, verdict: Verdict, records: Sequence[Record]) -> Failure:
    failed = [record for record in records if record.verdict is verdict]
    shrunk = [record.shrunk for record in failed if record.shrunk]
    examples: list[Record | Shrunk] = [*shrunk, *failed]
    trials = [(r.sizes, r.verdict) for r in records] + [t for s in shrunk for t in s.tried]

    def shapes(wanted: Verdict) -> Iterable[dict[str, int]]:
        alike = (s for s, v in trials if v is wanted and s.keys() == records[0].sizes.keys())
        return {tuple(sizes.items()): sizes for sizes in alike}.values()

    pattern = shared_pattern([*shapes(verdict)], [*shapes(Verdict.CERTIFIED)])
    example = min(examples, key=lambda example: volume(example.sizes))
    return Failure(verdict, form, len(failed), len(records), pattern, example)
