"""The rule's own derivative is right: its pullback is certified as a function in its own right."""

from dataclasses import replace
from typing import Any

from refgrad.certifier.arguments import Flat
from refgrad.certifier.certificate import Certificate, Finding
from refgrad.certifier.checks import gradient, types
from refgrad.certifier.subject import Subject, with_pullback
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
    plain = subject.truth.stripped
    outer = Subject(
        pullback_of(subject.function.function),
        args,
        surrogate=plain and pullback_of(plain),
        argnums=(0, 1),
        backend=subject.device.platform,
    )
    second = Trial(outer, args, trial.seed)
    result = types.check(second)
    result = result if result.findings else gradient.check(second)
    reason = result.reason and f"at second order, {result.reason}"
    return Certificate(tuple(map(renamed, result.findings)), reason)
