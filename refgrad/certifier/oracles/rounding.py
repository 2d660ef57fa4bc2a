"""The second question: is the rounding acceptable? The rule is compared with its own formula.

The yardstick is what the function's own dtypes do to plain autodiff, operation by operation. So
each result and each argument has its own precision.
"""

from collections.abc import Iterator

import numpy as np

from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.autodiff import Truth
from refgrad.certifier.oracles.turn import Ruling, Turn
from refgrad.certifier.tracing.jaxprs import spacing
from refgrad.certifier.tracing.layout import Leaf, Vector, largest
from refgrad.certifier.tracing.measures import blockwise, distance, scale_of
from refgrad.certifier.trial import Trial


def judge(turn: Turn, truth: Truth, leaf: Leaf) -> Ruling:
    got, exact = turn.got[:, leaf.span], turn.claim[:, leaf.span]
    wrong = np.ones(got.shape[1], bool)
    for allowed in _allowances(turn, truth, leaf):
        wrong &= blockwise(
            lambda a, b, most: distance(a, b, leaf.limit) > most, got, exact, allowed
        )
        if not wrong.any():
            break
    short = largest(turn.truncation[leaf.span]) / (largest(exact) or 1)
    return Ruling(leaf, "rounding", wrong | _lost(turn, leaf), exact, resolution=2 * short)


def _allowances(turn: Turn, truth: Truth, leaf: Leaf) -> Iterator[Vector | float]:
    """Any of these excuses an error. The cheapest to measure come first."""
    top, floor = largest(turn.claim[:, leaf.span]), tol.floor(leaf.dtype)
    yield tol.array_ulps(leaf.eps) * top + floor
    basic = floor + turn.conditioning[leaf.span] + _truncation(turn, leaf)
    yield basic + tol.array_ulps(leaf.eps) * top
    yield (basic := basic + tol.array_ulps(turn.precision(leaf)) * top)
    # A gradient that has lost every digit is wrong even if autodiff's has too, unless it is 0.
    simulated = turn.autodiff_error if turn.doubles.yardsticks else turn.own_error
    yield (most := basic + np.minimum(simulated[leaf.span], tol.GROSS * largest(turn.claim)))
    yield most + turn.drift[leaf.span]
    if vanishes(turn, truth, leaf):
        yield basic + tol.SAFETY * largest(np.maximum(simulated, turn.own_error)[leaf.span])
    if turn.plain is not None:  # long sums and library routines round many times
        limit = tol.LONG_SUM_ULPS * min(leaf.eps, tol.EPS32) * top
        yield basic + min(tol.ULPS * largest((turn.plain - turn.claim)[:, leaf.span]), limit)


def vanishes(turn: Turn, truth: Truth, leaf: Leaf) -> bool:
    """Whether the true gradient is 0, for all that double precision can tell."""
    rows = turn.claim if truth.blind[leaf.span].all() else truth.expected
    terms = np.maximum(turn.oracle_amplification, turn.formula_amplification)
    noise = tol.ULPS * tol.EPS64 * terms + turn.doubt
    return largest(rows[:, leaf.span]) <= largest(noise[leaf.span])


def _lost(turn: Turn, leaf: Leaf) -> Vector:
    """Zeros that no cancellation explains, however small beside the rest: something overflowed or
    underflowed on the way, though the function's own dtypes have room for the result."""
    got, exact = turn.got[:, leaf.span], turn.claim[:, leaf.span]
    least = max(tol.floor(dtype) / spacing(dtype) for dtype in turn.trial.subject.function.dtypes)
    least *= max(1, largest(exact))  # above this, what it is made of has all its digits
    lost = blockwise(lambda got, exact: ~got.any(0) & (scale_of(exact) > least), got, exact)
    if lost.any():
        own = scale_of(exact)
        lost &= own > tol.SAFETY * (turn.conditioning + turn.own_error)[leaf.span]
    return lost


def _truncation(turn: Turn, leaf: Leaf) -> Vector | float:
    """How far short of their limit the rule's solvers stop, up to what is reasonable."""
    if not turn.doubles.run_on:
        return 0.0
    trial = turn.trial
    forward = shortfall(Trial(trial.doubles.as_run, trial.args, trial.seed), trial)
    reasonable = max(tol.SOLVER_ERROR, tol.SOLVER_GAIN * forward)
    most = reasonable * largest(turn.claim[:, leaf.span])
    return np.minimum(tol.SAFETY * turn.truncation[leaf.span], most)


def shortfall(as_run: Trial, converged: Trial) -> float:
    """How much the function's results change, relative to their size, when its solvers run on."""
    before, after = as_run.true_values(), converged.true_values()
    return largest(after - before) / (largest(before) or 1)
