"""The same call gives the same gradient, up to the order in which a device adds."""

from refgrad.certifier.checks.agreement import agreement
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    first, again = trial.rule(trial.cotangents[[0, 0]])
    cause = "two identical calls differ: look for hidden state, a race or uninitialised memory"
    reordered = trial.subject.device.platform != "cpu"
    return agreement("repeatability", trial, again, first, cause, reordered=reordered)
