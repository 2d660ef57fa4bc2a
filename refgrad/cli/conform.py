"""Check another framework's values and gradients against the catalogue.

The adapter is a Python file whose dict OPS maps op names to functions on NumPy arrays. Ops and
options that it lacks are counted as unsupported. See docs/conformance.md.

examples:
  refgrad conform examples/adapters/torch_adapter.py
  refgrad conform my_adapter.py spatial softmax --dtype float64 --out out/conform
  refgrad conform my_adapter.py conv --dim '*=1..9' --samples 20 --shrink
"""

import argparse
from pathlib import Path

from refgrad.cli.certify import dimension, words
from refgrad.cli.running import add_run_options, run_jobs, stay_on_the_host
from refgrad.sweeps.config.files import Sweep
from refgrad.sweeps.config.settings import Settings
from refgrad.sweeps.expansion import expand
from refgrad.sweeps.kinds.conformance import through


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("adapter", type=Path, metavar="ADAPTER.py", help="the file that defines OPS")
    add("target", nargs="*", metavar="TARGET", help="an op, a family or a glob (default: every op)")
    dtypes = "a dtype to check in; repeatable (default: float32)"
    add("--dtype", dest="dtypes", action="extend", type=words, metavar="D", help=dtypes)
    add("--seed", type=int, help="for the inputs and the sample (default: 0)")
    add("--timeout", type=float, metavar="SECONDS", help="for one case (default: 120)")
    add("--shrink", action="store_true", help="reduce a refuted case to a smallest failing shape")
    cases = "only the op's Nth own case, counting from 0; repeatable"
    add("--case", dest="cases", action="append", type=int, metavar="N", help=cases)
    dims = "a dimension's sizes, or with * every other's: n=8, n=1,127,128 or n=1..64; repeatable"
    add("--dim", dest="dims", action="append", type=dimension, metavar="NAME=SIZES", help=dims)
    add("--samples", type=int, metavar="N", help="run N seeded shapes of each case, not the grid")
    add_run_options(parser)


def run(options: argparse.Namespace) -> int:
    stay_on_the_host()
    table = {k: v for k, v in vars(options).items() if k in Settings.model_fields and v is not None}
    table["target"], table["dims"] = options.target or ["*"], dict(options.dims or ())
    table.setdefault("dtypes", ["float32"])
    return run_jobs(through(options.adapter, expand([Sweep(Settings.read(table))])), options)
