"""Write certified cases as reference vectors that need neither JAX nor refgrad to read.

DIR gets manifest.json and one safetensors file a case. An export that is there is replaced only
once the new one is complete.

examples:
  refgrad export --out vectors
  refgrad export softmax conv --dtype float64 --stablehlo --out vectors
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import fields
from pathlib import Path

from refgrad.cli.running import TARGET_HELP, add_jobs_option, run_jobs, stay_on_the_host
from refgrad.reports.terminal import say
from refgrad.reports.text import counted
from refgrad.sweeps.config.files import Sweep
from refgrad.sweeps.config.settings import Settings
from refgrad.sweeps.expansion import expand
from refgrad.sweeps.kinds.export import MANIFEST, Export, listed_files, publish
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.runner import WHOLE


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", nargs="*", metavar="TARGET", help=TARGET_HELP)
    add("--out", type=Path, metavar="DIR", required=True, help="the folder for the vectors")
    add(
        "--dtype", dest="dtypes", action="append", metavar="D", help="repeatable (default: float32)"
    )
    add("--stablehlo", action="store_true", help="add each case's forward and backward programs")
    add_jobs_option(add)


def run(options: argparse.Namespace) -> int:
    stay_on_the_host()
    table = {"target": options.target or ["*"], "dtypes": options.dtypes or ["float32"]}
    certifications = expand([Sweep(Settings.read(table))])
    folder = options.out.resolve()
    listed_files(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=folder) as staging:
        jobs = [
            Export(
                **{field.name: getattr(job, field.name) for field in fields(job)},
                folder=Path(staging),
                stablehlo=options.stablehlo,
            )
            for job in certifications
        ]
        for stem, count in Counter(job.stem for job in jobs).items():
            if count > 1:
                raise UsageError(f"two targets would write {stem}. Export them separately.")
        running = {"out": None, "shard": WHOLE, "scheduler": None, "rerun": True}
        status = run_jobs(jobs, argparse.Namespace(jobs=options.jobs, **running))
        written = publish(jobs, Path(staging), folder)
    say(f"Wrote {counted(written, 'case')}: {options.out / MANIFEST}")
    return status
