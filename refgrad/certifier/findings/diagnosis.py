"""Names the cause of a wrong gradient, where the numbers show one."""

from fractions import Fraction

import numpy as np

from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.autodiff import Truth
from refgrad.certifier.oracles.differences import Differences
from refgrad.certifier.oracles.turn import Ruling, Turn
from refgrad.certifier.tracing.layout import Leaf, Vector, Vectors, largest
from refgrad.certifier.tracing.measures import blockwise, distance, scale_of

# These choose the words of a report, and never a verdict.
EXPLAINED = 1 / 16  # a cause may leave this share of the error unexplained
SAMPLE = 2**16  # elements to which a factor is fitted
LARGEST_DENOMINATOR = 100  # of a factor that is worth naming as a fraction
SAME_FRACTION = 1e-5

NAN = "NaN where the gradient is defined"


def cause(turn: Turn, truth: Truth, ruling: Ruling) -> str:
    symptoms = _Symptoms(turn, truth, ruling)
    tests = (
        symptoms.not_finite,
        symptoms.precision_loss,
        symptoms.stop_gradient,
        symptoms.ignored_result,
        symptoms.bad_subgradient,
        symptoms.zero,
        symptoms.overwritten_repeats,
        symptoms.conjugate,
        symptoms.constant_factor,
        symptoms.swapped,
        symptoms.ignored_cotangent,
        symptoms.transposed,
        symptoms.broadcast,
        symptoms.uniform_only,
    )
    return next(filter(None, (test() for test in tests)), None) or symptoms.unknown()


class _Symptoms:
    def __init__(self, turn: Turn, truth: Truth, ruling: Ruling) -> None:
        self.turn, self.trial, self.truth, self.ruling = turn, turn.trial, truth, ruling
        self.leaf, self.wrong, self.expected = ruling.leaf, ruling.wrong, ruling.expected
        self.claim = turn.claim[:, self.leaf.span]
        self.known = np.isfinite(self.expected).all(0)
        self.error = largest(distance(self.claim, self.expected)[self.wrong])
        self.oracle = None if truth.blind[self.leaf.span].all() else turn.doubles.oracle
        rounded = 0.0 if turn.doubles.formula else tol.array_ulps(self.trial.coarsest(self.leaf))
        self.slack = max(
            EXPLAINED * self.error, min(rounded * largest(self.expected), self.error / 2)
        )

    def matches(self, a: Vectors, b: Vectors) -> bool:
        return bool(np.all(blockwise(lambda a, b: distance(a, b) <= self.slack, a, b)[self.known]))

    def not_finite(self) -> str | None:
        got = self.turn.got[:, self.leaf.span]
        if (np.isnan(got).any(0) & self.wrong).any():
            return NAN
        if (np.isinf(got).any(0) & self.wrong & self.known).any():
            return "overflow: infinite where the gradient is finite"
        return None

    def precision_loss(self) -> str | None:
        if self.ruling.question != "rounding":
            return None
        if self.turn.doubles.run_on:
            return "precision loss: the formula is right, but rounds or stops iterating too soon"
        return (
            "precision loss: the formula is right in float64, but cancels, leaves its range or "
            "accumulates too coarsely in this dtype"
        )

    def stop_gradient(self) -> str | None:
        if not (self.oracle and (stopping := self.turn.doubles.oracle_with_stops)):
            return None
        stopped = self.trial.pull(stopping, self.turn.cotangents)[:, self.leaf.span]
        if not self.matches(self.claim, stopped) or self.trial.subject.reference:
            return None
        return "a stop_gradient changes the derivative. If that is meant, declare a surrogate="

    def ignored_result(self) -> str | None:
        if len(list(self.trial.outputs)) < 2:
            return None
        for result in self.trial.outputs:
            alone = self.turn.cotangents[:1] * self.trial.outputs.spread(result.__eq__)
            matters = self.oracle and self.trial.pull(self.oracle, alone)[:, self.leaf.span].any()
            if matters and not self.turn.claims(alone)[:, self.leaf.span].any():
                return f"ignored cotangent: that of {result} has no effect"
        return None

    def bad_subgradient(self) -> str | None:
        if not self.truth.kinked(self.leaf)[self.wrong].all():
            return None
        return (
            "not a subgradient: the function has a kink or a tie here, and no mix of the "
            "gradients around it gives this"
        )

    def zero(self) -> str | None:
        if (self.claim.any(0) & self.wrong).any():
            return None
        if self.claim.any():
            return "zero where the gradient is not: these elements are dropped"
        return "the gradient is all zero"

    def overwritten_repeats(self) -> str | None:
        mask = self.leaf.mask(self.wrong)
        for indices in self.trial.constants:
            if not (isinstance(indices, np.ndarray) and indices.dtype.kind in "iu"):
                continue
            for axis, size in enumerate(mask.shape):
                repeated = np.bincount(np.ravel(indices).astype(int) % size, minlength=size) > 1
                hit = np.moveaxis(mask, axis, 0).reshape(size, -1).any(1)
                if not hit.all() and np.array_equal(hit, repeated):
                    return "overwritten repeats: a repeated index must add its cotangents up"
        return None

    def constant_factor(self) -> str | None:
        """One wrong element always differs by some factor, so the others must bear it out."""
        chosen = np.flatnonzero(self.wrong)
        chosen = chosen[:: 1 + chosen.size // SAMPLE]
        unit = largest(self.expected[:, chosen])
        claim, expected = self.claim[:, chosen] / unit, self.expected[:, chosen] / unit
        factor = float(np.sum(claim * expected) / np.sum(expected * expected))

        def fits(claim: Vectors, expected: Vectors, blur: Vector) -> Vector:
            allowed = EXPLAINED * abs(factor - 1) * scale_of(expected) + blur
            return distance(claim, factor * expected) <= allowed

        least = self.ruling.blur + tol.AGREEMENT * unit
        fitting = blockwise(fits, self.claim, self.expected, least)
        # A blur lets a factor near 1 fit the other elements too, so they must lean its way.
        rest = np.flatnonzero(self.known & ~self.wrong)[:SAMPLE]
        a, b = self.claim[:, rest] / unit, self.expected[:, rest] / unit
        leaning = np.sum((a - factor * b) ** 2) <= np.sum((a - b) ** 2) + tol.AGREEMENT**2
        everywhere = leaning and fitting[self.known].all()
        if not everywhere and not (fitting[self.wrong].all() and chosen.size > self.leaf.width):
            return None
        where = "" if everywhere else ", in these elements"
        blur = np.broadcast_to(self.ruling.blur, self.wrong.shape)[chosen] / unit
        precision = max(tol.array_ulps(self.leaf.eps), float(np.min(blur / scale_of(expected))))
        if abs(factor + 1) <= precision:
            return f"wrong sign{where}"
        repeats = self.repeats()
        if everywhere and repeats > 1 and abs(factor * repeats - 1) <= precision:
            return f"broadcast not summed: averaged instead, a constant factor of 1/{repeats}"
        simple = Fraction(factor).limit_denominator(LARGEST_DENOMINATOR)
        named = simple.denominator > 1 and abs(simple / factor - 1) <= SAME_FRACTION
        fraction = f" ({simple})" if named else ""
        return f"constant factor: {factor:.8g}{fraction} times the true gradient{where}"

    def conjugate(self) -> str | None:
        def conjugated(rows: Vectors, leaves: list[Leaf]) -> Vectors:
            rows = rows.copy()
            for leaf in leaves:
                rows[:, leaf.span][:, 1::2] *= -1 if leaf.width == 2 else 1
            return rows

        turn, results = self.turn, list(self.trial.outputs)
        if all(leaf.width == 1 for leaf in (self.leaf, *results)):
            return None
        other = turn.claims(conjugated(turn.cotangents, results))
        candidates = conjugated(turn.claim, [self.leaf]), conjugated(other, [self.leaf]), other
        if not any(self.matches(rows[:, self.leaf.span], self.expected) for rows in candidates):
            return None
        return "missing or extra conjugate: JAX's cotangents take the transpose, not the adjoint"

    def swapped(self) -> str | None:
        for other in self.trial.inputs:
            if (
                other != self.leaf
                and (other.shape, other.width) == (self.leaf.shape, self.leaf.width)
                and self.matches(self.turn.claim[:, other.span], self.expected)
            ):
                return f"swapped cotangents: this one went to {other}"
        return None

    def ignored_cotangent(self) -> str | None:
        if (self.claim == self.claim[0]).all():
            return "ignored cotangent: the rule returns the same whatever it is given"
        return None

    def transposed(self) -> str | None:
        leaf, trial = self.leaf, self.trial
        if leaf.width == 1 and len(leaf.shape) > 1 and leaf.shape[-1] == leaf.shape[-2]:
            flipped = leaf.array(self.claim).swapaxes(-1, -2).reshape(self.claim.shape)
            if self.matches(flipped, self.expected):
                return "transposed: the last two axes are swapped"
        if self.known.all() and self._is_permuted():
            return "transposed or permuted: the right values in the wrong places"
        if trial.outputs.size != self.claim.shape[1]:
            return None
        # If the rule is J rather than its transpose, then g1 . rule(g0) = g1 . J g0.
        cotangents, direction = self.turn.cotangents, np.zeros(trial.inputs.size)
        direction[leaf.span] = cotangents[0].astype(float) * trial.typical[leaf]
        claim = cotangents @ self.claim[0] * trial.typical[leaf]
        asymmetry = largest(claim - self.claim @ direction[leaf.span])
        if asymmetry <= tol.formula_slack(trial.coarsest(leaf)) * largest(claim):
            return None
        wanted = EXPLAINED * asymmetry
        slope = Differences(trial, cotangents).slope(direction, claim, wanted)
        if slope.bound.max() <= wanted and not slope.contradicts(claim, wanted).any():
            return "missing transpose: the rule applies the Jacobian, not its transpose"
        return None

    def _is_permuted(self) -> bool:
        """Two large samples of one distribution are alike once sorted, so this must be close."""
        eps = tol.EPS32 if self.turn.doubles.formula else self.trial.coarsest(self.leaf)
        close = min(self.slack, tol.ULPS * eps * largest(self.expected))
        return bool(np.all(np.abs(np.sort(self.claim[0]) - np.sort(self.expected[0])) <= close))

    def repeats(self) -> int:
        """How many times this argument is repeated, if it broadcasts against a larger array."""
        shape = self.leaf.shape
        for other in (*self.trial.outputs, *self.trial.inputs):
            fits = all(a in (1, b) for a, b in zip(shape[::-1], other.shape[::-1]))
            if fits and len(shape) <= len(other.shape) and self.leaf.size < other.size:
                return other.size // self.leaf.size
        return 1

    def broadcast(self) -> str | None:
        trial, span = self.trial, self.leaf.span
        if self.repeats() == 1:
            return None
        advice = "its cotangent must be the sum over exactly the broadcast axes"
        totals = np.abs(self.claim.sum(1) - self.expected.sum(1))
        if self.leaf.size > 1 and np.all(totals <= self.slack * EXPLAINED):
            return f"broadcast not summed over the right axes: {advice}"
        ends = np.zeros((2, trial.outputs.size))
        ends[0, 0] = ends[1, -1] = 1
        matters = trial.pull(self.oracle, ends)[:, span].any(1) if self.oracle else False
        if self.uniform_only() or np.any(matters & ~self.turn.claims(ends)[:, span].any(1)):
            return (
                f"broadcast not summed: this argument is used {self.repeats()} times, so {advice}"
            )
        return None

    def uniform_only(self) -> str | None:
        if not self.oracle:
            return None
        ones = (self.turn.cotangents[:1] != 0) * 1.0
        claim, expected = self.turn.claims(ones), self.trial.pull(self.oracle, ones)
        claim, expected = claim[:, self.leaf.span], expected[:, self.leaf.span]
        close = tol.array_ulps(self.trial.coarsest(self.leaf)) * largest(expected)
        if not largest(claim - expected) < min(close, self.slack):
            return None
        return "ignored cotangent: right for all ones, as in jax.grad of a sum, but for no other"

    def unknown(self) -> str:
        if not largest(self.expected):
            return "a wrong term, where the true gradient is 0 or infinite"
        if self.turn.doubles.run_on:
            return "a wrong or missing term, or a solver that stops far too soon"
        share = self.error / largest(self.expected)
        return f"a wrong or missing term, of up to {share:.2g} times the largest gradient"
