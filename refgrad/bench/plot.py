"""A picture of the speed-ups."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from refgrad.bench.race import AUTODIFF, TORCH, Result


def plot(results: Sequence[Result], path: Path) -> None:
    results = sorted(results, key=lambda result: result.speedup(AUTODIFF) or 0)
    figure = Figure(figsize=(8, 1.2 + 0.2 * len(results)), layout="constrained")
    axes = figure.subplots()
    for rival, marker in ((AUTODIFF, "o"), (TORCH, "x")):
        points = [(s, row) for row, result in enumerate(results) if (s := result.speedup(rival))]
        if points:
            axes.plot(*zip(*points), marker, label=f"against {rival}")
    names = [f"{r.op} {r.label.removeprefix('core').strip(': ')}".strip() for r in results]
    axes.set_yticks(range(len(results)), names, fontsize=8, parse_math=False)
    axes.set(xscale="log", xlabel="refgrad's speed-up, forward plus backward")
    axes.set_ylim(-1, len(results))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)
