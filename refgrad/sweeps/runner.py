"""Runs a sweep: reuses the verdicts that still hold, runs the rest, and stores each as it comes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from refgrad.sweeps.jobs import Job, Task
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.records import Place, Record, Verdict
from refgrad.sweeps.shrinking import shrink, worth_shrinking
from refgrad.sweeps.store.cache import prune
from refgrad.sweeps.store.fingerprints import digest
from refgrad.sweeps.store.results import Store
from refgrad.sweeps.workers.pools import Pool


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


def check_start(jobs: Sequence[Job], pool: Pool, shard: Shard) -> None:
    """Raise `UsageError` for an empty shard or a missing backend."""
    if shard.index >= len(jobs):
        raise UsageError(f"no case is selected: the sweep has {len(jobs)}, none in shard {shard}")
    for backend in sorted({job.backend for job in jobs}):
        pool.survey(backend)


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
    check_start(jobs, pool, shard)
    progress = progress or Progress()
    by_id = {job.id: job for job in jobs}
    mine = list(by_id)[shard.index :: shard.count]
    code = _code_digests(jobs)
    stamp = _stamper(by_id, digest(sorted({*map(code, jobs)})), shard)

    def current(record: Record) -> bool:
        job, basis = by_id.get(record.case), (record.code, record.environment)
        return job is not None and basis == (code(job), pool.survey(job.backend).digest)

    records, own = {}, set(mine)
    for record in filter(current, store.read()):
        if record.case in own and (rerun or record.verdict is Verdict.ERROR):
            continue
        stamped = stamp(record)
        of_sibling_shard = record.case not in own and record.place == stamped.place
        if by_id[record.case].files and not of_sibling_shard:
            # Only a worker can tell what a user's function is now.
            stamped = stamped.model_copy(update={"unconfirmed": True})
        records[record.case] = stamped
    store.replace(records.values())

    def keep(record: Record) -> None:
        records[record.case] = stamp(record).model_copy(update={"unconfirmed": False})
        store.append(records[record.case])

    def attempt(job: Job) -> Record:
        (record,) = pool.run([Task(job, code(job))])
        return record

    def confirmed(cases: Iterable[str]) -> list[Record]:
        return [records[c] for c in cases if c in records and not records[c].unconfirmed]

    progress.begin(len(mine), confirmed(mine))
    waiting, ran = [by_id[case] for case in mine if not confirmed([case])], 0
    for record in pool.run([Task(job, code(job), records.get(job.id)) for job in waiting]):
        ran += not record.unconfirmed
        keep(record)
        progress.advance(record)
    for record in worth_shrinking([records[case] for case in mine if by_id[case].shrink]):
        progress.note(f"Shrinking {record.case}")
        keep(record.model_copy(update={"shrunk": shrink(by_id[record.case], record, attempt)}))

    for case in mine:  # the run has finished, so there is nothing to resume
        records[case] = records[case].model_copy(update={"surroundings": ""})
    store.replace(records[case] for case in by_id if case in records)
    if ran:
        prune()
    return Run(confirmed(mine), len(mine) - ran, confirmed(by_id))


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
