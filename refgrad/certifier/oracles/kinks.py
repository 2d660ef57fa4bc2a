"""At a kink, any gradient in the convex hull of those nearby is right.

The hull is known only by samples. A gradient is outside it if there is a direction in which it
goes further than they do: an axis, or a direction along which they all agree, or, where the
function is convex, any direction at all.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.turn import Turn
from refgrad.certifier.tracing.doubles import Double
from refgrad.certifier.tracing.layout import Vector, Vectors, largest
from refgrad.certifier.tracing.measures import blockwise, distance, scale_of

FIRST = slice(1)


@dataclass(frozen=True)
class Hull:
    kinked: Vector
    expected: Vectors  # where kinked, the valid gradient nearest to the rule's
    margin: Vector
    unsampled: Vector  # where the rule is outside the samples, but the ties are too wide to say
    excessive: Vector  # where each element is in range, but together they are not


def survey(turn: Turn, oracle: Double, centre: Vectors) -> tuple[Vector, Hull | None]:
    """Where autodiff differs from its own limits on both sides, and the hull if there are kinks."""
    trial, around = turn.trial, _Surroundings(turn, oracle)
    direction = around.first_direction()
    ahead, behind = around.limit(direction, FIRST), around.limit(-direction, FIRST)
    # Two nudges along one ray stay in one smooth piece, so their difference has no jump in it.
    drift = scale_of(around.nudged(direction, FIRST) - ahead)
    del direction
    blur = max(largest(drift) / tol.AGREEMENT, tol.AGREEMENT * largest(centre))
    scale = blockwise(lambda *rows: scale_of(np.concatenate(rows)), centre, ahead, behind)
    drift = np.minimum(tol.ESTIMATE_SAFETY * drift, tol.GROSS * trial.inputs.largest(scale))
    margin = around.slack(scale) + drift
    del scale, drift

    def beyond(a: Vectors, b: Vectors) -> Vector:
        return blockwise(lambda a, b, margin: np.abs(a[0] - b[0]) > margin, a, b, margin)

    jumps = beyond(ahead, behind)
    # At the edge of the domain there is only one side, and autodiff's word stands.
    apart = beyond(centre, ahead) & beyond(centre, behind)
    if (odd := jumps | apart).any():
        size = scale_of(np.concatenate([ahead - behind, ahead - centre[:1]])[:, odd])
        if size.min() < blur:  # it may be rounding
            margin = margin + tol.ESTIMATE_SAFETY * tol.ULPS * tol.EPS64 * turn.oracle_amplification
            jumps, apart = (
                beyond(ahead, behind),
                apart & beyond(centre, ahead) & beyond(centre, behind),
            )
    return apart, _hull(around, centre, margin) if jumps.any() or apart.any() else None


class _Surroundings:
    """The gradients next to the point."""

    def __init__(self, turn: Turn, oracle: Double) -> None:
        self.turn, self.trial, self.oracle = turn, turn.trial, oracle
        affordable = tol.HULL_WORK // max(self.trial.inputs.size, 1)
        self.budget = int(np.clip(affordable, tol.FEWEST_HULL_SAMPLES, tol.MOST_HULL_SAMPLES))
        self._seed = int(self.trial.rng.integers(2**32))

    def first_direction(self) -> Vector:
        """A random one, which is drawn again rather than kept."""
        return self.trial.direction(np.random.default_rng(self._seed))

    def slack(self, scale: Vector) -> Vector:
        """How far from a gradient of this size the rule's claim may be."""
        trial, shown = self.trial, self.turn.doubles.formula
        times = 1 if shown else tol.SAFETY  # a hidden rule's claim is rounded too
        relative = trial.inputs.spread(lambda x: times * tol.formula_slack(trial.coarsest(x)))
        floor = trial.inputs.spread(lambda leaf: tol.formula_floor(leaf, largest(scale[leaf.span])))
        return relative * scale + floor

    def nudged(self, direction: Vector, rows: slice, times: float = 1) -> Vectors:
        x = self.trial.moved(direction, times * tol.NUDGE)
        return self.trial.pull(self.oracle, self.turn.cotangents[rows], x)

    def limit(self, direction: Vector, rows: slice = slice(None)) -> Vectors:
        """The limit of the gradient from `direction`."""
        limit = self.nudged(direction, rows)
        limit *= 2
        limit -= self.nudged(direction, rows, times=2)
        return limit

    def both_sides(self, weights: Vector, rows: slice = slice(None)) -> list[Vectors]:
        """The limits from about `weights` and its opposite."""
        trial = self.trial
        direction = trial.steps * weights / np.abs(weights).max() + tol.TILT * trial.direction()
        return [self.limit(sign * direction, rows) for sign in (1, -1)]


class _Box:
    """The least and greatest of the samples, element by element."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.low = np.full(shape, np.inf)
        self.high = -self.low

    def add(self, *samples: Vectors) -> None:
        for sample in samples:
            finite = np.isfinite(sample)
            np.minimum(self.low, sample, out=self.low, where=finite)
            np.maximum(self.high, sample, out=self.high, where=finite)

    def excludes(self, gradients: Vectors, margin: Vector) -> Vector:
        beyond = (gradients < self.low - margin) | (gradients > self.high + margin)
        return (beyond & (self.low <= self.high)).any(0)  # no finite sample, no hull


def _hull(around: _Surroundings, centre: Vectors, least: Vector) -> Hull:
    trial, claim, box = around.trial, around.turn.claim, _Box(centre.shape)
    size = trial.inputs.size
    ramp = 1 + np.arange(size) / size  # breaks every tie by position, as most rules do
    for direction in (ramp, -ramp, ramp[::-1], -ramp[::-1]):
        box.add(around.limit(trial.steps * direction / tol.TILT))
    box.add(*(around.limit(sign * around.first_direction()) for sign in (1, -1)))
    for _ in range(2):
        box.add(*around.both_sides(trial.signed(size)))

    def margin() -> Vector:
        return np.maximum(least, around.slack(np.maximum(scale_of(box.low), scale_of(box.high))))

    def strays() -> Vector:
        return box.excludes(claim, margin()) | box.excludes(centre, margin())

    aimed = np.zeros(size, bool)
    while aimed.sum() < min(tol.AIMED, around.budget) and (pending := strays() & ~aimed).any():
        axis = np.arange(size) == trial.rng.choice(np.flatnonzero(pending))
        box.add(*around.both_sides(axis * 1.0))
        aimed |= axis
    for _ in range(around.budget // 2):  # an entry that wins only from the middle needs luck
        if not box.excludes(claim, margin()).any():
            break
        box.add(*around.both_sides(trial.rng.standard_normal(size)))

    slack, (unsampled, excessive) = margin(), np.zeros((2, size), bool)
    kinked = (box.high - box.low > slack).any(0)
    sampled = kinked & (box.low <= box.high)
    expected = np.where(sampled, np.clip(claim, box.low, box.high), centre)
    expected = np.where(sampled & np.isnan(claim), (box.low + box.high) / 2, expected)
    if aimed.any() and not (strays() & aimed).any():
        # Every element that was aimed at turned out fine: ties too wide to sample in full.
        unseen, as_autodiff = strays(), (np.abs(claim - centre) <= slack).all(0)
        expected = np.where(unseen & as_autodiff, centre, expected)
        unsampled = unseen & ~as_autodiff & box.excludes(claim, slack)
        kinked |= unseen
    if kinked.any() and np.all(distance(claim, expected)[kinked] <= slack[kinked]):
        for row, excess in _Joint(around, box, kinked, slack).excesses():
            excessive = excess != 0
            expected[row] = np.where(excessive, claim[row] - excess, expected[row])
            break
    return Hull(kinked, expected, slack, unsampled, excessive)


class _Joint:
    """Tests the kinked elements together: each may be in range while their sum is not."""

    def __init__(self, around: _Surroundings, box: _Box, kinked: Vector, margin: Vector) -> None:
        self.around, self.box, self.kinked, self.margin = around, box, kinked, margin
        self.trial, self.claim, self.steps = around.trial, around.turn.claim, around.trial.steps
        self.positions = np.flatnonzero(kinked & (self.steps > 0))

    def excesses(self) -> Iterator[tuple[int, Vector]]:
        """Each cotangent under which the rule leaves the hull, and by how much."""
        if not self.positions.size:
            return
        ties = self._ties()
        yield from self._beyond(ties, row=0)
        yield from self._beyond(self._worst_tie(ties), row=0)
        # All one way and under the positive cotangent, a shortfall in every tie adds up.
        yield from self._beyond(np.abs(np.sign(ties)), row=len(self.claim) - 1)
        if (apart_from_zeros := ties * (self.trial.x != 0)).any():  # 0 is often a kink of its own
            yield from self._beyond(apart_from_zeros, row=0)
        if (radial := np.where(self.kinked & (self.steps > 0), self.trial.x, 0)).any():
            yield from self._beyond(radial, row=0)  # which keeps ties between multiples, too
        start = self.trial.rng.integers(max(1, self.positions.size - tol.WINDOW + 1))
        window = self.positions[start : start + tol.WINDOW]
        yield from self._off_the_plane(window)
        if self.positions.size > tol.WINDOW:
            yield from self._off_the_plane(self._rivals())
        yield from self._beyond_a_convex_kink(window)

    def _samples(self, direction: Vector, row: int) -> list[Vector]:
        weights = np.divide(
            direction, self.steps, out=np.zeros_like(self.steps), where=self.steps > 0
        )
        return [side[0] for side in self.around.both_sides(weights, slice(row, row + 1))]

    def _ties(self) -> Vector:
        """A direction in which equal entries move together, and so stay equal."""
        x = self.trial.x[self.positions]
        _, tie = np.unique(np.abs(x), return_inverse=True)
        direction = np.zeros(self.trial.inputs.size)
        direction[self.positions] = self.trial.signed(x.size)[tie] * np.where(x < 0, -1, 1)
        return direction

    def _worst_tie(self, ties: Vector) -> Vector:
        """`ties` on that one tie whose total is furthest from a sample's. Many would drown it."""
        at = self.positions
        _, tie = np.unique(np.abs(self.trial.x[at]), return_inverse=True)
        excess = np.nan_to_num((self.claim[0] - self._samples(ties, row=0)[0]) * np.sign(ties))
        gaps = np.abs(np.bincount(tie, excess[at])) / np.bincount(tie, self.margin[at])
        direction = np.zeros_like(ties)
        worst = at[tie == gaps.argmax()]
        direction[worst] = ties[worst]
        return direction

    def _rivals(self) -> np.ndarray:
        """A few kinked elements and those that they tie with, however far apart these lie."""
        trial = self.trial
        chosen = np.zeros(trial.inputs.size, bool)
        chosen[trial.rng.choice(self.positions, tol.RIVALS)] = True
        for _ in range(tol.WINDOW // tol.RIVALS):
            tilt, push = tol.TILT * trial.direction(), chosen * np.abs(trial.direction())
            up, down = (self.around.nudged(tilt + sign * push, FIRST)[0] for sign in (1, -1))
            grown = chosen | (self.kinked & (np.abs(up - down) > self.margin))
            if not chosen.sum() < grown.sum() <= tol.WINDOW:
                break
            chosen = grown
        return np.flatnonzero(chosen & (self.steps > 0))

    def _beyond(self, direction: Vector, row: int) -> Iterator[tuple[int, Vector]]:
        """The excess along `direction`, if all the samples agree along it."""
        moved = np.flatnonzero(direction)
        weights, claim = direction[moved], self.claim[row, moved]
        slack = tol.SAFETY * np.linalg.norm(self.margin[moved] * weights)
        leaning = tol.SAFETY * tol.formula_slack(max(map(self.trial.coarsest, self.trial.inputs)))
        slopes: list[float] = []
        for turn in range(self.around.budget):  # many, since some vertices are rarely met
            toward = self.trial.direction() if turn else direction
            slopes += [sample[moved] @ weights for sample in self._samples(toward, row)]
            if not np.ptp(slopes) <= slack:
                return
            if abs(claim @ weights - slopes[0]) <= max(slack, leaning * abs(slopes[0])):
                return
        yield row, self._excess(direction, claim @ weights - slopes[0], row)

    def _excess(self, direction: Vector, amount: float, row: int) -> Vector:
        excess = amount * direction / (direction @ direction)
        # Spread over many elements, an excess could vanish under their margins.
        if np.all(np.abs(excess) <= tol.SAFETY * self.margin):
            worst = np.argmax(np.abs(direction * self.claim[row]))
            excess = np.where(np.arange(excess.size) == worst, amount / direction[worst], 0.0)
        return excess

    def _off_the_plane(self, window: np.ndarray) -> Iterator[tuple[int, Vector]]:
        """Grows the samples' affine span towards the rule's gradient, as far as it will go."""
        claim, unit = self.claim[0, window], self.margin[window]
        samples = [sample[window] for sample in self._samples(self.trial.direction(), 0)]
        rank = -1
        for _ in range(self.around.budget):
            if not np.isfinite(samples).all():
                return
            _, sizes, axes = np.linalg.svd((np.array(samples) - samples[0]) / unit, False)
            axes = axes[sizes > 1]
            offset = (claim - samples[0]) / unit
            residual = offset - axes.T @ (axes @ offset)
            if np.linalg.norm(residual) <= tol.SAFETY + np.sqrt(window.size):
                return
            direction = np.zeros(self.trial.inputs.size)
            direction[window] = residual / unit / np.abs(residual / unit).max()
            if len(axes) == rank:
                yield from self._beyond(direction, row=0)
                direction = self.trial.direction()
            rank = len(axes)
            samples += [sample[window] for sample in self._samples(direction, 0)]

    def _beyond_a_convex_kink(self, at: np.ndarray) -> Iterator[tuple[int, Vector]]:
        """Where the function is convex, the sample from a direction is the furthest along it."""
        row = len(self.claim) - 1  # the positive cotangent
        claim = self.claim[row, at]
        outward = claim - (self.box.low[row, at] + self.box.high[row, at]) / 2
        if not np.any(np.abs(outward) > self.margin[at]):
            return
        steps = self.steps[at]  # in other units, a sample's tilt could outweigh its aim
        outward *= steps / np.abs(outward).max()
        directions, samples = [], []
        for weights in (outward, *steps * self.trial.rng.standard_normal((tol.RIVALS, at.size))):
            direction = np.zeros(self.trial.inputs.size)
            direction[at] = weights
            directions += [weights, -weights]
            samples += [sample[at] for sample in self._samples(direction, row)]
            slopes = np.array(directions) @ np.transpose(samples)
            slack = tol.GROSS * np.ptp(slopes[0]) + tol.SAFETY * self.margin[at] @ steps
            beyond = claim @ outward - slopes[0].max()
            if not beyond > slack:
                return
        own, tilt = np.diag(slopes), tol.GROSS * np.ptp(slopes, 1)
        if np.all(own >= slopes.max(1) - tilt) or np.all(own <= slopes.min(1) + tilt):
            direction[at] = outward
            yield row, self._excess(direction, beyond, row)
