"""The `refgrad` command.

A subcommand is a module whose docstring is its help, with `configure(parser)` to add its options
and `run(options)` to return its exit status. Its docstring's last paragraph holds its examples.
"""

import argparse
import importlib
import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial

from refgrad.reports.terminal import say
from refgrad.sweeps.mistakes import UsageError, suggestion

COMMANDS = {
    "certify": "refgrad.cli.certify",
    "sweep": "refgrad.cli.sweep",
    "report": "refgrad.cli.report",
    "list": "refgrad.cli.listing",
    "bench": "refgrad.cli.bench",
    "export": "refgrad.cli.export",
    "conform": "refgrad.cli.conform",
}

EPILOG = """\
examples:
  refgrad certify                      the whole catalogue
  refgrad certify softmax loss 'arc*'  an op, a family and a glob
  refgrad sweep smoke --out out/smoke  a config, with reports
  refgrad COMMAND --help               a command's options and examples

exit status:
  0  all certified
  1  something refuted
  2  wrong usage, a bad config, a missing backend, no case selected, or a fault in refgrad
  3  nothing refuted, but something inconclusive, crashed, timed out or missing
"""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _status(arguments)
    except OSError as error:  # nothing more can be printed
        for stream in (sys.stdout, sys.stderr):  # Python flushes them at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141 if isinstance(error, BrokenPipeError) else 2


def _status(arguments: Sequence[str]) -> int:
    command = None
    try:
        command = parse(arguments)
        return command()
    except BrokenPipeError:
        raise
    except KeyboardInterrupt:
        say("Interrupted. The same command resumes a sweep where it stopped.", stderr=True)
        return 130
    except (UsageError, OSError) as error:
        say(f"refgrad: error: {error}", stderr=True)
    except BaseException as error:  # Python would exit with 1, which means "refuted"
        if command is None and isinstance(error, SystemExit):
            raise  # argparse's, with 0 or 2
        say(f"{traceback.format_exc()}refgrad: error: stopped by the exception above", stderr=True)
    return 2


def parse(arguments: Sequence[str]) -> Callable[[], int]:
    """What the command line asks for, as a function that does it and gives the exit status."""
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "refgrad",
        description="Hand-written gradient rules for JAX, and a certifier for anyone's.",
        epilog=EPILOG,
        formatter_class=layout,
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    modules = {name: importlib.import_module(module) for name, module in COMMANDS.items()}
    for name, module in modules.items():
        description, _, examples = (module.__doc__ or "").strip().rpartition("\n\n")
        summary = description.partition("\n")[0]
        command = commands.add_parser(
            name, help=summary, description=description, epilog=examples, formatter_class=layout
        )
        module.configure(command)
    if not arguments or arguments[0] in ("-h", "--help"):
        parser.print_help(None if arguments else sys.stderr)
        return lambda: 0 if arguments else 2
    name, *rest = arguments
    if name not in modules:
        raise UsageError(f"{name!r} is not a command. {suggestion(name, modules)}")
    return partial(modules[name].run, commands.choices[name].parse_intermixed_args(rest))
