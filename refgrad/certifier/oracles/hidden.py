"""Judges a rule that cannot be run in double precision, such as a callback or a foreign kernel.

It has not shown its formula, so a small element is not excused by a large neighbour. Each must be
within what rounding does to autodiff there, and together they must show no common factor.
"""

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
    eps, top = turn.trial.coarsest(leaf), largest(expected)
    error, own = distance(got, expected, leaf.limit), scale_of(expected)
    allowed = tol.ULPS * eps * own + tol.floor(leaf.dtype) + truth.margin(leaf)
    wrong = judged & differs(leaf, got, expected) & (error > allowed)
    undecided = np.zeros_like(wrong)
    if wrong.any():
        eps, simulated = turn.precision(leaf), _simulated(turn, leaf)
        most = (
            np.inf if rounding.vanishes(turn, truth, leaf) else tol.GROSS * largest(truth.expected)
        )
        wrong &= error > allowed + np.minimum(simulated, most)
        allowed = allowed + tol.SAFETY * simulated + turn.conditioning[leaf.span]
        undecided = wrong & (error <= allowed + np.minimum(tol.GROSS * own, _long_sum(eps) * top))
        wrong &= ~undecided
    smooth = judged & ~truth.kinked(leaf) & np.isfinite(error) & (own > tol.floor(leaf.dtype))
    if wrong.any() or not top:
        return Ruling(leaf, "formula", wrong, expected, allowed, 2 * tol.array_ulps(eps))

    factor = _Factor(np.where(smooth & np.isfinite(expected).all(0), expected, 0))
    bias, scatter = factor.of(got - expected)
    usual = tol.BIAS + tol.ESTIMATE_SAFETY * scatter
    resolution = 2 * min(
        usual, np.min(np.maximum(allowed / own, tol.array_ulps(eps)), where=smooth, initial=np.inf)
    )
    if abs(bias) > usual or resolution > tol.COARSEST_RESOLUTION:
        if truth.kinked(leaf).all() or rounding.vanishes(turn, truth, leaf):
            resolution = 2 * tol.formula_slack(eps)
        elif abs(bias) > usual + _simulated_bias(turn, leaf, factor):
            return Ruling(leaf, "formula", smooth, expected, allowed)
        elif abs(bias) > usual:
            undecided = smooth
    if (
        not smooth.any()
        and top <= tol.floor(leaf.dtype)
        and not rounding.vanishes(turn, truth, leaf)
    ):
        resolution = np.inf
    return Ruling(leaf, "formula", wrong, expected, allowed, resolution, undecided, UNCLEAR)


def _long_sum(eps: float) -> float:
    return max(tol.array_ulps(eps), tol.LONG_SUM_ULPS * min(eps, tol.EPS32))


def _simulated(turn: Turn, leaf: Leaf) -> Vector:
    """What autodiff would lose if each of its operations were as coarse as this gradient."""
    amplified = [turn.oracle_amplification] + [
        noise.amplification(turn.trial, double, turn.cotangents)
        for double in turn.doubles.yardsticks
    ]
    return turn.precision(leaf) * envelope(x[None, leaf.span] for x in amplified)


def _simulated_bias(turn: Turn, leaf: Leaf, factor: _Factor) -> float:
    """The common factor that the function's rounding gives autodiff, as when a norm is rounded."""
    samples = (
        sample[:, leaf.span]
        for double in turn.doubles.yardsticks
        for sample in noise.errors(turn.trial, double, turn.cotangents, casts=1.0, arithmetic=1.0)
    )
    return max((abs(factor.of(sample)[0]) for sample in samples), default=0.0)


class _Factor:
    """Fits a multiple of the expected gradient to an error. Rounding errors average out."""

    def __init__(self, expected: Vectors) -> None:
        self.unit = largest(expected) or 1.0
        self.shape = expected / self.unit
        self.weight = float(np.sum(self.shape**2)) or 1.0

    def of(self, error: Vectors) -> tuple[float, float]:
        """The multiple, and its standard error."""
        error = np.where((self.shape != 0) & np.isfinite(error), error / self.unit, 0)
        multiple = float(np.sum(error * self.shape)) / self.weight
        residual = (error - multiple * self.shape) * self.shape
        return multiple, float(np.linalg.norm(residual)) / self.weight
