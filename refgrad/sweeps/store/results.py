"""A folder's results.jsonl: appended to as results arrive, and rewritten only atomically."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
from pydantic import ValidationError

from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.records import FORMAT, Record

RESULTS = "results.jsonl"
OPENING = f'{{"format":{FORMAT},"case":'  # of every line


def read_results(path: Path) -> tuple[list[Record], int]:
    """The last record of each case in a results file, and how many lines are damaged."""
    records: dict[str, Record] = {}
    torn = foreign = 0
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line in filter(str.strip, lines):
            try:
                fields = json.loads(line)
            except ValueError, RecursionError:
                ours = OPENING.startswith(line.strip()[: len(OPENING)])
                torn, foreign = torn + ours, foreign + (not ours)
                continue
            version = fields.get("format") if isinstance(fields, dict) else None
            if isinstance(version, int) and version != FORMAT:
                raise UsageError(f"{path} has format {version}, and this refgrad reads {FORMAT}")
            try:
                record = Record.model_validate(fields)
            except ValidationError:
                foreign += 1
                continue
            records[record.case] = record
    if foreign and not records:
        raise UsageError(f"{path} does not hold refgrad's results. Choose another folder.")
    return list(records.values()), torn + foreign


def write_atomically(path: Path, parts: Iterable[str]) -> None:
    draft = path.with_name(f".{path.name}.part")
    with draft.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


class Store:
    """The results in a folder that `locked` holds."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / RESULTS

    def read(self) -> list[Record]:
        return read_results(self.path)[0] if self.path.exists() else []

    def append(self, record: Record) -> None:
        with self.path.open("a", encoding="utf-8", newline="\n") as file:
            file.write(_line(record))

    def replace(self, records: Iterable[Record]) -> None:
        write_atomically(self.path, map(_line, records))


@contextmanager
def locked(folder: Path, note: Callable[[str], None] = lambda text: None) -> Iterator[Store]:
    """The folder's store, once no other run has it. The lock ends with its process."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, and results need a folder")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".refgrad.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        note(f"Another run is using {folder}. Waiting for it to end.")
        lock.acquire()
    try:
        yield Store(folder)
    finally:
        lock.release()


def _line(record: Record) -> str:
    return json.dumps(record.model_dump(), separators=(",", ":")) + "\n"
