"""The forward and backward passes lower for every accelerator. They are not run there."""

import jax

from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.tracing.failures import Raised, users_code
from refgrad.certifier.trial import Trial

PLATFORMS = ("cuda", "rocm", "tpu")


def check(trial: Trial) -> Certificate:
    subject = trial.subject
    with users_code():
        traced = jax.jit(subject.rule.function).trace(*subject.pullback_example)
    findings = []
    for platform in PLATFORMS:
        try:
            with users_code():
                traced.lower(lowering_platforms=(platform,))
        except Raised as error:
            findings.append(Finding("lowering", f"it does not lower for {platform}: {error}"))
    return Certificate(tuple(findings))
