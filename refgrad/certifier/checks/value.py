"""The value under differentiation is the function's, and the function's is the reference's."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from refgrad.certifier.checks import integers
from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.oracles import factors, noise
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.doubles import Double
from refgrad.certifier.tracing.failures import Hidden
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import blockwise, distance, envelope, quantile
from refgrad.certifier.tracing.subject import Traced
from refgrad.certifier.trial import Trial


def check(trial: Trial) -> Certificate:
    subject, doubles, outputs = trial.subject, trial.doubles, trial.outputs
    differentiated, value = (outputs.pack(y) for y in trial.run_rule()[::2])
    cause = "the fwd rule's value differs from the function's"
    result = _compared(trial, differentiated, value, lambda: doubles.fwd, subject.function, cause)
    result = result if result.findings else integers.under_differentiation(trial, cause)
    if result.findings or not (reference := subject.reference):
        return result
    del differentiated
    with reference.must_run():
        expected = trial.evaluate(reference)
    cause, formula = (
        "the value differs from the reference's",
        partial(doubles.values, subject.function),
    )
    result = _compared(trial, value, expected, formula, reference, cause)
    return result if result.findings else integers.against(trial, reference, cause)


def _compared(
    trial: Trial,
    got: Vector,
    expected: Vector,
    formula: Callable[[], Double | Hidden],
    source: Traced,
    cause: str,
) -> Certificate:
    """As for gradients, the rounding and the formula are asked about apart."""
    wrong = suspects = _beyond(trial, got, expected)
    if not suspects.any():
        return Certificate()
    for precision, more in _allowances(trial, source):
        if not (wrong := wrong & _beyond(trial, got, expected, more, precision)).any():
            break
    if wrong.any():
        pass
    elif not ((ours := formula()) and (theirs := trial.doubles.values(source))):
        wrong = _dropped(trial, got, expected, source, suspects)
        if not wrong.any():
            wrong = _leaning(trial, got, expected, source)
            cause += ", by a factor that its elements share"
    else:
        got, expected = trial.values(ours), trial.values(theirs)
        slack = trial.outputs.spread(lambda y: tol.formula_slack(precision[y]))
        allowed = slack * np.abs(expected)
        if (wrong := suspects & _beyond(trial, got, expected, allowed)).any():
            terms = noise.amplification(trial, ours, None)
            typical = trial.outputs.spread(lambda y: quantile(expected[y.span], tol.TYPICAL))
            allowed = np.maximum(allowed, tol.approximation(slack, terms, typical))
            doubt = noise.doubt([ours, theirs], lambda *a, **k: trial.values(*a, **k)[None])
            wrong &= _beyond(trial, got, expected, allowed + doubt + tol.ULPS * tol.EPS32 * terms)
            cause += ". Rounding could hide that, so both were run in float64"
    return Certificate(tuple(witness.findings("value", trial.outputs, wrong, got, expected, cause)))


def _beyond(
    trial: Trial,
    got: Vector,
    expected: Vector,
    more: Vector | float = 0.0,
    precision: dict[Leaf, float] | None = None,
) -> Vector:
    """Which results are further off than is negligible, or than rounding to a `precision` explains.

    The array's largest result excuses nothing if it is out of all proportion, as a mask of -1e9 is.
    """

    def in_block(
        got: Vector, expected: Vector, more: Vector, y: Leaf, top: float, least: float
    ) -> Vector:
        own = np.where(np.isnan(expected), 0, np.abs(expected))
        scale = np.minimum(top, tol.PROPORTION * np.maximum(own, least))
        usual = (
            tol.array_ulps(precision[y]) * scale if precision else tol.negligible(y.eps, own, scale)
        )
        error = distance(got[None], expected[None], y.limit)
        return ~(np.isnan(got) & np.isnan(expected)) & (error > usual + tol.floor(y.dtype) + more)

    wrong, vectors = np.zeros(got.size, bool), (got, expected, np.broadcast_to(more, got.size))
    for y in trial.outputs:
        sizes = largest(expected[y.span]), max(1, quantile(expected[y.span], 1 - tol.TYPICAL))
        wrong[y.span] = blockwise(in_block, *(x[y.span] for x in vectors), y, *sizes)
    return wrong


def _allowances(trial: Trial, source: Traced) -> Iterator[tuple[dict[Leaf, float], Vector | float]]:
    """Each result's precision, and what rounding may do to it besides; the cheapest first."""
    function = trial.subject.function
    unseen = 0.0 if function.opened else function.coarsest
    precision = {y: max(y.eps, unseen) for y in trial.outputs}
    yield precision, 0.0
    size = trial.inputs.spread(lambda x: min(x.eps, max(unseen, tol.EPS32)))
    moved = tol.ULPS * noise.response(trial, lambda x: trial.evaluate(source, x)[None], size)
    yield precision, moved
    for each in dict.fromkeys([source, function]):
        if not (double := trial.doubles.values(each)):
            continue
        values = trial.values(double)
        simulated = tol.ULPS * envelope(
            noise.errors(trial, double, None, rounding=1.0, uniform=unseen)
        )
        for y in trial.outputs:
            felt = largest(simulated[y.span]) / (largest(values[y.span]) or 1)
            precision[y] = max(precision[y], min(felt / tol.ULPS, function.coarsest))
        if each is not source:  # what the reference keeps, the function must not lose altogether
            simulated = np.minimum(simulated, tol.GROSS * trial.outputs.largest(values))
        yield precision, moved + simulated


def _dropped(
    trial: Trial, got: Vector, expected: Vector, source: Traced, suspects: Vector
) -> Vector:
    """The hidden results that keep no digit, where neither cancellation nor an approximation would
    take them all."""
    eps, double = trial.subject.function.coarsest, trial.doubles.values(source)
    typical = trial.outputs.spread(lambda y: quantile(expected[y.span], tol.TYPICAL))
    error = np.abs(got - expected)
    wrong = suspects & (error > np.abs(expected) / 2 + eps * typical)
    if wrong.any() and double:
        return wrong & (error > tol.SAFETY * eps * noise.amplification(trial, double, None))
    return wrong & False


def _leaning(trial: Trial, got: Vector, expected: Vector, source: Traced) -> Vector:
    """The hidden results that are off by a common factor, which rounding would not give them."""
    wrong, double = np.zeros(got.size, bool), trial.doubles.values(source)
    for y in trial.outputs:
        error, rows = (got - expected)[None, y.span], expected[None, y.span]
        sized = np.isfinite(error[0]) & (np.abs(rows[0]) > tol.floor(y.dtype) / y.eps)

        close = np.abs(error[0]) <= tol.ULPS * tol.array_ulps(y.eps) * np.abs(rows[0])

        def simulate(y: Leaf = y) -> list[Vectors]:
            samples = noise.errors(trial, double, None, rounding=1.0) if double else ()
            return [sample[:, y.span] for sample in samples]

        if sized.sum() >= tol.SMALLEST_GROUP:
            whole = factors.Factor(np.flatnonzero(sized), error, rows)
            wrong[y.span], _ = factors.leaning(
                whole, factors.lines(y, sized & close), error, rows, simulate
            )
    return wrong
