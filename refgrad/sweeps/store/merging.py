"""Joins the results of several folders, and finds what is missing from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.records import Place, Record
from refgrad.sweeps.store.results import RESULTS, read_results


def merge(folders: Iterable[Path]) -> tuple[list[Record], list[str]]:
    """The worst record of each case, and a sentence on each gap in them."""
    records, gaps = [], []
    for folder in folders:
        path = folder if folder.is_file() else folder / RESULTS
        if not path.is_file():
            raise UsageError(f"there is no {path}. Give folders that `refgrad sweep` wrote.")
        found, damaged = read_results(path)
        records += [record for record in found if not record.unconfirmed]
        if damaged:
            gaps.append(f"{path} has {damaged} damaged line{'s' * (damaged > 1)}")
    if not records:
        raise UsageError("the folders hold no results")
    sweeps = defaultdict(list)
    for record in records:
        if record.place:
            sweeps[record.place.sweep].append(record.place)
    for places in sweeps.values():
        gaps += _missing(places)
        if len({place.code for place in places}) > 1:
            gaps.append("the shards ran different versions of the code")
    worst = {r.case: r for r in sorted(records, key=lambda r: r.verdict.rank, reverse=True)}
    return sorted(worst.values(), key=_position), gaps


def _position(record: Record) -> tuple[str, int]:
    return (record.place.sweep, record.place.index) if record.place else ("", 0)


def _missing(places: Sequence[Place]) -> Iterator[str]:
    size, shards = places[0].size, max(place.shards for place in places)
    present = Counter(index % shards for index in {place.index for place in places})
    for shard in range(min(shards, size)):
        expected = len(range(shard, size, shards))
        name = f"shard {shard}/{shards}" if shards > 1 else "the sweep"
        if not present[shard]:
            yield f"{name} is missing, with {expected} of the sweep's {size} cases"
        elif present[shard] < expected:
            yield f"{name} is unfinished: it has {present[shard]} of its {expected} cases"
