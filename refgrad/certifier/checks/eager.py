"""The rule gives the same gradient op by op as it does compiled."""

import jax

from refgrad.certifier.agreement import agreement
from refgrad.certifier.certificate import Certificate
from refgrad.certifier.subject import with_pullback
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    with trial.subject.on_device():
        variables, constants = jax.device_put((trial.variables, trial.constants))
        cotangents = trial.cotangent_arrays(trial.cotangents[0])
        _, got = with_pullback(trial.subject.function.unjitted)(variables, constants, cotangents)
    cause = "eager and compiled runs differ: look for Python state, or a test for tracers"
    return agreement("eager", trial, trial.inputs.pack(got, dual=True), trial.got[0], cause)
