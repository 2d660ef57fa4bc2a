"""The forward and backward passes lower for every accelerator. They are not run there."""

import jax

from refgrad.certifier.certificate import Certificate, Finding
from refgrad.certifier.trial import Trial

PLATFORMS = ("cuda", "rocm", "tpu")


def check(trial: Trial) -> Certificate:
    subject = trial.subject
    pullback = jax.jit(subject.rule.function)
    findings = []
    for platform in PLATFORMS:
        try:
            export = jax.export.export(pullback, platforms=[platform])
            export(*subject.example, subject.example_cotangents)
        except Exception as error:
            findings.append(Finding("lowering", f"it does not lower for {platform}: {error}"))
    return Certificate(tuple(findings))
