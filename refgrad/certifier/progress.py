"""A line on the terminal that says what a long certification is doing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Timer

PATIENCE = 2.0  # seconds before it appears


@contextmanager
def progress(name: str) -> Iterator[Callable[[str], None]]:
    """Gives the function by which to announce each stage. Nothing is left on the screen."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda stage: None
        return
    from rich.console import Console  # `import refgrad` must not load it
    from rich.progress import Progress, TextColumn, TimeElapsedColumn

    line = Progress(
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task, timer = line.add_task(""), Timer(PATIENCE, line.start)
    timer.start()
    try:
        yield lambda stage: line.update(
            task, description=ascii(f"certifying {name}: {stage}")[1:-1]
        )
    finally:
        timer.cancel()
        timer.join()
        line.live.stop()
