"""What each oracle says about the one element that a report shows."""

from typing import Any

import numpy as np

from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.autodiff import Truth
from refgrad.certifier.oracles.differences import Differences, Slope
from refgrad.certifier.oracles.turn import Ruling, Turn

AUTODIFF = "autodiff"
DIFFERENCES = "finite differences"
FORMULA = "the rule in float64"


def opinions(turn: Turn, truth: Truth, ruling: Ruling, row: int, offset: int) -> dict[str, Any]:
    if ruling.leaf.width > 1:
        return {}
    trial, position = turn.trial, ruling.leaf.start + offset
    got, claim, expected = (
        turn.got[row, position],
        turn.claim[row, position],
        ruling.expected[row, offset],
    )
    said: dict[str, Any] = dict.fromkeys([AUTODIFF, DIFFERENCES], "abstains")
    if turn.doubles.oracle and not truth.blind[position]:
        said[AUTODIFF] = trial.pull(turn.doubles.oracle, turn.cotangents[row, None])[
            0, position
        ].item()
    slope = _slope(turn, row, position, expected)
    if slope.error[0] < max(abs(slope.value[0]), abs(got), slope.gap[0]):
        said[DIFFERENCES] = f"{slope.value[0]:.8g} ± {slope.bound[0]:.1g}"
    if abs(got - claim) > tol.GROSS * abs(claim - expected):  # rounding blurs the fault
        said[FORMULA] = claim.item()
    return said


def _slope(turn: Turn, row: int, position: int, expected: float) -> Slope:
    """The cheapest measurement that agrees with what is expected, or else the most careful."""
    trial, cotangent = turn.trial, turn.cotangents[row, None]
    direction = np.zeros(trial.inputs.size)
    unit = direction[position] = trial.steps[position] or 1.0
    claim, wanted = np.array([expected * unit]), tol.AGREEMENT * abs(expected) * unit
    differences = Differences(trial, cotangent)
    fine, coarse = (differences.quotient(direction, n * tol.QUICK_STEP) for n in (1, 2))
    if max(abs(fine - claim), abs(coarse - claim)) < wanted:
        return Slope(fine / unit, np.array([wanted / unit]), np.zeros(1))
    slope = differences.slope(direction, claim, wanted)
    if slope.contradicts(claim, wanted).any():
        slope = Differences(trial, cotangent, careful=True).slope(direction, claim, wanted)
    return Slope(*slope.fields / unit)
