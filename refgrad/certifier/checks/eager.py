"""The rule gives the same gradient op by op as it does compiled."""

import jax
import numpy as np

from refgrad.certifier.checks.agreement import agreement
from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.tracing import jaxprs
from refgrad.certifier.tracing.failures import Raised, users_code
from refgrad.certifier.tracing.layout import Vector
from refgrad.certifier.tracing.program import with_pullback
from refgrad.certifier.trial import Trial
from refgrad.core.walker import equations


def check(trial: Trial) -> Certificate:
    cause = "eager and compiled runs differ: look for Python state, or a test for tracers"
    return agreement("eager", trial, *_both_ways(trial), cause)


def masked_nans(trial: Trial) -> tuple[Finding, ...]:
    """The NaNs that only XLA's treatment of a mask keeps out. The oracle shows when to look."""
    program, oracle = trial.subject.truth.opened, trial.doubles.oracle
    if not (program and oracle and any(map(jaxprs.is_mask, equations(program)))):
        return ()
    if not np.isnan(trial.pull(oracle, trial.cotangents[:1])).any():
        return ()
    try:
        got, expected = _both_ways(trial)
    except Raised:  # some functions run under jit alone
        return ()
    wrong, cause = np.isnan(got) & np.isfinite(expected), "NaN without jit, though not with it"
    return tuple(witness.findings("eager", trial.inputs, wrong, got, expected, cause))


def _both_ways(trial: Trial) -> tuple[Vector, Vector]:
    cotangents = trial.cotangent_arrays(trial.cotangents[0])
    with trial.subject.on_device(), users_code():
        variables, constants = jax.device_put((trial.variables, trial.constants))
        _, got = with_pullback(trial.subject.function.unjitted)(variables, constants, cotangents)
    return trial.inputs.pack(got, dual=True), trial.rule(trial.cotangents[:1])[0]
