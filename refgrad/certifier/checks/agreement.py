"""Compares two runs of one rule, which may differ by rounding alone."""

import numpy as np

from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.oracles import noise
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.layout import Vector, largest
from refgrad.certifier.tracing.measures import blockwise
from refgrad.certifier.trial import Trial


def apart(got: Vector, expected: Vector, allowed: Vector | float) -> Vector:
    """Where the two differ by more than is allowed. What is not finite expects nothing."""
    return blockwise(
        lambda a, b, most: np.isfinite(b) & ~(np.abs(a - b) <= most), got, expected, allowed
    )


def usual_rounding(trial: Trial, expected: Vector) -> Vector:
    return trial.inputs.spread(
        lambda leaf: (
            tol.array_ulps(trial.coarsest(leaf)) * largest(expected[leaf.span])
            + tol.floor(leaf.dtype)
        )
    )


def unsteadiness(trial: Trial) -> Vector:
    """What rounding in another order may do, which is as much as the rule's conditioning lets it."""
    cotangents = trial.cotangents[:1]
    measured = noise.unsteadiness(trial, cotangents, trial.rule(cotangents))
    return tol.ULPS * trial.inputs.largest(measured)


def agreement(
    check: str, trial: Trial, got: Vector, expected: Vector, cause: str, *, reordered: bool = True
) -> Certificate:
    """A rule that is compiled anew, or that runs in parallel, may be `reordered`."""
    allowed = usual_rounding(trial, expected)
    wrong = apart(got, expected, allowed)
    if reordered and wrong.any():
        wrong = apart(got, expected, allowed + unsteadiness(trial))
    return Certificate(tuple(witness.findings(check, trial.inputs, wrong, got, expected, cause)))
