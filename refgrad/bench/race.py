"""One op's forward plus backward pass, beside its rivals'."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from refgrad.bench.machine import Machine
from refgrad.bench.timing import interleaved
from refgrad.certifier.tracing.program import residual_bytes, with_pullback
from refgrad.core import Case, Rule
from refgrad.core.calls import OnArrays
from refgrad.core.dtypes import needs_x64

OURS, AUTODIFF, TORCH = "refgrad", "autodiff", "torch"


@dataclass(frozen=True)
class Result:
    op: str
    label: str
    case: str
    dtype: str
    seconds: dict[str, float]
    residual_bytes: dict[str, int] = field(default_factory=dict)
    temporary_bytes: dict[str, int] = field(default_factory=dict)
    times_the_limit: float = 0.0  # our time over the least that bandwidth and arithmetic allow

    def speedup(self, rival: str) -> float | None:
        return self.seconds[rival] / self.seconds[OURS] if rival in self.seconds else None


def large_cases(rule: Rule, dtype: str, untuned: int | None = None) -> Iterator[tuple[str, Case]]:
    """The op's benchmark cases. A seed redraws each size above 8, within a factor of 1.4."""
    for case in rule.op.cases_for(dtype):
        for label, sizes in case.benchmarks.items():
            if untuned is not None:
                rng = np.random.default_rng([untuned, *f"{rule.op.name}{label}".encode()])
                sizes = {
                    name: round(size * 2 ** rng.uniform(-0.5, 0.5)) if size > 8 else size
                    for name, size in sizes.items()
                }
            yield label, case.at(**sizes)


def race(
    rule: Rule, label: str, case: Case, dtype: str, machine: Machine, with_torch: bool
) -> Result:
    with jax.enable_x64(needs_x64(dtype)):
        args, kwargs = case.draw(dtype)
        entrants = {
            name: _Compiled(OnArrays(function, args, kwargs, rule.op))
            for name, function in ((OURS, rule.function), (AUTODIFF, rule.op.twin))
        }
        calls: dict[str, Callable[[], Any]] = dict(entrants)
        if with_torch:
            from refgrad.bench.pytorch.step import training_step

            if step := training_step(rule.op.name, args, kwargs):
                calls[TORCH] = step
        seconds = interleaved(calls)
    flops = min(entrant.flops for entrant in entrants.values())
    return Result(
        rule.op.name,
        label,
        str(case),
        dtype,
        seconds,
        {name: entrant.residual_bytes for name, entrant in entrants.items()},
        {name: entrant.temporary_bytes for name, entrant in entrants.items()},
        seconds[OURS] / (machine.least_seconds(entrants[OURS].data, flops) or seconds[OURS]),
    )


class _Compiled:
    """The results and all the cotangents in one program, with the cotangent as an argument."""

    def __init__(self, call: OnArrays) -> None:
        flat, floats, others = call.split()
        rng, results = np.random.default_rng(0), jax.eval_shape(flat, floats, others)
        cotangents = [rng.standard_normal(y.shape, np.float32).astype(y.dtype) for y in results]
        self.args = jax.tree.map(jax.numpy.array, (floats, others, cotangents))
        self.program = jax.jit(with_pullback(flat)).lower(*self.args).compile()
        self.flops = (self.program.cost_analysis() or {}).get("flops", 0.0)
        self.temporary_bytes = getattr(self.program.memory_analysis(), "temp_size_in_bytes", 0)
        self.residual_bytes = residual_bytes(flat, floats, others)
        self.data = 2 * sum(x.nbytes for x in (*floats, *cotangents))

    def __call__(self) -> Any:
        return self.program(*self.args)
