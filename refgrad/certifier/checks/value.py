"""The value under differentiation is the function's, and the function's is the reference's."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from refgrad.certifier import witness
from refgrad.certifier.certificate import Certificate
from refgrad.certifier.comparison import ULPS, array_ulps
from refgrad.certifier.layout import Vector, quantile
from refgrad.certifier.rounding import scatter
from refgrad.certifier.subject import Traced
from refgrad.certifier.trial import NUDGE, Trial, underflow

PROPORTION = 2**6


def check(trial: Trial) -> Certificate:
    subject = trial.subject
    differentiated, _, plain = trial.at_zero_cotangent
    got, value = trial.outputs.pack(differentiated), trial.outputs.pack(plain)
    pairs = [(got, value, subject.function, "the fwd rule's value differs from the function's")]
    if reference := subject.reference:
        expected = trial.evaluate(reference, trial.x)
        pairs.append((value, expected, reference, "the value differs from the reference's"))
    for got, expected, source, cause in pairs:
        wrong = _differs(trial, got, expected, source)
        if wrong.any():
            found = witness.findings(
                "value", trial.outputs, wrong, got[None], expected[None], cause
            )
            return Certificate(tuple(found))
    return Certificate()


def _differs(trial: Trial, got: Vector, expected: Vector, source: Traced) -> Vector:
    limit = trial.outputs.spread(lambda y: float(jnp.finfo(y.dtype).max))
    overflows = np.isinf(got) & (np.sign(got) * expected >= limit)
    wrong = ~((got == expected) | (np.isnan(got) & np.isnan(expected)) | overflows)
    error, allowed = np.abs(got - expected), allowances(trial, expected, source)
    while wrong.any() and (allowance := next(allowed, None)) is not None:
        wrong &= ~(error <= allowance)
    return wrong


def allowances(trial: Trial, expected: Vector, source: Traced) -> Iterator[Vector]:
    """What rounding may do to each value, the cheapest estimate first."""
    outputs, eps = trial.outputs, trial.subject.output_eps
    # A result may be as far off as its array's largest, unless that is out of all proportion to
    # it, as a mask of -1e9 is.
    ordinary = outputs.spread(lambda y: max(1, quantile(expected[y.span], 0.25)))
    scale = np.minimum(outputs.largest(expected), PROPORTION * np.fmax(np.abs(expected), ordinary))
    basic = array_ulps(eps) * scale + outputs.spread(underflow)
    yield basic
    centre = trial.evaluate(source, trial.x)
    moved = scatter(trial, lambda x: trial.evaluate(source, x)[None] - centre, trial.subject.eps)
    yield basic + ULPS * moved
    if jittered := source.jittered:
        noise = scatter(trial, lambda x: trial.values(jittered, x)[None] - centre, NUDGE)
        yield basic + ULPS * (moved + noise * eps / trial.subject.jitter)
