"""Judges a rule that cannot be run in double precision, such as a callback or a foreign kernel.

It has not shown its formula, so a small element is not excused by a large neighbour. Each must be
within what rounding does to autodiff there, and together they must show no common factor.
"""

from collections.abc import Iterator

import numpy as np

from refgrad.certifier.oracles import noise, rounding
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
    eps, floor = turn.trial.coarsest(leaf), tol.floor(leaf.dtype)
    error, own = distance(got, expected, leaf.limit), scale_of(expected)
    allowed = tol.ULPS * eps * own + floor + truth.margin(leaf)
    close = error <= allowed
    wrong = judged & differs(leaf, got, expected) & ~close
    undecided = np.zeros_like(wrong)
    if wrong.any():
        simulated = _simulated(turn, leaf)
        vanishes = rounding.vanishes(turn, truth, leaf)
        most = np.inf if vanishes else tol.GROSS * largest((turn.whole or turn).got)
        wrong &= error > allowed + np.minimum(simulated, most)
        allowed = allowed + tol.SAFETY * simulated + (turn.conditioning + turn.drift)[leaf.span]
        long_sum = max(tol.array_ulps(eps), tol.LONG_SUM_ULPS * min(eps, tol.EPS32))
        unclear = allowed + np.minimum(tol.GROSS * own, long_sum * largest(expected))
        wrong, undecided = wrong & (error > unclear), wrong & (error <= unclear)
    if wrong.any():
        return Ruling(leaf, "formula", wrong, expected, allowed)

    smooth = judged & ~truth.kinked(leaf) & np.isfinite(expected).all(0) & (own > floor)
    smooth &= np.isfinite(got).all(0)
    finest = np.min(np.maximum(allowed / own, tol.array_ulps(eps)), where=smooth, initial=np.inf)
    if finest > tol.BIAS and not turn.whole:
        if truth.kinked(leaf).all() or rounding.vanishes(turn, truth, leaf):
            finest = tol.BIAS
        elif smooth.any():
            everything, *groups = _groups(turn, leaf, own, smooth, close)
            finest = min(finest, _Factor(everything, got, expected).usual)
            wrong, leaning = _leaning(turn, leaf, [everything, *groups], expected)
            undecided |= leaning
        elif (judged & (own > 0) & ~truth.kinked(leaf)).any():  # all of it underflows
            finest = np.inf
        else:
            finest = tol.BIAS
    return Ruling(leaf, "formula", wrong, expected, allowed, 2 * finest, undecided, UNCLEAR)


def _simulated(turn: Turn, leaf: Leaf) -> Vector:
    """What autodiff would lose if each of its operations were as coarse as this gradient."""
    amplified = [turn.oracle_amplification] + [
        noise.amplification(turn.trial, double, turn.cotangents)
        for double in turn.doubles.yardsticks
    ]
    return turn.precision(leaf) * envelope(x[None, leaf.span] for x in amplified)


def _groups(
    turn: Turn, leaf: Leaf, own: Vector, smooth: Vector, close: Vector
) -> Iterator[np.ndarray]:
    """All the elements, and then those that a branch or a tile of a kernel might hold: runs by
    position, by the input's value and by the gradient's size."""
    yield np.flatnonzero(smooth)
    positions = np.flatnonzero(smooth & close)
    if (count := min(tol.GROUPS, positions.size // tol.SMALLEST_GROUP)) > 1:
        for key in (positions, turn.trial.x[leaf.span][positions], own[positions]):
            yield from np.array_split(positions[np.argsort(key, kind="stable")], count)


def _leaning(
    turn: Turn, leaf: Leaf, groups: list[np.ndarray], expected: Vectors
) -> tuple[Vector, Vector]:
    """The groups whose common factor is wrong, and those whose factor is only unusual."""
    got = turn.got[:, leaf.span]
    wrong, unusual = np.zeros((2, got.shape[1]), bool)
    for number, group in enumerate(groups):
        factor = _Factor(group, got, expected)
        # Alike elements round alike, so a group may lean further than the whole.
        usual = factor.usual + (tol.BIAS if number else 0)
        if abs(factor.bias) > usual:
            unusual[group] = True
            samples = (
                sample[:, leaf.span]
                for double in turn.doubles.yardsticks
                for sample in noise.errors(turn.trial, double, turn.cotangents, rounding=1.0)
            )
            rounded = max((abs(factor.fit(sample)[0]) for sample in samples), default=0.0)
            wrong[group] |= abs(factor.bias) > usual + rounded
    return wrong, unusual


class _Factor:
    """The multiple of the expected gradient that best fits the error. Rounding averages out."""

    def __init__(self, group: np.ndarray, got: Vectors, expected: Vectors) -> None:
        self.group, self.unit = group, largest(expected[:, group])
        self.shape = expected[:, group] / self.unit
        self.bias, scatter = self.fit(got - expected)
        self.usual = tol.BIAS + tol.ESTIMATE_SAFETY * scatter

    def fit(self, error: Vectors) -> tuple[float, float]:
        """The multiple, and its standard error."""
        error, weight = np.nan_to_num(error[:, self.group] / self.unit), np.sum(self.shape**2)
        multiple = np.sum(error * self.shape) / weight
        return multiple, np.linalg.norm((error - multiple * self.shape) * self.shape) / weight
