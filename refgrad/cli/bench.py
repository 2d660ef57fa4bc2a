"""Time forward plus backward beside plain autodiff, and beside PyTorch if it is installed.

The rivals take turns in one process, and each one's least time counts. "saved" and "temp" are
refgrad's and autodiff's residuals and compiled temporary memory, in MB. "limit" is refgrad's time
over the least that the device's measured bandwidth and arithmetic allow.

examples:
  refgrad bench max_pool conv
  refgrad bench --core --json speed.json --plot speed.png
  refgrad bench normalization --dtype bfloat16 --untuned 1
"""

import argparse
import importlib.util
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean, median

import jax
from rich.progress import track

from refgrad.bench.machine import Machine
from refgrad.bench.race import AUTODIFF, OURS, TORCH, Result, large_cases, race
from refgrad.certifier import MissingBackend, device_for
from refgrad.cli.running import TARGET_HELP
from refgrad.core import Case, Rule
from refgrad.reports.terminal import console, say, show, table
from refgrad.reports.text import visible
from refgrad.sweeps.config.settings import Settings
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.targets import find_targets


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", nargs="*", metavar="TARGET", help=TARGET_HELP)
    add(
        "--dtype", dest="dtypes", action="append", metavar="D", help="repeatable (default: float32)"
    )
    add("--backend", metavar="cpu|gpu|tpu", help="where to run (default: JAX's default)")
    add("--core", action="store_true", help="only the 40 cases behind the headline figures")
    add("--small", action="store_true", help="each op's first case, rather than its large ones")
    add("--untuned", type=int, metavar="SEED", help="redraw the large sizes at random")
    add("--no-torch", action="store_true", help="leave PyTorch out")
    add("--json", type=Path, metavar="FILE", help="also write every figure as JSON")
    add("--plot", type=Path, metavar="FILE", help="also draw the speed-ups (.png, .svg or .pdf)")


def run(options: argparse.Namespace) -> int:
    _check_outputs(options)
    entries = _entries(options)
    try:
        device = device_for(options.backend)
    except (MissingBackend, ValueError) as error:
        raise UsageError(str(error)) from error
    with_torch = not options.no_torch and importlib.util.find_spec("torch") is not None
    screen, results = console(stderr=True), []
    with jax.default_device(device):
        machine = Machine.measure()
        for entry in track(
            entries,
            "",
            console=screen,
            transient=True,
            disable=not screen.is_interactive,
            auto_refresh=False,
        ):
            results.append(race(*entry, machine, with_torch))
            jax.clear_caches()
    _print(results, machine)
    if options.json:
        figures = {"jax": jax.__version__, "machine": asdict(machine)}
        options.json.write_text(
            json.dumps(figures | {"results": list(map(asdict, results))}, indent=1)
        )
    if options.plot:
        from refgrad.bench.plot import plot

        plot(results, options.plot)
    return 0


def _check_outputs(options: argparse.Namespace) -> None:
    """A mistake found after the run would cost its figures."""
    for path in filter(None, (options.json, options.plot)):
        if path.is_dir():
            raise UsageError(f"{path} is a folder, not a file")
        path.parent.mkdir(parents=True, exist_ok=True)
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError("--plot takes a file ending in .png, .svg or .pdf")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib, which is refgrad's `plot` extra")


def _entries(options: argparse.Namespace) -> list[tuple[Rule, str, Case, str]]:
    targets = options.target or ["*"]
    settings = Settings.read({"target": targets, "dtypes": options.dtypes or ["float32"]})
    entries = []
    for target in find_targets(targets):
        if (rule := target.rule) is None:
            raise UsageError(f"{target.name} has no cases to time: declare it with @op and @rule")
        for dtype in settings.dtypes:
            large = [] if options.small else list(large_cases(rule, dtype, options.untuned))
            for label, case in large or [("small", case) for case in rule.op.cases_for(dtype)[:1]]:
                if label.startswith("core") or not options.core:
                    entries.append((rule, label, case, dtype))
    if not entries:
        raise UsageError("no case is selected")
    return entries


def _print(results: Sequence[Result], machine: Machine) -> None:
    rivals = [rival for rival in (AUTODIFF, TORCH) if any(r.speedup(rival) for r in results)]
    numbers = ["ms", *(f"vs {rival}" for rival in rivals), "saved", "temp", "limit"]
    rows = table("op", "case", "dtype", *numbers, numbers=numbers)
    for r in results:
        speedups = (f"{s:.2f}x" if (s := r.speedup(rival)) else "" for rival in rivals)
        memory = (
            f"{sizes[OURS] / 1e6:.1f}/{sizes[AUTODIFF] / 1e6:.1f}"
            for sizes in (r.residual_bytes, r.temporary_bytes)
        )
        case = r.label.removeprefix("core").strip(": ") or r.case[:40]
        figures = f"{r.seconds[OURS] * 1e3:.3f}", *speedups, *memory, f"{r.times_the_limit:.1f}x"
        rows.add_row(visible(r.op), visible(case), r.dtype, *figures)
    show(rows)
    say()
    for rival in rivals:
        timed = [(s, r.op) for r in results if (s := r.speedup(rival))]
        ratios, (worst, loser) = [s for s, _ in timed], min(timed)
        say(
            f"Against {rival}, over {len(timed)}: geometric mean {geometric_mean(ratios):.2f}x, "
            f"median {median(ratios):.2f}x, worst {worst:.2f}x ({loser})"
        )
    say(
        f"On {machine.device}, jax {jax.__version__}: {machine.bytes_per_second / 1e9:.0f} GB/s, "
        f"{machine.flops_per_second / 1e9:.0f} GFLOP/s"
    )
