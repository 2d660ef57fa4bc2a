"""Keeps what a run would overwrite in its folder."""

import contextlib
import filecmp
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from refgrad.sweeps.store.results import RESULTS

EARLIER = "earlier"


@contextlib.contextmanager
def set_aside(folder: Path, reports: Iterable[str], note: Callable[[str], None]) -> Iterator[None]:
    """Copy the results and move the reports to `earlier/NAME.N`, and keep those that then change.

    A run that does not finish thus leaves no report of another. The number comes last so that a CI
    that collects `*.xml` finds no old one.
    """
    shelf = folder / EARLIER
    taken = {path.suffix for path in shelf.glob("*")}
    number = next(n for n in itertools.count(len(taken) + 1) if f".{n}" not in taken)
    paths = [folder / name for name in (RESULTS, *reports)]
    copies = {path: shelf / f"{path.name}.{number}" for path in paths if path.exists()}
    for path, copy in copies.items():
        shelf.mkdir(exist_ok=True)
        (shutil.copy2 if path.name == RESULTS else shutil.move)(path, copy)
    try:
        yield
    finally:
        for path, copy in copies.items():
            if path.exists() and copy.exists() and filecmp.cmp(path, copy, shallow=False):
                copy.unlink()
        if kept := [copy.name for copy in copies.values() if copy.exists()]:
            note(f"What was in {folder} is kept in {shelf}: {', '.join(kept)}")
        elif copies and not any(shelf.iterdir()):
            shelf.rmdir()
