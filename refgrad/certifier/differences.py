"""Finite differences: the oracle that needs nothing but the function's values."""

from dataclasses import dataclass

import numpy as np

from refgrad.certifier import devices
from refgrad.certifier.layout import Vector, Vectors, largest
from refgrad.certifier.subject import EPS32
from refgrad.certifier.trial import Trial

EPS64 = float(np.finfo(np.float64).eps)
SAFETY = 4
FAR = 2.0**8


@dataclass(frozen=True)
class Slope:
    """The derivative along a direction, under each cotangent."""

    value: Vector
    error: Vector
    gap: Vector  # half the difference between the slopes to either side: 0 unless at a kink

    @property
    def bound(self) -> Vector:
        return self.error + self.gap

    def contradicts(self, claim: Vector, slack: Vector | float = 0.0) -> Vector:
        return np.isfinite(self.bound) & ~(np.abs(claim - self.value) <= self.bound + slack)


class Differences:
    """Central differences of the true function, with Richardson extrapolation."""

    def __init__(self, trial: Trial, cotangents: Vectors) -> None:
        self.trial, self.cotangents = trial, cotangents
        self.live = cotangents.any(0)
        subject, truth = trial.subject, trial.subject.truth
        self.eps = EPS64
        if not truth.widened:
            self.eps = max(subject.output_eps, devices.coarsest_eps(x.dtype for x in trial.inputs))
        elif not truth.autodiff or truth.keeps_its_accuracy:
            self.eps = min(subject.output_eps, EPS32)
        # Below this step, the stairs in a widened function are finer than its user can see.
        self.grain = min(subject.output_eps, EPS32) if truth.widened else np.inf
        bits = -int(np.log2(self.eps))
        first = max(2, bits // 5)
        others = range(2, int(0.62 * bits) + 1, max(1, bits // 10))
        self.ladder = [2.0**-power for power in (first, *(p for p in others if p != first))]

    def quotient(self, direction: Vector, step: float) -> Vector:
        """One plain central difference, with no estimate of its error."""
        rise = self._rise(direction * step) - self._rise(direction * -step)
        return self.cotangents @ rise / (2 * step)

    def slope(
        self, direction: Vector, claim: Vector, wanted: Vector | float, hasty: bool = False
    ) -> Slope:
        """The slope along `direction`. Stops once it confirms `claim` to within `wanted`, or, if
        `hasty`, once it seems to be far from it."""
        found = {}
        for step in self.ladder:
            found[step] = slope = self._extrapolated(direction, step)
            if np.all(slope.bound <= wanted) and not slope.contradicts(claim, wanted).any():
                return slope
            if hasty:  # two steps must say so, as one may be in time with an oscillation
                far = [s for s in found.values() if s.contradicts(claim, 16 * s.bound).any()]
                if len(far) > 1 and not far[-1].contradicts(far[-2].value, far[-2].bound).any():
                    return min(far[-2:], key=lambda s: s.bound.max())
        # The smallest steps show how noisy the function is, and are the last to cross a kink.
        # A larger step counts only where it agrees with the smaller ones.
        steps = sorted(found)
        if any(np.all(8 * s.bound < np.abs(s.value)) for s in found.values()):
            # There is a slope, so a step that changes nothing was lost to rounding inside.
            steps = [step for step in steps if step >= self.grain or found[step].value.any()]
        noises = np.array([found[step].error * step for step in steps[:2]])
        noise = np.max(noises, 0, where=np.isfinite(noises), initial=0.0)
        best = found[steps[0]]
        for step in steps[1:]:
            new = found[step]
            new = Slope(new.value, np.maximum(new.error, noise / step), new.gap)
            better = ~best.contradicts(new.value, new.bound) & (new.error < best.error)
            better &= new.gap <= 2 * best.bound
            best = Slope(*np.where(better, _fields(new), _fields(best)))
        return best

    def ignores(self, direction: Vector) -> bool:
        """Whether even a long way along `direction` no result changes."""
        return not self._rise(FAR * direction).any()

    @property
    def outputs_scale(self) -> Vector:
        return self._combined(np.where(self.live, self.trial.true_values, 0))

    def _rise(self, move: Vector) -> Vector:
        trial = self.trial
        try:
            moved = trial.evaluate(trial.subject.truth, trial.x + move)
        except Exception:  # it ran at the point itself, so this step has left its domain
            return np.where(self.live, np.nan, 0.0)
        return np.where(self.live, moved - trial.true_values, 0.0)

    def _extrapolated(self, direction: Vector, step: float) -> Slope:
        odd, even = [], []
        for h in (step, step / 2, step / 4):
            ahead, behind = self._rise(direction * h), self._rise(direction * -h)
            odd.append((ahead - behind) / (2 * h))
            even.append((ahead + behind) / (2 * h))
        coarse, fine = (4 * odd[1] - odd[0]) / 3, (4 * odd[2] - odd[1]) / 3
        gap = np.abs(even[0] - 10 * even[1] + 16 * even[2]) / 7  # cancels the h and h**3 terms
        rounding = self.eps * (self.outputs_scale * 2 / step + self._combined(fine))
        truncation = np.maximum(
            self._combined(fine - coarse), np.abs(self.cotangents @ (fine - coarse))
        )
        value, error = self.cotangents @ fine, SAFETY * (rounding + truncation)
        usable = np.isfinite(value) & np.isfinite(error)
        gaps = np.minimum(np.abs(self.cotangents) @ gap, SAFETY * self._combined(gap))
        return Slope(*np.where(usable, [value, error, gaps], [[0], [np.inf], [0]]))

    def _combined(self, errors: Vector) -> Vector:
        """Independent errors of the outputs, as each cotangent adds them up."""
        return spread(self.cotangents, errors)


def _fields(slope: Slope) -> np.ndarray:
    return np.array([slope.value, slope.error, slope.gap])


def spread(gradients: Vectors, direction: Vector) -> Vector:
    """The size that `gradients @ direction` would have if none of its terms cancelled by luck."""
    sizes = np.empty(len(gradients))
    for i, row in enumerate(gradients):
        terms = row * direction
        unit = largest(terms) or 1.0  # so that the squares neither overflow nor underflow
        terms /= unit
        sizes[i] = unit * np.sqrt(np.einsum("i,i", terms, terms))
    return sizes
