"""Judges a formula by finite differences alone, where autodiff cannot be had or trusted."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.differences import Differences, Slope
from refgrad.certifier.oracles.turn import Ruling, Turn
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import dot, quantile, scale_of, spread


def judge(turn: Turn, leaf: Leaf, elements: Vector, why: str) -> Ruling:
    """`why` says why autodiff could not. The search gets more lenient only as it must."""
    claim = turn.claim[:, leaf.span]
    eps, own = turn.trial.coarsest(leaf), scale_of(claim)
    if turn.doubles.formula:
        strict = tol.formula_slack(min(eps, tol.EPS32)) * own
        ruling = _Search(turn, leaf, claim, strict, careful=False).ruling(elements, why)
        if not ruling.wrong.any():
            return ruling
        slack = tol.formula_slack(eps)
        rounding = tol.ULPS * scale_of((turn.got - turn.claim)[:, leaf.span])
        cancelled = np.minimum(rounding, slack * quantile(own, tol.TYPICAL))
        allowed = np.maximum(np.maximum(slack * own, cancelled), turn.doubt[leaf.span])
        allowed += tol.GROSS * turn.truncation[leaf.span]
    else:
        unsteady = np.minimum(tol.ULPS * turn.unsteadiness[leaf.span], tol.GROSS * largest(own))
        allowed = tol.array_ulps(eps) * own + unsteady + tol.floor(leaf.dtype)
    return _Search(turn, leaf, claim, allowed, careful=True).ruling(elements, why)


def finite_slope(turn: Turn, leaf: Leaf, offset: int) -> Ruling | None:
    """The ruling on an element at which the rule is NaN, if the slope there is plainly finite."""
    got = turn.got[:, leaf.span]
    search = _Search(turn, leaf, got, np.zeros(got.shape[1]), careful=False)
    if np.isfinite(search.x[offset]) and not search.settles(offset):
        search.coordinate(offset)
    if not search.wrong.any() or largest(search.expected) > leaf.limit:
        return None
    return Ruling(leaf, "value", search.wrong, search.expected)


class _Search:
    """Moves one array along random directions, bisects to what is wrong, and moves single
    elements where there are few. Its vectors span that array alone."""

    def __init__(
        self, turn: Turn, leaf: Leaf, claim: Vectors, allowed: Vector, careful: bool
    ) -> None:
        self.trial, self.leaf, self.allowed = turn.trial, leaf, allowed[None]
        self.differences = Differences(turn.trial, turn.cotangents, careful)
        self.finite = np.isfinite(claim).all(0)
        self.nonzero = claim.any(0)
        self.claim = np.where(self.finite, claim, 0).astype(np.float64)
        self.scale = largest(self.claim)
        self.precision = max(tol.formula_slack(leaf.eps), self.differences.eps**0.5)
        # Powers of two, so that every step is exact in the user's dtype.
        self.x, steps = turn.trial.x[leaf.span], turn.trial.steps[leaf.span]
        self.own = np.exp2(np.floor(np.log2(steps)))
        self.ordinary = np.where(steps, np.exp2(np.floor(np.log2(turn.trial.typical[leaf]))), 0)
        if self.x.min() >= 0 or self.x.max() <= 0:  # the other sign may be outside the domain
            self.ordinary = np.minimum(self.ordinary, 2 * self.own)

        self.expected = np.full(claim.shape, np.nan)
        self.seen = np.full(self.x.size, np.inf)  # the smallest error that would have shown
        self.wrong = np.zeros(self.x.size, bool)
        self.resolution = np.inf
        self.proven = False  # once the rule is known to be wrong, what is left is to say where

    def ruling(self, elements: Vector, why: str) -> Ruling:
        fixed = elements & np.isinf(self.x)  # these cannot move, so their slope is 0
        self.expected[:, fixed], self.wrong[fixed] = 0, self.nonzero[fixed]
        elements = elements & ~fixed
        for position in np.flatnonzero(elements & ~self.finite)[: tol.EVERY_COORDINATE]:
            self.coordinate(position)
        usable = np.flatnonzero(elements & self.finite)
        if not any(self.wrong.any() or self.along(d) for d in self.directions(usable)):
            few = elements.sum() <= tol.EVERY_COORDINATE
            pending = usable if few else usable[~self.resolved[usable]]
            for position in pending if pending.size <= tol.COORDINATE_BUDGET else ():
                if not self.wrong.any():
                    self.coordinate(position)
        if self.wrong.any() and self.differences.careful:  # more show what kind of fault it is
            for position in self.trial.rng.permutation(usable)[: tol.WITNESSES]:
                self.coordinate(position)
        # Beside elements that autodiff judges, or with no slope at all, no factor is in question.
        whole = (elements | fixed).all() and self.scale
        return Ruling(
            self.leaf,
            "formula",
            self.wrong,
            self.expected,
            self.seen,
            self.resolution if whole else 0.0,
            undecided=elements & ~self.resolved,
            reason=f"autodiff cannot be used, as {why}, and finite differences cannot resolve the "
            "slope. Pass a plain JAX version as reference=, or try a wider dtype, smaller arrays, "
            "or a point where the function is smooth and not flat",
        )

    @property
    def resolved(self) -> Vector:
        return self.seen <= tol.RESOLVED * max(self.scale, largest(self.expected))

    @cached_property
    def may_be_flat(self) -> bool:
        """Whether results that stay the same bear out a zero gradient, and do not just round."""
        if self.scale:
            return False
        outward = self._padded(np.copysign(self.own, self.x))
        return bool(self.trial.subject.truth.opened) or self.differences.ignores(outward)

    def directions(self, positions: np.ndarray) -> Iterator[Vector]:
        x, rng = self.x[positions], self.trial.rng
        _, tie = np.unique(np.abs(x), return_inverse=True)

        def direction(units: Vector, weights: Vector) -> Vector:
            full = np.zeros(self.x.size)
            full[positions] = units[positions] * weights
            return full

        def weights() -> Vector:
            return rng.choice([-1, -1 / 2, 1 / 2, 1], positions.size)

        if positions.size and tie.max() + 1 < positions.size:  # ties that move together stay ties
            yield direction(self.own, weights()[tie] * np.where(x < 0, -1, 1))
        if positions.size > 1 and self.scale:  # uphill, where a common factor shows best
            yield direction(self.own, np.sign(self.claim[0, positions]) * (x != 0))
        if positions.size > tol.EVERY_COORDINATE:
            for _ in range(2):
                yield direction(self.own, weights() * (x != 0))
                yield direction(np.maximum(self.own, self.ordinary), weights())
            # Small slopes and zeros move by themselves too, so that large ones do not drown them.
            sizes = scale_of(self.claim[:, positions]) / (self.scale or 1)
            bands = np.minimum(np.floor(np.log(sizes) / np.log(tol.GROSS)), tol.BANDS)
            for band in np.unique(bands[bands > 0]):
                yield direction(self.own, np.abs(weights()) * (bands == band) * (x != 0))
                yield direction(self.own, weights() * (bands == band) * (x != 0))

    def measure(self, direction: Vector) -> tuple[Slope, Vector, Vector]:
        """The slope, what the rule is allowed, and under which cotangents the two disagree."""
        claim, size = dot(self.claim, direction), largest(spread(self.claim, direction))
        # An approximation's errors may all lean one way, as a common factor does.
        leaning = largest(self.allowed / scale_of(self.claim).clip(self.scale or 1)) * np.abs(claim)
        slack = np.maximum(spread(self.allowed, direction), leaning)
        wanted = min(self.precision * size, self.scale * largest(direction) / tol.PLAINLY)
        full = self._padded(direction)
        slope = self.differences.slope(full, claim, wanted, hasty=self.proven)
        disagree = slope.contradicts(claim, slack)
        if disagree.any() and np.any(slope.gap > slope.error) and self._splits_a_tie(direction):
            slope = Slope(slope.value, np.full_like(slope.error, np.inf), slope.gap)
            return slope, slack, disagree & False
        if disagree.any() and not self.proven:
            again = self.differences.slope(tol.OTHER_STEPS * full, tol.OTHER_STEPS * claim, wanted)
            disagree &= again.contradicts(tol.OTHER_STEPS * claim, slack)
            disagree &= ~slope.contradicts(
                again.value / tol.OTHER_STEPS, again.bound / tol.OTHER_STEPS
            )
            self.proven = bool(disagree.any() and self.finite[direction != 0].all())
        # A kink's gap is no blur: a factor moves a subgradient out of it or leaves it valid.
        finest = np.min((slope.error + slack) / np.abs(claim), where=claim != 0, initial=np.inf)
        self.resolution = min(self.resolution, 2 * float(finest))
        return slope, slack, disagree

    def along(self, direction: Vector) -> bool:
        """Whether the rule is wrong along `direction`. If so, bisection finds where."""
        moved = np.flatnonzero(direction)
        if not moved.size:
            return False
        slope, slack, disagree = self.measure(direction)
        if not disagree.any():
            flat = self.may_be_flat and not slope.value.any() and np.isfinite(slope.bound).all()
            seen = 0.0 if flat else (slope.bound + slack).min() / np.abs(direction[moved])
            self.seen[moved] = np.minimum(self.seen[moved], seen)
            return False
        if moved.size > 1:
            for half in np.array_split(moved, 2):
                part = np.zeros_like(direction)
                part[half] = direction[half]
                if self.along(part):
                    return True
        # The elements are wrong together. Blame them for equal shares of the discrepancy.
        length = np.abs(direction).sum()
        excess = np.outer(dot(self.claim, direction) - slope.value, np.sign(direction[moved]))
        self.expected[:, moved] = self.claim[:, moved] - excess / length
        self.wrong[moved], self.seen[moved] = True, (slope.bound + slack).min() / length
        return True

    def settles(self, position: int) -> bool:
        """Whether one estimate gives a slope in many digits, against which a NaN is wrong."""
        unit = self.ordinary[position]
        slope = self.differences.estimate(self._padded(unit * (np.arange(self.x.size) == position)))
        if settled := bool(
            np.all(slope.error <= tol.AGREEMENT * (np.abs(slope.value) + slope.gap))
        ):
            self.expected[:, position], self.wrong[position] = slope.value / unit, True
        return settled

    def coordinate(self, position: int) -> None:
        for unit in dict.fromkeys([self.own[position], self.ordinary[position]]):
            slope, slack, disagree = self.measure(unit * (np.arange(self.x.size) == position))
            if not np.isfinite(slope.bound).all():
                continue
            if not self.finite[position]:  # wrong if the true slope is plainly finite
                natural = np.maximum(np.abs(slope.value), self.differences.outputs_scale)
                if np.any(slope.error > natural / tol.PLAINLY):
                    continue
                disagree = np.array(True)
            flat = self.may_be_flat and not slope.value.any()
            seen = 0.0 if flat else (slope.error + slack).min() / unit
            if disagree.any() or seen < self.seen[position]:
                low, high = slope.value - slope.gap, slope.value + slope.gap
                self.expected[:, position] = (
                    np.clip(self.claim[:, position] * unit, low, high) / unit
                )
                self.seen[position] = seen
                self.wrong[position] |= disagree.any()
            fine = tol.PLAINLY * self.precision * largest(self.claim[:, position])
            if self.wrong[position] or seen <= fine:
                return

    def _splits_a_tie(self, direction: Vector) -> bool:
        """Of three or more. The slopes to either side then miss the middle places of a sort."""
        _, first, tie, sizes = np.unique(self.x, True, True, True)
        return bool(np.any((sizes[tie] > 2) & (direction != direction[first[tie]])))

    def _padded(self, direction: Vector) -> Vector:
        return np.pad(direction, (self.leaf.start, self.trial.inputs.size - self.leaf.span.stop))
