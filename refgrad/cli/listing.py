"""List ops, with their dtypes and cases.

examples:
  refgrad list
  refgrad list loss 'arc*'
  refgrad list conv --cases
"""

import argparse
import inspect

from refgrad.cli.running import TARGET_HELP
from refgrad.reports.terminal import say, show, table
from refgrad.reports.text import visible
from refgrad.sweeps.targets import Target, find_targets


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", nargs="*", metavar="TARGET", help=TARGET_HELP)
    cases = "show each op's signature, limitations and numbered cases"
    parser.add_argument("--cases", action="store_true", help=cases)


def run(options: argparse.Namespace) -> int:
    targets = find_targets(options.target or ["*"])
    if options.cases:
        for target in targets:
            _describe(target)
        return 0
    listing = table("op", "family", "cases", "dtypes", "summary", numbers=["cases"])
    for target in targets:
        op = target.rule.op if target.rule else None
        dtypes = " ".join(map(_short, op.dtypes)) if op else ""
        summary = (inspect.getdoc(target.function) or "").partition("\n")[0]
        row = target.name, target.family, str(len(op.cases) if op else 0), dtypes, summary
        listing.add_row(*map(visible, row))
    show(listing)
    return 0


def _short(dtype: str) -> str:
    return dtype.replace("float", "f").replace("complex", "c")


def _describe(target: Target) -> None:
    if not target.rule:
        say(f"{target.name} has no cases of its own\n")
        return
    op = target.rule.op
    parameters = [p.replace(annotation=p.empty) for p in op.signature.parameters.values()]
    say(f"{target.name}{inspect.Signature(parameters)}", "bold")
    for limitation in op.limitations:
        scope = f"{limitation.dtype or 'any dtype'} on {limitation.backend or 'any backend'}"
        say(f"  unsupported in {scope}: {limitation.reason}")
    for number, case in enumerate(op.cases):
        sizes = " ".join(f"{name}={size}" for name, size in case.sizes.items())
        only = f"only {' '.join(case.dtypes)}" if case.dtypes else ""
        notes = "; ".join(filter(None, [sizes, only]))
        say(f"{number:4}  {case}" + (f"  ({notes})" if notes else ""))
    say()
