"""What the commands that run jobs share: their options, and the run from jobs to exit status."""

import argparse
import contextlib
import importlib.util
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from refgrad.reports import WRITERS, write_reports
from refgrad.reports.summary import Summary
from refgrad.reports.terminal import TerminalProgress, print_summary, say
from refgrad.reports.text import counted
from refgrad.sweeps.jobs import Job
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.runner import WHOLE, Progress, Shard, check_start, run_sweep
from refgrad.sweeps.store.cache import cache_folder
from refgrad.sweeps.store.earlier import set_aside
from refgrad.sweeps.store.fingerprints import digest
from refgrad.sweeps.store.results import locked
from refgrad.sweeps.workers.pools import LocalPool, Pool

TARGET_HELP = "an op, a family, a glob, file.py:name or package.module:name (default: every op)"


def add_run_options(parser: argparse.ArgumentParser, *, needs_out: bool = False) -> None:
    """The options that `run_jobs` reads."""
    add = parser.add_argument_group("running").add_argument
    out = "the folder for results.jsonl, junit.xml and report.html"
    add("--out", type=Path, metavar="DIR", required=needs_out, help=out)
    add_jobs_option(add)
    shard = "run only the Ith of N parts, counting from 0"
    add("--shard", type=_shard, default=WHOLE, metavar="I/N", help=shard)
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")
    add("--rerun", action="store_true", help="run even the cases whose stored verdict still holds")


def add_jobs_option(add: Callable[..., object]) -> None:
    jobs = "worker processes (default: one for each core, or for each accelerator)"
    add("--jobs", "-j", type=_positive, metavar="N", help=jobs)


def stay_on_the_host() -> None:
    """Call before importing a user's code, which might take the accelerator from the workers."""
    jax.config.update("jax_platforms", "cpu")


def run_jobs(jobs: Sequence[Job], options: argparse.Namespace) -> int:
    """Run the jobs, print and write the reports, and return the exit status."""
    began = time.monotonic()
    _check_cache()
    selection = digest([(job.id, job.files) for job in jobs], options.shard)
    folder = options.out or cache_folder() / "verdicts" / selection
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(contextlib.closing(TerminalProgress()))
        store = stack.enter_context(locked(folder, progress.note))
        store.read()  # refuses another program's file
        pool = stack.enter_context(contextlib.closing(_pool(options, progress)))
        check_start(jobs, pool, options.shard)
        if options.out:
            stack.enter_context(set_aside(folder, WRITERS, progress.note))
        run = run_sweep(
            jobs, store, pool, shard=options.shard, rerun=options.rerun, progress=progress
        )
        if options.out:
            write_reports(Summary(run.stored), folder)
    summary = Summary(run.records)
    print_summary(summary)
    if run.reused:
        reused = counted(run.reused, "stored verdict")
        say(f"Reused {reused}. --rerun runs every case again.")
    if ran := len(run.records) - run.reused:
        peak = max(record.memory for record in run.records) / 2**20
        seconds = time.monotonic() - began
        say(f"Ran {counted(ran, 'case')} in {seconds:.1f} s, with up to {peak:,.0f} MiB a worker.")
    if options.out:
        say(f"Report: {folder / 'report.html'}")
    return summary.status


def _check_cache() -> None:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{error}. Set REFGRAD_CACHE_DIR to a folder for the cache.") from error


def _pool(options: argparse.Namespace, progress: Progress) -> Pool:
    if options.scheduler is None:
        return LocalPool(options.jobs)
    if options.jobs:
        raise UsageError("--jobs does not apply with --scheduler: the cluster has its own workers")
    if not importlib.util.find_spec("distributed"):
        raise UsageError("--scheduler needs Dask, which is refgrad's `cluster` extra")
    from refgrad.sweeps.workers.cluster import ClusterPool

    return ClusterPool(options.scheduler, progress.note)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _shard(text: str) -> Shard:
    match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with 0 <= I < N, as in 0/3 or 2/3")
    return Shard(int(match[1]), int(match[2]))
