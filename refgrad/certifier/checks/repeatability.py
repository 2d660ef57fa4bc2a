"""The same call gives the same gradient, up to the order in which a device adds."""

from refgrad.certifier.agreement import agreement
from refgrad.certifier.certificate import Certificate
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    again = trial.rule(trial.cotangents[:1])[0]
    cause = "two identical calls differ: look for hidden state, a race or uninitialised memory"
    unordered = trial.subject.device.platform != "cpu"
    return agreement("repeatability", trial, again, trial.got[0], cause, recompiled=unordered)
