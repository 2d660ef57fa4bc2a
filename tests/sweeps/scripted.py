"""Jobs that do as they are told, and compile nothing, with which to try the runner."""

import ctypes
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import jax

from refgrad.sweeps.jobs import Job
from refgrad.sweeps.records import Outcome, Verdict
from refgrad.sweeps.targets import Target

_kept = []


def hoard(megabytes):
    _kept.append(b"x" * megabytes * 2**20)


def exhaust():
    for _ in range(100):
        hoard(20)
        time.sleep(0.01)


def wait_at(gate):
    """Say which process has arrived, and stay until the gate is opened."""
    with Path(f"{gate}.arrived").open("a") as file:
        file.write(f"{os.getpid()}\n")
    while not Path(gate).exists():
        time.sleep(0.02)


def fail(message):
    raise RuntimeError(message)


ACTIONS = {
    "pass": lambda: None,
    "raise": fail,
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "sys.exit": sys.exit,
    "os._exit": os._exit,
    "hang": lambda: ctypes.PyDLL(None).sleep(600),  # in C, and holding the interpreter's lock
    "exhaust": exhaust,
    "hoard": hoard,
    "wait": wait_at,
    "print": print,
    "devices": lambda: jax.device_count(),
}


@dataclass(frozen=True, kw_only=True)
class Scripted(Job):
    """Its outcome's `device` is its process, and its `reason` what its action returned."""

    name: str
    action: tuple = ("pass",)
    verdict: Verdict = Verdict.CERTIFIED
    target: Target = Target("scripted", "scripts", given=print)  # noqa: RUF009
    dtype: str = "float32"

    @property
    def id(self):
        return self.name

    @property
    def several_devices(self):
        return self.name == "several"

    def run(self):
        name, *arguments = self.action
        result = ACTIONS[name](*arguments)
        return Outcome(verdict=self.verdict, device=str(os.getpid()), reason=str(result))


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def arrivals(gate):
    path = Path(f"{gate}.arrived")
    return [int(line) for line in path.read_text().split()] if path.exists() else []
