"""What runs inside a worker process."""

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

import jax

from refgrad.certifier import MissingBackend
from refgrad.sweeps.devices import Environment, choose_devices, survey
from refgrad.sweeps.fingerprints import Sources
from refgrad.sweeps.jobs import Job
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.records import Outcome, mishap

_sources: Sources | None = None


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
    global _sources
    threading.Thread(target=_end_with_parent, args=(log,), daemon=True).start()
    _send_output_to(log)
    choose_devices(setup.backend, setup.device, setup.several_devices)
    compiled = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(cache / "compiled")
    jax.config.update("jax_compilation_cache_dir", compiled)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        environment = survey(setup.backend)
    except MissingBackend as error:
        raise UsageError(str(error)) from error
    _sources = Sources(setup.files, ignored=Path(compiled).absolute()) if setup.files else None
    return os.getpid(), environment


def perform(job: Job, code: str) -> tuple[Outcome, dict[str, str]]:
    """The job's outcome, and the digests of the user's files that it rests on."""
    os.ftruncate(2, 0)
    try:
        if job.code() != code:
            raise UsageError("the worker's code differs from that with which the sweep began")
        outcome = job.run()
    except BaseException as error:
        reason = f"raised {type(error).__name__}: {error}".strip().splitlines()[0]
        exhausted = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in reason
        outcome = mishap("memory" if exhausted else "raised", reason, _origin(error))
    return outcome, _sources.digests() if _sources else {}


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
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable(2, all_threads=False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a Python handler would wait for a hung kernel
    if sys.platform != "win32":
        faulthandler.register(signal.SIGTERM, 2, all_threads=False, chain=True)


def _end_with_parent(log: Path) -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    try:
        log.unlink()
    finally:
        os._exit(1)
