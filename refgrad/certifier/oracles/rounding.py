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
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import blockwise, distance, envelope, scale_of
from refgrad.certifier.trial import Trial

UNCLEAR = (
    "the gradient has lost too many digits to rounding, as another formula might too. Try a "
    "wider dtype, or a point where the function is better conditioned"
)


def judge(turn: Turn, truth: Truth, leaf: Leaf) -> Ruling:
    got, exact = turn.got[:, leaf.span], turn.claim[:, leaf.span]

    def beyond(allowances: Iterator[Vector | float], suspects: Vector) -> Vector:
        while suspects.any() and (most := next(allowances, None)) is not None:
            far = blockwise(lambda a, b, most: distance(a, b, leaf.limit) > most, got, exact, most)
            suspects = suspects & far
        return suspects

    failing = beyond(_allowances(turn, truth, leaf), np.ones(got.shape[1], bool))
    unexplained = failing & ~_drifted(turn, leaf) if failing.any() else failing
    wrong = beyond(_doubts(turn, leaf), unexplained) | _lost(turn, leaf)
    # A crossed kink spoils a few elements. If most are spoilt, no gradient is left to certify.
    undecided = failing if failing.mean() > 1 / 2 else unexplained
    short = largest(turn.truncation[leaf.span]) / (largest(exact) or 1)
    return Ruling(leaf, "rounding", wrong, exact, 0.0, 2 * short, undecided, UNCLEAR)


def _allowances(turn: Turn, truth: Truth, leaf: Leaf) -> Iterator[Vector | float]:
    """Any of these excuses an error. The cheapest to measure come first."""
    top = largest(turn.claim[:, leaf.span])
    yield tol.array_ulps(leaf.eps) * top + tol.floor(leaf.dtype)
    mild = np.minimum(turn.conditioning[leaf.span], tol.APPROXIMATION * top)
    yield tol.array_ulps(leaf.eps) * top + tol.floor(leaf.dtype) + mild
    yield (usual := _usual(turn, leaf))
    if vanishes(turn, truth, leaf):
        noise = np.maximum(_simulated(turn), turn.precision(leaf) * turn.formula_amplification)
        yield usual + tol.SAFETY * largest(noise[leaf.span])
    if turn.plain is not None:  # long sums and library routines round many times
        limit = tol.LONG_SUM_ULPS * min(leaf.eps, tol.EPS32) * top
        yield usual + min(tol.ULPS * largest((turn.plain - turn.claim)[:, leaf.span]), limit)


def _doubts(turn: Turn, leaf: Leaf) -> Iterator[Vector | float]:
    """These neither excuse an error nor leave it proven."""
    # Autodiff loses as much, and a digit is left or the error is small beside another argument.
    most = max(largest(turn.claim[:, leaf.span]) / 2, tol.GROSS * largest(turn.claim))
    yield (usual := _usual(turn, leaf, most))
    if not (turn.doubles.oracle and turn.trial.subject.function.opened):
        yield usual + turn.touchiness[leaf.span]


def _basic(turn: Turn, leaf: Leaf) -> Vector:
    """Inputs are exact, so their conditioning excuses little unless autodiff feels it too."""
    conditioning, most = (
        turn.conditioning[leaf.span],
        tol.APPROXIMATION * largest(turn.claim[:, leaf.span]),
    )
    if largest(conditioning) > most and turn.plain is not None:
        felt = distance(turn.plain[:, leaf.span], turn.claim[:, leaf.span], leaf.limit).max()
        conditioning = np.minimum(conditioning, max(most, tol.PLAINLY * felt))
    return tol.floor(leaf.dtype) + conditioning + _truncation(turn, leaf)


def _simulated(turn: Turn) -> Vector:
    return turn.autodiff_error if turn.doubles.yardsticks else turn.own_error


def _usual(turn: Turn, leaf: Leaf, most: float = 0.0) -> Vector:
    """What autodiff loses, unless that is gross and more than `most`."""
    precision, top = turn.precision(leaf), largest(turn.claim[:, leaf.span])
    ulps = max(tol.array_ulps(leaf.eps), min(tol.array_ulps(precision), tol.GROSS))
    simulated = np.minimum(_simulated(turn)[leaf.span], max(tol.GROSS * top, precision * top, most))
    return _basic(turn, leaf) + np.maximum(ulps * top, simulated)


def _drifted(turn: Turn, leaf: Leaf) -> Vector:
    """The errors that the rounding of the forward pass explains. It may hand a maximum's gradient
    to the runner-up, but not to both, so it must explain their sums along each axis too."""
    error = (turn.got - turn.claim)[:, leaf.span]
    usual = _usual(turn, leaf)
    explained = distance(error, np.zeros_like(error)) <= usual + turn.drift[leaf.span]
    shape = (*leaf.shape, leaf.width)
    for axis in range(len(leaf.shape) if explained.any() else 0):

        def sums(rows: Vectors, axis: int = axis) -> Vectors:
            totals = rows.reshape(-1, *shape).sum(1 + axis, keepdims=True)
            return np.broadcast_to(totals, (len(rows), *shape)).reshape(rows.shape)

        drift = tol.SAFETY * envelope(sums(sample[:, leaf.span]) for sample in turn.drifts())
        explained &= scale_of(sums(error)) <= np.sqrt(sums(usual[None] ** 2)[0]) + drift
    return explained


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
