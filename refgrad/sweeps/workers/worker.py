"""A worker process, watched from outside: whatever a job does to it, a record comes back."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pebble
import psutil

from refgrad.sweeps.jobs import Job, Task
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.records import Outcome, Record, Verdict, mishap
from refgrad.sweeps.store.cache import cache_folder
from refgrad.sweeps.workers import inside_worker
from refgrad.sweeps.workers.devices import Environment
from refgrad.sweeps.workers.inside_worker import Setup

GIB = 2**30
MOST_JOBS = 100
MOST_GROWTH = GIB // 2
"""JAX keeps all that it compiles, so a process is replaced after this many jobs or bytes."""

START_TIMEOUT = 600
POLL = 0.05

# A fork server that has imported JAX, but never started it, replaces a worker in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")


class Worker:
    """Runs one job at a time. Its process is started, and replaced, as the jobs require."""

    def __init__(self, memory_share: float = 1) -> None:
        self._default_limit = 0.8 * memory_share * psutil.virtual_memory().total
        self._process: _Process | None = None
        self._abandoned = False

    def survey(self, backend: str) -> Environment:
        self.close()
        with contextlib.closing(_Process(Setup(backend))) as process:
            return process.environment

    def run(
        self,
        task: Task,
        device: int | None = None,
        run: str = "",
        wanted: Callable[[], bool] = lambda: True,
    ) -> Record:
        """A new record, or the task's stored one if that still holds."""
        job, code, stored = task
        setup = Setup(job.backend, device, job.several_devices, job.files, run)
        if self._process and not self._process.serves(setup):
            self.close()
        process = self._process = self._process or _Process(setup)
        limit = job.memory * GIB if job.memory else self._default_limit
        began, peak = time.monotonic(), 0
        future = process.submit(task)
        while not self._abandoned and wanted():
            peak = max(peak, held := process.memory())
            # The pool reports a dead process shortly, unless its exit status was 0.
            if wait([future], POLL if held else 2).done or not held or peak > limit:
                break
        seconds = time.monotonic() - began
        if future.done() and not future.exception():
            if stored and future.result() is None:
                return stored
            outcome, grounds = future.result()
        else:
            outcome, grounds = process.mishap(future, job, limit if peak > limit else None), {}
            self.close()
        if outcome.verdict is Verdict.ERROR and job.backend != "cpu":
            self.close()  # an accelerator stays unusable after some errors
        pinned = "" if device is None else f" pinned to device {device}"  # JAX calls each one 0
        return job.record(
            outcome,
            device=(outcome.device or process.environment.device) + pinned,
            seconds=round(seconds, 3),
            memory=peak,
            versions=process.environment.versions,
            code=code,
            environment=process.environment.digest,
            **grounds,
        )

    def abandon(self) -> None:
        """From another thread, make `run` give up its job."""
        self._abandoned = True

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()


class _Process:
    def __init__(self, setup: Setup) -> None:
        descriptor, name = tempfile.mkstemp(prefix="refgrad-", suffix=".log")
        self._reader = os.fdopen(descriptor, "rb", buffering=0)
        self._setup, self._log, self._jobs, self._settled = setup, Path(name), 0, 0
        _CONTEXT.set_forkserver_preload(
            ["refgrad.sweeps.kinds.certification", inside_worker.__name__]
        )
        self._pool = pebble.ProcessPool(1, context=_CONTEXT)
        try:
            arguments = setup, self._log, cache_folder()
            started = self._pool.schedule(inside_worker.start, arguments, timeout=START_TIMEOUT)
            pid, self.environment = started.result()
            self._process = psutil.Process(pid)
        except (OSError, BrokenProcessPool) as error:
            output = self._output()
            self.close()
            raise UsageError(
                f"a {setup.backend} worker did not start: {error}\n{output}"
            ) from error
        except BaseException:
            self.close()
            raise

    def serves(self, setup: Setup) -> bool:
        held = self.memory()
        self._settled = self._settled or held
        fresh = self._jobs < MOST_JOBS and 0 < held < self._settled + MOST_GROWTH
        return fresh and setup == self._setup

    def submit(self, task: Task) -> Future:
        self._jobs += 1
        return self._pool.schedule(inside_worker.perform, task, timeout=task.job.timeout)

    def memory(self) -> int:
        """Resident bytes, or 0 once the process has ended."""
        try:
            return self._process.memory_info().rss
        except psutil.Error:
            return 0

    def mishap(self, future: Future, job: Job, broken_limit: float | None) -> Outcome:
        error = future.exception() if future.done() else None
        if broken_limit:
            return mishap("memory", f"ran out of memory: it passed {broken_limit / GIB:.3g} GiB")
        if isinstance(error, TimeoutError):
            return mishap("timeout", f"timed out after {job.timeout:g} s", self._output())
        if isinstance(error, pebble.ProcessExpired):
            return mishap("crashed", _death(error.exitcode), self._output())
        reason = f"lost its worker: {error}" if error else _death(0)
        return mishap("crashed", reason, self._output())

    def close(self) -> None:
        self._pool.stop()
        self._pool.join()
        self._reader.close()
        self._log.unlink(missing_ok=True)

    def _output(self) -> str:
        self._reader.seek(max(0, self._reader.seek(0, os.SEEK_END) - 16_000))
        return self._reader.read().decode(errors="replace")


def _death(status: int) -> str:
    if status >= 0:
        return f"ended its worker with exit status {status}"
    name = {number.value: number.name for number in signal.Signals}.get(-status)
    hint = ", which the system sends when memory runs out" if name == "SIGKILL" else ""
    return f"crashed its worker with {name or f'signal {-status}'}{hint}"
