"""The rule's gradient is the function's, in every element, for all results and for each alone."""

from dataclasses import replace
from functools import partial

import numpy as np

from refgrad.certifier.checks import eager
from refgrad.certifier.checks.parts import Part, named, parts
from refgrad.certifier.findings import diagnosis, witness
from refgrad.certifier.findings.certificate import SHOWN, Certificate, Finding
from refgrad.certifier.findings.opinions import AUTODIFF, DIFFERENCES, opinions
from refgrad.certifier.oracles import autodiff, by_differences, formula, judging, rounding
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.autodiff import Truth
from refgrad.certifier.oracles.turn import Ruling, Turn
from refgrad.certifier.tracing import jaxprs
from refgrad.certifier.tracing.layout import largest
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    """A solver's rule is that of its limit, so one that fails as it runs is judged there too."""
    result, subject = _in_turns(trial), trial.subject
    if not (result.findings or result.reason):
        return result
    if not any(jaxprs.has_solver(j) for j in (subject.truth.opened, subject.opened_rule) if j):
        return result
    converged = Trial(trial.doubles.converged, trial.args, trial.seed)
    if rounding.shortfall(trial, converged) > tol.GROSS:
        return result
    if (again := _in_turns(converged)).findings:
        return again if result.findings else result
    gradients = trial.rule(trial.cotangents)
    for found in (f for f in result.findings if f.check == "gradient" and f.expected is not None):
        leaf = next(x for x in trial.inputs if (x.argnum, x.path) == (found.argnum, found.path))
        if not abs(found.got - found.expected) <= tol.SOLVER_ERROR * largest(
            gradients[:, leaf.span]
        ):
            reason = (
                f"for {leaf} at {list(found.index or ())}, the rule gives {found.got:.4g}, "
                f"which fits the limit of a loop, but the slope where that stops is "
                f"{found.expected:.4g}. If the limit is meant, tighten the loop's tolerance."
            )
            return replace(again, reason=reason)
    return again


def _in_turns(trial: Trial) -> Certificate:
    outside = _outside_the_domain(trial)
    turn = Turn(trial, trial.cotangents)
    if not outside and (found := _nans(turn) or eager.masked_nans(trial)):
        return Certificate(found, oracles=(DIFFERENCES,))
    truth = autodiff.consult(turn)
    if not outside and (faults := formula.plain_faults(turn, truth)):
        shown = (_finding(turn, truth, ruling) for ruling in faults[:SHOWN])
        others = (witness.of_gradient(turn, ruling, "a wrong term") for ruling in faults[SHOWN:])
        return Certificate((*shown, *others), oracles=(AUTODIFF, DIFFERENCES))
    whole = _judged(turn, truth, Part.WHOLE, bool(outside))
    kinked = truth.hull.kinked if truth.hull else np.broadcast_to(False, trial.inputs.size)
    del truth
    reasons = [outside, whole.reason]
    for part, mask in () if whole.findings else parts(turn, kinked.any()):
        narrower = Turn(trial, trial.cotangents * mask, turn if part is Part.ELEMENTS else None)
        truth = autodiff.consult(narrower)
        if part is Part.ELEMENTS and (truth.hull or truth.blind.any()):
            # Under a few cotangents, samples miss most of a tie. The whole turn has judged it.
            truth = truth.excusing(narrower.claim, kinked | truth.blind)
        result = _judged(narrower, truth, part, bool(outside))
        if result.findings:
            when = f". Here {named(trial, mask)} alone has a cotangent"
            found = tuple(
                replace(f, cause=f.cause.removesuffix(".") + when) for f in result.findings
            )
            return replace(result, findings=found, oracles=whole.oracles)
        reasons.append(result.reason)
    return replace(whole, reason=next(filter(None, reasons), ""))


def _judged(turn: Turn, truth: Truth, part: Part, outside: bool) -> Certificate:
    findings, reasons, resolution = [], [], tol.array_ulps(tol.EPS64)
    for leaf in turn.trial.inputs:
        for ruling in judging.rulings(turn, truth, leaf, with_rounding=part is not Part.ELEMENTS):
            if outside:  # a result that is NaN spoils gradients even with no cotangent
                defined = np.isfinite(turn.got[:, leaf.span]).all(0)
                ruling = replace(ruling, wrong=ruling.wrong & defined)
            if ruling.wrong.any():
                findings.append(_finding(turn, truth, ruling))
                break
            resolution = max(resolution, ruling.resolution)
            if part is not Part.ELEMENTS:
                reasons.append(_undecided(ruling))
            if part is Part.WHOLE:
                reasons.append(_unresolved(ruling))
    spoke = {
        AUTODIFF: not truth.blind.all() or not truth.blind.size,
        DIFFERENCES: truth.vouched or truth.blind.any(),
    }
    return Certificate(
        tuple(findings),
        reason=next(filter(None, reasons), ""),
        oracles=tuple(filter(spoke.get, spoke)),
        resolution=None if findings or np.isinf(resolution) else float(resolution),
    )


def _finding(turn: Turn, truth: Truth, ruling: Ruling) -> Finding:
    cause, said = diagnosis.cause(turn, truth, ruling), partial(opinions, turn, truth, ruling)
    return witness.of_gradient(turn, ruling, cause, opinions=said)


def _nans(turn: Turn) -> tuple[Finding, ...]:
    """A NaN spreads to most of a model. One, where the slope is finite, is proof enough."""
    if not (turn.trial.has_nan_gradient and np.isnan(turn.got).any()):
        return ()
    spoilt = {leaf: np.isnan(turn.got[:, leaf.span]).any(0) for leaf in turn.trial.inputs}
    first, *others = (leaf for leaf, wrong in spoilt.items() if wrong.any())
    offset = int(spoilt[first].argmax())
    if not (proof := by_differences.finite_slope(turn, first, offset)):
        return ()
    found = witness.of_gradient(turn, proof, diagnosis.NAN)
    return (
        replace(
            found, oracles={DIFFERENCES: found.expected}, **witness.extent(first, spoilt[first])
        ),
        *(
            Finding(
                "gradient",
                "NaN",
                index=leaf.index(int(spoilt[leaf].argmax())),
                got=np.nan,
                cotangent=found.cotangent,
                **witness.extent(leaf, spoilt[leaf]),
            )
            for leaf in others
        ),
    )


def _undecided(ruling: Ruling) -> str:
    if ruling.undecided is None or not ruling.undecided.any():
        return ""
    where = f"{ruling.leaf} at {list(ruling.leaf.index(int(ruling.undecided.argmax())))}"
    more = int(ruling.leaf.mask(ruling.undecided).sum()) - 1
    return f"for {where}{f' and {more:,} more' * bool(more)}, {ruling.reason}."


def _unresolved(ruling: Ruling) -> str:
    if ruling.resolution <= tol.COARSEST_RESOLUTION:
        return ""
    return (
        f"in the gradient of {ruling.leaf}, rounding could hide an error of "
        f"{tol.COARSEST_RESOLUTION / 2:.0%}. Try a wider dtype or a better conditioned point, and "
        "give a hidden function a plain version as reference=."
    )


def _outside_the_domain(trial: Trial) -> str:
    """Results that are not finite get no cotangent. That must not leave a gradient untested."""
    values = trial.true_values()
    values[trial.actual_nans] = np.nan
    missing = np.isnan(values)
    untested = values.size and not np.isfinite(values).any() and np.isfinite(trial.x).any()
    if not (missing.any() or untested):
        return ""
    missing |= bool(untested)
    cotangent, oracle = missing[None] * 1.0, trial.doubles.oracle
    if not (trial.rule(cotangent).any() or (oracle and trial.pull(oracle, cotangent).any())):
        return ""
    position = int(missing.argmax())
    leaf = trial.outputs.leaf_at(position)
    return (
        f"{leaf} is {values[position]} at {list(leaf.index(position - leaf.start))}. "
        "Choose arguments inside the function's domain."
    )
