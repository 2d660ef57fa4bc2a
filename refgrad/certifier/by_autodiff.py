"""Judges a rule against float64 autodiff, once finite differences have vouched for that."""

import numpy as np

from refgrad.certifier import by_differences, kinks, rounding
from refgrad.certifier.comparison import AUTODIFF, DIFFERENCES, GROSS, ULPS, Comparison
from refgrad.certifier.differences import Differences, spread
from refgrad.certifier.layout import Vector, Vectors, scale_of
from refgrad.certifier.trial import NUDGE, Trial

DIRECTIONS = 8  # arrays that are moved one at a time; more than that move in groups
QUICK_STEP = 2.0**-20
AGREEMENT = 1e-6


def judge(comparison: Comparison, thorough: bool = False) -> None:
    """If `thorough`, conditioning and kinks are measured even where the rule needs no excuse."""
    trial, cotangents = comparison.trial, comparison.cotangents
    truth = trial.subject.truth
    everything = np.ones(trial.inputs.size, bool)
    if truth.autodiff is None:
        why = truth.obstacle or "it cannot reverse this function"
        return by_differences.judge(comparison, everything, why)

    centre = trial.gradients(truth.autodiff, cotangents)
    comparison.expect(centre)
    comparison.oracles.add(AUTODIFF)
    differences = Differences(trial, cotangents)
    confirmed = _quickly_confirmed(trial, differences, centre)
    if confirmed:
        comparison.oracles.add(DIFFERENCES)
        agrees = not thorough and np.all(comparison.error() <= comparison.tolerance)
        # Zeros are what functions guard, which misleads autodiff: no larger slope may hide that.
        zeros = trial.x == 0
        if agrees and (not zeros.any() or _quickly_confirmed(trial, differences, centre, zeros)):
            return

    untrusted = _look_around(comparison, centre)
    if not confirmed:
        trusted = np.where(untrusted | ~np.isfinite(centre).all(0), 0, centre)
        verdict = _confirmed(trial, differences, trusted, moving=~untrusted & ~comparison.kinked)
        if verdict is False:
            comparison.oracles.clear()
            comparison.kinked[:] = False
            return by_differences.judge(comparison, everything, "finite differences contradict it")
        if verdict:
            comparison.oracles.add(DIFFERENCES)

    # At an infinite input there is no slope to be right about: autodiff's limit will do, or 0.
    exempt = (trial.steps == 0) & ~comparison.got.any(0)
    failing = (comparison.error() > comparison.tolerance) & ~untrusted & ~exempt
    comparison.wrong = rounding.unexplained(comparison, failing & ~comparison.undecided)
    if untrusted.any():
        by_differences.judge(comparison, untrusted, "it is NaN or inconsistent here")


def sensitivity(comparison: Comparison) -> Vector:
    """Roughly what `_look_around` allows for conditioning, from a single evaluation."""
    trial, oracle = comparison.trial, comparison.trial.subject.truth.autodiff
    assert oracle is not None
    nudged = trial.gradients(oracle, comparison.cotangents[:1], trial.x + NUDGE * trial.direction())
    return 2 * ULPS * trial.subject.eps / NUDGE * scale_of(nudged - comparison.expected[:1])


def _directions(trial: Trial, moving: Vector | bool = True) -> list[tuple[slice, Vector]]:
    """A random move for each input array, or for each run of arrays."""
    leaves, direction = list(trial.inputs), trial.direction() * moving
    runs = np.array_split(np.arange(len(leaves)), min(len(leaves), DIRECTIONS)) if leaves else []
    spans = [slice(leaves[run[0]].start, leaves[run[-1]].span.stop) for run in runs]
    return [(span, direction[span]) for span in spans]


def _padded(trial: Trial, span: slice, part: Vector) -> Vector:
    return (
        part if part.size == trial.x.size else np.pad(part, (span.start, trial.x.size - span.stop))
    )


def _quickly_confirmed(
    trial: Trial, differences: Differences, gradients: Vectors, moving: Vector | bool = True
) -> bool:
    """Agreement to six digits is no accident, so it needs no estimate of the error."""
    return bool(np.isfinite(gradients).all()) and all(
        np.all(
            np.abs(
                differences.quotient(_padded(trial, span, part), QUICK_STEP)
                - gradients[:, span] @ part
            )
            <= AGREEMENT * spread(gradients[:, span], part).max()
        )
        for span, part in _directions(trial, moving)
        if part.any()
    )


def _confirmed(
    trial: Trial, differences: Differences, gradients: Vectors, moving: Vector
) -> bool | None:
    """Whether finite differences agree with `gradients`; `None` if they cannot tell."""
    verdict: bool | None = True
    for span, part in _directions(trial, moving):
        claim, size = gradients[:, span] @ part, spread(gradients[:, span], part).max()
        slope = differences.slope(_padded(trial, span, part), claim, AGREEMENT * size)
        natural = AGREEMENT * differences.outputs_scale
        if slope.contradicts(claim, AGREEMENT * size + AGREEMENT * natural).any():
            return False
        if not np.all(slope.bound <= np.maximum(1e-3 * size, natural)):
            verdict = None
    return verdict


def _look_around(comparison: Comparison, centre: Vectors) -> Vector:
    """Measures the conditioning and finds the kinks. Returns where autodiff is not to be trusted.

    Two nudges along one ray stay in one smooth piece, so their difference is what moving the
    inputs does to the gradient, with no jump in it.
    """
    trial, around = comparison.trial, kinks.Surroundings(comparison)
    direction = trial.direction()
    ahead, behind = around.side(direction), around.side(-direction)
    drift = scale_of(around.nudged(2 * direction) - around.nudged(direction))
    scale = np.maximum(scale_of(centre), np.maximum(scale_of(ahead), scale_of(behind)))
    basic, gross = comparison.rounding(scale), GROSS * trial.inputs.largest(scale)
    comparison.tolerance = basic + np.minimum(ULPS * trial.subject.eps / NUDGE * drift, gross)
    margin = comparison.tolerance + np.minimum(4 * drift, gross)
    jumps = (np.abs(ahead - behind) > margin).any(0)
    # At the edge of the domain there is only one side, and autodiff's word stands.
    apart = ((np.abs(centre - ahead) > margin) & (np.abs(centre - behind) > margin)).any(0)
    untrusted = np.isnan(centre).any(0) | apart
    if jumps.any() or apart.any():
        kinks.expect_subgradient(comparison, around, margin)
    return untrusted & ~comparison.kinked
