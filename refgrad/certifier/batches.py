"""Runs the rule on a batch of calls that share all but their first array."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refgrad.certifier.agreement import agreement
from refgrad.certifier.arguments import Flat
from refgrad.certifier.certificate import Certificate
from refgrad.certifier.program import Program
from refgrad.certifier.subject import with_pullback
from refgrad.certifier.trial import Trial


def check_batch(
    check: str, trial: Trial, size: int, batched: Flat, cause: str, context: Callable[[], Any]
) -> Certificate:
    """`batched` maps over the first variable and every result. The other variables' cotangents
    must be the sum over the batch."""
    first, *shared = trial.variables
    rows = np.arange(size) % len(trial.cotangents)
    cotangents = [
        np.stack(parts) for parts in zip(*map(trial.cotangent_arrays, trial.cotangents[rows]))
    ]
    stacked = np.stack([np.asarray(first, trial.inputs.leaves[0].dtype)] * size)
    args = [stacked, *shared], trial.constants, cotangents
    _, (each, *summed) = Program(with_pullback(batched), args, context)(*args)
    span = trial.inputs.leaves[0].span
    for member, row in zip(np.asarray(each), rows):
        got, expected = trial.inputs.pack([member, *summed], dual=True), trial.got[rows].sum(0)
        expected[span] = trial.got[row, span]
        if (result := agreement(check, trial, got, expected, cause)).findings:
            return result
    return Certificate()
