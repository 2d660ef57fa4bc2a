"""What runs inside a worker process."""

import contextlib
import faulthandler
import io
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from refgrad.certifier import MissingBackend
from refgrad.sweeps.jobs import Job
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.records import Outcome, Record, mishap
from refgrad.sweeps.workers.devices import Environment, choose_devices, survey
from refgrad.sweeps.workers.reuse import reuse_or_run, surroundings

_surroundings = ""  # as they were before this process was given its device


@dataclass(frozen=True)
class Setup:
    """What cannot change once a process has started JAX or imported the user's code."""

    backend: str
    device: int | None = None
    several_devices: bool = False
    files: tuple[Path, ...] = ()
    run: str = ""  # keeps a cluster from serving one run with the imports of another


def start(setup: Setup, log: Path, cache: Path) -> tuple[int, Environment]:
    """Prepare this process, and return its id and its environment."""
    global _surroundings
    _surroundings = surroundings()
    _end_with_parent()
    _send_output_to(log)
    choose_devices(setup.backend, setup.device, setup.several_devices)
    compiled = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(cache / "compiled")
    jax.config.update("jax_compilation_cache_dir", compiled)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        environment = survey(setup.backend)
    except MissingBackend as error:
        raise UsageError(str(error)) from error
    return os.getpid(), environment


def perform(job: Job, code: str, stored: Record | None) -> tuple[Outcome, dict[str, Any]] | None:
    """The job's outcome and the record's fields that it rests on, or `None` if `stored` holds."""
    os.ftruncate(2, 0)
    try:
        if job.code() != code:
            raise UsageError("the worker's code differs from that with which the sweep began")
        return reuse_or_run(job, stored, _surroundings) if job.files else (job.run(), {})
    except BaseException as error:
        reason = f"raised {type(error).__name__}: {error}".strip().splitlines()[0]
        exhausted = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in reason
        return mishap("memory" if exhausted else "raised", reason, _origin(error)), {}


def _origin(error: BaseException) -> str:
    """The last frames outside JAX of the error's first cause."""
    first = traceback.TracebackException.from_exception(error)
    while first.__cause__ and first.__cause__.stack:
        first = first.__cause__
    inside = Path(jax.__file__).parent
    first.stack[:] = [f for f in first.stack if not Path(f.filename).is_relative_to(inside)][-4:]
    return "".join(first.format(chain=False))


def _send_output_to(log: Path) -> None:
    """Keep prints off the terminal, and leave a stack in the log at a crash or a time-out."""
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    with contextlib.suppress(PermissionError):  # Windows keeps a file that is open
        log.unlink()  # so that it goes with the two processes, however they end
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable(2, all_threads=False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a Python handler would wait for a hung kernel
    if sys.platform != "win32":
        faulthandler.register(signal.SIGTERM, 2, all_threads=False, chain=True)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    if sys.platform == "linux":
        # Native code may never let a thread run, so the kernel is asked to kill this process when
        # the parent's pipe closes. PR_SET_PDEATHSIG would watch the fork server, which stays.
        import fcntl

        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
