"""Makes refgrad's commands exit with 2 if an import fails, where Python's 1 would mean "refuted".

The package, and with it JAX, is imported before any `main` runs. Other programs are left alone.
"""

import os
import sys
from types import TracebackType

COMMANDS = ("refgrad", "refgrad.exe", "refgrad.testing")


def _exit_with_2(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    sys.__excepthook__(kind, error, traceback)
    if not isinstance(error, KeyboardInterrupt):
        sys.exit(2)


def _launched() -> str:
    """The script or module that Python was given, for which `sys.argv` may still hold "-m"."""
    word = next(iter(sys.orig_argv[-len(sys.argv) :]), "")
    return os.path.basename(word).removeprefix("-m")


if _launched() in COMMANDS:
    sys.excepthook = _exit_with_2
