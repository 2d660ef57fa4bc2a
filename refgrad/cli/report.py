"""Merge the results of shards into one report.

A shard that is missing or unfinished is named, and the exit status is then not 0.

examples:
  refgrad report out/shard0 out/shard1 out/shard2 --out out/all
"""

import argparse
from functools import partial
from pathlib import Path

from refgrad.reports import WRITERS, write_reports
from refgrad.reports.summary import Summary
from refgrad.reports.terminal import print_summary, say
from refgrad.sweeps.store.earlier import set_aside
from refgrad.sweeps.store.merging import merge
from refgrad.sweeps.store.results import locked


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a sweep's folder")
    out = "the folder for the merged results.jsonl, junit.xml and report.html"
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help=out)


def run(options: argparse.Namespace) -> int:
    note = partial(say, stderr=True)
    with locked(options.out, note) as store:
        store.read()  # refuses to overwrite another program's file
        summary = Summary(*merge(options.folders))
        with set_aside(options.out, WRITERS, note):
            store.replace(summary.records)
            write_reports(summary, options.out)
    print_summary(summary)
    say(f"Report: {options.out / 'report.html'}")
    return summary.status
