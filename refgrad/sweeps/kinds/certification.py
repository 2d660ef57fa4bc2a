"""The job of certifying a gradient rule on one case."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from refgrad import certifier
from refgrad.core import Case, Rule
from refgrad.core.calls import OnArrays
from refgrad.core.cases import Input, Size
from refgrad.core.dtypes import is_inexact, needs_x64
from refgrad.core.partition import partition
from refgrad.sweeps.config.arguments import described, with_options
from refgrad.sweeps.config.settings import Argument
from refgrad.sweeps.jobs import Job, Program
from refgrad.sweeps.kinds.programs import traced
from refgrad.sweeps.records import Outcome, Verdict
from refgrad.sweeps.store.fingerprints import digest
from refgrad.sweeps.targets import Target


@dataclass(frozen=True)
class _Call:
    """A case as the certifier sees it."""

    function: OnArrays
    argnums: Sequence[int]
    x64: bool
    aids: Mapping[str, OnArrays] = field(default_factory=dict)
    forwards: Sequence[OnArrays] = ()  # the op's, if the function is its rule


@dataclass(frozen=True, kw_only=True)
class Certification(Job):
    number: int = 0  # of the op's own case, if there are no `args`
    namesake: bool = False  # whether an earlier case reads the same, as two lambdas do
    args: Sequence[Any] | None = None
    kwargs: Mapping[str, Argument] = field(default_factory=dict)
    reference: Target | None = None
    surrogate: Target | None = None
    argnums: tuple[int, ...] | None = None
    order: int = 1
    checks: tuple[str, ...] = ()
    seed: int = 0

    def case(self) -> Case:
        """Made anew in each process, since a case's domains cannot be pickled."""
        rule = self.target.rule
        if self.args is not None:
            return described(self.args, self.kwargs, rule.op if rule else None).at(**self.sizes)
        assert rule
        return with_options(rule.op.cases[self.number], self.kwargs, rule.op).at(**self.sizes)

    @cached_property
    def id(self) -> str:
        return self._title(str(self.case()))

    @property
    def form(self) -> str:
        case = self.case()
        return self._title(str(Case(*jax.tree.map(_symbolic, (case.args, dict(case.kwargs))))))

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(t.file for t in self._targets if t.file))

    @property
    def several_devices(self) -> bool:
        return "sharding" in self.checks

    @property
    def command(self) -> str:
        words = ["refgrad", "certify", self.target.argument]
        if self.args is None:
            words.append(f"--case={self.number}")
        words += [f"--arg={_argument_text(argument)}" for argument in self.args or ()]
        words += [f"--dim={name}={size}" for name, size in self.sizes.items()]
        words += [f"--kwarg={name}={_option_text(x)}" for name, x in self.kwargs.items()]
        words.append(f"--dtype={self.dtype}")
        words += [f"--{role}={target.argument}" for role, target in self._aids.items()]
        words += [f"--{name}={value}" for name, value in self._choices()]
        modules = [t for t in self._targets if t.folder and ".py:" not in t.name]
        folders = [str(t.folder) for t in modules if t.folder != Path.cwd()]
        prefix = f"PYTHONPATH={shlex.quote(folders[0])} " if folders else ""
        return prefix + " ".join(map(_quoted, [*words, "--rerun"]))

    def run(self) -> Outcome:
        if reason := self._unsupported():
            return Outcome(verdict=Verdict.UNSUPPORTED, reason=reason)
        certificate = self._certificate()
        report = "" if certificate else str(replace(certificate, reproduce="")).rstrip()
        return Outcome.model_validate(certificate.to_dict() | {"report": report})

    def program(self) -> Program:
        if self._unsupported():
            return Program()
        call = self._call()
        with jax.enable_x64(call.x64), jax.default_device(certifier.device_for(self.backend)):
            functions = [call.function, *call.aids.values()]
            found = traced(functions, call.argnums, call.forwards)
        strictness = self.case().smooth, bool(self._own_rule)
        # Further checks and orders transform the function in ways that were not traced.
        complete = found.complete and self.order == 1 and not self.checks
        return Program(found.digest and digest(found.digest, strictness), complete)

    def _unsupported(self) -> str | None:
        if not certifier.supports(self.backend, self.dtype):
            return f"{self.backend} has no {self.dtype}"
        rule = self.target.rule
        limitation = rule.op.limitation(self.backend, self.dtype) if rule else None
        return (limitation.reason or "the op has a limitation") if limitation else None

    def _certificate(self) -> certifier.Certificate:
        case = self.case()
        options: dict[str, Any] = {
            "order": self.order if case.smooth else 1,
            "checks": self.checks,
            "backend": self.backend,
            "seed": self.seed,
        }
        if rule := self._own_rule:
            return certifier.certify_case(rule, case, self.dtype, **options)
        call = self._call()
        options |= {"argnums": call.argnums, **call.aids}
        with jax.enable_x64(call.x64):
            return certifier.certify(call.function, call.function.args, **options)

    def _call(self) -> _Call:
        drawn = self.case().draw(self.dtype, self.seed)
        if rule := self._own_rule:
            ours, plain = (
                OnArrays(f, *drawn, rule.op) for f in (rule.function, rule.specification)
            )
            return _Call(ours, range(len(ours.args)), needs_x64(self.dtype), forwards=[plain])
        function = OnArrays(self.target.function, *drawn)
        floats = [i for i, x in enumerate(function.args) if partition(x, is_inexact)[0]]
        dtypes = {x.dtype for x in partition(drawn)[0]}
        wide = any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in dtypes)
        aids = {role: target.function for role, target in self._aids.items()}
        if rule := self.target.rule:  # its kernel is no oracle for itself
            aids.setdefault("reference", rule.specification)
        return _Call(
            function,
            self.argnums or floats,
            wide or jax.config.jax_enable_x64,
            {role: OnArrays(aid, *drawn) for role, aid in aids.items()},
        )

    @property
    def _own_rule(self) -> Rule | None:
        """The target's rule, if it is judged against its own op and in every operand."""
        return self.target.rule if not self._aids and self.argnums is None else None

    @property
    def _aids(self) -> dict[str, Target]:
        roles = {"reference": self.reference, "surrogate": self.surrogate}
        return {role: target for role, target in roles.items() if target}

    @property
    def _targets(self) -> list[Target]:
        return [self.target, *self._aids.values()]

    def _choices(self) -> Iterator[tuple[str, Any]]:
        """The settings that are not at their defaults."""
        yield from (("argnum", argnum) for argnum in self.argnums or ())
        yield from (("check", check) for check in self.checks)
        for name in ("order", "seed", "backend"):
            if getattr(self, name) != getattr(Certification, name):
                yield name, getattr(self, name)

    def _title(self, call: str) -> str:
        choices = [*((role, target.name) for role, target in self._aids.items()), *self._choices()]
        words = [f"{self.target.name}({call})", self.dtype, *(f"{k}={v}" for k, v in choices)]
        return " ".join(words + [f"case={self.number}"] * self.namesake)


@dataclass(frozen=True)
class _Text:
    text: str

    def __repr__(self) -> str:
        return self.text


def _symbolic(x: Any) -> Any:
    if isinstance(x, Size):
        return _Text(x.dimension)
    if not isinstance(x, Input):
        return x
    bounds = f"({','.join(map(str, x.domain.bounds))})" if x.domain.bounds else ""
    dtype = f":{x.dtype}" if x.dtype else ""
    return _Text(f"{x.domain.name}{bounds}[{','.join(x.dimensions)}]{dtype}")


def _quoted(word: str) -> str:
    option, equals, value = word.partition("=")
    if not (option.startswith("--") and equals):
        return shlex.quote(word)
    return f"{option}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"


def _argument_text(argument: Any) -> str:
    bare = isinstance(argument, Argument) and argument.model_fields_set == {"shape"}
    return argument.shape if bare else _toml(argument)


def _option_text(argument: Argument) -> str:
    return _toml(argument.value if argument.shape is None else argument)


def _toml(value: Any) -> str:
    if isinstance(value, Argument):
        fields = (f"{k}={_toml(v)}" for k, v in value if k in value.model_fields_set)
        return f"{{{', '.join(fields)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str | None):
        return json.dumps(str(value), ensure_ascii=False).replace("\x7f", "\\u007f")
    return repr(value).lower()
