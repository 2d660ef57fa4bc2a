"""The third question: is the rule linear, under cotangents as training makes them?

They are huge or tiny, have exact zeros and zero rows, are one-hot or all ones, and have rows of
very different sizes. A formula that is linear by construction is tried only for its range.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, starmap

import numpy as np

from refgrad.certifier.checks import cotangents
from refgrad.certifier.checks.agreement import Allowance, apart, reordering, usual_rounding
from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.oracles import factors
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import distance
from refgrad.certifier.tracing.straightness import is_straight
from refgrad.certifier.trial import Trial

type Pull = Callable[[Vectors], Vectors]
type Findings = tuple[Finding, ...]

SCALED = (
    "scaling that by {:.3g} does not scale the gradient alike, which is shown scaled back. Look "
    "for clipping, a threshold, an overflow, or a cast to a narrow dtype"
)
SPLIT = (
    "split in two, one part with {}, its gradients do not add up. Look for work that is skipped, "
    "or for a test or a scale that depends on the cotangent"
)
UNEVEN = (
    "where some of it is {:.3g} times smaller than the rest, that part's gradient is lost. Look "
    "for quantising, or a threshold relative to the largest"
)


def check(trial: Trial) -> Certificate:
    """Each result is also tried alone, since a large one would hide another's fault."""
    g, results, rule = trial.cotangents[0], list(trial.outputs), trial.subject.opened_rule
    straight = bool(rule and is_straight(rule, len(trial.outputs.leaves)))
    whole = _Probe(trial, g, straight)
    alone = (g * trial.outputs.spread(y.__eq__) for y in results if len(results) > 1)
    scaled = (found for part in alone for found in _Probe(trial, part, straight).scaled())
    found = chain(whole.scaled(), whole.split(), whole.uneven(), scaled)
    return Certificate(next(filter(None, found), ()))


class _Probe:
    """If the rule is `straight`, only the range of its dtypes is in question."""

    def __init__(self, trial: Trial, g: Vector, straight: bool) -> None:
        self.trial, self.g, self.straight = trial, g, straight
        (self.whole,) = trial.rule(g[None])
        self.usual = usual_rounding(trial, self.whole)
        self.iterates = not straight and trial.subject.backward_has_solver
        self.room = cotangents.Room.of(trial, self.whole)

    def scaled(self) -> Iterator[Findings]:
        """Powers of two commute with rounding, so only the range of the dtypes limits this."""
        room = self.room
        up, down = tol.LARGEST_SCALE, tol.SOLVER_SCALE if self.iterates else tol.SMALLEST_SCALE
        for sign, most, reach in ((1, up, room.up), (-1, down, room.down)):
            rungs = [room.safe] if room.narrowest_at_ends else range(room.safe, reach, tol.RUNG)
            for orders in sorted({min(most, n) for n in (*rungs, reach)}):
                yield self._scaled(sign * 2.0 ** (sign * orders), surely_fits=orders <= room.safe)
        # The formula goes as far as the cotangent can, and holds in every element.
        if not self.straight and (formula := self.trial.doubles.formula):
            for factor in (2.0 ** min(up, room.highest), -(2.0 ** -min(down, room.lowest))):
                whole, got = self.trial.pull(formula, self.g * np.array([[1], [factor]]))
                got /= factor
                wrong = self._apart(got, whole, self.usual)
                if factor > 1 or not self.iterates:
                    wrong |= self._changed(got, whole)
                yield self._findings(wrong, got, whole, SCALED.format(factor))
        elif not self.straight and room.subnormal:  # as a mean over a batch is in float16
            yield self._scaled(-(2.0**-room.subnormal), surely_fits=False)

    def _scaled(self, factor: float, surely_fits: bool) -> Findings:
        trial, allowances = self.trial, [self.usual, self._underflow(abs(factor))]
        got = trial.rule(factor * self.g[None])[0] / factor
        if not surely_fits:  # an overflow shows, and a loss scaler backs off
            got = np.where(np.isfinite(got), got, self.whole)
        wrong = self._apart(got, self.whole, *allowances)
        reordered = trial.subject.device.platform != "cpu"
        if wrong.any() and reordered:
            allowances.append(reordering(trial))
        if wrong.any() and not surely_fits and factor < 1:
            allowances.append(self._out_of_range(factor))
        wrong = self._apart(got, self.whole, *allowances) if wrong.any() else wrong
        if factor > 1 and not (trial.subject.opened_rule or reordered):
            wrong |= self._changed(got, self.whole) & self._apart(
                got, self.whole, self._underflow(1)
            )
        return self._findings(wrong, got, self.whole, SCALED.format(factor))

    def _changed(self, got: Vector, whole: Vector) -> Vector:
        """Which elements differ grossly, however small they are beside the others."""
        share = 1 / 2 if self.iterates else tol.GROSS
        gross = np.abs(got - whole) > share * np.abs(whole) + tol.NUDGE * largest(whole)
        return gross & (largest(whole) > tol.AGREEMENT * largest(self.whole))

    def _out_of_range(self, factor: float) -> Allowance:
        """The function's own dtypes may be what has no room, and then autodiff fails too."""
        trial, plain = self.trial, self.trial.doubles.plain_autodiff
        if not (plain and trial.subject.function.opened):
            return lambda leaf: 0.0 if self.room.narrowest_at_ends else np.inf
        whole, scaled = trial.on_device(plain, self.g * np.array([[1], [factor]]))
        error = np.where(np.isfinite(whole), distance(scaled[None] / factor, whole[None]), 0)

        def allowance(leaf: Leaf) -> float:
            """A rule may narrow its cotangent earlier, but must not lose what autodiff keeps."""
            lost, top = error[leaf.span].max(), largest(self.whole[leaf.span])
            return min(lost / tol.GROSS, tol.SAFETY * lost + tol.GROSS * top)

        return allowance

    def split(self) -> Iterator[Findings]:
        """The gradients under two parts of a cotangent add up to that under the whole."""
        if not self.straight:
            yield from starmap(self._split, cotangents.parts(self.trial, self.g))

    def _split(self, kind: str, part: Vector, whole: Vector) -> Findings:
        trial = self.trial
        got = _sum(trial.rule, part, whole)
        expected = self.whole if whole is self.g else trial.rule(whole[None])[0]
        sizes = {
            x: max(largest(expected[x.span]), largest(self.whole[x.span])) for x in trial.inputs
        }
        wrong = self._apart(
            got, expected, lambda x: tol.array_ulps(min(x.eps, tol.EPS32)) * sizes[x]
        )
        if not wrong.any():
            return ()
        if trial.subject.function.coarsest > tol.EPS64 and (formula := trial.doubles.formula):
            rounded = {x: largest((got - expected)[x.span]) for x in trial.inputs}
            spoilt = np.isnan(got)
            got = _sum(partial(trial.pull, formula), part, whole)
            alone, expected = trial.pull(formula, np.array([part, whole]))
            got[spoilt] = np.nan
            wrong = self._apart(
                got,
                expected,
                lambda x: tol.formula_slack(trial.coarsest(x)) * largest(alone[x.span]),
                lambda x: tol.array_ulps(tol.EPS32) * sizes[x],
                lambda x: tol.AGREEMENT * rounded[x],  # mere rounding shrinks in float64
            )
        else:
            usual = usual_rounding(trial, expected)
            wrong = self._apart(got, expected, usual, self.usual, reordering(trial))
            wrong &= self._apart(got, expected, lambda x: tol.APPROXIMATION * sizes[x])
            wrong |= _leaning(trial, got, expected)
        return self._findings(wrong & np.isfinite(self.whole), got, expected, SPLIT.format(kind))

    def uneven(self) -> Iterator[Findings]:
        """An element that only the small part of a cotangent reaches does not feel the large."""
        trial, room = self.trial, self.room
        for mask in (cotangents.first_rows(trial), cotangents.one_hot(trial)):
            large, rest = self.g * mask, self.g * ~mask
            small = 2.0 ** -min(tol.UNEVEN, room.down if room.narrowest_at_ends else room.safe)
            yield self._uneven(trial.rule, large, rest, small, self._underflow(small))
            if not self.straight and (formula := trial.doubles.formula):
                small = 2.0 ** -min(2 * tol.UNEVEN, room.lowest)
                yield self._uneven(partial(trial.pull, formula), large, rest, small)

    def _uneven(
        self, pull: Pull, large: Vector, rest: Vector, small: float, *more: Allowance
    ) -> Findings:
        trial = self.trial
        wrong = pull(large[None])[0] == 0
        expected = pull(small * rest[None])[0] / small
        got = pull((large + small * rest)[None])[0] / small
        wrong &= self._apart(got, expected, usual_rounding(trial, expected), *more)
        if wrong.any():
            coarse = max(tol.GROSS, tol.ULPS * trial.subject.function.coarsest)
            wrong &= ~(np.abs(got - expected) <= coarse * np.abs(expected))
        if wrong.any() and (double := trial.doubles.formula or trial.doubles.oracle):
            # Both the zero and the expected value could be accidents of rounding.
            felt, exact = trial.pull(double, np.array([large, rest]))
            wrong &= (felt == 0) & (np.abs(expected - exact) <= tol.GROSS * np.abs(exact))
            wrong &= np.abs(exact) > tol.PLAINLY * tol.EPS64 * largest(self.whole) / small
        return self._findings(wrong, got, expected, UNEVEN.format(1 / small))

    def _underflow(self, factor: float) -> Allowance:
        """What a sum's terms lose to underflow under so small a cotangent, once scaled back."""
        return lambda leaf: np.sqrt(self.g.size) * tol.floor(leaf.dtype) / min(1, factor)

    def _apart(self, got: Vector, expected: Vector, *allowances: Allowance) -> Vector:
        def solver(leaf: Leaf) -> float:
            return tol.SOLVER_ERROR * largest(self.whole[leaf.span]) if self.iterates else 0.0

        return apart(self.trial.inputs, got, expected, solver, *allowances)

    def _findings(self, wrong: Vector, got: Vector, expected: Vector, cause: str) -> Findings:
        cause = f"not linear in the cotangent: {cause}"
        return tuple(witness.findings("linearity", self.trial.inputs, wrong, got, expected, cause))


def _leaning(trial: Trial, got: Vector, expected: Vector) -> Vector:
    """Where errors that could each be rounding share a factor, as two paths of a rule might."""
    wrong = np.zeros(got.size, bool)
    for x in trial.inputs:
        error, rows = (got[x.span] - expected[x.span])[None], expected[None, x.span]
        size = np.abs(rows[0])
        close = (size > tol.floor(x.dtype) / x.eps) & (np.abs(error[0]) < 2 * tol.GROSS * size)
        if close.sum() >= max(tol.SMALLEST_GROUP, close.size / 2):
            factor = factors.Factor(np.flatnonzero(close), error, rows)
            wrong[x.span] = close & (abs(factor.bias) > factor.usual + trial.coarsest(x))
    return wrong


def _sum(pull: Pull, part: Vector, whole: Vector) -> Vector:
    (total,) = pull(part[None])
    total += pull((whole - part)[None])[0]
    return total
