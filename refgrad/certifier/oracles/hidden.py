"""Judges a rule that cannot be run in double precision, such as a callback or a foreign kernel.

It has not shown its formula, so a small element is not excused by a large neighbour. Each must be
within what rounding does to autodiff there, and together they must show no common factor.
"""

from functools import partial
from itertools import chain

import numpy as np

from refgrad.certifier.oracles import factors, noise, rounding
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.autodiff import Truth
from refgrad.certifier.oracles.turn import Ruling, Turn, differs
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import distance, envelope, scale_of

UNCLEAR = (
    "the gradient is off by more than is usual. Rounding might explain that, but the rule cannot "
    "be run in float64 to tell. Try a wider dtype, or a point further from any kink"
)


def judge(turn: Turn, truth: Truth, leaf: Leaf, judged: Vector) -> Ruling:
    got, expected = turn.got[:, leaf.span], truth.expected[:, leaf.span]
    eps, floor = turn.precision(leaf), tol.floor(leaf.dtype)
    error, own = distance(got, expected, leaf.limit), scale_of(expected)
    relative = min(tol.ULPS * eps, max(tol.GROSS, leaf.eps))
    allowed = relative * own + floor + truth.margin(leaf)
    close = error <= allowed
    wrong = judged & differs(leaf, got, expected) & ~close
    undecided = np.zeros_like(wrong)
    if wrong.any():
        simulated = _simulated(turn, leaf)
        vanishes = rounding.vanishes(turn, truth, leaf)
        most = np.inf if vanishes else tol.GROSS * largest((turn.whole or turn).got)
        wrong &= error > allowed + np.minimum(simulated, most)
        if wrong.any() and turn.plain is not None:  # long sums and library routines
            plain = tol.ULPS * largest(turn.plain[:, leaf.span] - expected)
            wrong &= error > np.minimum(plain, tol.APPROXIMATION * own + simulated)
        allowed = allowed + tol.SAFETY * simulated + (turn.touchiness + turn.drift)[leaf.span]
        long_sum = max(tol.array_ulps(eps), tol.LONG_SUM_ULPS * min(eps, tol.EPS32))
        unclear = allowed + np.minimum(tol.GROSS * own, long_sum * largest(expected))
        undecided = wrong & ((error <= unclear) | _saturated(turn, leaf, error, own))
        wrong &= ~undecided
    if wrong.any():
        return Ruling(leaf, "formula", wrong, expected, allowed)

    if truth.hull:
        undecided |= truth.hull.excessive[leaf.span]

    sized = judged & np.isfinite(expected).all(0) & np.isfinite(got).all(0) & (own > floor)
    finest = np.min(np.maximum(allowed / own, tol.array_ulps(eps)), where=sized, initial=np.inf)
    if finest <= tol.BIAS or turn.whole:
        pass
    elif not (judged & (own > 0)).any() or rounding.vanishes(turn, truth, leaf):
        finest = tol.BIAS
    elif sized.any():
        whole = factors.Factor(np.flatnonzero(sized), got - expected, expected)
        # Runs of like inputs may all be saturated, so they take only the elements that are close.
        runs = factors.runs(sized & close, turn.trial.x[leaf.span], own)
        parts = chain(runs, factors.lines(leaf, sized & (error <= tol.ULPS * tol.GROSS * own)))
        simulate = partial(_autodiffs_errors, turn, leaf)
        wrong, unusual = factors.leaning(whole, parts, got - expected, expected, simulate)
        finest, undecided = min(finest, whole.usual), undecided | unusual
    return Ruling(leaf, "formula", wrong, expected, allowed, 2 * finest, undecided, UNCLEAR)


def _saturated(turn: Turn, leaf: Leaf, error: Vector, own: Vector) -> Vector:
    """Where a slope fades that float32 loses beside the largest, in any units: as `1 - y` does."""
    fine, steps = tol.array_ulps(min(leaf.eps, tol.EPS32)), turn.trial.steps[leaf.span]
    small = (error <= fine * largest(own)) & (error * steps <= fine * largest(own * steps))
    return small & (error <= own)


def _simulated(turn: Turn, leaf: Leaf) -> Vector:
    """What autodiff would lose if each of its operations were as coarse as this gradient."""
    amplified = [turn.oracle_amplification] + [
        noise.amplification(turn.trial, double, turn.cotangents)
        for double in turn.doubles.yardsticks
    ]
    return turn.precision(leaf) * envelope(x[None, leaf.span] for x in amplified)


def _autodiffs_errors(turn: Turn, leaf: Leaf) -> list[Vectors]:
    return [
        sample[:, leaf.span]
        for double in turn.doubles.yardsticks
        for sample in noise.errors(turn.trial, double, turn.cotangents, rounding=1.0)
    ]
