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
    for careful in (False, True):
        slope = _slope(turn, row, position, expected, careful)
        if not slope.contradicts(expected, tol.AGREEMENT * abs(expected)).any():
            break
    if slope.error[0] < max(abs(slope.value[0]), abs(got), slope.gap[0]):
        said[DIFFERENCES] = f"{slope.value[0]:.8g} ± {slope.bound[0]:.1g}"
    if abs(got - claim) > tol.GROSS * abs(claim - expected):  # rounding blurs the fault
        said[FORMULA] = claim.item()
    return said


def _slope(turn: Turn, row: int, position: int, expected: float, careful: bool) -> Slope:
    trial, direction = turn.trial, turn.trial.steps
    unit = direction[position] or 1.0
    direction[:] = 0
    direction[position] = unit
    differences = Differences(trial, turn.cotangents[row, None], careful)
    wanted = tol.AGREEMENT * abs(expected) * unit
    return Slope(*differences.slope(direction, np.array([expected * unit]), wanted).fields / unit)
