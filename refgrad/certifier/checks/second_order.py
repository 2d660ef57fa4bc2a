"""The rule's own derivative is right: its pullback is certified as a function in its own right."""

from dataclasses import replace
from typing import Any

from refgrad.certifier.checks.derived import certify_derived, derived_trial
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.tracing.program import Flat, with_pullback
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    result = certify_derived("second order", derived(trial), trial.inputs.leaves)
    return replace(result, reason=result.reason and f"at second order, {result.reason}")


def derived(trial: Trial) -> Trial:
    def pullback_of(function: Flat) -> Any:
        return lambda variables, cotangent, constants: with_pullback(function)(
            variables, constants, cotangent
        )[1]

    plain = trial.doubles.oracle and trial.doubles.plain(trial.subject.truth)
    return derived_trial(
        trial,
        pullback_of(trial.subject.function.function),
        (trial.variables, trial.cotangent_arrays(trial.cotangents[0]), trial.constants),
        surrogate=pullback_of(plain) if plain else None,
        argnums=(0, 1),
    )
