"""Runs a sweep: reuses the verdicts that still hold, runs the rest, and stores each as it comes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from refgrad.sweeps.cache import prune
from refgrad.sweeps.fingerprints import digest, path_digest
from refgrad.sweeps.jobs import Job
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.pools import Pool
from refgrad.sweeps.records import Place, Record, Verdict
from refgrad.sweeps.shrinking import shrink, worth_shrinking
from refgrad.sweeps.store import Store


class Progress:
    """Is told how a run is going. This one says nothing."""

    def begin(self, total: int, reused: Sequence[Record]) -> None:
        pass

    def advance(self, record: Record) -> None:
        pass

    def note(self, text: str) -> None:
        pass


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


WHOLE = Shard()


@dataclass(frozen=True)
class Run:
    records: list[Record]  # those of the shard that was asked for
    reused: int
    stored: list[Record]  # with those that other shards have left in the folder


def run_sweep(
    jobs: Sequence[Job],
    store: Store,
    pool: Pool,
    *,
    shard: Shard = WHOLE,
    rerun: bool = False,
    progress: Progress | None = None,
) -> Run:
    """Bring the store up to date for the shard's share of `jobs`, whose ids must all differ."""
    progress = progress or Progress()
    by_id = {job.id: job for job in jobs}
    mine = list(by_id)[shard.index :: shard.count]
    if not mine:
        raise UsageError(f"no case is selected: the sweep has {len(jobs)}, none in shard {shard}")
    code = _code_digests(jobs)
    stamp = _stamper(by_id, digest(sorted({*map(code, jobs)})), shard)

    holds = _validator(by_id, code, pool)
    records = {record.case: stamp(record) for record in store.read() if holds(record)}
    for case in mine:
        if case in records and (rerun or records[case].verdict is Verdict.ERROR):
            del records[case]
    store.replace(records.values())

    def keep(record: Record) -> None:
        records[record.case] = stamp(record)
        store.append(records[record.case])

    def attempt(job: Job) -> Record:
        (record,) = pool.run([(job, code(job))])
        return record

    waiting = [by_id[case] for case in mine if case not in records]
    progress.begin(len(mine), [records[case] for case in mine if case in records])
    for record in pool.run([(job, code(job)) for job in waiting]):
        keep(record)
        progress.advance(record)
    for record in worth_shrinking([records[case] for case in mine if by_id[case].shrink]):
        progress.note(f"Shrinking {record.case}")
        keep(record.model_copy(update={"shrunk": shrink(by_id[record.case], record, attempt)}))

    stored = [records[case] for case in by_id if case in records]
    store.replace(stored)
    if waiting:
        prune()
    return Run([records[case] for case in mine], len(mine) - len(waiting), stored)


def _code_digests(jobs: Sequence[Job]) -> Callable[[Job], str]:
    samples = {(type(job), job.target, job.files): job for job in jobs}
    digests = {key: job.code() for key, job in samples.items()}
    return lambda job: digests[type(job), job.target, job.files]


def _stamper(by_id: dict[str, Job], code: str, shard: Shard) -> Callable[[Record], Record]:
    """Gives a record what belongs to this run and not to its verdict."""
    sweep, indices = digest(list(by_id)), {case: index for index, case in enumerate(by_id)}

    def stamp(record: Record) -> Record:
        index = indices[record.case]
        place = Place(sweep=sweep, code=code, index=index, size=len(by_id), shards=shard.count)
        command = by_id[record.case].command if record.verdict.failed else ""
        return record.model_copy(update={"place": place, "command": command})

    return stamp


def _validator(
    by_id: dict[str, Job], code: Callable[[Job], str], pool: Pool
) -> Callable[[Record], bool]:
    """Tells whether a stored record is of this sweep, and all that it rests on is unchanged."""
    backends = {job.backend for job in by_id.values()}
    environments = {backend: pool.survey(backend).digest for backend in sorted(backends)}
    current = functools.cache(lambda name: path_digest(Path(name)))

    def holds(record: Record) -> bool:
        job = by_id.get(record.case)
        return (
            job is not None
            and (record.code, record.environment) == (code(job), environments[job.backend])
            and all(current(name) == stored for name, stored in record.sources.items())
            and (record.verdict is Verdict.ERROR or {*map(str, job.files)} <= record.sources.keys())
        )

    return holds
