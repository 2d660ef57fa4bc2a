"""The third question: is the rule linear, under cotangents as training makes them?

They are huge or tiny, have exact zeros and zero rows, are one-hot or all ones, and have rows of
very different sizes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, starmap

import numpy as np

from refgrad.certifier.checks import cotangents
from refgrad.certifier.checks.agreement import Allowance, apart, reordering, usual_rounding
from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.trial import Trial

type Pull = Callable[[Vectors], Vectors]
type Findings = tuple[Finding, ...]

SCALED = (
    "scaling that by {:.3g} does not scale the gradient alike. Look for clipping, a threshold, or "
    "a cast to a narrow dtype"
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
    probe = _Probe(trial)
    found = chain(probe.scaled(), probe.split(), probe.uneven())
    return Certificate(next(filter(None, found), ()))


class _Probe:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.g = trial, trial.cotangents[0]
        (self.whole,) = trial.rule(self.g[None])
        self.usual = usual_rounding(trial, self.whole)
        self.iterates = trial.subject.backward_has_solver
        self.room = cotangents.Room.of(trial, self.whole)

    def scaled(self) -> Iterator[Findings]:
        """Powers of two commute with rounding, so only the range of the dtypes limits this."""
        room, most = self.room, (tol.LARGEST_SCALE, tol.SMALLEST_SCALE)
        up, down = (tol.SOLVER_SCALE,) * 2 if self.iterates else most
        for orders in sorted({min(up, room.safe), min(up, room.outer), min(up, room.up)}):
            yield self._scaled(2.0**orders, surely_fits=orders <= room.safe)
        for orders in sorted({min(down, room.safe), min(down, room.outer)}):
            yield self._scaled(-(2.0**-orders), surely_fits=orders <= room.safe)
        # What would underflow in the rule's own dtypes can still be asked of its formula.
        if room.safe < down and (formula := self.trial.doubles.formula):
            factor = -(2.0 ** -min(down, room.down))
            whole, got = self.trial.pull(formula, self.g * np.array([[1], [factor]]))
            wrong = self._apart(got / factor, whole, self.usual)
            yield self._findings(wrong, got / factor, whole, SCALED.format(factor))

    def _scaled(self, factor: float, surely_fits: bool) -> Findings:
        trial, underflow = self.trial, self._underflow(abs(factor))
        got = trial.rule(factor * self.g[None])[0] / factor
        wrong = self._apart(got, self.whole, self.usual, underflow)
        if wrong.any() and trial.subject.device.platform != "cpu":
            wrong = self._apart(got, self.whole, self.usual, underflow, reordering(trial))
        if not surely_fits and wrong.any():
            # An overflow shows, and a loss scaler backs off. And the function's dtypes may be
            # what has no room, in which case autodiff fails too.
            wrong &= np.isfinite(got)
            if plain := trial.doubles.plain_autodiff:
                whole, scaled = trial.on_device(plain, self.g * np.array([[1], [factor]]))
                wrong &= not self._apart(scaled / factor, whole, self.usual, underflow).any()
            wrong &= self.room.narrowest_at_ends or bool(plain and trial.subject.function.opened)
        return self._findings(wrong, got, self.whole, SCALED.format(factor))

    def split(self) -> Iterator[Findings]:
        """The gradients under two parts of a cotangent add up to that under the whole."""
        return starmap(self._split, cotangents.parts(self.trial, self.g))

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
            (expected,) = trial.pull(formula, whole[None])
            got[spoilt] = np.nan
            wrong = self._apart(
                got,
                expected,
                lambda x: tol.formula_slack(trial.coarsest(x)) * sizes[x],
                lambda x: tol.AGREEMENT * rounded[x],  # mere rounding shrinks in float64
            )
        else:
            usual = usual_rounding(trial, expected)
            wrong = self._apart(got, expected, usual, self.usual, reordering(trial))
        return self._findings(wrong & np.isfinite(self.whole), got, expected, SPLIT.format(kind))

    def uneven(self) -> Iterator[Findings]:
        """An element that only the small part of a cotangent reaches does not feel the large."""
        trial, room = self.trial, self.room
        for mask in (cotangents.first_rows(trial), cotangents.one_hot(trial)):
            large, rest = self.g * mask, self.g * ~mask
            small = 2.0 ** -min(tol.UNEVEN, room.safe)
            yield self._uneven(trial.rule, large, rest, small, self._underflow(small))
            if room.safe < tol.UNEVEN and (formula := trial.doubles.formula):
                small = 2.0 ** -min(tol.UNEVEN, room.down)
                yield self._uneven(partial(trial.pull, formula), large, rest, small)

    def _uneven(
        self, pull: Pull, large: Vector, rest: Vector, small: float, *more: Allowance
    ) -> Findings:
        trial = self.trial
        wrong = pull(large[None])[0] == 0
        (expected,) = pull(rest[None])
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


def _sum(pull: Pull, part: Vector, whole: Vector) -> Vector:
    (total,) = pull(part[None])
    total += pull((whole - part)[None])[0]
    return total
