"""Runs the rule on a batch of calls that share all but their first array."""

import numpy as np

from refgrad.certifier.checks.agreement import agreement
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.tracing.failures import users_code
from refgrad.certifier.tracing.program import Context, Flat, Program, with_pullback
from refgrad.certifier.trial import Trial


def check_batch(
    check: str, trial: Trial, size: int, batched: Flat, cause: str, context: Context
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
    with users_code():
        _, (each, *summed) = Program(with_pullback(batched), args, context)(*args)
    span, separate = trial.inputs.leaves[0].span, trial.rule(trial.cotangents)
    for member, row in zip(np.asarray(each), rows):
        got, expected = trial.inputs.pack([member, *summed], dual=True), separate[rows].sum(0)
        expected[span] = separate[row, span]
        if (result := agreement(check, trial, got, expected, cause)).findings:
            return result
    return Certificate()
