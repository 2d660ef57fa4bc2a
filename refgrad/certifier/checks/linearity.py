"""The third question: is the rule linear, under cotangents as training makes them?

They are huge or tiny, have exact zeros and zero rows, are one-hot or all ones, and have rows of
very different sizes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import jax.numpy as jnp
import numpy as np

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
    found = chain(probe.scaled(), probe.scaled_formula(), probe.split(), probe.uneven())
    return Certificate(next(filter(None, found), ()))


class _Probe:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.g = trial, trial.cotangents[0]
        (self.whole,) = trial.rule(self.g[None])
        self.usual = usual_rounding(trial, self.whole)
        self.iterates = trial.subject.backward_has_solver
        self.headroom = _headroom(trial, self.whole)
        self.orders = (
            (tol.SOLVER_SCALE,) * 2 if self.iterates else (tol.LARGEST_SCALE, tol.SMALLEST_SCALE)
        )

    def scaled(self) -> Iterator[Findings]:
        """Powers of two commute with rounding, so only the range of the dtypes limits this."""
        up, down = (min(orders, self.headroom) for orders in self.orders)
        for factor in (2.0**up, -(2.0**-down)):
            got = self.trial.rule(factor * self.g[None])[0] / factor
            wrong = self._apart(got, self.whole, self.usual, self._underflow(abs(factor)))
            if wrong.any() and self.trial.subject.device.platform != "cpu":
                wrong &= self._apart(got, self.whole, self.usual, reordering(self.trial))
            yield self._findings(wrong, got, self.whole, SCALED.format(factor))

    def scaled_formula(self) -> Iterator[Findings]:
        """Where the dtypes cut that short, the formula goes as far as the cotangent itself can."""
        trial = self.trial
        if self.headroom >= max(self.orders) or not (formula := trial.doubles.formula):
            return
        (whole,) = trial.pull(formula, self.g[None])
        up, down = map(min, self.orders, _range(trial, whole))
        for factor in (2.0**up, -(2.0**-down)):
            got = trial.pull(formula, factor * self.g[None])[0] / factor
            wrong = self._apart(got, whole, self.usual)
            yield self._findings(wrong, got, whole, SCALED.format(factor))

    def split(self) -> Iterator[Findings]:
        """The gradients under two parts of a cotangent add up to that under the whole."""
        g, positive = self.g, self.trial.cotangents[-1]
        yield self._split("exact zeros", g * (self.trial.signed(g.size) > 0), g)
        yield self._split("zero rows", g * self._rows(), g)
        yield self._split("one sign", g * (g > 0), g)
        yield self._split("a single element", g * self._one_hot(), g)
        yield self._split("all ones", np.sign(positive), positive)

    def _split(self, kind: str, part: Vector, whole: Vector) -> Findings:
        trial = self.trial
        got = _sum(trial.rule, part, whole)
        expected = self.whole if whole is self.g else trial.rule(whole[None])[0]
        sizes = {x: largest(expected[x.span]) for x in trial.inputs}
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
                lambda x: tol.formula_slack(trial.coarsest(x)) * largest(expected[x.span]),
                lambda x: tol.AGREEMENT * rounded[x],  # mere rounding shrinks in float64
            )
        else:
            usual = usual_rounding(trial, expected)
            wrong = self._apart(got, expected, usual, usual, reordering(trial))
        return self._findings(wrong & np.isfinite(self.whole), got, expected, SPLIT.format(kind))

    def uneven(self) -> Iterator[Findings]:
        """An element that only the small part of a cotangent reaches does not feel the large."""
        for mask in (self._rows(), self._one_hot()):
            yield self._uneven(
                self.g * mask, self.g * ~mask, 2.0 ** -min(tol.UNEVEN, self.headroom)
            )

    def _uneven(self, large: Vector, rest: Vector, small: float) -> Findings:
        trial = self.trial
        wrong = trial.rule(large[None])[0] == 0
        (expected,) = trial.rule(rest[None])
        got = trial.rule((large + small * rest)[None])[0] / small
        wrong &= self._apart(got, expected, usual_rounding(trial, expected), self._underflow(small))
        if wrong.any():
            coarse = max(tol.GROSS, tol.ULPS * trial.subject.function.coarsest)
            wrong &= ~(np.abs(got - expected) <= coarse * np.abs(expected))
        if wrong.any() and (double := trial.doubles.formula or trial.doubles.oracle):
            # Both the zero and the expected value could be accidents of rounding.
            felt, exact = trial.pull(double, np.array([large, rest]))
            wrong &= (felt == 0) & (np.abs(expected - exact) <= tol.GROSS * np.abs(exact))
        return self._findings(wrong, got, expected, UNEVEN.format(1 / small))

    def _rows(self) -> Vector:
        """The first half of each result along its first axis that is long enough, as padding is."""

        def kept(result: Leaf) -> Vector:
            rows = next((n for n in result.shape if n > 1), 1)
            return np.repeat(np.arange(rows) < (rows + 1) // 2, result.width * result.size // rows)

        return np.concatenate([np.zeros(0, bool), *map(kept, self.trial.outputs)])

    def _one_hot(self) -> Vector:
        return np.arange(self.g.size, dtype=np.int32) == self.trial.rng.integers(self.g.size or 1)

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


def _headroom(trial: Trial, gradient: Vector) -> int:
    """Half the binary orders between the data and the limits of its dtypes, so that squares fit."""
    limit = min(jnp.finfo(dtype).maxexp for dtype in trial.subject.function.dtypes)
    data = (trial.inputs, trial.x), (trial.inputs, gradient), (trial.outputs, trial.true_values())
    sizes = [size for layout, x in data for leaf in layout if (size := largest(x[leaf.span]))]
    return int(max(0, (limit - np.abs(np.log2(sizes or [1])).max()) / 2))


def _range(trial: Trial, gradient: Vector) -> tuple[int, int]:
    """The binary orders by which the cotangent can grow with the gradient finite, and shrink."""
    top = min(jnp.finfo(dtype).maxexp for dtype in trial.subject.function.dtypes)
    bottom = min(-jnp.finfo(y.dtype).minexp for y in trial.outputs.leaves)
    return max(0, int(top - np.log2(max(1, largest(gradient)))) - tol.MARGIN), bottom - tol.MARGIN
