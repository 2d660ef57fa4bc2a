"""Decides, in a worker, whether a stored verdict on a user's function still holds."""

import functools
import os
import re
import site
import sys
import sysconfig
from pathlib import Path
from typing import Any

from refgrad.sweeps.jobs import Job, Program
from refgrad.sweeps.records import Outcome, Record, Verdict
from refgrad.sweeps.store.fingerprints import PACKAGE, digest, file_digest

# These differ from one terminal to the next, and would keep a run from resuming in another.
OF_THE_TERMINAL = re.compile(
    r"_|OLDPWD|SHLVL|COLUMNS|LINES|DISPLAY|WINDOWID|(SSH|XDG_SESSION|TERM|TMUX)(_\w+)?"
)

SITES = (*site.getsitepackages(), site.getusersitepackages())

_as_imported = functools.cache(lambda name: file_digest(Path(name)))


def surroundings() -> str:
    """A digest of the environment variables, and of the installed packages' names and versions."""
    variables = [item for item in os.environ.items() if not OF_THE_TERMINAL.fullmatch(item[0])]
    packages = [path.name for folder in SITES for path in Path(folder).glob("*-info")]
    return digest(sorted(variables), sorted(packages))


def reuse_or_run(
    job: Job, stored: Record | None, around: str
) -> tuple[Outcome, dict[str, Any]] | None:
    """`None` if `stored` holds. Otherwise the job's outcome, and the fields that it rests on."""
    program = job.program()
    if stored and (_proven(stored, program) or _resumable(stored, program, around)):
        return None
    _modules()  # notes them now, since they may be edited while the job runs
    outcome = job.run()
    steady = job.program() == program  # if not, the checks may have seen either
    grounds = {"program": program.digest if steady else "", "surroundings": around}
    return outcome, grounds | {"sources": _modules()}


def _proven(stored: Record, program: Program) -> bool:
    """Only a pass: explaining and shrinking a failure runs programs that were not digested."""
    same = program.complete and stored.program == program.digest
    return same and stored.verdict is Verdict.CERTIFIED


def _resumable(stored: Record, program: Program, around: str) -> bool:
    """Only the records of an unfinished run have `surroundings`."""
    return (
        stored.surroundings == around
        and stored.program in ("", program.digest)
        and _modules().keys() <= stored.sources.keys()
        and all(_as_imported(name) == then for name, then in stored.sources.items())
    )


def _modules() -> dict[str, str]:
    """A digest of each imported module that is not part of an installation."""
    installed = tuple(f"{p}{os.sep}" for p in (*SITES, sysconfig.get_path("stdlib"), PACKAGE))
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    return {f: _as_imported(f) for f in files if isinstance(f, str) and not f.startswith(installed)}
