"""Decides whether a discrepancy is rounding error. Every allowance here is measured.

Rounding can excuse only a formula that is right, which running the rule in float64 shows. The
measurements come in order of cost, and stop when nothing is left to explain.
"""

from collections.abc import Callable
from functools import cached_property, reduce

import numpy as np

from refgrad.certifier.comparison import GROSS, ULPS, Comparison, array_ulps
from refgrad.certifier.differences import EPS64, Differences, Slope
from refgrad.certifier.layout import Vector, Vectors, largest, scale_of
from refgrad.certifier.program import Program
from refgrad.certifier.subject import EPS32
from refgrad.certifier.trial import NUDGE, Trial

SAMPLES = 12
LONG_SUM = 2**12  # ulps of float32, the most that plain autodiff's own summing is allowed to excuse


def unexplained(comparison: Comparison, failing: Vector) -> Vector:
    """Those of the failing elements that rounding does not explain."""
    return _Rounding(comparison).unexplained(failing) if failing.any() else failing


def negligible(trial: Trial, scale: Vector) -> Vector:
    """An error that is lost beside its array's largest element, and small even beside its own."""
    eps = trial.subject.eps
    return np.minimum(array_ulps(eps) * trial.inputs.largest(scale), np.sqrt(eps) * scale)


def allowance(comparison: Comparison) -> Vector:
    """The error that another sound rule might make, given that this one is certified."""
    measured = _Rounding(comparison)
    return np.maximum(
        comparison.tolerance + measured.negligible + measured.simulated(), measured.error
    )


def scatter(trial: Trial, evaluate: Callable[[Vector], Vectors], size: Vector | float) -> Vector:
    """How far `evaluate`, an error, strays from 0 as the inputs move by a relative `size`."""
    moves = (size * np.where(trial.x, trial.direction(), 0) for _ in range(SAMPLES))
    return reduce(np.maximum, (scale_of(evaluate(trial.x + move)) for move in moves))


def slope_at(comparison: Comparison, position: int) -> Slope:
    """The finite difference for one element."""
    trial = comparison.trial
    unit = trial.steps[position] or 1.0
    direction = np.where(np.arange(trial.inputs.size) == position, unit, 0.0)
    claim = comparison.expected[:, position] * unit
    slope = Differences(trial, comparison.cotangents).slope(direction, claim, 1e-8 * largest(claim))
    return Slope(slope.value / unit, slope.error / unit, slope.gap / unit)


class _Rounding:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.trial = comparison, comparison.trial
        self.subject = self.trial.subject
        self.error = comparison.error()
        self.scale = scale_of(comparison.expected)
        self.array_scale = self.trial.inputs.largest(self.scale)
        self.negligible = negligible(self.trial, self.scale)

    def unexplained(self, failing: Vector) -> Vector:
        comparison = self.comparison
        failing = failing & (self.error > self.negligible)
        if not failing.any():
            return failing

        right = self._formula_is_right(failing)
        imprecise = failing & right & (self.error > array_ulps(self.subject.eps) * self.array_scale)
        for excuse in (self._conditioning, self.simulated, self._plain_autodiff):
            if imprecise.any():
                imprecise &= self.error > comparison.tolerance + excuse()
        if self.subject.widened_rule:
            comparison.imprecise = imprecise
        elif (gross := failing & ~imprecise & (self.error > GROSS * self.array_scale)).any():
            comparison.give_up(
                gross & right & (self.error > comparison.tolerance + self.simulated()),
                "the gradient is far off, which rounding might explain, but the rule cannot be run "
                "in float64 to tell. Try a wider dtype, or a point further from any kink",
            )
        return (failing & ~right) | imprecise

    def _formula_is_right(self, failing: Vector) -> Vector:
        comparison, widened = self.comparison, self.subject.widened_rule
        if widened is None:
            return np.isfinite(self.error)
        distance = comparison.error(self.trial.gradients(widened, comparison.cotangents))
        right = distance <= comparison.tolerance
        suspects = failing & ~right
        if not suspects.any() or self._witnessed(suspects, distance):
            return right
        # The oracle rounds too: where its terms cancel, it cannot tell what the slope is.
        noise = ULPS * self._jitter * EPS64 / self.subject.jitter
        got = self.trial.inputs.largest(scale_of(comparison.got))
        comparison.give_up(
            suspects
            & (distance <= noise)
            & (got > 0)
            & (got <= noise)
            & (self.subject.eps > EPS64),
            "the slope is too small even for float64 autodiff to resolve. Pass a formula that does "
            "not cancel as reference=, or try a point where the function is less flat",
        )
        # So does the rule's formula, even in float64.
        own = self._jitter_of(self.subject.jittered_rule, widened)
        comparison.tolerance = (
            comparison.tolerance + noise + ULPS * own * EPS64 / self.subject.jitter
        )
        return distance <= comparison.tolerance

    def _witnessed(self, suspects: Vector, distance: Vector) -> bool:
        """Whether the worst suspect is far off, and finite differences side with autodiff."""
        position = int(np.argmax(np.where(suspects, distance, -1)))
        if distance[position] <= np.sqrt(EPS64) * largest(self.trial.got):
            return False
        slope = slope_at(self.comparison, position)
        agrees = not slope.contradicts(self.comparison.expected[:, position]).any()
        return agrees and bool(np.all(slope.bound < distance[position] / 16))

    def _conditioning(self) -> Vector:
        """What a few ulps in the inputs do. That may be to cross a kink that is merely near."""
        trial, comparison, oracle = self.trial, self.comparison, self.subject.truth.autodiff
        assert oracle is not None
        return 2 * scatter(
            trial,
            lambda x: trial.gradients(oracle, comparison.cotangents, x) - comparison.expected,
            2 * self.subject.eps,
        )

    @cached_property
    def _jitter(self) -> Vector:
        """The error that autodiff makes when each of its operations is rounded at random."""
        return self._jitter_of(self.subject.truth.jittered, self.subject.truth.autodiff)

    def _jitter_of(self, jittered: Program | None, oracle: Program | None) -> Vector:
        trial, comparison = self.trial, self.comparison
        if jittered is None or oracle is None:
            return np.zeros_like(self.scale)

        def error(x: Vector) -> Vectors:
            noise = self.subject.jitter * trial.signed(*comparison.cotangents.shape)
            noisy = trial.gradients(jittered, comparison.cotangents * (1 + noise), x)
            return noisy - trial.gradients(oracle, comparison.cotangents, x)

        return scatter(trial, error, NUDGE)

    def simulated(self) -> Vector:
        """A gradient that is grossly wrong is wrong even if autodiff's is too, unless it is 0."""
        allowance = 2 * self._jitter * np.minimum(1, self.subject.eps / self.subject.jitter)
        overall = largest(self.scale)
        vanishes = overall <= 2**8 * largest(self._jitter) * EPS64 / self.subject.jitter
        return allowance if vanishes else np.minimum(allowance, GROSS * overall)

    def _plain_autodiff(self) -> Vector:
        """Long sums and library routines lose more than one rounding. Half types must not."""
        plain = self.subject.truth.plain_autodiff
        if plain is None:
            return np.zeros_like(self.scale)
        error = self.comparison.error(self.trial.on_device(plain, self.comparison.cotangents))
        limit = LONG_SUM * np.minimum(self.subject.eps, EPS32) * self.array_scale
        return np.minimum(ULPS * self.trial.inputs.largest(error), limit)
