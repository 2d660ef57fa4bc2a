"""Runs the checks on a function and gathers what they found."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from refgrad.certifier.checks import running
from refgrad.certifier.checks.running import ALWAYS, ON_REQUEST
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.origins.judging import Court
from refgrad.certifier.origins.locating import Locator, undefined
from refgrad.certifier.origins.rules import Rules
from refgrad.certifier.origins.sites import Sites
from refgrad.certifier.progress import progress
from refgrad.certifier.tracing.devices import describe, unguarded
from refgrad.certifier.tracing.doubles import Doubles
from refgrad.certifier.tracing.failures import Hidden
from refgrad.certifier.tracing.subject import Subject
from refgrad.certifier.trial import Trial

CHECKS = tuple(ON_REQUEST)


class Certifier:
    """`certify` for many points: compiles once, for arguments of the same types as `args`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple,
        *,
        order: int = 1,
        checks: str | Sequence[str] = (),
        **options: Any,
    ) -> None:
        checks = [checks] if isinstance(checks, str) else checks
        if order not in (1, 2):
            raise ValueError(f"order must be 1 or 2, not {order!r}")
        if unknown := [name for name in checks if name not in ON_REQUEST | ALWAYS]:
            raise ValueError(f"unknown check {unknown[0]!r}: choose from {', '.join(CHECKS)}")
        self.checks = ALWAYS | {name: check for name, check in ON_REQUEST.items() if name in checks}
        if order == 2:
            self.checks["second order"] = running.ALL["second order"]
        with np.errstate(all="ignore"):
            subject = Subject(fn, args, **options)
            self.doubles, self.sites = Doubles(subject), Sites(subject)
        self.court = Court(subject, self.sites.custom, tol.CALLS)
        self.name = _name(fn)
        self.spelled = f"partial({self.name}, ...)" if isinstance(fn, partial) else self.name
        given = {"order": order != 1 and order, "checks": list(checks)} | options
        self.options = [
            f"{k}={getattr(v, '__name__', None) or repr(v)}" for k, v in given.items() if v
        ]

    def __call__(self, args: tuple, seed: int = 0) -> Certificate:
        with np.errstate(all="ignore"), unguarded(), progress(self.name) as announce:
            trial = Trial(self.doubles, args, seed)
            rules = Rules(self.court, trial, announce)
            results = running.run(self.checks | {"gradient": rules.gradient}, trial, announce)
            reason = " ".join(result.reason for result in results.values() if result.reason)
            if found := next((r.findings for r in results.values() if r.findings), ()):
                end = Certificate(Locator(self.sites, rules).located(found))
            elif not (end := rules.unfelt()).findings and reason:
                end = Certificate(origin=undefined(trial))
        findings = end.findings
        options = "".join(f", {option}" for option in self.options)
        return replace(
            results.get("gradient", Certificate()),
            findings=findings,
            origin=findings[0].origin if findings else end.origin,
            rules=() if findings else (*self.sites.only_rule, *rules.covered()),
            data=trial.subject.arguments.padded,
            resolution=None if findings else results["gradient"].resolution,
            reason=reason or end.reason,
            costs=results.get("cost", Certificate()).costs,
            checks=tuple(results),
            subject=f"{self.name}({', '.join(_arguments(trial))})",
            device=results["type"].device or describe(trial.subject.device),
            hidden=() if results["type"].findings else tuple(_hidden(trial)),
            reproduce=f"refgrad.certify({self.spelled}, args{options}, seed={seed})",
        )


def _name(fn: Callable[..., Any]) -> str:
    if isinstance(fn, partial) and not hasattr(fn, "__name__"):
        return _name(fn.func)
    return getattr(fn, "__name__", type(fn).__name__)


def _arguments(trial: Trial) -> Iterator[str]:
    for name, group in groupby(trial.inputs.leaves, lambda leaf: leaf.name):
        x, *others = group
        kind = f"{len(others) + 1} arrays" if others else f"{x.dtype}{list(x.shape)}"
        yield f"{name}: {kind}"


def _hidden(trial: Trial) -> Iterator[str]:
    subject, oracle = trial.subject, trial.doubles.oracle
    if isinstance(oracle, Hidden):
        yield f"the {subject.truth.role} from autodiff, as {oracle.reason}"
    if isinstance(rule := subject.opened_rule, Hidden):
        yield f"the rule's formula, as {rule.reason}"


def certify(
    fn: Callable[..., Any],
    args: tuple,
    *,
    reference: Callable[..., Any] | None = None,
    surrogate: Callable[..., Any] | None = None,
    argnums: int | Sequence[int] | None = None,
    order: int = 1,
    checks: str | Sequence[str] = (),
    backend: str | None = None,
    seed: int = 0,
) -> Certificate:
    """Check the gradient of `fn` at `args` against float64 autodiff and finite differences.

    Args:
        fn: any JAX function, with custom rules anywhere inside it.
        args: a tuple of pytrees. Floats are differentiated; other leaves are passed through.
        reference: a plain function that `fn` should equal, in value and in gradient.
        surrogate: a function whose gradient `fn` is meant to have, though not its value.
        argnums: the arguments to check; by default, all.
        order: 2 checks the derivative of the gradient too.
        checks: further properties, of "vmap", "eager", "cost", "sharding" and "lowering".
        backend: where the rule runs: "cpu", "gpu" or "tpu". The oracles run on the CPU.
        seed: chooses the cotangents and directions.

    Returns:
        A certificate, which is true only if the verdict is "certified". Print it for the report.

    Raises:
        TypeError, ValueError: for wrong use, a missing backend, or a function that raises.
            Running out of memory, or a failure of the certifier itself, is raised as it is.
    """
    options = {"reference": reference, "surrogate": surrogate, "argnums": argnums}
    return Certifier(fn, args, order=order, checks=checks, backend=backend, **options)(args, seed)


def assert_certified(fn: Callable[..., Any], args: tuple, **options: Any) -> Certificate:
    """`certify`, but raises `AssertionError` with the report unless the verdict is "certified"."""
    __tracebackhide__ = True
    certificate = certify(fn, args, **options)
    if not certificate:
        raise AssertionError(str(certificate))
    return certificate
