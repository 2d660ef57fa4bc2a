"""Compares two runs of one rule, which may differ by rounding alone."""

from collections.abc import Callable

import numpy as np

from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.oracles import noise
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.layout import Layout, Leaf, Vector, largest
from refgrad.certifier.tracing.measures import blockwise
from refgrad.certifier.trial import Trial

type Allowance = Callable[[Leaf], float]


def apart(layout: Layout, got: Vector, expected: Vector, *allowances: Allowance) -> Vector:
    """Where the two differ by more than the allowances' sum. What is not finite expects nothing."""
    wrong = np.zeros(layout.size, bool)
    for leaf in layout:
        most = sum(allowance(leaf) for allowance in allowances)
        wrong[leaf.span] = blockwise(_beyond, got[leaf.span], expected[leaf.span], most)
    return wrong


def _beyond(got: Vector, expected: Vector, most: float) -> Vector:
    return np.isfinite(expected) & ~(np.abs(got - expected, dtype=float) <= most)


def usual_rounding(trial: Trial, expected: Vector) -> Allowance:
    return lambda leaf: (
        tol.array_ulps(trial.coarsest(leaf)) * largest(expected[leaf.span]) + tol.floor(leaf.dtype)
    )


def reordering(trial: Trial) -> Allowance:
    """What rounding in another order may do: as much as the rule's conditioning lets it."""
    measured = noise.unsteadiness(trial, trial.cotangents)
    return lambda leaf: tol.ULPS * largest(measured[leaf.span])


def agreement(
    check: str, trial: Trial, got: Vector, expected: Vector, cause: str, *, reordered: bool = True
) -> Certificate:
    """A rule that is compiled anew, or that runs in parallel, may be `reordered`."""
    usual = usual_rounding(trial, expected)
    wrong = apart(trial.inputs, got, expected, usual)
    if reordered and wrong.any():
        wrong = apart(trial.inputs, got, expected, usual, reordering(trial))
    return Certificate(tuple(witness.findings(check, trial.inputs, wrong, got, expected, cause)))
