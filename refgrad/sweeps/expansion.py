"""Expands sweeps into jobs. Every mistake that can be seen without running a case is found here."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from refgrad.core import Case
from refgrad.sweeps.config import sizes
from refgrad.sweeps.config.arguments import check_call, check_sizes
from refgrad.sweeps.config.files import Sweep
from refgrad.sweeps.config.settings import Settings
from refgrad.sweeps.kinds.certification import Certification
from refgrad.sweeps.mistakes import UsageError, located, suggestion
from refgrad.sweeps.targets import Target, find_targets

MOST_CASES = 200_000
OTHERS = "*"


@dataclass(frozen=True)
class _Grid:
    """One call, with the sizes and dtypes at which it is run."""

    job: Certification
    case: Case
    choices: sizes.Choices
    dtypes: list[str]


def expand(sweeps: Sequence[Sweep], target: Target | None = None) -> list[Certification]:
    """Every sweep's jobs, each once. A `target` stands in for those that the sweeps name."""
    jobs: dict[str, Certification] = {}
    for sweep in sweeps:
        with located(sweep.where):
            grids, samples = _grids(sweep, target), sweep.settings.samples
            _check_count(
                len(jobs) + sum(len(g.dtypes) * sizes.count(g.choices, samples) for g in grids)
            )
            for grid in grids:
                with located(grid.job.target.name):
                    for job in _jobs(grid, sweep.settings):
                        jobs.setdefault(job.id, job)
    if not jobs:
        raise UsageError("no case is selected")
    return list(jobs.values())


def _jobs(grid: _Grid, settings: Settings) -> Iterator[Certification]:
    # The dtypes share their shapes, and with them the compiled float64 oracles.
    seed = f"{settings.seed} {grid.job.target.name} {grid.case}"
    points = sizes.points(grid.choices, settings.samples, seed)
    for point in points:
        check_sizes(grid.case.at(**point), grid.dtypes)
    for dtype, point in itertools.product(grid.dtypes, points):
        yield replace(grid.job, dtype=dtype, sizes=point)


def _grids(sweep: Sweep, given: Target | None) -> list[_Grid]:
    settings, grids = sweep.settings, []
    with located("target" if sweep.where else ""):
        targets = [given] if given else find_targets(settings.target, sweep.folder)
    reference, surrogate = _aid(sweep, "reference"), _aid(sweep, "surrogate")
    _check_count(math.prod(map(len, settings.kwargs.values())))
    for target in targets:
        with located(target.name):
            for number, options in itertools.product(
                _numbers(target, settings), itertools.product(*settings.kwargs.values())
            ):
                job = Certification(
                    target=target,
                    dtype=settings.dtypes[0] if settings.dtypes else "",
                    number=number,
                    args=settings.args,
                    kwargs=dict(zip(settings.kwargs, options)),
                    reference=reference,
                    surrogate=surrogate,
                    argnums=tuple(sorted({*settings.argnums})) if settings.argnums else None,
                    checks=tuple(sorted({*settings.checks})),
                    **settings.model_dump(
                        include={"order", "seed", "backend", "timeout", "memory", "shrink"}
                    ),
                )
                grids.append(_grid(job, settings))
    used = dict.fromkeys(name for grid in grids for name in grid.choices)
    if not any(grid.dtypes for grid in grids):
        numbered = "" if settings.cases is None else f" numbered {settings.cases}"
        raise UsageError(f"no case is selected: the target has none{numbered} in {settings.dtypes}")
    if unused := [d for d in settings.dims if d not in {*used, *sweep.inherited, OTHERS}]:
        raise UsageError(f"dims: no shape uses {unused[0]!r}. {suggestion(unused[0], used)}")
    return grids


def _grid(job: Certification, settings: Settings) -> _Grid:
    case, rule, choices = job.case(), job.target.rule, {}
    check_call(job.target.function, case)
    if job.argnums and job.argnums[-1] >= len(case.args):
        raise UsageError(f"argnums: there is no argument {job.argnums[-1]}. They count from 0.")
    for name, size in case.sizes.items():
        given = settings.dims.get(name, settings.dims.get(OTHERS))
        if job.args is not None and not given:
            raise UsageError(f"dims: {name!r} has no size. Give it one, or a list of them.")
        if job.args is None and given and given[0] == 0:
            raise UsageError(f"dims: an op's own cases need {name} > 0. Give args to try size 0.")
        choices[name] = given or [size]
    dtypes = [
        dtype
        for dtype in dict.fromkeys(settings.dtypes)
        if (not rule or dtype in rule.op.dtypes) and dtype in (case.dtypes or [dtype])
    ]
    if rule and job.args is None:
        *earlier, own = map(str, rule.op.cases[: job.number + 1])
        job = replace(job, namesake=own in earlier)
    return _Grid(job, case, choices, dtypes)


def _numbers(target: Target, settings: Settings) -> Sequence[int]:
    if settings.args is not None:
        if settings.cases is not None:
            raise UsageError("give args or cases, not both")
        if not settings.args:
            raise UsageError("args is empty, which leaves nothing to differentiate")
        return [0]
    if not (target.rule and target.rule.op.cases):
        raise UsageError(
            "it has no cases of its own, so its arguments need shapes. Give them as "
            '`--arg "m n" --dim m=3 --dim n=1..8` to `refgrad certify`, or as `args` and `dims` '
            "in a config, or declare it with @refgrad.op and @refgrad.rule."
        )
    return [
        n for n in range(len(target.rule.op.cases)) if settings.cases is None or n in settings.cases
    ]


def _aid(sweep: Sweep, role: str) -> Target | None:
    if (name := getattr(sweep.settings, role)) is None:
        return None
    with located(role):
        if ":" not in name:
            raise UsageError(f"write {name!r} as file.py:name or package.module:name")
        return find_targets([name], sweep.folder)[0]


def _check_count(count: int) -> None:
    if count > MOST_CASES:
        raise UsageError(
            f"this makes {count:,} cases, and the limit is {MOST_CASES:,}. "
            "Set `samples` to run a seeded sample of the grid, or list fewer values."
        )
