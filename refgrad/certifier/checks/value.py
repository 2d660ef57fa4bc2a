"""The value under differentiation is the function's, and the function's is the reference's."""

from collections.abc import Callable, Iterator

import numpy as np

from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.oracles import noise
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.doubles import Double
from refgrad.certifier.tracing.failures import Hidden, Raised
from refgrad.certifier.tracing.layout import Leaf, Vector, largest
from refgrad.certifier.tracing.measures import blockwise, distance, envelope, quantile
from refgrad.certifier.tracing.subject import Traced
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    subject, doubles, outputs = trial.subject, trial.doubles, trial.outputs
    differentiated, value = (outputs.pack(y) for y in trial.run_rule()[::2])
    cause = "the fwd rule's value differs from the function's"
    result = _compared(trial, differentiated, value, lambda: doubles.fwd, subject.function, cause)
    if result.findings or not (reference := subject.reference):
        return result
    del differentiated
    with reference.must_run():
        expected = trial.evaluate(reference)
    cause = "the value differs from the reference's"
    return _compared(
        trial, value, expected, lambda: doubles.values(subject.function), reference, cause
    )


def _compared(
    trial: Trial,
    got: Vector,
    expected: Vector,
    formula: Callable[[], Double | Hidden],
    source: Traced,
    cause: str,
) -> Certificate:
    """As for gradients, the rounding and the formula are asked about apart."""
    wrong = suspects = _beyond(
        trial, got, expected, lambda y: tol.array_ulps(min(y.eps, tol.EPS32))
    )
    if not suspects.any():
        return Certificate()
    for share, more in _allowances(trial, source):
        if not (wrong := wrong & _beyond(trial, got, expected, share, more)).any():
            break
    if not wrong.any() and (ours := formula()) and (theirs := trial.doubles.values(source)):
        got, expected = trial.values(ours), trial.values(theirs)
        slack = tol.formula_slack(trial.subject.function.coarsest)
        if (wrong := suspects & _beyond(trial, got, expected, lambda y: slack)).any():
            doubt = noise.doubt([ours, theirs], lambda *a, **k: trial.values(*a, **k)[None])
            rounding = tol.ULPS * tol.EPS32 * noise.amplification(trial, ours, None)
            wrong &= _beyond(trial, got, expected, lambda y: slack, doubt + rounding)
            cause += ", by less than rounding could, but also when both run in float64"
    return Certificate(tuple(witness.findings("value", trial.outputs, wrong, got, expected, cause)))


def _beyond(
    trial: Trial,
    got: Vector,
    expected: Vector,
    share: Callable[[Leaf], float],
    more: Vector | float = 0.0,
) -> Vector:
    """A result may be off by a share of its array's largest, unless that is out of all proportion
    to it, as a mask of -1e9 is."""
    wrong, more = np.zeros(got.size, bool), np.broadcast_to(more, got.size)
    for y in trial.outputs:
        top = largest(expected[y.span])
        ordinary = max(1, quantile(expected[y.span], 1 - tol.TYPICAL))

        def in_block(
            got: Vector, expected: Vector, more: Vector, y=y, top=top, ordinary=ordinary
        ) -> Vector:  # type: ignore[no-untyped-def]
            scale = np.minimum(top, tol.PROPORTION * np.fmax(np.abs(expected), ordinary))
            allowed = share(y) * scale + tol.floor(y.dtype) + more
            both_nan = np.isnan(got) & np.isnan(expected)
            return ~both_nan & (distance(got[None], expected[None], y.limit) > allowed)

        wrong[y.span] = blockwise(in_block, got[y.span], expected[y.span], more[y.span])
    return wrong


def _allowances(
    trial: Trial, source: Traced
) -> Iterator[tuple[Callable[[Leaf], float], Vector | float]]:
    """What rounding may do to each value, the cheapest estimate first."""
    function = trial.subject.function

    def share(y: Leaf) -> float:
        return tol.array_ulps(y.eps if function.opened else function.coarsest)

    yield share, 0.0
    moved = tol.ULPS * envelope(_moves(trial, source))
    yield share, moved
    for each in dict.fromkeys([function, source]):
        if double := trial.doubles.values(each):
            uniform = 0.0 if function.opened else function.coarsest
            samples = noise.errors(trial, double, None, casts=1.0, arithmetic=1.0, uniform=uniform)
            simulated = envelope(samples)
            yield share, moved + tol.ULPS * simulated
            felt = {
                y: largest(simulated[y.span]) / (largest(trial.values(double)[y.span]) or 1)
                for y in trial.outputs
            }
            yield (
                (
                    lambda y, felt=felt: tol.array_ulps(
                        float(np.clip(felt[y], y.eps, function.coarsest))
                    )
                ),
                moved + tol.ULPS * simulated,
            )


def _moves(trial: Trial, source: Traced) -> Iterator[np.ndarray]:
    """What an ulp in the inputs does to the values."""
    centre = trial.evaluate(source)[None]
    yield np.zeros_like(centre)
    for salt in noise.SALTS:
        try:
            yield (
                trial.evaluate(
                    source, noise.shaken(trial.x, trial.inputs.spread(lambda x: x.eps), salt)
                )
                - centre
            )
        except Raised:  # it ran at the point itself, so this move has left its domain
            continue
