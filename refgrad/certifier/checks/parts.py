"""Parts of the cotangent that get a turn alone, since the rest could drown their faults."""

from collections.abc import Callable, Iterator
from enum import Enum, auto

import numpy as np

from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.turn import Turn
from refgrad.certifier.tracing.doubles import Double
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import quantile
from refgrad.certifier.trial import Trial


class Part(Enum):
    """Which of the results get a cotangent in a turn."""

    WHOLE = auto()
    RESULT = auto()
    ELEMENTS = auto()  # beside the others these need few digits, so only the formula is judged


def parts(turn: Turn, kinked: bool) -> Iterator[tuple[Part, Vector]]:
    trial, outputs, doubles = turn.trial, turn.trial.outputs, turn.doubles
    if len(list(outputs)) > 1:
        yield from ((Part.RESULT, outputs.spread(result.__eq__)) for result in outputs)
    if not (doubles.oracle and outputs.size > 1):
        return
    if trial.subject.opened_rule and (dwarfed := _dwarfed_results(trial)).any():
        yield Part.ELEMENTS, dwarfed
    # One result on a kink widens what is valid for every argument that it shares with the others.
    if kinked and (smooth := _smooth_results(trial)).any() and not smooth.all():
        yield Part.ELEMENTS, smooth
    # One term of a sum may be wrong within the slack of the whole.
    coarse = max(map(trial.coarsest, trial.inputs), default=0) > tol.EPS32
    if coarse or any(outputs.size >= tol.LONG_SUM * leaf.size for leaf in trial.inputs):
        pull = turn.claims if coarse else trial.rule
        if (suspect := _suspect(trial, pull, doubles.oracle)) is not None:
            yield Part.ELEMENTS, suspect


def named(trial: Trial, mask: Vector) -> str:
    leaf = trial.outputs.leaf_at(position := int(mask.argmax()))
    if mask.sum() == 1 < leaf.size:
        return f"{leaf}{list(leaf.index(position - leaf.start))}"
    return (
        str(leaf)
        if mask[leaf.span].sum() == mask.sum() == leaf.width * leaf.size
        else "a part of the result"
    )


def _suspect(trial: Trial, pull: Callable[[Vectors], Vectors], oracle: Double) -> Vector | None:
    """The element of the results through which rule and oracle differ most, by bisection."""
    sizes = trial.inputs.largest(trial.pull(oracle, trial.cotangents[:1]))

    def mask(span: range) -> Vector:
        chosen = np.zeros(trial.outputs.size, bool)
        chosen[span.start : span.stop] = True
        return chosen

    def gap(span: range) -> float:
        cotangent = trial.cotangents[:1] * mask(span)
        return largest((pull(cotangent) - trial.pull(oracle, cotangent)) / sizes)

    span = range(trial.outputs.size)
    if gap(span) <= tol.LONG_SUM_ULPS * tol.EPS64:
        return None
    while len(span) > 1:
        span = max(span[: len(span) // 2], span[len(span) // 2 :], key=gap)
    return mask(span)


def _dwarfed_results(trial: Trial) -> Vector:
    """The elements far below their array's largest. A large array always has a few."""
    values = trial.true_values()

    def limit(result: Leaf) -> float:
        small = tol.DWARFED * largest(values[result.span])
        many = quantile(values[result.span], 1 - tol.TYPICAL) < small
        return small if many or result.size <= tol.LARGE else 0.0

    return np.abs(values) < trial.outputs.spread(limit)


def _smooth_results(trial: Trial) -> Vector:
    """The elements whose slope is the same on both sides of the point."""
    direction, centre, truth = trial.direction(), trial.true_values(), trial.subject.truth
    ahead, behind = (
        trial.evaluate(truth, trial.moved(direction, step)) - centre
        for step in (tol.QUICK_STEP, -tol.QUICK_STEP)
    )
    return np.abs(ahead + behind) <= tol.LOOSE_AGREEMENT * np.abs(ahead - behind)
