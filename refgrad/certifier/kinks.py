"""At a kink, any gradient in the convex hull of those nearby is right.

The hull is known only by samples. A gradient is outside it if there is a direction in which it
goes further than they do: an axis, or a direction along which they all agree, or, where the
function is convex, any direction at all.
"""

from collections.abc import Iterator

import numpy as np

from refgrad.certifier.comparison import Comparison
from refgrad.certifier.layout import Vector, Vectors, scale_of
from refgrad.certifier.subject import EPS32
from refgrad.certifier.trial import NUDGE

AIMED = 24  # elements that get samples of their own
WINDOW = 64  # kinked elements that are examined jointly
SEEDS = 8  # kinked elements whose rivals are sought
WORK = 2**24  # elements in all the samples of one search


class Surroundings:
    """The gradients next to the point."""

    def __init__(self, comparison: Comparison) -> None:
        self.trial, self.cotangents = comparison.trial, comparison.cotangents
        self.low = np.full(comparison.got.shape, np.inf)
        self.high = -self.low
        self.budget = int(np.clip(WORK // max(self.trial.inputs.size, 1), 4, 128))

    def nudged(self, direction: Vector, rows: slice = slice(None)) -> Vectors:
        trial, oracle = self.trial, self.trial.subject.truth.autodiff
        assert oracle is not None
        return trial.gradients(oracle, self.cotangents[rows], trial.x + NUDGE * direction)

    def side(self, direction: Vector, rows: slice = slice(None)) -> Vectors:
        """The limit of the gradient from `direction`."""
        limit = self.nudged(direction, rows)
        if self.trial.subject.output_eps < EPS32:  # only float64 could tell a nudge from none
            limit = 2 * limit - self.nudged(2 * direction, rows)
        finite = np.isfinite(limit)
        np.minimum(self.low[rows], limit, out=self.low[rows], where=finite)
        np.maximum(self.high[rows], limit, out=self.high[rows], where=finite)
        return limit

    def both_sides(self, weights: Vector, rows: slice = slice(None)) -> list[Vectors]:
        """The limits from about `weights` and its opposite; a random tilt breaks remaining ties."""
        trial = self.trial
        direction = trial.steps * weights / np.abs(weights).max() + 2.0**-6 * trial.direction()
        return [self.side(sign * direction, rows) for sign in (1, -1)]

    def outside(self, gradients: Vectors, margin: Vector) -> Vector:
        beyond = (gradients < self.low - margin) | (gradients > self.high + margin)
        return (beyond & (self.low <= self.high)).any(0)  # no finite sample, no hull


def expect_subgradient(comparison: Comparison, around: Surroundings, margin: Vector) -> None:
    """Marks the kinked elements, and there expects the valid gradient nearest to the rule's."""
    trial, got, centre = comparison.trial, comparison.got, comparison.expected
    size = trial.inputs.size
    ramp = 1 + np.arange(size) / size  # breaks every tie by position, as most rules do
    for direction in (ramp, -ramp, ramp[::-1], -ramp[::-1]):
        around.side(trial.steps * direction * 2**6)
    for _ in range(2):
        around.both_sides(trial.signed(size))

    def current_margin() -> Vector:
        bounds = np.maximum(scale_of(around.low), scale_of(around.high))
        return np.maximum(margin, comparison.rounding(bounds))

    def strays() -> Vector:
        return around.outside(got, current_margin()) | around.outside(centre, current_margin())

    aimed = np.zeros(size, bool)
    while aimed.sum() < min(AIMED, around.budget) and (pending := strays() & ~aimed).any():
        axis = np.arange(size) == trial.rng.choice(np.flatnonzero(pending))
        around.both_sides(axis * 1.0)
        aimed |= axis
    for _ in range(around.budget // 2):  # an entry that wins only from the middle needs luck
        if not around.outside(got, current_margin()).any():
            break
        around.both_sides(trial.rng.standard_normal(size))

    margin = current_margin()
    kinked = (around.high - around.low > margin).any(0)
    sampled = kinked & (around.low <= around.high)
    expected = np.where(sampled, np.clip(got, around.low, around.high), centre)
    expected = np.where(sampled & np.isnan(got), (around.low + around.high) / 2, expected)
    if aimed.any() and not (strays() & aimed).any():
        # Every element that was aimed at turned out fine: ties too wide to sample in full.
        unseen = strays()
        as_autodiff = (np.abs(got - centre) <= margin).all(0)
        expected = np.where(unseen & as_autodiff, centre, expected)
        comparison.give_up(
            unseen & ~as_autodiff & around.outside(got, margin),
            "too many entries tie here to tell which subgradients are valid. Try fewer ties",
        )
        kinked |= unseen
    comparison.kinked = kinked
    comparison.tolerance = np.where(kinked, margin, comparison.tolerance)
    comparison.expected = expected
    if kinked.any() and np.all(comparison.error()[kinked] <= margin[kinked]):
        for row, excess in _Joint(comparison, around).excesses():
            expected[row] = got[row] - excess
            break


class _Joint:
    """Tests the kinked elements together: each may be in range while their sum is not."""

    def __init__(self, comparison: Comparison, around: Surroundings) -> None:
        self.comparison, self.around, self.trial = comparison, around, comparison.trial
        self.positions = np.flatnonzero(comparison.kinked & (self.trial.steps > 0))
        self.margin = comparison.tolerance

    def excesses(self) -> Iterator[tuple[int, Vector]]:
        """Each cotangent under which the rule leaves the hull, and by how much."""
        if not self.positions.size:
            return
        ties = self._ties()
        yield from self._beyond(ties, row=0)
        if (apart_from_zeros := ties * (self.trial.x != 0)).any():  # 0 is often a kink of its own
            yield from self._beyond(apart_from_zeros, row=0)
        start = self.trial.rng.integers(max(1, self.positions.size - WINDOW + 1))
        yield from self._off_the_plane(self.positions[start : start + WINDOW])
        if self.positions.size > WINDOW:
            yield from self._off_the_plane(self._rivals())
        yield from self._beyond_a_convex_kink()

    def _samples(self, direction: Vector, row: int) -> list[Vector]:
        steps = self.trial.steps
        weights = np.divide(direction, steps, out=np.zeros_like(steps), where=steps > 0)
        return [side[0] for side in self.around.both_sides(weights, slice(row, row + 1))]

    def _ties(self) -> Vector:
        """A direction in which equal entries move together, and so stay equal."""
        x = self.trial.x[self.positions]
        _, tie = np.unique(np.abs(x), return_inverse=True)
        direction = np.zeros(self.trial.inputs.size)
        direction[self.positions] = self.trial.signed(x.size)[tie] * np.where(x < 0, -1, 1)
        return direction

    def _rivals(self) -> np.ndarray:
        """A few kinked elements and those that they tie with, however far apart these lie."""
        trial = self.trial
        chosen = np.zeros(trial.inputs.size, bool)
        chosen[trial.rng.choice(self.positions, SEEDS)] = True
        for _ in range(WINDOW // SEEDS):
            tilt, push = 2.0**-6 * trial.direction(), chosen * np.abs(trial.direction())
            up, down = (self.around.nudged(tilt + sign * push, slice(1))[0] for sign in (1, -1))
            grown = chosen | (self.comparison.kinked & (np.abs(up - down) > self.margin))
            if not chosen.sum() < grown.sum() <= WINDOW:
                break
            chosen = grown
        return np.flatnonzero(chosen & (trial.steps > 0))

    def _beyond(self, direction: Vector, row: int) -> Iterator[tuple[int, Vector]]:
        """The excess along `direction`, if all the samples agree along it."""
        moved = np.flatnonzero(direction)
        weights, got = direction[moved], self.comparison.got[row, moved]
        slack = 4 * np.linalg.norm(self.margin[moved] * weights)
        slopes: list[float] = []
        for turn in range(self.around.budget):  # many, since some vertices are rarely met
            toward = self.trial.direction() if turn else direction
            slopes += [sample[moved] @ weights for sample in self._samples(toward, row)]
            if not np.ptp(slopes) <= slack or abs(got @ weights - slopes[0]) <= 2 * slack:
                return
        yield row, self._excess(direction, got @ weights - slopes[0], row)

    def _excess(self, direction: Vector, amount: float, row: int) -> Vector:
        excess = amount * direction / (direction @ direction)
        # Spread over many elements, an excess could vanish under their tolerances.
        if np.all(np.abs(excess) <= 2 * self.margin):
            worst = np.argmax(np.abs(direction * self.comparison.got[row]))
            excess = np.where(np.arange(excess.size) == worst, amount / direction[worst], 0.0)
        return excess

    def _off_the_plane(self, window: np.ndarray) -> Iterator[tuple[int, Vector]]:
        """Grows the samples' affine span towards the rule's gradient, as far as it will go."""
        got, unit = self.comparison.got[0, window], self.margin[window]
        samples = [sample[window] for sample in self._samples(self.trial.direction(), 0)]
        rank = -1
        for _ in range(self.around.budget):
            if not np.isfinite(samples).all():
                return
            _, sizes, axes = np.linalg.svd((np.array(samples) - samples[0]) / unit, False)
            axes = axes[sizes > 1]
            offset = (got - samples[0]) / unit
            residual = offset - axes.T @ (axes @ offset)
            if np.linalg.norm(residual) <= 8 + np.sqrt(window.size):
                return
            direction = np.zeros(self.trial.inputs.size)
            direction[window] = residual / unit / np.abs(residual / unit).max()
            if len(axes) == rank:
                yield from self._beyond(direction, row=0)
                direction = self.trial.direction()
            rank = len(axes)
            samples += [sample[window] for sample in self._samples(direction, 0)]

    def _beyond_a_convex_kink(self) -> Iterator[tuple[int, Vector]]:
        """Where the function is convex, the sample from a direction is the furthest along it."""
        row, at = len(self.comparison.got) - 1, self.positions  # the positive cotangent
        if at.size > WINDOW:
            return
        got, around = self.comparison.got[row, at], self.around
        outward = got - (around.low[row, at] + around.high[row, at]) / 2
        if not np.any(np.abs(outward) > self.margin[at]):
            return
        steps = self.trial.steps[at]  # in other units, a sample's tilt could outweigh its aim
        outward *= steps / np.abs(outward).max()
        directions, samples = [], []
        for weights in (outward, *steps * self.trial.rng.standard_normal((8, at.size))):
            direction = np.zeros(self.trial.inputs.size)
            direction[at] = weights
            directions += [weights, -weights]
            samples += [sample[at] for sample in self._samples(direction, row)]
            slopes = np.array(directions) @ np.transpose(samples)
            slack = np.ptp(slopes[0]) / 16 + 4 * self.margin[at] @ steps
            beyond = got @ outward - slopes[0].max()
            if not beyond > slack:
                return
        own, tilt = np.diag(slopes), np.ptp(slopes, 1) / 16
        if np.all(own >= slopes.max(1) - tilt) or np.all(own <= slopes.min(1) + tilt):
            direction[at] = outward
            yield row, self._excess(direction, beyond, row)
