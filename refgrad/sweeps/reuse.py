"""Decides, in a worker, whether a stored verdict on a user's function still holds."""

import functools
import os
import re
import site
import sys
import sysconfig
from pathlib import Path
from typing import Any

from refgrad.sweeps.fingerprints import PACKAGE, digest, file_digest
from refgrad.sweeps.jobs import Job
from refgrad.sweeps.programs import Program
from refgrad.sweeps.records import Outcome, Record, Verdict

# These differ from one terminal to the next, and would keep a run from resuming in another.
OF_THE_TERMINAL = re.compile(
    r"_|OLDPWD|SHLVL|COLUMNS|LINES|DISPLAY|WINDOWID|(SSH|XDG_SESSION|TERM|TMUX)(_\w+)?"
)

_as_imported = functools.cache(lambda name: file_digest(Path(name)))


def variables_digest() -> str:
    return digest(sorted(kv for kv in os.environ.items() if not OF_THE_TERMINAL.fullmatch(kv[0])))


def reuse_or_run(
    job: Job, stored: Record | None, variables: str
) -> tuple[Outcome, dict[str, Any]] | None:
    """`None` if `stored` holds. Otherwise the job's outcome, and the fields that it rests on."""
    program = job.program()
    if stored and (_proven(stored, program) or _resumable(stored, program, variables)):
        return None
    _modules()  # notes them now, since they may be edited while the job runs
    outcome = job.run()
    steady = job.program() == program  # if not, the checks may have seen either
    grounds = {"program": program.digest if steady else "", "variables": variables}
    return outcome, grounds | {"sources": _modules()}


def _proven(stored: Record, program: Program) -> bool:
    """Only a pass: explaining and shrinking a failure runs programs that were not digested."""
    same = program.complete and stored.program == program.digest
    return same and stored.verdict is Verdict.CERTIFIED


def _resumable(stored: Record, program: Program, variables: str) -> bool:
    """Only the records of an unfinished run have `variables`."""
    return (
        stored.variables == variables
        and stored.program in ("", program.digest)
        and all(_as_imported(name) == then for name, then in stored.sources.items())
    )


def _modules() -> dict[str, str]:
    """A digest of each imported module that is not part of an installation."""
    sites = (*site.getsitepackages(), site.getusersitepackages())
    installed = tuple(f"{p}{os.sep}" for p in (*sites, sysconfig.get_path("stdlib"), PACKAGE))
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    return {f: _as_imported(f) for f in files if isinstance(f, str) and not f.startswith(installed)}
