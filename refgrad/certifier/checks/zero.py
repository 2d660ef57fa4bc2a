"""A zero cotangent gives a zero gradient."""

import numpy as np

from refgrad.certifier import witness
from refgrad.certifier.certificate import Certificate
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    got = trial.inputs.pack(trial.at_zero_cotangent[1], dual=True)[None]
    wrong = (got[0] != 0) & np.isfinite(trial.got).all(0)  # 0 times an infinite slope may be NaN
    cause = (
        "a zero cotangent must give zero: look for an added term, or a division by the cotangent"
    )
    found = witness.findings(
        "zero", trial.inputs, wrong, got, np.broadcast_to(0.0, got.shape), cause
    )
    return Certificate(tuple(found))
