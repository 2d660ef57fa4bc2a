"""A zero cotangent gives a zero gradient, and a symbolic zero acts as any other."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations, islice

import numpy as np

from refgrad.certifier.checks.derived import certify_derived, derived_trial
from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing import jaxprs
from refgrad.certifier.tracing.layout import Leaf
from refgrad.certifier.tracing.subject import Traced
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    got, usual = trial.rule(trial.cotangents[[0, 0]] * np.float32([[0], [1]]))
    wrong = (got != 0) & np.isfinite(usual)  # 0 times an infinite slope may be NaN
    cause = (
        "a zero cotangent must give zero: look for an added term, or a division by the cotangent"
    )
    found = witness.findings(
        "zero", trial.inputs, wrong, got, np.broadcast_to(0.0, got.shape), cause
    )
    if findings := tuple(found):
        return Certificate(findings)
    return next((path for path in _symbolic(trial) if path.findings or path.reason), Certificate())


def _symbolic(trial: Trial) -> Iterator[Certificate]:
    """A rule that asks for symbolic zeros takes other paths when only some arrays are in use."""
    jaxpr, inputs, outputs = trial.subject.function.jaxpr, list(trial.inputs), list(trial.outputs)
    if jaxpr is None or not jaxprs.sees_symbolic_zeros(jaxpr):
        return
    for used in _subsets(outputs):
        yield _path(trial, inputs, used, f"when only {', '.join(map(str, used))} is used")
    for moving in _subsets(inputs):
        names = ", ".join(map(str, moving))
        yield _path(trial, moving, outputs, f"when only {names} is differentiated")


def _subsets(leaves: list[Leaf]) -> list[tuple[Leaf, ...]]:
    """Each alone, all but each, and then those between, as far as the budget goes."""
    sizes = sorted(range(1, len(leaves)), key=lambda size: min(size, len(leaves) - size))
    each = (islice(combinations(leaves, size), tol.PATHS // 2) for size in sizes)
    return list(islice(chain.from_iterable(each), tol.PATHS))


def _path(trial: Trial, moving: Sequence[Leaf], used: Sequence[Leaf], when: str) -> Certificate:
    subject, inputs = trial.subject, trial.inputs.leaves

    def restricted(traced: Traced) -> Callable[..., list]:
        def part(chosen: list, fixed: list, constants: list) -> list:
            given = dict(zip(inputs, fixed)) | dict(zip(moving, chosen))
            results = traced.function(list(given.values()), constants)
            return [y for leaf, y in zip(trial.outputs.leaves, results) if leaf in used]

        return part

    fixed = list(map(np.asarray, trial.variables, (leaf.dtype for leaf in inputs)))
    chosen = [x for leaf, x in zip(inputs, trial.variables) if leaf in moving]
    truth = None if subject.truth is subject.function else restricted(subject.truth)
    fn, args = restricted(subject.function), (chosen, fixed, trial.constants)
    result = certify_derived(
        "zero", derived_trial(trial, fn, args, surrogate=truth, argnums=0), moving
    )
    note = f"{when}, on the path for symbolic zeros"
    findings = tuple(replace(f, cause=f"{note}: {f.cause}") for f in result.findings)
    return Certificate(findings, result.reason and f"{note}: {result.reason}")
