"""Compares two runs of one rule, which may differ by rounding alone."""

import numpy as np

from refgrad.certifier import witness
from refgrad.certifier.certificate import Certificate
from refgrad.certifier.comparison import ULPS, array_ulps
from refgrad.certifier.layout import Vector, Vectors, scale_of
from refgrad.certifier.rounding import scatter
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
            wrong &= ~(np.abs(got - expected) <= tolerance + ULPS * _unsteadiness(trial))
    found = witness.findings(check, trial.inputs, wrong, got[None], expected[None], cause)
    return Certificate(tuple(found))


def _unsteadiness(trial: Trial) -> Vector:
    """How much each array's gradient moves when the inputs move by an ulp."""
    cotangents = trial.cotangent_arrays(trial.cotangents[0])

    def change(x: Vector) -> Vectors:
        _, gradient, _ = trial.subject.rule(trial.inputs.narrowed(x), trial.constants, cotangents)
        return trial.inputs.pack(gradient, dual=True)[None] - trial.got[0]

    return trial.inputs.largest(scatter(trial, change, trial.subject.eps))
