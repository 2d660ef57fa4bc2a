"""Compares two runs of one rule, which may differ by rounding alone."""

import numpy as np

from refgrad.certifier import witness
from refgrad.certifier.certificate import Certificate
from refgrad.certifier.comparison import ULPS, array_ulps
from refgrad.certifier.layout import Vector, scale_of
from refgrad.certifier.trial import Trial


def agreement(
    check: str,
    trial: Trial,
    got: Vector,
    expected: Vector,
    cause: str,
    *,
    recompiled: bool = True,
    floor: Vector | float = 0.0,
) -> Certificate:
    """A `recompiled` rule may round otherwise, which shows as much as its conditioning lets it."""
    wrong = (got != expected) & np.isfinite(expected)
    if wrong.any():
        scale = trial.inputs.largest(np.maximum(scale_of(trial.got), scale_of(expected[None])))
        tolerance = array_ulps(trial.subject.eps) * scale + trial.floor + floor
        wrong &= ~(np.abs(got - expected) <= tolerance)
        if recompiled and wrong.any():
            wrong &= ~(
                np.abs(got - expected)
                <= tolerance + ULPS * trial.inputs.largest(trial.unsteadiness)
            )
    found = witness.findings(check, trial.inputs, wrong, got[None], expected[None], cause)
    return Certificate(tuple(found))
