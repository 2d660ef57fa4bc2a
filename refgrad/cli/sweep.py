"""Run the cases of a config, and write results and reports.

The same command resumes a run that was stopped, and reuses the verdicts that provably still hold.
Results and reports that it replaces are kept in DIR/earlier.

examples:
  refgrad sweep smoke --out out/smoke
  refgrad sweep kernels.toml --out out/kernels --jobs 4
  refgrad sweep full --out out/shard0 --shard 0/3
  refgrad sweep full --out out/full --scheduler tcp://127.0.0.1:8786
"""

import argparse

from refgrad.cli.running import add_run_options, run_jobs, stay_on_the_host
from refgrad.sweeps.config.files import read_config, shipped_configs
from refgrad.sweeps.config.settings import backend_named
from refgrad.sweeps.expansion import expand


def configure(parser: argparse.ArgumentParser) -> None:
    config = f"a TOML file, or one of {', '.join(shipped_configs())}"
    parser.add_argument("config", metavar="CONFIG", help=config)
    parser.add_argument("--backend", metavar="cpu|gpu|tpu", help="in place of the config's")
    add_run_options(parser, needs_out=True)


def run(options: argparse.Namespace) -> int:
    stay_on_the_host()
    overrides = {"backend": backend_named(options.backend)} if options.backend else {}
    return run_jobs(expand(read_config(options.config, overrides)), options)
