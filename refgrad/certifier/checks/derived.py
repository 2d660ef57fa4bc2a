"""Certifies the gradient of a function that is made from the subject, in its own right."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from refgrad.certifier.checks import gradient, types
from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.tracing.doubles import Doubles
from refgrad.certifier.tracing.layout import Leaf
from refgrad.certifier.tracing.subject import Subject
from refgrad.certifier.trial import Trial


def derived_trial(trial: Trial, fn: Callable[..., Any], args: tuple, **options: Any) -> Trial:
    subject = Subject(fn, args, backend=trial.subject.device.platform, **options)
    return Trial(Doubles(subject), args, trial.seed)


def certify_derived(check: str, derived: Trial, leaves: Sequence[Leaf]) -> Certificate:
    """Its first argument is a list of these `leaves` of the subject, which name the findings."""

    def renamed(finding: Finding) -> Finding:
        if finding.argnum != 0:
            return replace(finding, check=check, argnum=None)
        leaf = leaves[int(finding.path.strip("[]"))]
        return replace(finding, check=check, argnum=leaf.argnum, name=leaf.name, path=leaf.path)

    result = types.check(derived)
    result = result if result.findings else gradient.check(derived)
    return Certificate(tuple(map(renamed, result.findings)), result.reason)
