"""Where jobs run: here, the worker processes of this machine."""

import itertools
import os
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Protocol

from refgrad.sweeps.jobs import Task
from refgrad.sweeps.records import Record
from refgrad.sweeps.workers.devices import Environment, survey
from refgrad.sweeps.workers.worker import Worker


class Pool(Protocol):
    def survey(self, backend: str) -> Environment:
        """What the backend's jobs will run on. A missing backend raises `UsageError`."""

    def run(self, tasks: Sequence[Task]) -> Iterator[Record]:
        """A record for each task, as they finish."""

    def close(self) -> None: ...


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class LocalPool:
    """`size` workers: by default one for each core, or for each accelerator."""

    def __init__(self, size: int | None = None, first_device: int = 0) -> None:
        self._size, self._first_device = size, first_device
        self._environments: dict[str, Environment] = {}
        self._workers: list[Worker] = []
        self._kind: tuple[str, bool] | None = None
        self._threads = ThreadPoolExecutor(1)

    def survey(self, backend: str) -> Environment:
        if backend not in self._environments:
            # This process keeps off the accelerator: a TPU serves one process at a time.
            ask = survey if backend == "cpu" else Worker().survey
            self._environments[backend] = ask(backend)
        return self._environments[backend]

    def run(self, tasks: Sequence[Task]) -> Iterator[Record]:
        for kind, alike in itertools.groupby(sorted(tasks, key=_kind), _kind):
            if kind != self._kind:
                self._hire(*kind)
            futures = [self._threads.submit(self._run, task) for task in alike]
            yield from (future.result() for future in as_completed(futures))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.abandon()
        self._threads.shutdown()
        with ThreadPoolExecutor() as closers:
            list(closers.map(Worker.close, self._workers))
        self._kind = None

    def devices(self, backend: str, several: bool) -> list[int | None]:
        """The accelerator to which each worker is pinned, or `None` where it sees them all."""
        if backend == "cpu":
            return [None] * (self._size or cores())
        if several:
            return [None]
        count = self.survey(backend).count
        size = min(self._size or count, count) if backend == "tpu" else self._size or count
        return [(self._first_device + i) % count if count > 1 else None for i in range(size)]

    def _hire(self, backend: str, several: bool) -> None:
        self.close()
        devices = self.devices(backend, several)
        self._kind = backend, several
        self._workers = [Worker(1 / len(devices)) for _ in devices]
        self._threads = ThreadPoolExecutor(len(devices))
        self._idle: queue.LifoQueue[tuple[Worker, int | None]] = queue.LifoQueue()
        for pair in zip(self._workers, devices):
            self._idle.put(pair)

    def _run(self, task: Task) -> Record:
        worker, device = pair = self._idle.get()
        try:
            return worker.run(task, device)
        finally:
            self._idle.put(pair)


def _kind(task: Task) -> tuple[str, bool]:
    return task.job.backend, task.job.several_devices
