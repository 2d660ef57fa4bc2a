"""The rule is not far more expensive than plain autodiff, by the compiler's own count."""

import jax

from refgrad.certifier.arguments import Flat
from refgrad.certifier.certificate import Certificate, Cost, Finding
from refgrad.certifier.subject import Subject, residual_bytes, with_pullback
from refgrad.certifier.trial import Trial

# A rule may trade one resource for another, or spend a constant factor on accuracy. It is
# wasteful once a count is this many times autodiff's, and too large to be mere overhead.
WASTEFUL = {"flops": 8.0, "bytes": 4.0, "residual_bytes": 4.0}
OVERHEAD = 2**15
WORDS = {"flops": "FLOPs", "bytes": "bytes moved", "residual_bytes": "bytes saved"}


def check(trial: Trial) -> Certificate:
    subject = trial.subject
    if subject.rule.jaxpr is None or subject.truth.stripped is None:
        return Certificate(
            reason="cost needs plain autodiff to compare with: pass a plain version as reference=."
        )
    rule, plain = _cost(subject, subject.function.function), _cost(subject, subject.truth.stripped)
    data = sum(x.size * x.dtype.itemsize for x in (*trial.inputs, *trial.outputs))
    least = {
        "flops": trial.inputs.size + trial.outputs.size,
        "bytes": data,
        "residual_bytes": data / 2,
    }
    findings = []
    for count, factor in WASTEFUL.items():
        got, expected = getattr(rule, count), getattr(plain, count)
        if got > factor * max(expected, least[count]) + OVERHEAD:
            cause = (
                f"right but wasteful: {got:,.0f} {WORDS[count]} against autodiff's "
                f"{expected:,.0f}. Look for a Jacobian that is built, or a needless broadcast"
            )
            findings.append(Finding("cost", cause, got=got, expected=expected))
    return Certificate(tuple(findings), costs={"rule": rule, "autodiff": plain})


def _cost(subject: Subject, function: Flat) -> Cost:
    with subject.on_device():
        lowered = jax.jit(with_pullback(function)).lower(
            *subject.example, subject.example_cotangents
        )
        counts = lowered.compile().cost_analysis() or {}
        saved = residual_bytes(function, *subject.example)
    return Cost(counts.get("flops", 0.0), counts.get("bytes accessed", 0.0), saved)
