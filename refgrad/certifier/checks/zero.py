"""A zero cotangent gives a zero gradient, and a symbolic zero acts as any other."""

from collections.abc import Iterator, Sequence

import numpy as np

from refgrad.certifier import jaxprs, witness
from refgrad.certifier.agreement import agreement
from refgrad.certifier.certificate import Certificate, Finding
from refgrad.certifier.layout import Leaf
from refgrad.certifier.program import Program
from refgrad.certifier.subject import with_pullback
from refgrad.certifier.trial import Trial

ALONE = 8  # arguments that are differentiated without the others, each by a program of its own


def check(trial: Trial) -> Certificate:
    got = trial.inputs.pack(trial.at_zero_cotangent[1], dual=True)[None]
    wrong = (got[0] != 0) & np.isfinite(trial.got).all(0)  # 0 times an infinite slope may be NaN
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
    for group in trial.output_groups():
        names = ", ".join(y.name + y.path for y in group)
        yield _in_part(trial, inputs, group, f"when only {names} is used")
    for x in inputs[:ALONE] if len(inputs) > 1 else ():
        yield _in_part(trial, [x], outputs, f"when only {x.name}{x.path} is differentiated")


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
        _, got = Program(with_pullback(part), args, subject.on_device)(*args)
    except Exception as error:
        message = " ".join(str(error).split())[:500]
        return (Finding("zero", f"{when}, it raised {type(error).__name__}: {message}"),)
    expected = np.where(inputs.spread(moving.__contains__), trial.rule(cotangent[None])[0], 0)
    cause = f"the gradient changes {when}: look at the path for symbolic zeros"
    return agreement("zero", trial, inputs.pack(got, dual=True), expected, cause).findings
