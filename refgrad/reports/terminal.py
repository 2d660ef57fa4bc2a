"""Progress and the summary, for a terminal or a pipe."""

import sys
import textwrap
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from refgrad.reports.summary import Failure, Summary
from refgrad.reports.text import counted, visible
from refgrad.sweeps.records import Record, Verdict
from refgrad.sweeps.runner import Progress

STYLES = {
    Verdict.REFUTED: "bold red",
    Verdict.ERROR: "bold magenta",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.UNSUPPORTED: "dim",
    Verdict.CERTIFIED: "green",
}
MOST_EXPLAINED = 5
MOST_LISTED = 40
LOG_INTERVAL = 60


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which means "refuted"


def console(stderr: bool = False) -> Console:
    """One that takes no text for markup, and in a pipe breaks no line."""
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    width = 10_000 if piped else None
    return _Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def say(text: str = "", style: str = "", stderr: bool = False) -> None:
    console(stderr).print(Text(visible(text), style), soft_wrap=True)


def table(*headers: str, numbers: Sequence[str] = ()) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        result.add_column(header, justify="right" if header in numbers else "left", overflow="fold")
    return result


def show(table: Table) -> None:
    screen = console()
    if not screen.is_terminal:
        table.box = None
    with screen.capture() as captured:
        screen.print(table)
    print(*map(str.rstrip, captured.get().splitlines()), sep="\n", flush=True)


class TerminalProgress(Progress):
    """A bar on a terminal, and a line a minute in a log. Both go to standard error."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._counts: Counter[Verdict] = Counter()
        self._logged = time.monotonic()
        self._bar = bars.Progress(
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
            bars.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
        )

    def begin(self, total: int, reused: Sequence[Record]) -> None:
        self._total = total
        self._counts.update(record.verdict for record in reused)
        self._task = self._bar.add_task("", total=total, completed=len(reused))
        if self._console.is_interactive:
            self._bar.start()

    def advance(self, record: Record) -> None:
        self._counts[record.verdict] += 1
        tally = ", ".join(f"{self._counts[v]:,} {v}" for v in Verdict if self._counts[v])
        self._bar.update(self._task, advance=1, description=tally)
        if not self._console.is_interactive and time.monotonic() > self._logged + LOG_INTERVAL:
            self._logged = time.monotonic()
            self.note(f"{self._counts.total():,} of {self._total:,}: {tally}")

    def note(self, text: str) -> None:
        self._console.print(Text(visible(text)), soft_wrap=True)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def print_summary(summary: Summary) -> None:
    for failure in summary.failures[:MOST_EXPLAINED]:
        _explain(failure)
    if rest := summary.failures[MOST_EXPLAINED:]:
        for failure in rest[:MOST_LISTED]:
            say(f"{failure.verdict.upper()} {failure.form}", STYLES[failure.verdict])
        if len(rest) > MOST_LISTED:
            say(f"... and {len(rest) - MOST_LISTED:,} more")
        say()
    show(_by_family(summary))
    say()
    unsupported = Counter(r.reason for r in summary.records if r.verdict is Verdict.UNSUPPORTED)
    for reason, count in unsupported.items():
        say(f"Unsupported, {counted(count, 'case')}: {reason}")
    for gap in summary.gaps:
        say(f"INCOMPLETE: {gap}", STYLES[Verdict.ERROR])
    devices = f", on {' and '.join(summary.devices)}" if summary.devices else ""
    say(f"{summary.headline}{devices}", "bold red" if summary.status else "bold green")
    if summary.status == 2:
        say("Nothing was certified, since every case is unsupported.")


def _explain(failure: Failure) -> None:
    say(f"{failure.verdict.upper()} {failure.form}", STYLES[failure.verdict])
    command = failure.example.command
    parts = [" ".join(failure.facts), failure.example.report, command and f"Rerun: {command}"]
    say(textwrap.indent(visible("\n\n".join(filter(None, parts))), "  ") + "\n")


def _by_family(summary: Summary) -> Table:
    verdicts = [v for v in reversed(Verdict) if summary.counts[v] or v is Verdict.CERTIFIED]
    numbers = ["ops", "cases", *verdicts]
    result, families = table("family", *numbers, numbers=numbers), defaultdict(list)
    for record in summary.records:
        families[record.family].append(record)
    for family, records in families.items():
        counts = Counter(record.verdict for record in records)
        result.add_row(
            visible(family),
            str(len({record.target for record in records})),
            str(len(records)),
            *(Text(str(counts[v]), STYLES[v] if counts[v] else "dim") for v in verdicts),
        )
    return result
