"""Integer and boolean results, such as indices, are the same however they are computed."""

from collections.abc import Iterator

import numpy as np

from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.layout import Leaf
from refgrad.certifier.tracing.subject import Traced
from refgrad.certifier.trial import Trial


def under_differentiation(trial: Trial, cause: str) -> Certificate:
    function = trial.subject.function
    if not function.integer_paths:
        return Certificate()
    args = trial.variables, trial.constants
    got, expected = function.integers_under_differentiation(*args), function.integers(*args)
    return Certificate(tuple(_findings(trial, got, expected, function, cause)))


def against(trial: Trial, reference: Traced, cause: str) -> Certificate:
    function = trial.subject.function
    if not (function.integer_paths and reference.integer_paths):
        return Certificate()
    got, expected = (f.integers(trial.variables, trial.constants) for f in (function, reference))
    return Certificate(tuple(_findings(trial, got, expected, reference, cause)))


def _findings(
    trial: Trial, got: list, expected: list, source: Traced, cause: str
) -> Iterator[Finding]:
    """At a tie, or so near one that rounding decides, either index will do."""
    paths = trial.subject.function.integer_paths
    for number, (path, ours, theirs) in enumerate(zip(paths, got, expected)):
        if ours.shape != theirs.shape or not (wrong := np.ravel(ours != theirs)).any():
            continue
        for _ in range(tol.SAMPLES):
            x = trial.moved(trial.direction(), tol.ULPS * trial.subject.function.coarsest)
            nearby = source.integers(trial.inputs.narrowed(x), trial.constants)
            wrong = wrong & np.ravel(nearby[number] == theirs)
        if wrong.any():
            leaf = Leaf(None, "result", path, theirs.shape, theirs.dtype, False, 0)
            ours, theirs = (np.asarray(x, float).reshape(1, -1) for x in (ours, theirs))
            yield witness.finding("value", leaf, wrong, ours, theirs, cause)
