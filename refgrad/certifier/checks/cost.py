"""The rule is not far more expensive than plain autodiff, by the compiler's own count."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from refgrad.certifier.findings.certificate import Certificate, Cost, Finding
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing import jaxprs
from refgrad.certifier.tracing.opening import opened
from refgrad.certifier.tracing.program import Flat, residual_bytes, with_pullback
from refgrad.certifier.trial import Trial
from refgrad.core.walker import Walker, live

WORDS = {"flops": "FLOPs", "bytes": "bytes moved", "residual_bytes": "bytes saved"}


def check(trial: Trial) -> Certificate:
    subject = trial.subject
    autodiff = trial.doubles.oracle and trial.doubles.plain(subject.truth)
    if subject.rule.jaxpr is None or not autodiff:
        return Certificate(
            reason="cost needs plain autodiff to compare with: pass a plain version as reference=."
        )
    rule, plain = _cost(trial, subject.function.function), _cost(trial, autodiff)
    data = sum(x.size * x.dtype.itemsize for x in (*trial.inputs, *trial.outputs))
    least = {
        "flops": trial.inputs.size + trial.outputs.size,
        "bytes": data,
        "residual_bytes": data / 2,
    }
    findings = []
    for count, factor in tol.WASTEFUL.items():
        got, expected = getattr(rule, count), getattr(plain, count)
        if got > factor * max(expected, least[count]) + tol.OVERHEAD:
            cause = (
                f"right but wasteful: {got:,.0f} {WORDS[count]} against autodiff's "
                f"{expected:,.0f}. Look for a Jacobian that is built, or a needless broadcast"
            )
            findings.append(Finding("cost", cause, got=got, expected=expected))
    return Certificate(tuple(findings), costs={"rule": rule, "autodiff": plain})


def _cost(trial: Trial, function: Flat) -> Cost:
    """The compiler counts a loop's body once, so each further turn is added here."""
    subject = trial.subject
    args = trial.variables, trial.constants, trial.cotangent_arrays(trial.cotangents[0])
    with subject.on_device():
        traced = jax.jit(with_pullback(function)).trace(*args)
        counts = _compiled_counts(traced)
        if plain := opened(traced.jaxpr, subject.device):
            counts += _further_turns(plain, _turns_taken(plain, jax.tree.leaves(args)))
        flops, moved = counts.tolist()
        return Cost(flops, moved, residual_bytes(function, *subject.example))


def _compiled_counts(traced: Any) -> np.ndarray:
    counts = traced.lower().compile().cost_analysis() or {}
    return np.array([counts.get("flops", 0.0), counts.get("bytes accessed", 0.0)]).clip(0)


def _further_turns(jaxpr: Jaxpr, turns: Counter[int], runs: int = 1) -> np.ndarray:
    """The counts of every turn of every loop but its first, when `jaxpr` itself runs so often."""
    counts = np.zeros(2)
    for eqn in live(jaxpr):
        inner = runs
        if eqn.primitive.name in ("scan", "while"):
            body = eqn.params["jaxpr" if "length" in eqn.params else "body_jaxpr"]
            inner = runs * eqn.params["length"] if "length" in eqn.params else turns[id(body)]
            if inner > runs:
                types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in body.in_avals]
                once = jax.jit(lambda *args, body=body: Walker().run(body, args)).trace(*types)
                counts += (inner - runs) * _compiled_counts(once)
        for each in jaxprs_in_params(eqn.params):
            counts += _further_turns(each, turns, inner)
    return counts


def _turns_taken(jaxpr: Jaxpr, args: list) -> Counter[int]:
    """How often the body of each `while` runs at this point, by its id."""
    turns: Counter[int] = Counter()

    class Counting(Walker):
        bodies: tuple[int, ...] = ()

        def loop(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
            self.bodies += (id(eqn.params["body_jaxpr"]),)
            return super().loop(eqn, inputs)

        def inside(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
            if id(jaxpr) in self.bodies:
                jax.debug.callback(lambda: turns.update([id(jaxpr)]))
            return self.run(jaxpr, args)

    if jaxprs.uses(jaxpr, "while"):
        jax.block_until_ready(jax.jit(lambda *args: Counting().run(jaxpr, args))(*args))
        jax.effects_barrier()
    return turns
