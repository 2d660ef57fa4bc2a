"""Runs jobs on a Dask cluster.

Each thread of a Dask worker keeps a `Worker` process of its own, so that time-outs, crashes and
JAX's settings are handled as they are on one machine, and never harm the cluster.
"""

import contextlib
import multiprocessing
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError

import distributed

from refgrad.sweeps.jobs import Task
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.records import Record, mishap
from refgrad.sweeps.workers.devices import Environment
from refgrad.sweeps.workers.worker import Worker

_idle: dict[int, tuple[Worker, str]] = {}  # on a Dask worker: by thread, with the run last served


class ClusterPool:
    def __init__(self, address: str, note: Callable[[str], None] = lambda text: None) -> None:
        self._address, self._run = address, uuid.uuid4().hex
        self._environments: dict[str, Environment] = {}
        try:
            self._client = distributed.Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"no Dask scheduler answers at {address}: {error}") from error
        if not self._client.nthreads():
            note(f"The cluster at {address} has no worker yet. Waiting for one.")

    def survey(self, backend: str) -> Environment:
        if backend not in self._environments:
            with self._connected():
                asked = self._client.submit(_survey, backend, pure=False)
                self._environments[backend] = asked.result()
        return self._environments[backend]

    def run(self, tasks: Sequence[Task]) -> Iterator[Record]:
        with self._connected():
            jobs = {
                self._client.submit(_perform, task, self._run, pure=False, priority=-i): task.job
                for i, task in enumerate(tasks)
            }
            for future in distributed.as_completed(jobs, loop=self._client.loop):
                job = jobs.pop(future)
                try:
                    yield future.result()
                except distributed.KilledWorker:
                    yield job.record(mishap("crashed", "lost every Dask worker that it was given"))

    def close(self) -> None:
        with self._client, contextlib.suppress(OSError):
            if self._client.status == "running":
                self._client.run(_dismiss, self._run, on_error="ignore")

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except (CancelledError, distributed.client.ClosedClientError) as error:
            message = f"lost the cluster at {self._address}. The same command resumes the sweep."
            raise UsageError(message) from error


@contextlib.contextmanager
def _worker(run: str) -> Iterator[Worker]:
    multiprocessing.current_process().daemon = False  # as Dask starts it, it may have no children
    share = 1 / distributed.get_worker().state.nthreads
    worker, _ = _idle.pop(threading.get_ident(), (Worker(share), run))
    try:
        yield worker
    finally:
        _idle[threading.get_ident()] = worker, run


def _survey(backend: str) -> Environment:
    with _worker("") as worker:
        return worker.survey(backend)


def _perform(task: Task, run: str) -> Record:
    host = distributed.get_worker()
    status = host.state.tasks[host.get_current_task()]
    with _worker(run) as worker:
        # Dask cannot stop a task whose sweep was killed. It only marks it.
        return worker.run(task, run=run, wanted=lambda: status.state != "cancelled")


def _dismiss(run: str) -> None:
    for thread, (_, served) in list(_idle.items()):
        if served == run and (entry := _idle.pop(thread, None)):
            entry[0].close()
