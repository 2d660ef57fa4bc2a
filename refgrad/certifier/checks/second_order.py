"""The rule's own derivative is right: its pullback is certified as a function in its own right."""

from dataclasses import replace
from typing import Any

from refgrad.certifier.checks import gradient, types
from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.tracing.doubles import Doubles
from refgrad.certifier.tracing.program import Flat, with_pullback
from refgrad.certifier.tracing.subject import Subject
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    subject, leaves = trial.subject, trial.inputs.leaves

    def pullback_of(function: Flat) -> Any:
        return lambda variables, cotangent, constants: with_pullback(function)(
            variables, constants, cotangent
        )[1]

    def renamed(finding: Finding) -> Finding:
        finding = replace(finding, check="second order")
        if finding.argnum != 0:
            return replace(finding, argnum=None)
        leaf = leaves[int(finding.path.strip("[]"))]
        return replace(finding, argnum=leaf.argnum, name=leaf.name, path=leaf.path)

    args = trial.variables, trial.cotangent_arrays(trial.cotangents[0]), trial.constants
    plain = trial.doubles.oracle and trial.doubles.plain(subject.truth)
    outer = Subject(
        pullback_of(subject.function.function),
        args,
        surrogate=pullback_of(plain) if plain else None,
        argnums=(0, 1),
        backend=subject.device.platform,
    )
    second = Trial(Doubles(outer), args, trial.seed)
    result = types.check(second)
    result = result if result.findings else gradient.check(second)
    reason = result.reason and f"at second order, {result.reason}"
    return Certificate(tuple(map(renamed, result.findings)), reason)
