"""One set of cotangents, and what each program makes of it. All is measured on first use."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from refgrad.certifier.oracles import noise
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.tracing.doubles import Double
from refgrad.certifier.tracing.failures import Hidden
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import blockwise, distance, envelope, quantile, scale_of
from refgrad.certifier.trial import Trial


class Turn:
    """Rows are cotangents, and columns are the elements of the inputs."""

    def __init__(self, trial: Trial, cotangents: Vectors, whole: Turn | None = None) -> None:
        """`whole` is the turn of whose cotangents these are a few elements."""
        self.trial, self.doubles, self.cotangents = trial, trial.doubles, cotangents
        self.whole = whole

    def typical(self, leaf: Leaf) -> float:
        """The size of an ordinary element of the gradient."""
        return quantile((self.whole or self).claim[:, leaf.span], tol.TYPICAL)

    @cached_property
    def got(self) -> Vectors:
        """What the rule gives as its user runs it."""
        return self.trial.rule(self.cotangents)

    @cached_property
    def claim(self) -> Vectors:
        """What the rule's formula gives: in double precision, unless the rule is hidden."""
        return self.claims(self.cotangents) if self.doubles.formula else self.got

    def claims(self, cotangents: Vectors) -> Vectors:
        formula = self.doubles.formula
        return self.trial.pull(formula, cotangents) if formula else self.trial.rule(cotangents)

    @cached_property
    def doubt(self) -> Vector:
        """What the rounding of their constants may put between the formula and the oracle."""
        programs = [double for double in (self.doubles.formula, self.doubles.oracle) if double]
        measured = noise.doubt(programs, partial(self.trial.pull, cotangents=self.cotangents))
        return np.broadcast_to(measured, self.trial.inputs.size)

    @cached_property
    def oracle_amplification(self) -> Vector:
        return self._amplification(self.doubles.oracle)

    @cached_property
    def formula_amplification(self) -> Vector:
        return self._amplification(self.doubles.formula)

    @cached_property
    def conditioning(self) -> Vector:
        """What float32's ulps in the inputs do, as a library routine's rounding would."""
        return self._moved(tol.EPS32)

    @cached_property
    def touchiness(self) -> Vector:
        """What the inputs' own ulps do, which bounds what hidden arithmetic in them might."""
        return self._moved(np.inf)

    @cached_property
    def drift(self) -> Vector:
        """What the rounding of the forward pass does, which may be to cross a nearby kink."""
        return tol.SAFETY * envelope(self.drifts())

    def drifts(self) -> Iterator[Vectors]:
        yield np.zeros((1, self.trial.inputs.size))
        for double in self.doubles.drifting:
            yield from noise.errors(self.trial, double, self.cotangents, rounding=1.0)

    @cached_property
    def autodiff_error(self) -> Vector:
        """What all of the function's rounding does to plain autodiff."""
        return self._simulated(self.doubles.yardsticks, results=1.0, rounding=1.0)

    @cached_property
    def own_error(self) -> Vector:
        """What the rule's own rounding does, were there no limit to the range of its dtypes."""
        formula = self.doubles.formula
        return self._simulated([formula] if formula else [], results=1.0, rounding=1.0)

    @cached_property
    def plain(self) -> Vectors | None:
        """What plain autodiff really gives in the user's dtypes."""
        program = self.doubles.plain_autodiff
        return self.trial.on_device(program, self.cotangents) if program else None

    @cached_property
    def truncation(self) -> Vector:
        """How far short of their limit the rule's solvers stop."""
        if not (self.doubles.run_on and (as_run := self.doubles.as_run.formula)):
            return np.broadcast_to(0.0, self.trial.inputs.size)
        return self.trial.inputs.largest(self.trial.pull(as_run, self.cotangents) - self.claim)

    @cached_property
    def unsteadiness(self) -> Vector:
        return noise.unsteadiness(self.trial, self.cotangents)

    def precision(self, leaf: Leaf) -> float:
        """The spacing of the coarsest rounding that reaches this gradient from these results."""
        coarsest = self.trial.coarsest(leaf)
        if coarsest == leaf.eps or not (self.doubles.oracle and self.trial.subject.function.opened):
            return coarsest
        felt = largest(self.autodiff_error[leaf.span]) / (largest(self.claim[:, leaf.span]) or 1)
        return float(np.clip(felt / tol.SAFETY, leaf.eps, coarsest))

    def _amplification(self, double: Double | Hidden) -> Vector:
        if not double:
            return np.broadcast_to(0.0, self.trial.inputs.size)
        return noise.amplification(self.trial, double, self.cotangents)

    def _moved(self, size: float) -> Vector:
        double = self.doubles.formula or self.doubles.oracle
        return self._simulated([double] if double else [], inputs=size)

    def _simulated(self, doubles: list[Double], **levels: float) -> Vector:
        if not doubles:
            return np.broadcast_to(0.0, self.trial.inputs.size)
        runs = (noise.errors(self.trial, double, self.cotangents, **levels) for double in doubles)
        return tol.SAFETY * envelope(sample for run in runs for sample in run)


@dataclass(frozen=True)
class Ruling:
    """A judge's answer about one array of the arguments. Its vectors span that array alone."""

    leaf: Leaf
    question: str  # "formula", "rounding", or "value" where the two are not told apart
    wrong: Vector
    expected: Vectors  # NaN where it was not found out
    blur: Vector | float = 0.0  # how far the measurement of either side may be off
    resolution: float = 0.0  # the smallest factor off 1 that would have shown
    undecided: Vector | None = None
    reason: str = ""  # why those are undecided


def differs(leaf: Leaf, got: Vectors, expected: Vectors, slack: float = 0.0) -> Vector:
    """Which elements are further apart than float32 accounts for, and than a relative `slack`."""
    top = largest(expected)
    least = tol.formula_floor(leaf, top)

    def in_block(got: Vectors, expected: Vectors) -> Vector:
        own = scale_of(expected)
        allowed = np.maximum(slack * own, tol.negligible(leaf.eps, own, top)) + least
        return distance(got, expected, leaf.limit) > allowed

    return blockwise(in_block, got, expected)
