"""The second oracle: finite differences, which need nothing but the function's values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refgrad.certifier.oracles import noise
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing import jaxprs
from refgrad.certifier.tracing.failures import Raised
from refgrad.certifier.tracing.layout import Vector, Vectors
from refgrad.certifier.tracing.measures import dot, spread
from refgrad.certifier.trial import Trial


@dataclass(frozen=True)
class Slope:
    """The derivative along a direction, under each cotangent."""

    value: Vector
    error: Vector
    gap: Vector  # half the difference between the slopes to either side: 0 unless at a kink

    @property
    def bound(self) -> Vector:
        return self.error + self.gap

    @property
    def fields(self) -> np.ndarray:
        return np.array([self.value, self.error, self.gap])

    def contradicts(self, claim: Vector, slack: Vector | float = 0.0) -> Vector:
        return np.isfinite(self.bound) & ~(np.abs(claim - self.value) <= self.bound + slack)


class Differences:
    """Differences of the true function, with Richardson extrapolation.

    If `careful`, the rounding inside the function is simulated, and not judged by its results.
    """

    def __init__(self, trial: Trial, cotangents: Vectors, careful: bool = False) -> None:
        self.trial, self.cotangents, self.careful = trial, cotangents, careful
        self.dead = ~cotangents.any(0)
        truth = trial.subject.truth
        # Widening leaves a solver's tolerance and a trick on bits as rough as they were.
        self.roughness = min(truth.coarsest, tol.EPS32) if truth.opened else np.inf
        if not truth.opened:
            self.eps = max(truth.coarsest, *(x.eps for x in trial.inputs.leaves))
        elif jaxprs.has_solver(truth.opened) or jaxprs.reads_bits(truth.opened):
            self.eps = self.roughness
        else:
            self.eps = tol.EPS64

    @cached_property
    def ladder(self) -> list[float]:
        """About ten steps. The first balances rounding against an error of the fourth order."""
        bits = -int(np.log2(self.eps))
        first = max(2, bits // 5)
        others = range(2, int(tol.FINEST_STEP * bits) + 1, max(1, bits // 10))
        return [2.0**-power for power in (first, *(p for p in others if p != first))]

    @cached_property
    def centre(self) -> Vector:
        return np.where(self.dead, 0.0, self.trial.true_values())

    @cached_property
    def outputs_scale(self) -> Vector:
        return self._combined(self.centre)

    @cached_property
    def rounding(self) -> Vector:
        """The error of one evaluation, in each result."""
        least, double = self.eps * np.abs(self.centre), self.trial.doubles.truth
        if not (self.careful and double and self.eps == tol.EPS64):
            return least
        inside = np.where(self.dead, 0.0, noise.amplification(self.trial, double, None))
        return np.maximum(least, tol.EPS64 / tol.SAFETY * inside)

    def quotient(self, direction: Vector, step: float) -> Vector:
        """One plain central difference, with no estimate of its error."""
        rise = self._values(direction, step)
        rise -= self._values(direction, -step)
        return dot(self.cotangents, rise) / (2 * step)

    def estimate(self, direction: Vector) -> Slope:
        """From the first step of the ladder alone."""
        return self._extrapolated(direction, self.ladder[0], self._combined(self.rounding))

    def slope(
        self, direction: Vector, claim: Vector, wanted: Vector | float, hasty: bool = False
    ) -> Slope:
        """The slope along `direction`. Stops once it confirms `claim` to within `wanted`, or, if
        `hasty`, once it seems to be far from it."""
        found, rounding = {}, self._combined(self.rounding * self._reached(direction))
        for step in self.ladder:
            found[step] = slope = self._extrapolated(direction, step, rounding)
            if np.all(slope.bound <= wanted) and not slope.contradicts(claim, wanted).any():
                return slope
            if hasty:  # two steps must say so, as one may be in time with an oscillation
                far = [s for s in found.values() if s.contradicts(claim, s.bound / tol.GROSS).any()]
                if len(far) > 1 and not far[-1].contradicts(far[-2].value, far[-2].bound).any():
                    return min(far[-2:], key=lambda s: s.bound.max())
        return self._best(found)

    def ignores(self, direction: Vector) -> bool:
        """Whether even a long way along `direction` no result changes."""
        return bool(np.all(self._values(direction, tol.FAR) == self.centre))

    def _reached(self, direction: Vector) -> Vector | bool:
        """The results of a hidden function that move on a long way along `direction`, if any do.
        The others do not depend on it, so their rounding does not blur its slope."""
        if self.trial.subject.truth.opened:
            return True
        moved = [self._values(direction, step) != self.centre for step in (1, tol.FAR, -tol.FAR)]
        return np.any(moved, 0) if np.any(moved) else True

    def _best(self, found: dict[float, Slope]) -> Slope:
        """The smallest steps show how noisy the function is, and are the last to cross a kink.
        A larger step counts only where it agrees with the smaller ones."""
        steps = sorted(found)
        if any(np.all(2 * tol.ESTIMATE_SAFETY * s.bound < np.abs(s.value)) for s in found.values()):
            # There is a slope, so a step that changes nothing was lost to rounding inside.
            steps = [step for step in steps if step >= self.roughness or found[step].value.any()]
        noises = np.array([found[step].error * step for step in steps[:2]])
        noisiest = np.max(noises, 0, where=np.isfinite(noises), initial=0.0)
        best = found[steps[0]]
        for step in steps[1:]:
            new = found[step]
            new = Slope(new.value, np.maximum(new.error, noisiest / step), new.gap)
            better = ~best.contradicts(new.value, new.bound) & (new.error < best.error)
            better &= new.gap <= tol.SAFETY * best.bound
            best = Slope(*np.where(better, new.fields, best.fields))
        return best

    def _values(self, direction: Vector, step: float) -> Vector:
        trial = self.trial
        try:
            values = trial.evaluate(trial.subject.truth, trial.moved(direction, step))
        except Raised:  # it ran at the point itself, so this step has left its domain
            values = np.full(trial.outputs.size, np.nan)
        values[self.dead] = 0
        return values

    def _extrapolated(self, direction: Vector, step: float, rounding: Vector) -> Slope:
        ahead, behind = (
            [(self._values(direction, h) - self.centre) / h for h in (end, end / 2, end / 4)]
            for end in (step, -step)
        )
        sides = [side for side in (ahead, behind) if not np.isnan(side).any()]
        if len(sides) == 1 and np.isnan(ahead[-1] + behind[-1]).any():  # the edge of the domain
            (one,) = sides
            coarse, fine = 2 * one[1] - one[0], 2 * one[2] - one[1]
            gap, weight = np.zeros_like(fine), 8
        else:
            odd = [(a + b) / 2 for a, b in zip(ahead, behind)]
            even = [(a - b) / 2 for a, b in zip(ahead, behind)]
            coarse, fine = (4 * odd[1] - odd[0]) / 3, (4 * odd[2] - odd[1]) / 3
            gap, weight = np.abs(even[0] - 10 * even[1] + 16 * even[2]) / 7, 2  # no h or h**3 term
        rounding = weight * rounding / step + self.eps * self._combined(fine)
        change = fine - coarse
        truncation = np.maximum(self._combined(change), np.abs(dot(self.cotangents, change)))
        value, error = dot(self.cotangents, fine), tol.ESTIMATE_SAFETY * (rounding + truncation)
        usable = np.isfinite(value) & np.isfinite(error)
        at_worst = dot(np.abs(self.cotangents), gap)
        gaps = np.minimum(at_worst, tol.ESTIMATE_SAFETY * self._combined(gap))
        return Slope(*np.where(usable, [value, error, gaps], [[0], [np.inf], [0]]))

    def _combined(self, errors: Vector) -> Vector:
        """Independent errors of the outputs, as each cotangent adds them up."""
        return spread(self.cotangents, errors)
