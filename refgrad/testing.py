"""Sweeps as tests in your own suite, one test for each case.

    test_gradients = refgrad.testing.pytest_cases("kernels.toml")
    GradientTest = refgrad.testing.absltest_cases(my_op, dtypes=["bfloat16"])

`python -m refgrad.testing CONFIG` runs a config under absltest, which honours Bazel's variables
for sharding and XML output.
"""

import argparse
import contextlib
import itertools
import os
import re
import sys
import traceback
import types
import unittest
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from absl import app, flags
from absl.testing import absltest

from refgrad.reports.summary import Summary
from refgrad.reports.text import visible
from refgrad.sweeps.config.files import Sweep, read_config
from refgrad.sweeps.config.settings import Settings
from refgrad.sweeps.expansion import expand
from refgrad.sweeps.jobs import Job, Task
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.records import Outcome, Record, Verdict
from refgrad.sweeps.store.fingerprints import digest
from refgrad.sweeps.targets import Target
from refgrad.sweeps.workers.pools import LocalPool, Pool
from refgrad.sweeps.workers.worker import MOST_JOBS

__all__ = ["SweepCase", "absltest_cases", "cases", "main", "pytest_cases"]

Source = str | os.PathLike[str] | Callable[..., Any]

_checks_run = itertools.count(1)


@dataclass(frozen=True)
class SweepCase:
    """One case of a sweep. `str` gives its id."""

    job: Job
    pool: Pool | None = None  # without one, the case runs in this process

    def check(self) -> None:
        """Raise `AssertionError` with the report unless it is certified. Skip it if unsupported."""
        __tracebackhide__ = True
        outcome = self._outcome()
        if outcome.verdict is Verdict.UNSUPPORTED:
            raise unittest.SkipTest(f"unsupported: {outcome.reason}")
        if outcome.verdict.failed:
            rerun = "" if self.job.target.given else f"\n\nRerun: {self.job.command}"
            raise AssertionError(visible(f"{self}\n{outcome.report}{rerun}"))

    def _outcome(self) -> Outcome:
        if self.pool:
            (record,) = self.pool.run([Task(self.job, self.job.code())])
            return record
        if next(_checks_run) % MOST_JOBS == 0:
            jax.clear_caches()  # or memory grows with every program compiled
        return self.job.run()

    def __str__(self) -> str:
        return self.job.id


def cases(source: Source, **settings: Any) -> list[SweepCase]:
    """The cases of a config, of a target, or of a function.

    Args:
        source: a path that ends in `.toml`, a target as on the command line, or a function.
        settings: keys of a `[[sweep]]` table, such as `dtypes`, `args` and `dims`. They replace
            those of a config.
    """
    if callable(source):
        name = getattr(source, "__name__", type(source).__name__)
        jobs = expand([Sweep(Settings.read(settings))], Target(name, "", given=source))
    elif isinstance(source, os.PathLike) or source.endswith(".toml"):
        jobs = expand(read_config(os.fspath(source), settings))
    else:
        jobs = expand([Sweep(Settings.read({"target": source, **settings}))])
    return [SweepCase(job) for job in jobs]


def pytest_cases(source: Source, **settings: Any) -> Callable[[SweepCase], None]:
    """A test parametrized by `cases(source, **settings)`. Assign it to a name like `test_x`."""
    import pytest

    @pytest.mark.parametrize("case", cases(source, **settings), ids=str)
    def test(case: SweepCase) -> None:
        __tracebackhide__ = True
        case.check()

    return test


def absltest_cases(source: Source, **settings: Any) -> type[absltest.TestCase]:
    """A test class with a method for each of `cases(source, **settings)`. Assign it to a name."""
    return _test_class(cases(source, **settings))


def _test_class(cases: Sequence[SweepCase]) -> type[absltest.TestCase]:
    def method(case: SweepCase) -> tuple[str, Callable[[Any], None]]:
        words = "_".join(re.findall(r"[A-Za-z0-9]+", str(case)))
        return f"test_{words[:150]}_{digest(str(case))[:8]}", lambda self: case.check()

    return type("Gradients", (absltest.TestCase,), dict(map(method, cases)))


class _RecordingPool(LocalPool):
    def __init__(self, first_device: int) -> None:
        super().__init__(1, first_device)
        self.records: list[Record] = []

    def run(self, tasks: Sequence[Task]) -> Iterator[Record]:
        for record in super().run(tasks):
            self.records.append(record)
            yield record


def main() -> None:
    """Run a config under absltest, in a worker process with the accelerator of this shard."""
    parser = argparse.ArgumentParser(
        "python -m refgrad.testing",
        description="Run a sweep config under absltest. Other options are passed on to absltest.",
        allow_abbrev=False,
    )
    parser.add_argument("config", metavar="CONFIG", help="a TOML file, or a shipped config's name")
    parser.add_argument("--backend", metavar="cpu|gpu|tpu", help="in place of the config's")
    options, sys.argv[1:] = parser.parse_known_args()
    jax.config.update("jax_platforms", "cpu")  # the accelerator is the worker's
    shard = int(os.environ.get("TEST_SHARD_INDEX", "0"))
    with contextlib.closing(_RecordingPool(first_device=shard)) as pool:
        try:
            app.define_help_flags()
            flags.FLAGS(sys.argv)  # absltest would exit with 1 at a wrong option
            overrides = {"backend": options.backend} if options.backend else {}
            jobs = expand(read_config(options.config, overrides))
            for job in jobs:
                pool.survey(job.backend)
        except (UsageError, OSError, flags.Error) as error:
            parser.exit(2, visible(f"refgrad: error: {error}\n"))
        except Exception:  # Python would exit with 1, as if a case had failed
            parser.exit(2, visible(traceback.format_exc()))
        module = types.ModuleType("sweep")
        vars(module)["Gradients"] = _test_class([SweepCase(job, pool) for job in jobs])
        try:
            absltest.main(module=module)
        except SystemExit as stop:  # with 1, whether a case was refuted or could not be judged
            sys.exit((Summary(pool.records).status or 2) if stop.code else 0)
        except Exception:
            parser.exit(2, visible(traceback.format_exc()))


if __name__ == "__main__":
    main()
