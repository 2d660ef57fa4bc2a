"""The first question: is the formula right? The rule runs in double precision, beside autodiff.

Neither the rule's dtypes nor the point's conditioning excuse anything here.
"""

from itertools import dropwhile

import numpy as np

from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.autodiff import Truth, resolves
from refgrad.certifier.oracles.turn import Ruling, Turn, differs
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import blockwise, distance, scale_of

UNRESOLVED = (
    "the slope is too small even for float64 autodiff to resolve. Pass a formula that does not "
    "cancel as reference=, or try a point where the function is less flat"
)


def resolution(turn: Turn, leaf: Leaf) -> float:
    """A sound formula is within the slack, so a factor of twice that shows."""
    return 2 * tol.formula_slack(turn.trial.coarsest(leaf))


def judge(turn: Turn, truth: Truth, leaf: Leaf, judged: Vector) -> Ruling:
    claim, expected = turn.claim[:, leaf.span], truth.expected[:, leaf.span]
    suspects = judged & _suspects(turn, truth, leaf)
    if not suspects.any():
        return Ruling(leaf, "formula", suspects, expected, resolution=resolution(turn, leaf))
    if truth.sharp and (ruling := _plainly_wrong(turn, leaf, expected, suspects)):
        return ruling

    error, own = distance(claim, expected, leaf.limit), scale_of(expected)
    slack, typical = tol.formula_slack(turn.precision(leaf)), turn.typical(leaf)
    allowed = np.maximum(slack * own, turn.doubt[leaf.span])
    allowed += tol.GROSS * turn.truncation[leaf.span]  # solvers that run on still stop somewhere
    wrong = suspects & (error > allowed)
    noise = blur = np.zeros_like(own)
    if wrong.any():
        terms = turn.formula_amplification[leaf.span]
        noise = tol.ULPS * tol.EPS64 * terms
        allowed = np.maximum(allowed, tol.approximation(slack, terms, typical)) + noise
        wrong &= error > allowed
    if wrong.any():
        blur = tol.ULPS * tol.EPS64 * turn.oracle_amplification[leaf.span]

    size = scale_of(claim)
    significant = judged & (size > noise + turn.doubt[leaf.span]) & ~truth.kinked(leaf)
    blurred = blur > tol.COARSEST_RESOLUTION / 2 * np.maximum(size, typical)
    finest = np.min(allowed / size, where=significant & (size >= typical), initial=np.inf)
    return Ruling(
        leaf,
        "formula",
        wrong & (error > allowed + blur),
        expected,
        resolution=max(resolution(turn, leaf), 2 * finest if np.isfinite(finest) else 0.0),
        undecided=wrong & significant & blurred,
        reason=UNRESOLVED,
    )


def plain_faults(turn: Turn, truth: Truth) -> list[Ruling]:
    """Among many arrays, those so wrong that the others need not be simulated. Finite differences
    must resolve the gradient of the first by itself, since it might be mere noise."""
    if len(turn.trial.inputs.leaves) <= tol.DIRECTIONS or not truth.vouched or truth.blind.any():
        return []
    spans = ((leaf, truth.expected[:, leaf.span]) for leaf in turn.trial.inputs)
    apart = [(x, rows) for x, rows in spans if differs(x, turn.got[:, x.span], rows).any()]
    if not (apart and turn.doubles.formula):
        return []
    found = (_plainly_wrong(turn, x, rows, _suspects(turn, truth, x)) for x, rows in apart)
    faults = (ruling for ruling in found if ruling and is_faithful(turn, ruling))
    noise = tol.NUDGE * largest(truth.expected)
    rest = dropwhile(lambda ruling: not resolves(turn, truth.expected, ruling.leaf), faults)
    return [ruling for ruling in rest if largest(ruling.expected) > noise]


def _suspects(turn: Turn, truth: Truth, leaf: Leaf) -> Vector:
    claim, expected = turn.claim[:, leaf.span], truth.expected[:, leaf.span]
    suspects = differs(leaf, claim, expected, tol.formula_slack(leaf.eps))
    if truth.hull:
        suspects &= distance(claim, expected, leaf.limit) > truth.margin(leaf)
    return suspects


def _plainly_wrong(turn: Turn, leaf: Leaf, expected: Vectors, suspects: Vector) -> Ruling | None:
    if turn.whole or turn.doubles.run_on:
        return None
    if not np.any(suspects & _beyond_rounding(turn, leaf, expected, tol.PLAINLY)):
        return None
    return Ruling(leaf, "formula", suspects & _beyond_rounding(turn, leaf, expected, 1), expected)


def _beyond_rounding(turn: Turn, leaf: Leaf, expected: Vectors, times: float) -> Vector:
    """Where the error is so many times all that the rule is seen to lose to rounding."""
    eps = turn.trial.coarsest(leaf)
    least = max(tol.AGREEMENT * largest(expected), tol.formula_floor(leaf, 0.0))

    def in_block(got: Vectors, claim: Vectors, expected: Vectors) -> Vector:
        seen = np.maximum(distance(got, claim, leaf.limit), eps * largest(expected))
        return distance(claim, expected, leaf.limit) >= times * np.maximum(seen, least)

    return blockwise(in_block, turn.got[:, leaf.span], turn.claim[:, leaf.span], expected)


def is_faithful(turn: Turn, ruling: Ruling) -> bool:
    """Whether the rule as it runs bears out its wrong formula. A trick that relies on rounding,
    such as adding 2**23 to reach an integer, is another formula in double precision."""
    leaf, wrong = ruling.leaf, ruling.wrong
    got, claim = (x[:, leaf.span] for x in (turn.got, turn.claim))
    actual, widened = (
        distance(x, ruling.expected, leaf.limit).max(where=wrong, initial=0) for x in (got, claim)
    )
    lost = (
        tol.ULPS * turn.trial.coarsest(leaf) * scale_of(ruling.expected).max(where=wrong, initial=0)
    )
    return widened <= max(tol.ULPS * actual, lost + tol.floor(leaf.dtype))
