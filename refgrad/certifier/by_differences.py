"""Judges a rule by finite differences alone, where autodiff cannot be had or trusted."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from refgrad.certifier.comparison import DIFFERENCES, GROSS, ULPS, Comparison, array_ulps
from refgrad.certifier.differences import Differences, Slope, spread
from refgrad.certifier.layout import Leaf, Vector, largest, scale_of

EVERY_COORDINATE = 32  # elements of an array, up to which each is moved alone
COORDINATE_BUDGET = 256  # how many elements of a larger array may be
RESOLVED = 1 / 4  # an element is resolved once an error of this share of the largest would show


def judge(comparison: Comparison, elements: Vector, why: str) -> None:
    """Settles the chosen elements. `why` says why autodiff could not."""
    comparison.expected = np.where(elements, np.nan, comparison.expected)
    comparison.tolerance = np.where(elements, np.inf, comparison.tolerance)
    differences = Differences(comparison.trial, comparison.cotangents)
    for leaf in comparison.trial.inputs:
        positions = leaf.start + np.flatnonzero(elements[leaf.span])
        if positions.size:
            _Judge(comparison, differences, leaf).judge(positions, why)
    comparison.oracles.add(DIFFERENCES)


class _Judge:
    def __init__(self, comparison: Comparison, differences: Differences, leaf: Leaf) -> None:
        self.comparison, self.differences, self.leaf = comparison, differences, leaf
        self.trial = trial = comparison.trial
        self.finite = np.isfinite(comparison.got).all(0)
        self.got = np.where(self.finite, comparison.got, 0.0)
        self.proven = False  # once the rule is known to be wrong, what is left is to say where
        self.scale = largest(self.got[:, leaf.span])
        self.ulps = float(array_ulps(trial.subject.eps[leaf.start]))
        self.rounding = trial.floor + np.minimum(ULPS * trial.unsteadiness, GROSS * self.scale)
        self.precision = max(self.ulps, differences.eps**0.5)
        # Powers of two, so that every step is exact in the user's dtype.
        self.own = np.exp2(np.floor(np.log2(trial.steps)))
        self.ordinary = np.where(trial.steps, np.exp2(np.floor(np.log2(trial.typical[leaf]))), 0)
        x = trial.x[leaf.span]
        if x.min() >= 0 or x.max() <= 0:  # the other sign may be outside the function's domain
            self.ordinary = np.minimum(self.ordinary, 2 * self.own)

    def judge(self, positions: np.ndarray, why: str) -> None:
        comparison, trial = self.comparison, self.trial
        infinite = trial.steps[positions] == 0  # these cannot move, so their slope is 0
        comparison.expected[:, positions[infinite]] = 0
        comparison.wrong[positions[infinite]] = comparison.got[:, positions[infinite]].any(0)
        positions = positions[~infinite]
        for position in positions[~self.finite[positions]][:EVERY_COORDINATE]:
            self.coordinate(position)
        usable = positions[self.finite[positions]]
        for direction in self.directions(usable):
            if self.refuted or self.along(direction):
                break
        else:
            few = positions.size <= EVERY_COORDINATE
            pending = usable if few else usable[~self.resolved(usable)]
            for position in pending if pending.size <= COORDINATE_BUDGET else ():
                self.coordinate(position)
        if self.refuted:  # a few more elements show what kind of fault it is
            for position in trial.rng.permutation(usable)[:EVERY_COORDINATE]:
                self.coordinate(position)
            return
        unresolved = np.zeros_like(comparison.wrong)
        unresolved[positions] = ~self.resolved(positions)
        comparison.give_up(
            unresolved,
            f"autodiff cannot be used, as {why}, and finite differences cannot resolve the slope. "
            "Pass a plain JAX version as reference=, or try a wider dtype, smaller arrays, or a "
            "point where the function is smooth and not flat",
        )

    @cached_property
    def may_be_flat(self) -> bool:
        """Whether results that stay the same bear out a zero gradient, and do not just round."""
        if self.scale:
            return False
        outward = np.copysign(self.own, self.trial.x) * self.trial.inputs.spread(self.leaf.__eq__)
        return bool(self.trial.subject.truth.widened) or self.differences.ignores(outward)

    @property
    def refuted(self) -> bool:
        return bool(self.comparison.wrong[self.leaf.span].any())

    def resolved(self, positions: np.ndarray) -> Vector:
        scale = max(self.scale, largest(self.comparison.expected[:, self.leaf.span]))
        return self.comparison.tolerance[positions] <= RESOLVED * scale

    def directions(self, positions: np.ndarray) -> Iterator[Vector]:
        x, rng = self.trial.x[positions], self.trial.rng
        _, tie = np.unique(np.abs(x), return_inverse=True)

        def direction(units: Vector, weights: Vector) -> Vector:
            full = np.zeros(self.trial.inputs.size)
            full[positions] = units[positions] * weights
            return full

        def weights() -> Vector:
            return rng.choice([-1, -0.5, 0.5, 1], positions.size)

        if positions.size and tie.max() + 1 < positions.size:  # ties that move together stay ties
            yield direction(self.own, weights()[tie] * np.where(x < 0, -1, 1))
        if positions.size > EVERY_COORDINATE:
            for _ in range(2):
                yield direction(self.own, weights() * (x != 0))
                yield direction(np.maximum(self.own, self.ordinary), weights())

    def measure(self, direction: Vector) -> tuple[Slope, Vector, Vector]:
        """The slope, the rule's own rounding, and under which cotangents the two disagree."""
        claim, size = self.got @ direction, spread(self.got, direction)
        slack = self.ulps * size + spread(self.rounding[None], direction)
        wanted = np.minimum(self.precision * size.max(), self.scale * largest(direction) / 64)
        slope = self.differences.slope(direction, claim, wanted, hasty=self.proven)
        disagree = slope.contradicts(claim, slack)
        if disagree.any() and not self.proven:  # other steps have other rounding errors
            again = self.differences.slope(0.75 * direction, 0.75 * claim, 0.75 * wanted)
            disagree &= again.contradicts(0.75 * claim, slack)
            disagree &= ~slope.contradicts(again.value / 0.75, again.bound / 0.75)
            self.proven = bool(disagree.any() and self.finite[direction != 0].all())
        return slope, slack, disagree

    def along(self, direction: Vector) -> bool:
        """Whether the rule is wrong along `direction`. If so, bisection finds where."""
        slope, slack, disagree = self.measure(direction)
        comparison, moved = self.comparison, np.flatnonzero(direction)
        if not disagree.any():
            flat = self.may_be_flat and not slope.value.any() and np.isfinite(slope.bound).all()
            seen = 0.0 if flat else (slope.bound + slack).min() / np.abs(direction[moved])
            comparison.tolerance[moved] = np.minimum(comparison.tolerance[moved], seen)
            return False
        if moved.size > 1:
            for half in np.array_split(moved, 2):
                part = np.zeros_like(direction)
                part[half] = direction[half]
                if self.along(part):
                    return True
        # The elements are wrong together. Blame them for equal shares of the discrepancy.
        excess = (self.got @ direction - slope.value) / np.abs(direction).sum()
        comparison.expected[:, moved] = self.got[:, moved] - np.outer(
            excess, np.sign(direction[moved])
        )
        comparison.wrong[moved] = True
        comparison.tolerance[moved] = (slope.bound + slack).min() / np.abs(direction).sum()
        return True

    def coordinate(self, position: int) -> None:
        comparison = self.comparison
        for unit in dict.fromkeys([self.own[position], self.ordinary[position]]):
            direction = np.zeros(self.trial.inputs.size)
            direction[position] = unit
            slope, slack, disagree = self.measure(direction)
            if not np.isfinite(slope.bound).all():
                continue
            if not self.finite[position]:  # wrong if the true slope is plainly finite
                natural = np.maximum(np.abs(slope.value), self.differences.outputs_scale)
                if np.any(slope.error > natural / 64):
                    continue
                disagree = np.array(True)
            flat = self.may_be_flat and not slope.value.any()
            seen = 0.0 if flat else (slope.error + slack).min() / unit
            if disagree.any() or seen < comparison.tolerance[position]:
                nearest = np.clip(
                    self.got[:, position] * unit, slope.value - slope.gap, slope.value + slope.gap
                )
                comparison.expected[:, position] = nearest / unit
                comparison.tolerance[position] = seen
                comparison.wrong[position] |= disagree.any()
            own_scale = scale_of(comparison.got[:, position, None])[0]
            if comparison.wrong[position] or seen <= 64 * self.precision * own_scale:
                return
