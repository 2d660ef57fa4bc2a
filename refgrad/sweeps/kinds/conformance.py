"""The job of checking another framework's gradient on one case of the catalogue."""

import functools
import inspect
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from refgrad import certifier
from refgrad.rules import CATALOGUE
from refgrad.sweeps.jobs import Program
from refgrad.sweeps.kinds.certification import Certification
from refgrad.sweeps.mistakes import UsageError, suggestion
from refgrad.sweeps.records import Outcome, Verdict
from refgrad.sweeps.targets import load_module


def read_adapter(file: Path) -> Mapping[str, Callable[..., Any]]:
    """The adapter's `OPS`, which map names of the catalogue to the framework's functions."""
    if file.suffix != ".py":
        raise UsageError(f"the adapter comes first and is a Python file, but {file.name!r} is not")
    ops = getattr(load_module(file.name, file.parent), "OPS", None)
    if not isinstance(ops, Mapping):
        raise UsageError(f"{file.name} must define OPS, a dict from op names to functions")
    for name, function in ops.items():
        if name not in CATALOGUE:
            hint = suggestion(str(name), CATALOGUE)
            raise UsageError(f"{file.name}: {name!r} in OPS is not an op. {hint}")
        if not callable(function):
            raise UsageError(f"{file.name}: OPS[{name!r}] is not a function")
    return ops


def strict(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for which any argument that it does not declare is an option that it lacks."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise NotImplementedError("an option is missing") from error
        return function(*args, **kwargs)

    return checked


@dataclass(frozen=True, kw_only=True)
class Conformance(Certification):
    adapter: Path

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.adapter,)

    @property
    def command(self) -> str:
        near = self.adapter.is_relative_to(Path.cwd())
        path = self.adapter.relative_to(Path.cwd()) if near else self.adapter
        return super().command.replace("certify", f"conform {shlex.quote(str(path))}", 1)

    def run(self) -> Outcome:
        if self.target.name not in read_adapter(self.adapter):
            return Outcome(verdict=Verdict.UNSUPPORTED, reason="the adapter lacks the op")
        try:
            return super().run()
        except NotImplementedError as error:
            reason = str(error).partition("\n")[0] or "the adapter lacks the case"
            return Outcome(verdict=Verdict.UNSUPPORTED, reason=reason)

    def program(self) -> Program:
        return Program()  # another framework's code cannot be traced

    def _certificate(self) -> certifier.Certificate:
        rule, vjp = (
            CATALOGUE[self.target.name],
            strict(read_adapter(self.adapter)[self.target.name]),
        )
        return certifier.certify_external(rule, self.case(), self.dtype, vjp, seed=self.seed)

    def _title(self, call: str) -> str:
        return f"{super()._title(call)} via {self.adapter.stem}"


def through(adapter: Path, jobs: Sequence[Certification]) -> list[Conformance]:
    """The same cases, with the adapter's gradients in place of the catalogue's rules."""
    adapter = adapter.resolve()
    read_adapter(adapter)
    if foreign := [job.target.name for job in jobs if not job.target.built_in]:
        raise UsageError(f"{foreign[0]} is not in the catalogue, so no adapter can have it")
    return [
        Conformance(adapter=adapter, **{f.name: getattr(job, f.name) for f in fields(job)})
        for job in jobs
    ]
