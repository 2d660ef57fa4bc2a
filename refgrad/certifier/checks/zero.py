"""A zero cotangent gives a zero gradient, and a symbolic zero acts as any other."""

from collections.abc import Iterator, Sequence

import numpy as np

from refgrad.certifier.checks.agreement import agreement
from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing import jaxprs
from refgrad.certifier.tracing.failures import Raised, users_code
from refgrad.certifier.tracing.layout import Leaf
from refgrad.certifier.tracing.program import Program, with_pullback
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
    return Certificate(tuple(found) or next(filter(None, _symbolic(trial)), ()))


def _symbolic(trial: Trial) -> Iterator[tuple[Finding, ...]]:
    """A rule that asks for symbolic zeros takes other paths when only some arrays are in use."""
    jaxpr, inputs, outputs = trial.subject.function.jaxpr, list(trial.inputs), list(trial.outputs)
    if jaxpr is None or not jaxprs.sees_symbolic_zeros(jaxpr):
        return
    for y in outputs[: tol.ALONE] if len(outputs) > 1 else ():
        yield _in_part(trial, inputs, [y], f"when only {y} is used")
    for x in inputs[: tol.ALONE] if len(inputs) > 1 else ():
        yield _in_part(trial, [x], outputs, f"when only {x} is differentiated")
        if len(others := [leaf for leaf in inputs if leaf != x]) > 1:
            yield _in_part(trial, others, outputs, f"when {x} is not differentiated")


def _in_part(
    trial: Trial, moving: Sequence[Leaf], used: Sequence[Leaf], when: str
) -> tuple[Finding, ...]:
    subject, inputs, outputs = trial.subject, trial.inputs, trial.outputs

    def part(variables: list, rest: list) -> list:
        fixed, constants = rest
        mixed = [x if leaf in moving else y for leaf, x, y in zip(inputs.leaves, variables, fixed)]
        results = subject.function.function(mixed, constants)
        return [y for leaf, y in zip(outputs.leaves, results) if leaf in used]

    cotangent = trial.cotangents[0] * outputs.spread(used.__contains__)
    given = [g for y, g in zip(outputs.leaves, trial.cotangent_arrays(cotangent)) if y in used]
    args = trial.variables, [trial.variables, trial.constants], given
    try:
        with users_code():
            _, got = Program(with_pullback(part), args, subject.on_device)(*args)
    except Raised as error:
        return (Finding("zero", f"{when}, it raised {error}"),)
    expected = np.where(inputs.spread(moving.__contains__), trial.rule(cotangent[None])[0], 0)
    cause = f"the gradient changes {when}: look at the path for symbolic zeros"
    return agreement("zero", trial, inputs.pack(got, dual=True), expected, cause).findings
