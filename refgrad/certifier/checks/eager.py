"""The rule gives the same gradient op by op as it does compiled."""

import jax

from refgrad.certifier.checks.agreement import agreement
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.tracing.failures import users_code
from refgrad.certifier.tracing.program import with_pullback
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    cotangents = trial.cotangent_arrays(trial.cotangents[0])
    with trial.subject.on_device(), users_code():
        variables, constants = jax.device_put((trial.variables, trial.constants))
        _, got = with_pullback(trial.subject.function.unjitted)(variables, constants, cotangents)
    (expected,) = trial.rule(trial.cotangents[:1])
    cause = "eager and compiled runs differ: look for Python state, or a test for tracers"
    return agreement("eager", trial, trial.inputs.pack(got, dual=True), expected, cause)
