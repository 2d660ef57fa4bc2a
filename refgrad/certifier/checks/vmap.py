"""Under `vmap`, each member of a batch gets its own gradient, and shared arguments the sum."""

import jax

from refgrad.certifier.checks.batches import check_batch
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    subject = trial.subject
    axes = [0] + [None] * (len(trial.variables) - 1)
    batched = jax.vmap(subject.function.function, in_axes=(axes, None))
    cause = "the gradient under vmap differs from that of separate calls"
    return check_batch("vmap", trial, 3, batched, cause, subject.on_device)
