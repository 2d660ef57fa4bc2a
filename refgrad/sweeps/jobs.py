"""The unit of work. The runner, the store and the reports know no more of a case than this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from refgrad.core import Rule
from refgrad.sweeps.records import Outcome, Record
from refgrad.sweeps.store.fingerprints import digest, file_digest, own_code
from refgrad.sweeps.targets import Target


@dataclass(frozen=True)
class Program:
    """What a user's function traces to."""

    digest: str = ""  # empty if it could not be traced
    complete: bool = False  # whether the digest covers all that a verdict depends on


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    """One case, as plain data that can be sent to another process."""

    target: Target
    dtype: str
    sizes: Mapping[str, int] = field(default_factory=dict)
    backend: str = "cpu"
    timeout: float = 120
    memory: float | None = None  # the worker's limit in GiB, if not its share of the machine
    shrink: bool = False  # whether to try the job at smaller `sizes` once it is refuted

    @property
    @abstractmethod
    def id(self) -> str:
        """A line that names the case, and differs wherever the verdict could."""

    @abstractmethod
    def run(self) -> Outcome:
        """Judge the case, in a worker. An exception becomes the verdict `error`."""

    @property
    def form(self) -> str:
        """What jobs that differ only in their `sizes` have in common."""
        return self.id

    @property
    def command(self) -> str:
        """A shell command that runs just this case again."""
        return ""

    @property
    def files(self) -> tuple[Path, ...]:
        """The user's files that the job imports."""
        return (self.target.file,) if self.target.file else ()

    @property
    def several_devices(self) -> bool:
        return False

    def code(self) -> str:
        """A digest of the code under test and of the code that tests it."""
        rule = None if self.files else self.target.rule
        if rule is None:
            return digest(own_code(), [file_digest(file) for file in self.files])
        return own_code(*modules_of(rule))

    def program(self) -> Program:
        """What a job with `files` would run now. Unless it is complete, no later run reuses it."""
        return Program()

    def record(self, outcome: Outcome, **more: Any) -> Record:
        return Record(
            case=self.id,
            target=self.target.name,
            family=self.target.family,
            dtype=self.dtype,
            form=self.form,
            sizes=dict(self.sizes),
            **(dict(outcome) | more),
        )


def modules_of(rule: Rule) -> tuple[str, ...]:
    """The modules whose imports reach all that a rule of the catalogue runs.

    Its backward pass may lie in a kernel's file, which does not import the family that declares it.
    """
    return rule.op.forward.__module__, f"refgrad.rules.{rule.op.family}", rule.backward.__module__


class Task(NamedTuple):
    job: Job
    code: str  # the digest of the code with which it must run
    stored: Record | None = None  # what the worker gives back, if it finds that it still holds
