"""The first oracle: autodiff in double precision, once finite differences have vouched for it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum, auto

import numpy as np

from refgrad.certifier.oracles import kinks
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.differences import Differences
from refgrad.certifier.oracles.turn import Turn, differs
from refgrad.certifier.tracing.doubles import Double
from refgrad.certifier.tracing.failures import Hidden
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import blockwise, distance, dot, scale_of, spread
from refgrad.certifier.trial import Trial


class Support(IntEnum):
    """What finite differences make of autodiff."""

    CONTRADICTED = auto()
    UNRESOLVED = auto()
    FLAT = auto()  # they agree that the slope is as good as 0
    RESOLVED = auto()


@dataclass(frozen=True)
class Truth:
    """What autodiff knows. At a kink, it expects the valid gradient nearest to the rule's."""

    expected: Vectors
    blind: Vector  # the elements on which it cannot be trusted
    why_blind: str = ""
    vouched: bool = False  # whether finite differences agreed
    hull: kinks.Hull | None = None
    sharp: bool = False  # whether they resolved the gradient of each array, so that none is noise

    def kinked(self, leaf: Leaf) -> Vector:
        return self.hull.kinked[leaf.span] if self.hull else np.zeros_like(self.blind[leaf.span])

    def excusing(self, claim: Vectors, elements: Vector) -> Truth:
        """The same, except that it expects of these elements whatever the rule claims."""
        expected = np.where(elements, np.nan_to_num(claim), self.expected)
        return replace(self, expected=expected, blind=self.blind & ~elements)

    def margin(self, leaf: Leaf) -> Vector:
        """How well the expected values are known, where they were sampled around a kink."""
        if not self.hull:
            return np.broadcast_to(0.0, self.blind[leaf.span].shape)
        return np.where(self.kinked(leaf), self.hull.margin[leaf.span], 0.0)


def consult(turn: Turn, thorough: bool = False) -> Truth:
    """If `thorough`, kinks are sought even where the rule agrees with autodiff."""
    trial, oracle = turn.trial, turn.doubles.oracle
    if isinstance(oracle, Hidden):
        return _blind(turn, oracle.reason)
    centre = trial.pull(oracle, turn.cotangents)
    vouched = _quickly_confirmed(turn, centre)
    each_alone = len(trial.inputs.leaves) <= tol.DIRECTIONS
    sharp = vouched and each_alone
    if vouched and not thorough and _needs_no_survey(turn, oracle, centre):
        return Truth(centre, np.zeros(trial.inputs.size, bool), vouched=True, sharp=sharp)

    apart, hull = kinks.survey(turn, oracle, centre)
    kinked = hull.kinked if hull else np.zeros_like(apart)
    blind = (np.isnan(centre).any(0) | apart) & ~kinked
    if not vouched:
        trusted = np.where(blind | ~np.isfinite(centre).all(0), 0, centre)
        tied = np.isin(trial.x, trial.x[kinked])  # samples may never move a tie's middle entry
        verdict = _confirmed(turn, trusted, moving=~blind & ~tied)
        if verdict is Support.CONTRADICTED:
            return _blind(turn, "finite differences contradict it")
        vouched = verdict is not Support.UNRESOLVED
        sharp = verdict is Support.RESOLVED and each_alone
    why = "it is NaN or inconsistent here"
    return Truth(hull.expected if hull else centre, blind, why, vouched, hull, sharp)


def _blind(turn: Turn, why: str) -> Truth:
    size = turn.trial.inputs.size
    return Truth(np.broadcast_to(np.nan, (len(turn.cotangents), size)), np.ones(size, bool), why)


def _needs_no_survey(turn: Turn, oracle: Double, centre: Vectors) -> bool:
    """Whether autodiff is the limit from one side and the rule agrees, or is so from both."""
    trial, seed = turn.trial, int(turn.trial.rng.integers(2**32))
    if not _is_limit(turn, oracle, centre, seed, tol.NUDGE):
        return False
    if not any(differs(x, turn.got[:, x.span], centre[:, x.span]).any() for x in trial.inputs):
        return True
    finer = any(leaf.eps < tol.EPS32 for leaf in trial.inputs)  # than the jumps that this sees
    return not finer and _is_limit(turn, oracle, centre, seed, -tol.NUDGE)


def _is_limit(turn: Turn, oracle: Double, centre: Vectors, seed: int, step: float) -> bool:
    """Whether no element jumps on a nudge. A guard such as `x == 0` misleads autodiff at one
    point alone, perhaps in an element that is too small for finite differences to see."""
    trial, change = turn.trial, tol.array_ulps(tol.EPS32)

    def nudged(step: float) -> Vectors:
        x = trial.moved(trial.direction(np.random.default_rng(seed)), step)
        return trial.pull(oracle, turn.cotangents[:1], x)

    near = nudged(step)
    jump = distance(near, centre[:1])
    if not all(np.all(jump[x.span] <= change * largest(centre[:, x.span])) for x in trial.inputs):
        return False
    small = np.flatnonzero(blockwise(lambda d, rows: d > tol.GROSS * scale_of(rows), jump, centre))
    jump, near = jump[small], near[0, small]
    # A slope that merely grows from 0 goes on growing.
    return not small.size or bool(
        np.all(jump <= tol.ESTIMATE_SAFETY * np.abs(nudged(2 * step)[0, small] - near))
    )


def _directions(trial: Trial, moving: Vector | bool = True) -> Iterator[Vector]:
    """A random move of each input array, or of each run of arrays."""
    leaves = list(trial.inputs)
    for run in np.array_split(np.arange(len(leaves)), min(len(leaves), tol.DIRECTIONS) or 1):
        if run.size:
            direction = trial.direction()
            direction *= moving
            direction[: leaves[run[0]].start] = direction[leaves[run[-1]].span.stop :] = 0
            yield direction


def resolves(turn: Turn, gradients: Vectors, leaf: Leaf) -> bool:
    """Whether finite differences bear out the gradient of one array."""
    moving = turn.trial.inputs.spread(leaf.__eq__)
    return _agrees(turn, gradients, turn.trial.direction() * moving)


def _quickly_confirmed(turn: Turn, gradients: Vectors) -> bool:
    return bool(np.isfinite(gradients).all()) and all(
        _agrees(turn, gradients, direction) for direction in _directions(turn.trial)
    )


def _agrees(turn: Turn, gradients: Vectors, direction: Vector) -> bool:
    """Close agreement is no accident, so it needs no estimate of the error."""
    slope = Differences(turn.trial, turn.cotangents).quotient(direction, tol.QUICK_STEP)
    error = np.abs(slope - dot(gradients, direction))
    return bool(np.all(error <= tol.AGREEMENT * largest(spread(gradients, direction))))


def _confirmed(turn: Turn, gradients: Vectors, moving: Vector) -> Support:
    verdict = Support.RESOLVED
    hasty, careful = (Differences(turn.trial, turn.cotangents, careful=c) for c in (False, True))
    natural = tol.AGREEMENT * hasty.outputs_scale
    for direction in _directions(turn.trial, moving):
        claim, size = dot(gradients, direction), largest(spread(gradients, direction))
        wanted = tol.AGREEMENT * size
        for differences in (hasty, careful):
            slope = differences.slope(direction, claim, wanted)
            if not slope.contradicts(claim, wanted + tol.AGREEMENT * natural).any():
                break
        else:
            return Support.CONTRADICTED
        if not np.all(slope.bound <= tol.LOOSE_AGREEMENT * size):
            flat = np.all(slope.bound <= np.maximum(tol.LOOSE_AGREEMENT * size, natural))
            verdict = min(verdict, Support.FLAT if flat else Support.UNRESOLVED)
    return verdict
